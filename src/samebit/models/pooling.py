"""Models that give one vector or one score for a text: an encoder or a decoder, and a head."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from samebit.backends.base import CacheLayer, Ops, Tensor
from samebit.models.base import Model, Weights

PoolingMode: TypeAlias = Literal["cls", "last", "mean", "max"]
SCORE_MODULE = "score"  # a decoder's classifier


class Dense(NamedTuple):
    """A linear layer that follows the pooling."""

    module: str
    outputs: int
    has_bias: bool
    has_tanh: bool


class Pooling(NamedTuple):
    """What a pooling model computes, and how it reads its texts. Fingerprints hash the fields."""

    task: Literal["embed", "score"]
    mode: PoolingMode
    activates: bool  # by default a vector is normalized, or a score goes through a sigmoid
    layers: tuple[Dense, ...] = ()
    # If set, the score is the LM head's logit of the first token, less that of any second.
    label_tokens: tuple[int | str, ...] = ()
    dimensions: int | None = None  # the default length of a vector, if it is cut
    prompts: Mapping[str, str] = {}  # prefixes of a text, by name
    default_prompt: str = ""
    lowercases: bool = False
    adds_generation_prompt: bool = False  # when a template formats a pair


class PoolingModel:
    """A `Model` whose output is the result for a text, in the row that its `mode` reads.

    That is the text's last row for `last`, and otherwise its first.
    """

    lm_head = logit_cap = None

    def __init__(self, body: Model, hidden: int, pooling: Pooling, weights: Weights) -> None:
        self.cache_specs, self._body, self._mode = body.cache_specs, body, pooling.mode
        self._layers = []
        for module, outputs, has_bias, has_tanh in pooling.layers:
            linear = weights.linear(module, outputs, hidden, bias=has_bias, is_gate=True)
            self._layers.append((linear, has_tanh))
            hidden = outputs

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        x = self._body(ops, caches)
        if self._mode == "mean" or self._mode == "max":
            x = ops.pool(self._mode, x)
        for linear, has_tanh in self._layers:
            (x,) = ops.linear(x, linear)
            x = ops.activate("tanh", x) if has_tanh else x
        return x
