"""`Backend` on one kernel set."""

from collections.abc import Callable, Sequence

from samebit.backends.base import Floats, KVShape, Matrix, Ops, Tensor, WeightType
from samebit.backends.cpu import _native
from samebit.backends.cpu.recorder import Recorder, native_matrix
from samebit.sampling.draw import Pick
from samebit.step import Chunk, Query


class CpuBackend:
    arithmetic = "f32-v1"

    def __init__(self, kernel_set: str, threads: int) -> None:
        self.device = _native.Device(kernel_set, threads)
        self.kernel_set = kernel_set
        self.threads = threads

    @property
    def description(self) -> str:
        return f"{self.kernel_set} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def matrix(self, weight_type: WeightType, outputs: int, inputs: int) -> _native.Matrix:
        return _native.Matrix(self.device, _native.WeightType[weight_type], outputs, inputs)

    def kv_slot_bytes(self, shape: KVShape) -> int:
        return _native.KVLayer.bytes_per_slot(*shape)

    def kv_layer(self, shape: KVShape, slots: int) -> _native.KVLayer:
        return _native.KVLayer(slots, *shape)

    def compile(self, forward: Callable[[Ops], Tensor], max_rows: int) -> "CpuForward":
        recorder = Recorder()
        program = _native.Program(self.device, max_rows)
        output = recorder.emit(program, forward(recorder), max_rows)
        return CpuForward(self.device, program, output)


class CpuForward:
    def __init__(
        self, device: _native.Device, program: _native.Program, output: _native.Buffer
    ) -> None:
        self._device = device
        self._program = program
        self._output = output

    def run(self, chunks: Sequence[Chunk], block_size: int) -> Sequence[int]:
        inputs = [(chunk.input.start, chunk.input.token_ids, chunk.blocks) for chunk in chunks]
        return self._program.run(inputs, block_size)

    def pick(self, head: Matrix, queries: Sequence[Query]) -> Sequence[Pick | None]:
        picks = self._device.pick(native_matrix(head), self._output, queries)
        return [_plain(pick, query) for pick, query in zip(picks, queries, strict=True)]

    def output(self, rows: int) -> Floats:
        return self._output.view()[:rows].copy()


def _plain(pick: _native.Pick | None, query: Query) -> Pick | None:
    if pick is None:
        return None
    if query.top_count is None:
        return Pick(pick.token_id)
    return Pick(pick.token_id, pick.logprob, pick.rank, pick.top)
