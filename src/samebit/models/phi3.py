"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and RoPE on a part of each head."""

from typing import Any

from pydantic import Field

from samebit.backends.base import AttentionSpec, CacheLayer, Ops, Tensor
from samebit.models.base import GgufTraits, Weights
from samebit.models.config import DecoderConfig, Window
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.rope import GROUP_KEYS


class Phi3Config(DecoderConfig):
    """The `config.json` of a Phi-3 or Phi-4 model."""

    architecture = "Phi3ForCausalLM"
    model_type = "phi3"
    has_partial_rope = True

    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Window | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Early configs call LongRoPE su, or yarn."""
        for spelling in GROUP_KEYS:
            if isinstance(rope := given.get(spelling), dict) and "long_factor" in rope:
                given = given | {spelling: rope | {"rope_type": "longrope"}}
        return given


class FusedAttention:
    """Attention with one matrix for the queries, keys and values."""

    def __init__(self, config: Phi3Config, weights: Weights, name: str) -> None:
        hidden, head_dim = config.hidden_size, config.head_dim
        self.spec = AttentionSpec(
            config.num_attention_heads, config.num_key_value_heads, head_dim, config.sliding_window
        )
        q, kv = self.spec.num_heads * head_dim, self.spec.num_kv_heads * head_dim
        self.qkv_proj = weights.linear(f"{name}.qkv_proj", q + 2 * kv, hidden, bias=False)
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, q, bias=False)
        self.parts = (range(q), range(q, q + kv), range(q + kv, q + 2 * kv))
        self.rotary = config.rotary

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        (fused,) = ops.linear(x, self.qkv_proj)
        queries, keys, values = (ops.columns(fused, own, self.parts[-1].stop) for own in self.parts)
        queries, keys = (ops.rope(own, self.rotary, self.spec.head_dim) for own in (queries, keys))
        (out,) = ops.linear(ops.attention(queries, keys, values, cache, self.spec), self.o_proj)
        return out


class FusedMLP:
    """SwiGLU with one matrix for the gate and the up projection."""

    def __init__(self, config: Phi3Config, weights: Weights, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = weights.linear(f"{name}.gate_up_proj", 2 * inner, hidden, bias=False)
        self.down_proj = weights.linear(f"{name}.down_proj", hidden, inner, bias=False)
        self.parts = (range(inner), range(inner, 2 * inner))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        (fused,) = ops.linear(x, self.gate_up_proj)
        gate, up = (ops.columns(fused, own, self.parts[-1].stop) for own in self.parts)
        (out,) = ops.linear(ops.elementwise("swiglu", gate, up), self.down_proj)
        return out


class Phi3(Decoder[Phi3Config]):
    """The Phi-3 and Phi-4 model family."""

    config_class = Phi3Config
    gguf = GgufTraits(
        stop_tokens=("<|end|>", "<|endoftext|>"),
        modules={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    )

    def make_layer(
        self, config: Phi3Config, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = FusedAttention(config, weights, f"{name}.self_attn")
        return DecoderLayer(
            config, weights, name, attention, FusedMLP(config, weights, f"{name}.mlp")
        )
