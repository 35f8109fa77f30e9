"""The layers of BERT and its relatives, which attend both ways and normalize after each block."""

from typing import NamedTuple

from samebit.backends.base import Floats, Ops, Tensor
from samebit.models.base import Weights
from samebit.models.config import EncoderConfig
from samebit.models.layers.norm import LayerNorm


class AttentionNames(NamedTuple):
    """A family's names for the modules below a layer's `attention`."""

    query: str
    key: str
    value: str
    output: str
    norm: str


class EncoderLayer:
    """A post-norm residual block: two-way attention, and then an MLP with GELU."""

    def __init__(
        self, config: EncoderConfig, weights: Weights, name: str, names: AttentionNames
    ) -> None:
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        *self.qkv, self.output = (
            weights.linear(f"{name}.attention.{own}", hidden, hidden, bias=True)
            for own in names[:4]
        )
        self.attention_norm = LayerNorm(weights, f"{name}.attention.{names.norm}", hidden, epsilon)
        self.up = weights.linear(f"{name}.intermediate.dense", inner, hidden, bias=True)
        self.down = weights.linear(f"{name}.output.dense", hidden, inner, bias=True)
        self.mlp_norm = LayerNorm(weights, f"{name}.output.LayerNorm", hidden, epsilon)
        self.head_dim = hidden // config.num_attention_heads

    def __call__(self, ops: Ops, x: Tensor, distance_bias: Floats | None = None) -> Tensor:
        queries, keys, values = ops.linear(x, *self.qkv)
        attended = ops.encoder_attention(queries, keys, values, self.head_dim, distance_bias)
        x = self.attention_norm(ops, ops.elementwise("add", x, *ops.linear(attended, self.output)))
        inner = ops.activate("gelu", *ops.linear(x, self.up))
        return self.mlp_norm(ops, ops.elementwise("add", x, *ops.linear(inner, self.down)))


class Encoder:
    """An encoder's token and position tables, and its stack of layers. It keeps no cache."""

    cache_specs = ()
    lm_head = logit_cap = None
    attention_names: AttentionNames

    def __init__(self, config: EncoderConfig, weights: Weights) -> None:
        self.config, hidden = config, config.hidden_size
        self.tokens, self.positions = (
            weights.vector(f"embeddings.{name}_embeddings.weight", rows, hidden)
            for name, rows in (
                ("word", config.vocab_size),
                ("position", config.max_position_embeddings),
            )
        )
        self.norm = LayerNorm(weights, "embeddings.LayerNorm", hidden, config.layer_norm_eps)
        self.layers = [
            EncoderLayer(config, weights, f"encoder.layer.{index}", self.attention_names)
            for index in range(config.num_hidden_layers)
        ]
        # Buffers that older versions of transformers saved, and the heads of pretraining.
        weights.skip("embeddings.position_ids", "embeddings.token_type_ids")
        weights.skip("pooler.", "cls.", "lm_head.")

    def embed(self, ops: Ops) -> Tensor:
        return ops.look_up(self.tokens, "token")

    def distance_bias(self) -> Floats | None:
        return None

    def __call__(self, ops: Ops, caches: object) -> Tensor:
        positions = ops.look_up(self.positions, "position", self.config.padding_id)
        x, bias = (
            self.norm(ops, ops.elementwise("add", self.embed(ops), positions)),
            self.distance_bias(),
        )
        for layer in self.layers:
            x = layer(ops, x, bias)
        return x
