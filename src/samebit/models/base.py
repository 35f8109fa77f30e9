"""The interface between a model family and the engine."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from samebit.backends.base import (
    AttentionSpec,
    CacheLayer,
    CacheSpec,
    Floats,
    Linear,
    Matrix,
    Ops,
    Tensor,
)
from samebit.models.config import DecoderConfig, EncoderConfig, ExpertShape


class Heads(NamedTuple):
    """Marks a matrix's outputs as attention heads, which tensor parallelism must keep whole."""

    kind: Literal["query", "kv"]
    spec: AttentionSpec


class Weights(Protocol):
    """Gives a model its checkpoint's tensors. A missing or misshapen one raises `ModelError`."""

    def matrix(self, name: str, outputs: int, inputs: int, *, is_head: bool = False) -> Matrix:
        """A matrix such as an embedding table. `is_head` says that it is also the LM head."""

    def vector(self, name: str, *shape: int) -> Floats:
        """A tensor that is kept as float32: a small one, or an encoder's table."""

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool,
        heads: Heads | None = None,
        is_gate: bool = False,
    ) -> Linear:
        """A linear layer. LoRA applies to these, and `--quantization` to all but small gates."""

    def router(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A router's matrix, which is never rounded and takes no LoRA."""

    def experts(self, name: str, shape: ExpertShape, *, bias: bool) -> Sequence[Sequence[Linear]]:
        """The gate, up and down projections of all experts. They take no LoRA."""

    def head(self, name: str, outputs: int, inputs: int) -> Matrix:
        """An untied LM head. It may be stored as FP8, but is never rounded to FP8."""

    def tie(self, name: str, original: str) -> None:
        """Allows the tensor `name` to be absent, or to be a copy of `original`."""

    def skip(self, *prefixes: str) -> None:
        """Allows tensors with these prefixes, which the model does not use."""


class GgufTraits(NamedTuple):
    """How llama.cpp's converter stores a family."""

    architecture: str | None = None  # if it is not the `model_type`
    interleaves_rope: bool = False  # it permutes the rows of q_proj and k_proj
    stop_tokens: tuple[str, ...] = ()  # beyond those that end a reply in every family
    config_fields: Mapping[str, str] = {}  # the family's own metadata keys, and the fields they set
    modules: Mapping[str, str] = {}  # its own names of modules, or of whole tensors
    adds_one_to_norms: bool = False


class Model(Protocol):
    """What the runner runs. Its constructor requests tensors, which are filled in later."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    @property
    def lm_head(self) -> Matrix | None:
        """None if the outputs are the results themselves, as in a pooling model."""

    @property
    def logit_cap(self) -> float | None: ...

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        """Returns the final hidden states, given a cache for each of `cache_specs`.

        The back end calls this once to record the ops, so it must not branch on data.
        """


class DecoderFamily(Model, Protocol):
    """A family of models that generate text."""

    config_class: ClassVar[type[DecoderConfig]]
    gguf: ClassVar[GgufTraits | None]

    def __init__(self, config: Any, weights: Weights) -> None: ...


class EncoderFamily(Model, Protocol):
    """A family of models that read a whole text at once."""

    config_class: ClassVar[type[EncoderConfig]]

    def __init__(self, config: Any, weights: Weights) -> None: ...
