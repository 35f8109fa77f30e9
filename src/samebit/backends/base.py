"""The protocols that a device back end implements: matrices, KV caches, ops and compilation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.backends.integers import FloatType, IntegerFormat
from samebit.sampling import SamplerOutput
from samebit.step import Chunk, LogitsRequest
from samebit.step import KVFormat as KVFormat

WeightType: TypeAlias = FloatType | Literal["fp8", "int8"] | IntegerFormat
# Each value names a function in arithmetic/rowwise.py and a kernel in csrc/kernels/rowwise.h.
Elementwise: TypeAlias = Literal[
    "add", "multiply", "sigmoid_gate", "swiglu", "geglu", "clamped_swiglu"
]
Activation: TypeAlias = Literal["gelu", "gelu_tanh", "tanh"]
Norm: TypeAlias = Literal["rms_norm", "layer_norm"]
LookUp: TypeAlias = Literal["token", "position", "token_type"]
Reduction: TypeAlias = Literal["mean", "max"]
Floats: TypeAlias = NDArray[np.float32]

# Opaque handles, which only the back end that made them can use.
Tensor: TypeAlias = Any  # float32 activations, [rows of the batch, width]
Adapter: TypeAlias = Any  # a loaded LoRA adapter; it supports weak references

SEGMENT = 128  # the size of a group of FP8 weights divides this, or is a multiple of it


class Matrix(Protocol):
    """An [outputs, inputs] weight matrix on a device. Threads may fill different rows at once."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def size_bytes(self) -> int:
        """The memory that it takes. Before `finalize`, this is an upper estimate."""

    def fill(self, first_output: int, rows: NDArray[np.uint8], /) -> None:
        """Copies in the stored bytes of whole rows, starting at row `first_output`."""

    def fill_scales(self, first_output: int, rows: Floats, /) -> None:
        """For FP8: sets the scales of whole rows, one for each group of inputs."""

    def fill_integers(
        self,
        first_output: int,
        codes: NDArray[np.uint8],
        factors: NDArray[np.uint8],
        smalls: NDArray[np.uint8],
        /,
    ) -> None:
        """For an `IntegerFormat`: copies in whole rows, given as `Integers.flat()`."""

    def order_inputs(self, order: NDArray[np.int32], /) -> None:
        """Makes products use x[:, order] in place of x, as for act-order."""

    def fill_quantized(self, first_output: int, rows: Floats, /) -> None:
        """For int4, int8, int16 or per-row FP8: quantizes and stores whole, finite rows."""

    def finalize(self) -> None:
        """Marks the matrix as filled and permanent, so that the back end may repack or move it."""


class CacheLayer(Protocol):
    """One layer's KV cache or recurrent states. A saved block may be restored into any other."""

    def save(self, first_slot: int, out: NDArray[np.uint8], /) -> None: ...

    def restore(self, first_slot: int, saved: NDArray[np.uint8], /) -> None: ...

    def discard(self, begin: int, end: int, /) -> None:
        """Releases what memory it can of slots [begin, end), without changing other slots."""


class PageStore(Protocol):
    """Storage for KV pages that are swapped out. Any method may raise `OSError`."""

    def buffer(self, page: int) -> NDArray[np.uint8]:
        """Returns a writable buffer for `page`. Fill it, then call `keep(page)` to store it."""

    def keep(self, page: int) -> None: ...

    def read(self, page: int) -> NDArray[np.uint8]: ...

    def clear(self) -> None:
        """Drops all pages and releases their storage."""


class Memory(NamedTuple):
    """A device's total and available memory."""

    total_bytes: int
    available_bytes: int


class Linear(NamedTuple):
    """A linear layer's weight matrix and optional bias."""

    weight: Matrix
    bias: Floats | None = None


class Rotary(NamedTuple):
    """RoPE's frequencies, in turns per position for each channel pair, and its cos/sin scale."""

    turns: tuple[float, ...]
    magnitude: float = 1.0
    axes: tuple[int, ...] = ()  # in an image, each pair turns with the time (0), row or column
    first: int = 0  # the first channel of a head that it rotates


