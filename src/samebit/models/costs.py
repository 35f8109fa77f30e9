"""A model's size and work per token. /v1/models reports them, for benchmarks to use."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from samebit.backends.base import AttentionSpec, Backend, KVFormat, Matrix
from samebit.models.base import Model

_ATTENTION_SLOWNESS = 1.5  # time of an attention multiply-add, relative to one with a weight


class ModelCosts(BaseModel):
    """A model's bytes and multiply-adds per token, from which step times are estimated."""

    weight_bytes: int  # bytes in memory of the weights that one token reads
    layer_weights: int
    head_weights: int
    # These two are per position and layer, as a mean over the layers.
    kv_bytes: int
    attention_products: int
    layers_by_window: dict[int, int]  # a layer without a window sees the whole context

    @classmethod
    def of(
        cls,
        model: Model,
        layers: Sequence[tuple[Matrix, float]],
        context_limit: int,
        backend: Backend,
        kv_format: KVFormat,
    ) -> Self:
        """`layers` are the model's linear layers, each with the share of tokens that use it."""
        head = model.lm_head
        specs = [spec for spec in model.cache_specs if isinstance(spec, AttentionSpec)]
        count = max(1, len(specs))
        return cls(
            weight_bytes=(head.size_bytes if head else 0)
            + round(sum(m.size_bytes * share for m, share in layers)),
            layer_weights=round(sum(m.outputs * m.inputs * share for m, share in layers)),
            head_weights=head.outputs * head.inputs if head else 0,
            kv_bytes=sum(backend.kv_slot_bytes(s.kv_shape, kv_format) for s in specs) // count,
            attention_products=sum(2 * s.num_heads * s.head_dim for s in specs) // count,
            layers_by_window=Counter(spec.window or context_limit for spec in specs),
        )

    def seen(self, context: float) -> float:
        """Returns how many positions a token attends to, summed over the layers."""
        return sum(count * min(context, window) for window, count in self.layers_by_window.items())

    def token_time(self, context: float) -> float:
        """Estimates a token's time at this context, relative to a prompt's first token."""
        attention = self.attention_products * self.seen(context)
        return 1 + _ATTENTION_SLOWNESS * attention / self.layer_weights

    def flops(self, start: int, end: int, sampled: int = 0) -> float:
        """Counts the FLOPs for positions `start` to `end`, with logits for `sampled` of them."""
        attention = self.attention_products * sum(map(self.seen, range(start + 1, end + 1)))
        return 2 * ((end - start) * self.layer_weights + sampled * self.head_weights + attention)
