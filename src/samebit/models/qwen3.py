"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from pydantic import Field

from samebit.models.base import Weights
from samebit.models.layers.attention import NormedAttention
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.mlp import GatedMLP
from samebit.models.qwen2 import Qwen2, Qwen2Config


class Qwen3Config(Qwen2Config):
    """The `config.json` of a Qwen3 model."""

    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    head_dim: int = Field(128, gt=0, le=1024, multiple_of=2)
    attention_bias: bool = False


class Qwen3(Decoder[Qwen3Config]):
    """The Qwen3 model family."""

    config_class = Qwen3Config
    gguf = Qwen2.gguf

    def make_layer(
        self, config: Qwen3Config, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = NormedAttention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.rotary,
            window=config.window(index),
            bias=config.attention_bias,
        )
        mlp = GatedMLP(config, weights, f"{name}.mlp")
        return DecoderLayer(config, weights, name, attention, mlp)
