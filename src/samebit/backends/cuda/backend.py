"""The CUDA implementation of `Backend`, on one GPU or under Triton's interpreter."""

import gc
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn
from weakref import WeakSet

import torch
import triton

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
from samebit.backends.cpu import machine
from samebit.backends.cuda import sampling
from samebit.backends.cuda.batch import Batch
from samebit.backends.cuda.graphs import Graphs, capture_lock
from samebit.backends.cuda.interpreter import InterpretedGraphs
from samebit.backends.cuda.kernels import linear
from samebit.backends.cuda.program import Program, lacking, run_collective
from samebit.backends.cuda.tensors import (
    CudaAdapter,
    CudaKVLayer,
    CudaMatrix,
    PinnedPages,
    cuda_matrix,
    slot_bytes,
)
from samebit.errors import EngineDeadError
from samebit.sampling import SamplerOutput
from samebit.step import Chunk, LogitsRequest

_LOGIT_ROWS = 256  # rows of logits that are computed at a time
_WORKING_BYTES = 2**31  # for logits, graphs and NCCL
_LIVE_TENSORS = 8  # the most tensors that a pass holds at once
# Triton's variables that change the machine code, and so may change the bits.
_COMPILER_VARIABLES = (
    *("DISABLE_LLVM_OPT", "DISABLE_MMA_V3", "DISABLE_MMA_V5", "DISABLE_PTXAS_OPT", "PTXAS_OPTIONS"),
    *("TRITON_LIBDEVICE_PATH", "TRITON_OVERRIDE_ARCH"),
    *("TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS_PATH"),
)


class CudaBackend:
    """The `Backend` that runs Triton kernels on one GPU."""

    frees_windows = False

    def __init__(self, device: torch.device, *, eager: bool, step_values: int = 0) -> None:
        """`step_values` is the number of elements in the largest tensor that a step can make."""
        self.torch_device = device
        self._is_real = device.type == "cuda"
        self._eager = eager
        self._reserved_bytes = _WORKING_BYTES + _LIVE_TENSORS * 4 * step_values
        self.description = torch.cuda.get_device_name(device) if self._is_real else "an interpreter"
        # The order of summation depends on both the GPU model and the compiler.
        model = re.sub(r"\W+", "-", self.description.lower().removeprefix("an "))
        self.arithmetic = f"tf32-v0-{model}-triton-{triton.__version__}"
        if given := [(name, os.environ[name]) for name in _COMPILER_VARIABLES if os.getenv(name)]:
            self.arithmetic += f"-{hashlib.sha256(ascii(given).encode()).hexdigest()[:8]}"
        self._allocated = WeakSet[CudaMatrix | CudaKVLayer | CudaForward]()

    def check_health(self) -> None:
        """After an error such as an illegal access, every later CUDA call of the process fails."""
        try:
            with capture_lock:
                torch.get_device_module(self.torch_device).synchronize(self.torch_device)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise EngineDeadError(f"The GPU has failed until a restart: {cause}") from error

    def close(self) -> None:
        with capture_lock, suppress(RuntimeError):  # from a GPU that has failed
            for own in [*self._allocated]:
                own.free()
            torch.cuda.empty_cache()

    def memory(self, sharers: int) -> Memory:
        """Returns the GPU's memory. On a real GPU `sharers` is ignored: it has one process."""
        if not self._is_real:
            return machine.memory(sharers)
        with capture_lock:
            gc.collect()  # for an engine whose start failed
            torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return Memory(total, max(0, free - self._reserved_bytes))

    def matrix(
        self, weight_type: WeightType, outputs: int, inputs: int, group: int | None = None
    ) -> CudaMatrix:
        matrix = CudaMatrix(self.torch_device, weight_type, outputs, inputs, group)
        self._allocated.add(matrix)
        return matrix

    def adapter(self, updates: Sequence[LowRankUpdate]) -> CudaAdapter:
        return CudaAdapter(updates)

    def kv_slot_bytes(self, shape: KVShape, kv_format: KVFormat) -> int:
        return slot_bytes(shape, kv_format)

    def kv_layer(self, shape: KVShape, kv_format: KVFormat, slots: int) -> CudaKVLayer:
        self._allocated.add(layer := CudaKVLayer(self.torch_device, shape, kv_format, slots))
        return layer

    def state_bytes(self, spec: RecurrentSpec) -> NoReturn:
        raise lacking("gated_delta")

    def state_layer(self, spec: RecurrentSpec, slots: int) -> NoReturn:
        raise lacking("gated_delta")

    def page_store(self, page_bytes: int) -> PinnedPages:
        return PinnedPages(page_bytes, pinned=self._is_real)

    def compile(
        self, forward: Callable[[Ops], Tensor], max_rows: int, *, requested_rows_only: bool = False
    ) -> "CudaForward":
        result = forward(program := Program(self.torch_device, max_rows))
        replay = (Graphs() if self._is_real else InterpretedGraphs()).run
        batch = Batch(self.torch_device, program.bounds)
        compiled = CudaForward(program, result, batch, None if self._eager else replay)
        self._allocated.add(compiled)
        return compiled


class CudaForward:
    """A forward pass that is compiled for a GPU, with CUDA graphs for decoding."""

    def __init__(
        self,
        program: Program,
        result: int,
        batch: Batch,
        replay: Callable[..., torch.Tensor] | None,
    ) -> None:
        self._program, self._result, self._batch, self._replay = program, result, batch, replay

    def run(
        self, chunks: Sequence[Chunk], block_size: int, adapters: Mapping[str, CudaAdapter]
    ) -> Sequence[int]:
        batch, program = self._batch, self._program
        shape = batch.load(chunks, block_size, adapters)
        if self._replay and batch.is_decoding(shape):
            shape = shape.padded(program.bounds.rows)
            launch = partial(program.run, batch.view(shape), self._result)
            self._output = self._replay((shape, batch.generation), launch)
        else:
            self._output = program.run(batch.view(shape), self._result)
        batch.adapted = []  # or an idle GPU would keep an unloaded adapter
        return [row for row, flag in enumerate(batch.non_finite[: shape.rows].tolist()) if flag]

    def sample(
        self,
        head: Matrix,
        requests: Sequence[LogitsRequest],
        join: Collective | None = None,
        cap: float | None = None,
    ) -> Sequence[SamplerOutput | None]:
        assert cap is None, "only families that need other ops have a cap"
        samples = []
        for start in range(0, len(requests), _LOGIT_ROWS):
            some = requests[start : start + _LOGIT_ROWS]
            hidden = linear.operand(self._rows([request.row for request in some]))
            logits = linear.total(cuda_matrix(head).times(hidden))
            samples += sampling.sample(run_collective(logits, join) if join else logits, some)
        return samples

    def output(self, rows: Sequence[int]) -> Floats:
        return self._rows(rows).cpu().numpy()  # type: ignore[no-any-return]

    def free(self) -> None:
        vars(self).clear()

    def _rows(self, rows: Sequence[int]) -> torch.Tensor:
        if not all(0 <= row < len(self._output) for row in rows):
            raise ValueError("a row is outside the batch")
        return self._output[torch.tensor(rows, dtype=torch.int64, device=self._output.device)]
