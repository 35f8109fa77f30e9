"""Qwen3 with a mixture of experts in place of some or all of its MLPs."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from samebit.models.base import GgufTraits, Weights
from samebit.models.config import ExpertCount, ExpertShape, LayerTypesConfig
from samebit.models.layers.attention import NormedAttention
from samebit.models.layers.decoder import Decoder, DecoderLayer, FeedForward
from samebit.models.layers.experts import SparseMLP
from samebit.models.layers.mlp import GatedMLP


class Qwen3MoeConfig(LayerTypesConfig):
    """The `config.json` of a Qwen3 mixture of experts."""

    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"
    aliases: ClassVar = {"num_local_experts": "num_experts"}

    num_key_value_heads: PositiveInt = 4
    attention_bias: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] = ()
    moe_intermediate_size: PositiveInt = 768
    num_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = False

    def slides_by_default(self, index: int) -> bool:
        return True


class Qwen3Moe(Decoder[Qwen3MoeConfig]):
    """The Qwen3 family of mixtures of experts."""

    config_class = Qwen3MoeConfig
    gguf = GgufTraits(
        architecture="qwen3moe",
        stop_tokens=("<|endoftext|>",),
        config_fields={
            "expert_count": "num_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
    )

    def make_layer(
        self, config: Qwen3MoeConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = NormedAttention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.rotary,
            window=config.window(index),
            bias=config.attention_bias,
        )
        mlp: FeedForward
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            mlp = GatedMLP(config, weights, f"{name}.mlp")
        else:
            shape = ExpertShape(
                *(config.num_experts, config.num_experts_per_tok),
                *(config.hidden_size, config.moe_intermediate_size),
            )
            mlp = SparseMLP(weights, f"{name}.mlp", shape, renormalizes=config.norm_topk_prob)
        return DecoderLayer(config, weights, name, attention, mlp)
