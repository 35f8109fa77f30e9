"""Self-attention layers."""

from collections.abc import Sequence

from samebit.backends.base import AttentionSpec, CacheLayer, Floats, KeyBias, Ops, Rotary, Tensor
from samebit.models.base import Heads, Weights
from samebit.models.config import DecoderConfig
from samebit.models.layers.norm import RMSNorm


class Attention:
    """Causal grouped-query attention. If `rotary` is None, it has no position embedding."""

    sinks: Floats | None = None  # for each head, a score that has no value

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        name: str,
        *,
        rotary: Rotary | None,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
    ) -> None:
        hidden, head_dim = config.hidden_size, config.head_dim
        spec = AttentionSpec(
            config.num_attention_heads, config.num_key_value_heads, head_dim, window, scale
        )
        q_size, kv_size = spec.num_heads * head_dim, spec.num_kv_heads * head_dim
        q, kv = Heads("query", spec), Heads("kv", spec)
        self.q_proj = weights.linear(f"{name}.q_proj", q_size, hidden, bias=qkv_bias, heads=q)
        self.k_proj = weights.linear(f"{name}.k_proj", kv_size, hidden, bias=qkv_bias, heads=kv)
        self.v_proj = weights.linear(f"{name}.v_proj", kv_size, hidden, bias=qkv_bias, heads=kv)
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, q_size, bias=output_bias)
        self.spec, self.rotary = spec, rotary
        self.key_bias = None
        if self.k_proj.bias is not None:
            unrotated = Rotary((0.0,) * (head_dim // 2))
            self.key_bias = KeyBias(self.k_proj.bias, rotary or unrotated)

    def project(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        """Returns the queries, keys and values, before RoPE."""
        return ops.linear(x, self.q_proj, self.k_proj, self.v_proj)

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        queries, keys, values = self.project(ops, x)
        if self.rotary:
            queries, keys = (ops.rope(x, self.rotary, self.spec.head_dim) for x in (queries, keys))
        attended = ops.attention(queries, keys, values, cache, self.spec, self.key_bias, self.sinks)
        (out,) = ops.linear(attended, self.o_proj)
        return out


class NormedAttention(Attention):
    """Attention with an RMSNorm on each head's query and key."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        name: str,
        *,
        rotary: Rotary,
        window: int | None,
        bias: bool,
        scale: float | None = None,
        norm_class: type[RMSNorm] = RMSNorm,
    ) -> None:
        super().__init__(
            *(config, weights, name),
            rotary=rotary,
            window=window,
            scale=scale,
            qkv_bias=bias,
            output_bias=bias,
        )
        self.q_norm = norm_class(weights, f"{name}.q_norm", config.head_dim, config.rms_norm_eps)
        self.k_norm = norm_class(weights, f"{name}.k_norm", config.head_dim, config.rms_norm_eps)
        self.key_bias = None  # after the norm, the bias is no longer a constant part of the keys

    def project(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        queries, keys, values = super().project(ops, x)
        return self.q_norm(ops, queries), self.k_norm(ops, keys), values