class KeyBias(NamedTuple):
    """The key projection's bias and the RoPE applied after it, so an FP8 cache can omit it."""

    values: Floats
    rotary: Rotary


class LowRankUpdate(NamedTuple):
    """The LoRA matrices and scale for one base matrix, on a device.

    Rows that use the adapter get x base^T + scale * (x a^T) b^T.
    """

    base: Matrix
    a: Matrix
    b: Matrix
    scale: float


class KVShape(NamedTuple):
    """The number and size of one layer's KV heads."""

    heads: int
    head_dim: int


class AttentionSpec(NamedTuple):
    """One attention layer's heads and sliding window, which determine its KV cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    is_two_way: bool = False  # within the images that ask for it

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.num_kv_heads, self.head_dim)


class RecurrentSpec(NamedTuple):
    """One gated delta layer's heads, which determine its state."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the width of its convolution


CacheSpec: TypeAlias = AttentionSpec | RecurrentSpec


class DeltaRule(NamedTuple):
    """The weights of a gated delta layer that are not matrices."""

    spec: RecurrentSpec
    filters: Floats  # [taps, channels]
    # A head's memory decays by exp(-rate * softplus(step + step_bias)) at each position.
    rates: Floats
    step_biases: Floats
    heads: range | None = None  # the value heads to compute, if not all


class Routing(NamedTuple):
    """How a router's logits become experts and their weights."""

    chosen: int
    renormalizes: bool = True  # the softmax is over the chosen experts, and not over all
    scales: Floats | None = None  # a factor on each expert's weight


class Collective(NamedTuple):
    """A tensor-parallel collective, such as an all-gather, that a forward pass calls back into."""

    width: int  # of the output rows
    function: Callable[[Any, Any], None]  # fills its second array from its first


class Ops(Protocol):
    """The ops that a model's forward pass calls. `samebit.arithmetic` defines their CPU results."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        """Looks up the batch's tokens and scales them, or uses prompt embeddings as given."""

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        """Returns one output per layer. Layers with the same input are faster in one call."""

    def norm(
        self, kind: Norm, x: Tensor, weight: Floats, epsilon: float, bias: Floats | None = None
    ) -> Tensor:
        """Normalizes each run of len(weight) channels: the whole row, or each head."""

    def activate(self, kind: Activation, x: Tensor) -> Tensor: ...

    def elementwise(self, kind: Elementwise, a: Tensor, b: Tensor) -> Tensor:
        """An `a` of one channel stands for that value in every channel."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def columns(self, x: Tensor, taken: range, period: int) -> Tensor:
        """Takes the same channels out of each run of `period` channels."""

    def rope(self, x: Tensor, rotary: Rotary, head_dim: int) -> Tensor:
        """Rotates as many of each head's channels as `rotary` has, by its row's position."""

    def attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cache: CacheLayer,
        spec: AttentionSpec,
        key_bias: KeyBias | None = None,
        sinks: Floats | None = None,
    ) -> Tensor:
        """Writes the keys and values to the cache, then attends to what the cache holds.

        Without keys and values, it shares the cache of an earlier layer. An FP8 cache stores the
        keys without `key_bias`, because a large bias would use up all of FP8's precision.
        """

    def gated_delta(
        self, mixed: Tensor, steps: Tensor, strengths: Tensor, state: CacheLayer, rule: DeltaRule
    ) -> Tensor:
        """Convolves `mixed` (the queries, keys and values), and runs the recurrence over it."""

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        """Chooses each row's experts. Only the next two ops can read the result."""

    def expert_linear(
        self, x: Tensor, routes: Tensor, *layers: Sequence[Linear]
    ) -> Sequence[Tensor]:
        """Like `linear`, with one `Linear` for each expert, of which only the chosen are read.

        A row of an output has the result of each of its experts in turn, and so may a row of `x`.
        """

    def combine(self, x: Tensor, routes: Tensor) -> Tensor:
        """Adds up the results of each row's experts, times their weights."""

    # The next three are for encoders, each of whose chunks is a whole text.

    def look_up(self, table: Floats, by: LookUp, padding_id: int | None = None) -> Tensor:
        """Reads a row of `table` for each row of the batch.

        With a `padding_id`, positions count as in RoBERTa: from the next number on, and past that
        token, which gets its own id.
        """

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        head_dim: int,
        distance_bias: Floats | None = None,
    ) -> Tensor:
        """Attends to the whole chunk. `samebit.arithmetic` describes `distance_bias`."""

    def pool(self, kind: Reduction, x: Tensor) -> Tensor:
        """Reduces each chunk's rows into its first row. The other rows are undefined."""

    def collective(self, x: Tensor, collective: Collective) -> Tensor: ...

    def image_features(self, x: Tensor, part: int, parts: int) -> Tensor:
        """Applies a part of the chunks' features. Part 0 replaces rows, and the others add."""


