"""The ranks of one model, joined by torch.distributed. They only ever copy, and never add."""

import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import FileStore, ProcessGroupGloo, TCPStore

from samebit.cluster.settings import LOOPBACK, MeetingPoint

_MEETING_TIMEOUT = timedelta(seconds=60)


class Peers:
    def __init__(self, rank: int, count: int, host: str) -> None:
        """`host` is the one address of this machine that it listens on."""
        self._rank, self._count, self._host = rank, count, host
        self._others = [(rank + step) % count for step in range(1, count)]
        self._listener: socket.socket | None = None

    def invite(self) -> MeetingPoint:
        """For rank 0. On loopback it is a folder, since a TCP store asks DNS for names."""
        if self._host == LOOPBACK:
            return tempfile.mkdtemp(prefix="samebit-ranks-")
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._listener = socket.create_server((self._host, 0), family=family)
        return self._host, self._listener.getsockname()[1]

    def meet(self, point: MeetingPoint, patience_seconds: float) -> None:
        """Returns once all have called it. Later, a rank that waits longer for another gives up."""
        options = ProcessGroupGloo._Options()
        with ThreadPoolExecutor(1) as thread:
            options._devices = [thread.submit(_polite_device, self._host).result()]
        options._timeout = _MEETING_TIMEOUT
        self._group = ProcessGroupGloo(self._store(point), self._rank, self._count, options)
        self._patience = timedelta(seconds=patience_seconds)
        self._group.barrier().wait()
        if isinstance(point, str):
            shutil.rmtree(point, ignore_errors=True)

    def gather(self, own: torch.Tensor, widths: Sequence[int]) -> list[torch.Tensor]:
        """Every rank's columns of the same rows.

        Each sends to all at once. That takes one hop where gloo's own gather takes one for each
        rank, and the widths may differ.
        """
        parts, work = [own] * self._count, []
        for other in self._others:
            parts[other] = own.new_empty(len(own), widths[other])
            work.append(self._group.recv([parts[other]], other, 0))
        work += [self._group.send([own], other, 0) for other in self._others]
        for pending in work:
            pending.wait(self._patience)
        return parts

    def _store(self, point: MeetingPoint) -> Any:
        if isinstance(point, str):
            return FileStore(f"{point}/store", self._count)
        listener = self._listener.detach() if self._listener else None
        return TCPStore(
            *point, self._count, self._rank == 0, _MEETING_TIMEOUT, master_listen_fd=listener
        )


def _polite_device(host: str) -> Any:
    """Its thread inherits a policy under which it preempts nobody when it wakes.

    Otherwise it takes the core from a sender that holds its lock, and spins on that lock for a
    whole time slice. A gather then takes 3 ms, and not 0.1.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return ProcessGroupGloo.create_device(hostname=host)
