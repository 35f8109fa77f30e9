"""All-gather between tensor-parallel ranks. Ranks only copy values, and never sum them."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch

from samebit.backends.base import Floats


class Gatherer(Protocol):
    """The all-gather that joins the ranks' columns into whole rows."""

    device: Any

    def gather(self, parts: Sequence[range], own: Any, whole: Any) -> None:
        """Fills `whole` with every rank's `own` columns. `parts` has each rank's column range."""


class HostGatherer:
    """All-gather for CPUs, by Bruck's algorithm over gloo's send and receive.

    In each round a rank forwards all that it has, so 16 ranks take 4 rounds. gloo's own all-gather
    takes 15, and needs equal widths.
    """

    device = "cpu"

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        self._rank, self._count = group.rank(), group.size()
        self._buffer = np.empty(0, np.float32)  # reused: page faults cost more than the copy

    def gather(self, parts: Sequence[range], own: Floats, whole: Floats) -> None:
        own, whole = np.asarray(own), np.asarray(whole)
        if len(self._buffer) < (size := len(own) * sum(map(len, parts))):
            self._buffer = np.empty(size, np.float32)
        rank, count, buffer, rows = self._rank, self._count, self._buffer, len(own)
        order = [*parts[rank:], *parts[:rank]]
        edges = [0, *accumulate(rows * len(part) for part in order)]
        buffer[: own.size] = own.reshape(-1)
        for have in (2**power for power in range((count - 1).bit_length())):
            more = min(have, count - have)
            incoming, outgoing = buffer[edges[have] : edges[have + more]], buffer[: edges[more]]
            receiving = self._group.recv([torch.from_numpy(incoming)], (rank + have) % count, 0)
            sending = self._group.send([torch.from_numpy(outgoing)], (rank - have) % count, 0)
            receiving.wait(self._timeout)
            sending.wait(self._timeout)
        for part, (start, stop) in zip(order, pairwise(edges), strict=True):
            whole[:, part.start : part.stop] = buffer[start:stop].reshape(rows, -1)


class DeviceGatherer:
    """All-gather for GPUs, as one call that a CUDA graph can capture. Narrow parts are padded."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device

    def gather(self, parts: Sequence[range], own: torch.Tensor, whole: torch.Tensor) -> None:
        if missing := max(map(len, parts)) - own.shape[1]:
            own = torch.nn.functional.pad(own, (0, missing))
        every = own.new_empty(len(parts), *own.shape)
        self._group._allgather_base(every.view(-1), own.view(-1)).wait()
        pieces = [piece[:, : len(part)] for piece, part in zip(every, parts, strict=True)]
        torch.cat(pieces, dim=1, out=whole)
