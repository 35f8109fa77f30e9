"""Qwen3.5 and its successors: recurrent layers, with gated attention in every fourth."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from samebit.backends.base import AttentionSpec, CacheLayer, Ops, RecurrentSpec, Tensor
from samebit.models.base import GgufTraits, Heads, Weights
from samebit.models.config import ExpertCount, ExpertShape, GridRopeConfig, Wrapper
from samebit.models.layers.decoder import Decoder, DecoderLayer, FeedForward, Mixer
from samebit.models.layers.experts import SparseMLP
from samebit.models.layers.gated_delta import GatedDeltaNet
from samebit.models.layers.mlp import GatedMLP
from samebit.models.layers.norm import ZeroCenteredRMSNorm

_GGUF = GgufTraits(
    architecture="qwen35",
    stop_tokens=("<|endoftext|>",),
    adds_one_to_norms=True,
    config_fields={
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
    },
    modules={
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_beta_alpha": "linear_attn.in_proj_b_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    },
)


class Qwen35Config(GridRopeConfig):
    """The `config.json` of a dense Qwen3.5 model, or its `text_config`."""

    architecture = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    wrappers = (Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration"),)
    has_partial_rope = True

    num_key_value_heads: PositiveInt = 4
    head_dim: int = Field(256, gt=0, le=1024, multiple_of=2)
    attention_bias: bool = False
    mrope_section: tuple[int, int, int] = Field((11, 11, 10), exclude=True)
    attn_output_gate: Literal[True] = True
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, gt=0, le=8)
    linear_key_head_dim: int = Field(128, gt=0, le=256)
    linear_value_head_dim: int = Field(128, gt=0, le=256)
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().respelled({"partial_rotary_factor": 0.25} | given)

    @property
    def recurrent_spec(self) -> RecurrentSpec:
        return RecurrentSpec(
            *(self.linear_num_key_heads, self.linear_num_value_heads),
            *(self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim),
        )

    @property
    def max_ranks(self) -> int:
        return min(super().max_ranks, self.linear_num_value_heads)

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval != 0
        return self.layer_types[index] == "linear_attention"

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self


class Qwen35MoeConfig(Qwen35Config):
    """The same for a mixture of experts."""

    architecture = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"
    wrappers = (Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),)

    num_key_value_heads: PositiveInt = 2
    intermediate_size: PositiveInt = Field(5632, exclude=True)  # no layer has this size
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: Literal[True] = True


class GatedAttention:
    """Attention whose query projection also gives each head a gate for its output."""

    def __init__(self, config: Qwen35Config, weights: Weights, name: str) -> None:
        hidden, size, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.spec = spec = AttentionSpec(
            config.num_attention_heads, config.num_key_value_heads, size
        )
        q_size, kv_size, kv = spec.num_heads * size, spec.num_kv_heads * size, Heads("kv", spec)
        q = Heads("query", spec._replace(head_dim=2 * size))
        self.q_proj = weights.linear(f"{name}.q_proj", 2 * q_size, hidden, bias=bias, heads=q)
        self.k_proj = weights.linear(f"{name}.k_proj", kv_size, hidden, bias=bias, heads=kv)
        self.v_proj = weights.linear(f"{name}.v_proj", kv_size, hidden, bias=bias, heads=kv)
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, q_size, bias=bias)
        self.q_norm = ZeroCenteredRMSNorm(weights, f"{name}.q_norm", size, config.rms_norm_eps)
        self.k_norm = ZeroCenteredRMSNorm(weights, f"{name}.k_norm", size, config.rms_norm_eps)
        self.rotary = config.rotary

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        size = self.spec.head_dim
        both, keys, values = ops.linear(x, self.q_proj, self.k_proj, self.v_proj)
        queries, gate = (ops.columns(both, range(at, at + size), 2 * size) for at in (0, size))
        queries = ops.rope(self.q_norm(ops, queries), self.rotary, size)
        keys = ops.rope(self.k_norm(ops, keys), self.rotary, size)
        attended = ops.attention(queries, keys, values, cache, self.spec)
        (out,) = ops.linear(ops.elementwise("sigmoid_gate", gate, attended), self.o_proj)
        return out


class SharedExpertMLP:
    """A mixture of experts, plus one gated expert that every token uses."""

    def __init__(self, config: Qwen35MoeConfig, weights: Weights, name: str) -> None:
        hidden, shared = config.hidden_size, config.shared_expert_intermediate_size
        shape = ExpertShape(
            config.num_experts, config.num_experts_per_tok, hidden, config.moe_intermediate_size
        )
        self.routed = SparseMLP(weights, name, shape)
        self.shared = GatedMLP(config, weights, f"{name}.shared_expert", inner=shared)
        self.gate = weights.linear(
            f"{name}.shared_expert_gate", 1, hidden, bias=False, is_gate=True
        )

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        (gate,) = ops.linear(x, self.gate)
        shared = ops.elementwise("sigmoid_gate", gate, self.shared(ops, x))
        return ops.elementwise("add", self.routed(ops, x), shared)


class Qwen35(Decoder[Qwen35Config]):
    """The dense Qwen3.5 model family."""

    config_class = Qwen35Config
    gguf = _GGUF
    norm_class = ZeroCenteredRMSNorm

    def make_layer(
        self, config: Qwen35Config, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        return self._layer(weights, name, is_recurrent=config.is_recurrent(index))

    def draft_layer(self, weights: Weights, name: str) -> DecoderLayer:
        return self._layer(weights, name, is_recurrent=False)

    def _layer(self, weights: Weights, name: str, *, is_recurrent: bool) -> DecoderLayer:
        mixer: Mixer
        mlp: FeedForward
        config = self.config
        if is_recurrent:
            mixer = GatedDeltaNet(
                *(weights, f"{name}.linear_attn", config.recurrent_spec),
                *(config.hidden_size, config.rms_norm_eps),
            )
        else:
            mixer = GatedAttention(config, weights, f"{name}.self_attn")
        if isinstance(config, Qwen35MoeConfig):
            mlp = SharedExpertMLP(config, weights, f"{name}.mlp")
        else:
            mlp = GatedMLP(config, weights, f"{name}.mlp")
        return DecoderLayer(config, weights, name, mixer, mlp, self.norm_class)


class Qwen35Moe(Qwen35):
    """The Qwen3.5 family of mixtures of experts."""

    config_class = Qwen35MoeConfig
    gguf = _GGUF._replace(
        architecture="qwen35moe",
        config_fields={
            **_GGUF.config_fields,
            "expert_count": "num_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
    )
