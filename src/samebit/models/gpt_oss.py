"""gpt-oss: a mixture of experts with biases, attention sinks, and a window in every other layer."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from samebit.models.base import GgufTraits, Weights
from samebit.models.config import AlwaysSlidingConfig, ExpertCount, ExpertsConfig, Window
from samebit.models.layers.attention import Attention
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.experts import SparseMLP

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(AlwaysSlidingConfig, ExpertsConfig):
    """The `config.json` of a gpt-oss model."""

    architecture = "GptOssForCausalLM"
    model_type = "gpt_oss"
    default_rope_theta = 150_000.0

    num_key_value_heads: PositiveInt = 8
    head_dim: int = Field(64, gt=0, le=1024, multiple_of=2)
    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Window | None = 128
    attention_bias: bool = True
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 4
    # These two are part of the op clamped_swiglu.
    swiglu_alpha: Annotated[float, Field(ge=1.702, le=1.702)] = 1.702
    swiglu_limit: Annotated[float, Field(ge=7, le=7)] = 7.0

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        has_rope = given.get("rope_parameters") or given.get("rope_scaling")
        return super().respelled(given if has_rope else given | {"rope_parameters": dict(_YARN)})

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0


class GptOss(Decoder[GptOssConfig]):
    """The gpt-oss model family."""

    config_class = GptOssConfig
    gguf = GgufTraits(
        architecture="gpt-oss",
        stop_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
        config_fields={
            "expert_count": "num_local_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "intermediate_size",
        },
        modules={
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
        },
    )

    def make_layer(
        self, config: GptOssConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = Attention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.rotary,
            window=config.window(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        attention.sinks = weights.vector(f"{name}.self_attn.sinks", config.num_attention_heads)
        shape = config.expert_shape._replace(is_interleaved=True)
        mlp = SparseMLP(weights, f"{name}.mlp", shape, activation="clamped_swiglu", bias=True)
        return DecoderLayer(config, weights, name, attention, mlp)
