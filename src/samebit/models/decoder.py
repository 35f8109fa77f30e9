"""The pre-norm transformer decoder that all the families share. Names are the checkpoint's."""

from collections.abc import Sequence
from typing import Protocol

from samebit.backends.base import (
    Floats,
    KeyBias,
    KVLayer,
    KVShape,
    Linear,
    Matrix,
    Ops,
    Tensor,
)
from samebit.models.config import DecoderConfig, LayerOptions


class Weights(Protocol):
    """Hands out a checkpoint's tensors, and refuses any that is missing or of another shape."""

    def matrix(self, name: str, outputs: int, inputs: int, *, is_head: bool = False) -> Matrix:
        """`is_head` is for an embedding table that also makes the logits."""

    def vector(self, name: str, length: int) -> Floats: ...

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> Linear: ...

    def head(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A layer's matrix, which may be stored as FP8 but is never rounded to it."""

    def tie(self, name: str, original: str) -> None:
        """`name` may be absent, or a copy of `original`."""


class Attention:
    def __init__(
        self, config: DecoderConfig, options: LayerOptions, weights: Weights, name: str
    ) -> None:
        hidden, head_dim = config.hidden_size, config.head_dim
        query_width = config.num_attention_heads * head_dim
        kv_width = config.num_key_value_heads * head_dim
        self.q_proj = weights.linear(f"{name}.q_proj", query_width, hidden, bias=options.qkv_bias)
        self.k_proj = weights.linear(f"{name}.k_proj", kv_width, hidden, bias=options.qkv_bias)
        self.v_proj = weights.linear(f"{name}.v_proj", kv_width, hidden, bias=options.qkv_bias)
        self.o_proj = weights.linear(
            f"{name}.o_proj", hidden, query_width, bias=options.output_bias
        )
        if options.qk_norm:
            self.q_norm = weights.vector(f"{name}.q_norm.weight", head_dim)
            self.k_norm = weights.vector(f"{name}.k_norm.weight", head_dim)
        self.key_bias = None
        if self.k_proj.bias is not None and not options.qk_norm:
            self.key_bias = KeyBias(self.k_proj.bias, config.rotary)
        self.options = options
        self.epsilon = config.rms_norm_eps

    def __call__(self, ops: Ops, x: Tensor, rotations: Tensor, cache: KVLayer) -> Tensor:
        queries, keys, values = ops.linear(x, self.q_proj, self.k_proj, self.v_proj)
        if self.options.qk_norm:
            queries = ops.rms_norm(queries, self.q_norm, self.epsilon)
            keys = ops.rms_norm(keys, self.k_norm, self.epsilon)
        queries, keys = ops.rope(queries, rotations), ops.rope(keys, rotations)
        attended = ops.attention(queries, keys, values, cache, self.options.window, self.key_bias)
        (out,) = ops.linear(attended, self.o_proj)
        return out


class Mlp:
    def __init__(
        self, config: DecoderConfig, options: LayerOptions, weights: Weights, name: str
    ) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = weights.linear(f"{name}.gate_proj", inner, hidden, bias=options.mlp_bias)
        self.up_proj = weights.linear(f"{name}.up_proj", inner, hidden, bias=options.mlp_bias)
        self.down_proj = weights.linear(f"{name}.down_proj", hidden, inner, bias=options.mlp_bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gate, up = ops.linear(x, self.gate_proj, self.up_proj)
        (out,) = ops.linear(ops.swiglu(gate, up), self.down_proj)
        return out


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights, index: int) -> None:
        name, options, hidden = f"model.layers.{index}", config.layer(index), config.hidden_size
        self.attention_norm = weights.vector(f"{name}.input_layernorm.weight", hidden)
        self.attention = Attention(config, options, weights, f"{name}.self_attn")
        self.mlp_norm = weights.vector(f"{name}.post_attention_layernorm.weight", hidden)
        self.mlp = Mlp(config, options, weights, f"{name}.mlp")
        self.epsilon = config.rms_norm_eps

    def __call__(self, ops: Ops, x: Tensor, rotations: Tensor, cache: KVLayer) -> Tensor:
        normed = ops.rms_norm(x, self.attention_norm, self.epsilon)
        x = ops.add(x, self.attention(ops, normed, rotations, cache))
        normed = ops.rms_norm(x, self.mlp_norm, self.epsilon)
        return ops.add(x, self.mlp(ops, normed))


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self.config = config
        self.kv_shape = KVShape(config.num_key_value_heads, config.head_dim)

        tied = config.tie_word_embeddings
        self.embed_tokens = weights.matrix("model.embed_tokens.weight", *shape, is_head=tied)
        self.layers = [Layer(config, weights, index) for index in range(config.num_hidden_layers)]
        self.norm = weights.vector("model.norm.weight", config.hidden_size)
        if tied:
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
            self.lm_head = self.embed_tokens
        else:
            self.lm_head = weights.head("lm_head", *shape)

    def __call__(self, ops: Ops, caches: Sequence[KVLayer]) -> Tensor:
        """The final hidden states. The runner applies `lm_head` to the rows that need logits."""
        x = ops.embed(self.embed_tokens)
        rotations = ops.rotations(self.config.rotary)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(ops, x, rotations, cache)
        return ops.rms_norm(x, self.norm, self.config.rms_norm_eps)
