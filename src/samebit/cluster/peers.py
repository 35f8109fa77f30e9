"""The ranks of one model, joined by torch.distributed. They only ever copy, and never add."""

import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.distributed import FileStore, ProcessGroupGloo, TCPStore

from samebit.backends.base import Floats
from samebit.cluster.settings import LOOPBACK, MeetingPoint

_MEETING_TIMEOUT = timedelta(seconds=60)


class Peers:
    def __init__(self, rank: int, count: int, host: str) -> None:
        """`host` is the one address of this machine that it listens on."""
        self._rank, self._count, self._host = rank, count, host
        self._room = np.empty(0, np.float32)  # kept, because fresh pages cost more than the copy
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

    def gather(self, parts: Sequence[range], own: Floats, whole: Floats) -> None:
        """Puts every rank's columns of the same rows in their places.

        This is Bruck's gather: in each round a rank passes on all that it has, so 16 ranks take 4
        rounds. gloo's own takes 15, and needs equal widths.
        """
        if len(self._room) < whole.size:
            self._room = np.empty(whole.size, np.float32)
        rank, count, room, rows = self._rank, self._count, self._room, len(own)
        order = [*parts[rank:], *parts[:rank]]
        edges = [0, *accumulate(rows * len(part) for part in order)]
        room[: own.size] = own.reshape(-1)
        for have in (2**power for power in range((count - 1).bit_length())):
            more = min(have, count - have)
            coming, going = room[edges[have] : edges[have + more]], room[: edges[more]]
            receiving = self._group.recv([torch.from_numpy(coming)], (rank + have) % count, 0)
            sending = self._group.send([torch.from_numpy(going)], (rank - have) % count, 0)
            receiving.wait(self._patience)
            sending.wait(self._patience)
        for part, (start, stop) in zip(order, pairwise(edges), strict=True):
            whole[:, part.start : part.stop] = room[start:stop].reshape(rows, -1)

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
