"""This process's connection to Ray, which its engines share."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, worker

from samebit.cluster import reaper
from samebit.errors import ConfigError, brief

_OBJECT_STORE_BYTES = 2**29  # for adapters, and plans with many embeddings


@dataclass
class _Session:
    address: str | None
    is_private: bool  # it was started for this process, so nobody competes for its CPUs
    closer: ExitStack
    users: int = 0


_current: _Session | None = None
_lock = threading.Lock()


@contextmanager
def ray_session(address: str | None) -> Iterator[bool]:
    """Yields whether the cluster is private. One that the caller has joined already is used."""
    global _current
    address = address or os.environ.get("RAY_ADDRESS") or None
    with _lock:
        _current = session = _current or _open(address)
        if address not in (None, session.address):
            raise ConfigError(f"This process already uses another Ray than {brief(address)}.")
        session.users += 1
    try:
        yield session.is_private
    finally:
        with _lock:
            session.users -= 1
            if not session.users:
                _current = None
                session.closer.close()


def _open(address: str | None) -> _Session:
    if ray.is_initialized():
        return _Session(address, False, ExitStack())
    if address and "://" in address:
        raise ConfigError(f"--ray-address takes the head's HOST:PORT, not {brief(address)}.")
    with ExitStack() as closer:
        # Ray's processes die with the thread that started them, so that one must stay. Off the main
        # thread, Ray also leaves the signal handlers alone.
        thread = closer.enter_context(ThreadPoolExecutor(1, "samebit-ray"))
        after_shutdown = closer.enter_context(ExitStack())
        closer.callback(ray.shutdown)
        if address is None:
            closer.enter_context(_kept_local())
        try:
            thread.submit(partial(_join, address) if address else _start).result()
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            doing = f"join Ray at {brief(address)}" if address else "start Ray"
            raise ConfigError(f"Cannot {doing}: {error}") from error
        if address is None:
            after_shutdown.enter_context(_start_reaper())
        return _Session(address, address is None, closer.pop_all())


def _join(address: str) -> None:
    ray.init(address, logging_level=logging.ERROR)


def _start() -> None:
    ray.init(
        "local",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # or it asks a metadata server about any that it finds
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )


def _start_reaper() -> subprocess.Popen[bytes]:
    """If this process is killed, Ray's agents would spend minutes trying to report that."""
    (raylet,) = worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    agents = (str(child.pid) for child in psutil.Process(raylet.process.pid).children())
    words = [sys.executable, "-P", reaper.__file__, *agents]
    return subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True)


@contextmanager
def _kept_local() -> Iterator[None]:
    """Ray has no options for these, so a test watches every address that it then connects to."""
    with (
        # Otherwise it finds its own address by way of an outside one, and listens there.
        mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"),
        # Even with no dashboard and no reporting, this process asks which cloud it is in.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield
