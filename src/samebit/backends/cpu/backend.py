"""The CPU implementation of `Backend`, over the C++ kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from samebit.backends.base import (
    Collective,
    Floats,
    KVFormat,
    KVShape,
    LowRankUpdate,
    Matrix,
    Memory,
    Ops,
    RecurrentSpec,
    Tensor,
    WeightType,
)
from samebit.backends.cpu import _native, machine
from samebit.backends.cpu.page_file import PageFile
from samebit.backends.cpu.recorder import Recorder, native_matrix
from samebit.sampling import SamplerOutput
from samebit.step import Chunk, LogitsRequest


@dataclass(frozen=True)
class CpuAdapter:
    """A LoRA adapter that is loaded on the CPU."""

    native: _native.Adapter


class CpuBackend:
    """The `Backend` that runs one instruction set's C++ kernels on a thread pool."""

    arithmetic = "f32-v1"
    torch_device = None
    frees_windows = True

    def __init__(self, kernel_set: str, threads: int, nodes: Sequence[int] = ()) -> None:
        """Weights are spread over the NUMA `nodes`, if any are given."""
        self.device = _native.Device(kernel_set, threads, nodes)
        self.kernel_set = kernel_set
        self.threads = threads
        self.spans_nodes = bool(nodes)

    @property
    def description(self) -> str:
        return f"{self.kernel_set} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def memory(self, sharers: int) -> Memory:
        return machine.memory(sharers)

    def check_health(self) -> None:
        """Does nothing: an error that Python survives leaves a CPU usable."""

    def close(self) -> None:
        """Does nothing: several engines may share it, and each object frees its own memory."""

    def page_store(self, page_bytes: int) -> PageFile:
        return PageFile(page_bytes)

    def matrix(
        self, weight_type: WeightType, outputs: int, inputs: int, group: int | None = None
    ) -> _native.Matrix:
        if not isinstance(weight_type, str):
            factor_type = _native.WeightType[weight_type.factor_type]
            return _native.Matrix(self.device, weight_type, factor_type, outputs, inputs)
        return _native.Matrix(self.device, _native.WeightType[weight_type], outputs, inputs, group)

    def adapter(self, updates: Sequence[LowRankUpdate]) -> CpuAdapter:
        adapter = _native.Adapter()
        for base, a, b, scale in updates:
            adapter.add(native_matrix(base), native_matrix(a), native_matrix(b), scale)
        return CpuAdapter(adapter)

    def kv_slot_bytes(self, shape: KVShape, kv_format: KVFormat) -> int:
        return _native.KVLayer.bytes_per_slot(_native.CacheType[kv_format], *shape)

    def kv_layer(self, shape: KVShape, kv_format: KVFormat, slots: int) -> _native.KVLayer:
        return _native.KVLayer(_native.CacheType[kv_format], slots, *shape)

    def state_bytes(self, spec: RecurrentSpec) -> int:
        return _native.StateLayer.bytes_per_slot(*spec[1:])

    def state_layer(self, spec: RecurrentSpec, slots: int) -> _native.StateLayer:
        return _native.StateLayer(self.device, slots, *spec[1:])

    def compile(
        self, forward: Callable[[Ops], Tensor], max_rows: int, *, requested_rows_only: bool = False
    ) -> "CpuForward":
        recorder, program = Recorder(), _native.Program(self.device, max_rows)
        result = forward(recorder)
        if requested_rows_only:
            recorder.narrow_after_caches(result)
        (output,) = recorder.emit(program, result, max_rows)
        return CpuForward(self.device, program, output, requested_rows_only=requested_rows_only)


class CpuForward:
    """A forward pass that is compiled for the CPU. Implements `Forward`."""

    def __init__(
        self,
        device: _native.Device,
        program: _native.Program,
        output: _native.Buffer,
        *,
        requested_rows_only: bool,
    ) -> None:
        self._device = device
        self._program = program
        self._output = output
        self._requested_rows_only = requested_rows_only
        # Maps a batch row to its row in the output, if it has one.
        self._output_rows: dict[int, int] = {}

    def run(
        self, chunks: Sequence[Chunk], block_size: int, adapters: Mapping[str, CpuAdapter]
    ) -> Sequence[int]:
        inputs = [
            (
                chunk.input.start,
                chunk.input.token_ids,
                chunk.input.second_text,
                chunk.blocks,
                chunk.window,
                chunk.states,
                [(span.start, span.data) for span in chunk.input.embeddings],
                adapters[chunk.input.adapter].native if chunk.input.adapter else None,
                _images_of(chunk) if chunk.input.images or chunk.input.rope_shift else None,
            )
            for chunk in chunks
        ]
        kept: list[int] = []
        first = 0
        for chunk in chunks:
            count = len(chunk.input.token_ids)
            rows = (
                sorted({q.row for q in chunk.logits_requests})
                if self._requested_rows_only
                else range(count)
            )
            kept += [first + row for row in rows]
            first += count
        self._output_rows = {row: place for place, row in enumerate(kept)}
        return self._program.run(inputs, block_size, kept)

    def sample(
        self,
        head: Matrix,
        requests: Sequence[LogitsRequest],
        join: Collective | None = None,
        cap: float | None = None,
    ) -> Sequence[SamplerOutput | None]:
        placed = [
            (self._output_rows[row], token, num_logprobs) for row, token, num_logprobs in requests
        ]
        samples = self._device.sample(native_matrix(head), self._output, placed, join, cap)
        return [_plain(sample, request) for sample, request in zip(samples, requests, strict=True)]

    def output(self, rows: Sequence[int]) -> Floats:
        return self._output.view()[[self._output_rows[row] for row in rows]]


def _images_of(chunk: Chunk) -> tuple[list[tuple[int, bytes]], list[int], list[tuple[int, int]]]:
    two_way = [(span.start, span.end) for span in chunk.input.images if span.is_two_way]
    return [(span.start, span.data) for span in chunk.features], chunk.input.coordinates(), two_way


def _plain(sample: _native.SamplerOutput | None, request: LogitsRequest) -> SamplerOutput | None:
    if sample is None:
        return None
    if request.num_logprobs is None:
        return SamplerOutput(sample.token_id)
    return SamplerOutput(sample.token_id, sample.logprob, sample.rank, sample.top)