class VisionOps(Ops, Protocol):
    """The ops of a vision encoder, which runs only on a CPU."""

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor: ...

    def pause(self, x: Tensor) -> None:
        """Ends a stage, whose output is `x`."""


class Forward(Protocol):
    """A compiled forward pass. It holds the output of its last run."""

    def run(
        self, chunks: Sequence[Chunk], block_size: int, adapters: Mapping[str, Adapter]
    ) -> Sequence[int]:
        """Runs the batch. Returns the rows whose keys or values were not finite."""

    def sample(
        self,
        head: Matrix,
        requests: Sequence[LogitsRequest],
        join: Collective | None = None,
        cap: float | None = None,
    ) -> Sequence[SamplerOutput | None]:
        """Computes logits with `head`, then samples or scores a token for each request.

        Rows are numbered across the whole batch. A row whose logits are not finite gives None. If
        `head` is one rank's shard, `join` gathers the full logits. With a `cap`, a logit becomes
        cap * tanh(logit / cap).
        """

    def output(self, rows: Sequence[int]) -> Floats:
        """Returns a copy of these rows of the output."""


class MatrixMaker(Protocol):
    """The part of a `Backend` that allocates weight matrices."""

    def matrix(
        self, weight_type: WeightType, outputs: int, inputs: int, group: int | None = None
    ) -> Matrix:
        """Allocates a matrix. In FP8, `group` inputs share a scale, by default a whole row."""


class Backend(MatrixMaker, Protocol):
    """A device that holds weights and KV caches, and compiles forward passes."""

    @property
    def arithmetic(self) -> str:
        """The name of the arithmetic, for `system_fingerprint`."""

    @property
    def description(self) -> str:
        """Describes the device and its kernels, for the start-up log."""

    @property
    def torch_device(self) -> Any:
        """The device of the tensors that a `Collective` receives, or None for NumPy arrays."""

    @property
    def frees_windows(self) -> bool:
        """Whether windowed layers read a chunk's `window`, and so need no earlier blocks."""

    def memory(self, sharers: int) -> Memory:
        """Returns the memory for weights and KV cache, if `sharers` processes share it."""

    def check_health(self) -> None:
        """After a step has failed, raises `EngineDeadError` if all later ones would fail too."""

    def close(self) -> None:
        """Frees the device's memory, even if its matrices and caches are still referred to."""

    def page_store(self, page_bytes: int) -> PageStore: ...

    def adapter(self, updates: Sequence[LowRankUpdate]) -> Adapter: ...

    def kv_slot_bytes(self, shape: KVShape, kv_format: KVFormat) -> int:
        """Returns the bytes that one token takes in one layer's KV cache."""

    def kv_layer(self, shape: KVShape, kv_format: KVFormat, slots: int) -> CacheLayer: ...

    def state_bytes(self, spec: RecurrentSpec) -> int:
        """Returns the bytes of one sequence's state in one recurrent layer."""

    def state_layer(self, spec: RecurrentSpec, slots: int) -> CacheLayer: ...

    def compile(
        self, forward: Callable[[Ops], Tensor], max_rows: int, *, requested_rows_only: bool = False
    ) -> Forward:
        """Compiles `forward`, which may be called only once and so must not depend on the batch.

        With `requested_rows_only`, only the rows named in the chunks' `logits_requests` have an
        output, and `forward` must contain an op in which one row sees another.
        """
