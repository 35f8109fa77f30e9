"""One rank: an ordinary runner over a share of the model. Its methods are called from afar."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from samebit.backends.base import Adapter
from samebit.backends.cpu.machine import memory
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.cluster.seats import Seat
from samebit.cluster.settings import MeetingPoint, require_version
from samebit.engine.args import EngineArgs
from samebit.engine.holder import Contents, LocalHolder, Needs
from samebit.loading.adapter_data import AdapterData
from samebit.loading.settings import ModelSettings
from samebit.loading.shares import Share
from samebit.runner.runner import Losses, RunnerShape
from samebit.step import StepPlan, StepResult

# How long a rank waits for another within a step of this many rows, or fewer.
_PATIENCE_SECONDS, _PATIENCE_ROWS = 30, 512


class Opened(NamedTuple):
    needs: Needs
    description: str


class Rank:
    def __init__(self, number: int, seat: Seat, host: str) -> None:
        self._number, self._seat, self._host = number, seat, host

    def open(self, version: str, args: EngineArgs, settings: ModelSettings) -> Opened:
        require_version(version)
        args = replace(args, threads=self._seat.take(args.threads))
        import torch  # slow, and only a rank's own process needs it

        from samebit.cluster.peers import Peers

        torch.set_num_threads(1)
        share = Share(settings.config, self._number, args.tensor_parallel_size)
        self._backend, room = open_cpu_backend(args.threads), memory().shared_by(self._seat.sharers)
        self._holder = LocalHolder(args, settings, self._backend, room, share)
        self._peers = Peers(self._number, args.tensor_parallel_size, self._host)
        return Opened(self._holder.needs[0], self._holder.description)

    def invite(self) -> MeetingPoint | None:
        return None if self._number else self._peers.invite()

    def load(self, meeting_point: MeetingPoint, shape: RunnerShape, swaps: bool) -> Contents:
        from samebit.cluster.split import SplitForward

        self._peers.meet(meeting_point, _PATIENCE_SECONDS * max(1, shape.max_rows / _PATIENCE_ROWS))
        compiler = partial(SplitForward, self._backend, self._peers)
        self._adapters: dict[str, Adapter] = {}
        contents, self._runner = self._holder.load(shape, swaps=swaps, compiler=compiler)
        return contents

    def change_adapters(self, new: Sequence[AdapterData], gone: Collection[str]) -> None:
        for digest in gone:
            del self._adapters[digest]
        for data in new:
            self._adapters[data.digest] = self._holder.prepare(data)
        self._runner.adapters.update(self._adapters)

    def transfer(self, plan: StepPlan) -> Losses:
        return self._runner.transfer(plan)

    def compute(self, plan: StepPlan, losses: Losses, keeps_hidden: bool) -> StepResult:
        """A rank that tried again by itself would gather the wrong rows from the others."""
        self._runner.keeps_hidden = keeps_hidden
        return self._runner.compute(plan, losses, isolating=False)
