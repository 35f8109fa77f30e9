"""What a model costs to run. /v1/models tells it, so that a benchmark can judge from outside."""

from typing import Self

from pydantic import BaseModel

from samebit.loading.weights import WeightLoader
from samebit.models.decoder import Decoder


class ModelCosts(BaseModel):
    weight_bytes: int  # that one step reads, as they lie in memory
    kv_bytes_per_token: int
    layer_weights: int
    head_weights: int
    attention_channels: int  # of the queries, over all layers

    @classmethod
    def of(cls, decoder: Decoder, weights: WeightLoader, kv_bytes_per_token: int) -> Self:
        layers, head = [linear.weight for linear in weights.linears.values()], decoder.lm_head
        config = decoder.config
        return cls(
            weight_bytes=sum(matrix.size_bytes for matrix in [*layers, head]),
            kv_bytes_per_token=kv_bytes_per_token,
            layer_weights=sum(matrix.outputs * matrix.inputs for matrix in layers),
            head_weights=head.outputs * head.inputs,
            attention_channels=len(decoder.layers) * config.num_attention_heads * config.head_dim,
        )

    @property
    def attention_depth(self) -> float:
        """Where attention takes as long as the weights do, at two thirds of their speed."""
        return self.layer_weights / (2 * self.attention_channels) * 2 / 3

    def flops(self, start: int, end: int, sampled: int = 0) -> int:
        """For the positions from `start` to `end`, each of which sees all those before it."""
        visible = (end * (end + 1) - start * (start + 1)) // 2
        products = (end - start) * self.layer_weights + sampled * self.head_weights
        return 2 * (products + 2 * visible * self.attention_channels)
