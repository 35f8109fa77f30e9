"""A pass over given rows that runs a piece at a time, so that other work can come between."""

from collections.abc import Callable, Sequence

from samebit.backends.base import Floats, Tensor, VisionOps
from samebit.backends.cpu import _native
from samebit.backends.cpu.backend import CpuBackend
from samebit.backends.cpu.recorder import Recorder


class StagedForward:
    """Runs `forward` on up to `max_rows` rows of `width`. Each `pause` in it ends a stage."""

    def __init__(
        self,
        backend: CpuBackend,
        forward: Callable[[VisionOps, Tensor], Tensor],
        width: int,
        max_rows: int,
    ) -> None:
        recorder, self._program = Recorder(), _native.Program(backend.device, max_rows)
        result = forward(recorder, recorder.embed(backend.matrix("float32", 1, width)))
        self._outputs = recorder.emit(self._program, result, max_rows)
        self.max_rows, self.stages = max_rows, len(self._outputs)
        self._count = 0

    def begin(self, rows: Floats, coordinates: Sequence[int] = ()) -> None:
        """Runs the first stage. `coordinates` has each row's three, for RoPE."""
        self._count = len(rows)
        self._run([(0, rows.tobytes())], coordinates, 0, 0, 1)

    def resume(self, stage: int, part: int = 0, parts: int = 1) -> None:
        """Runs the next stage. One that is only attention may be run in several `parts`."""
        self._run([], (), stage, part, parts)

    def output(self, stage: int) -> Floats:
        """Returns the output of the stage that ran last. It is valid until the next one runs."""
        return self._outputs[stage].view()[: self._count]

    def _run(self, rows: list[tuple[int, bytes]], coordinates: Sequence[int], *piece: int) -> None:
        ids, images = [0] * self._count, ((), coordinates, ())
        chunk = (0, ids, None, [0], None, (None, ()), rows, None, images)
        self._program.run([chunk], self._count, [], *piece)
