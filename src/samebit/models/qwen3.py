"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from typing import ClassVar

from pydantic import Field

from samebit.models.base import Weights
from samebit.models.config import GridRopeConfig, Wrapper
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

    config_class: ClassVar[type[Qwen3Config]] = Qwen3Config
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


class Qwen3VlConfig(GridRopeConfig, Qwen3Config):
    """The `text_config` of a dense Qwen3-VL model."""

    architecture = "Qwen3VLTextModel"
    model_type = "qwen3_vl_text"
    wrappers = (Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration"),)
    default_rope_theta = 500_000.0


class Qwen3Vl(Qwen3):
    """The language model of Qwen3-VL, which differs from Qwen3 only in RoPE within images."""

    config_class = Qwen3VlConfig
    gguf = Qwen3.gguf._replace(architecture="qwen3vl")
