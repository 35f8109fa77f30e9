"""Mistral: Llama with a sliding window. Its GGUF files say that they are Llama."""

from typing import Literal

from samebit.models.base import Weights
from samebit.models.config import AlwaysSlidingConfig
from samebit.models.layers.attention import Attention
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.mlp import GatedMLP


class MistralConfig(AlwaysSlidingConfig):
    """The `config.json` of a Mistral model."""

    architecture = "MistralForCausalLM"
    model_type = "mistral"

    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def slides_by_default(self, index: int) -> bool:
        return True


class MinistralConfig(MistralConfig):
    """The same, as transformers saves it when it has `layer_types`."""

    architecture = "MinistralForCausalLM"
    model_type = "ministral"


class Mistral(Decoder[MistralConfig]):
    """The Mistral model family."""

    config_class = MistralConfig

    def make_layer(
        self, config: MistralConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = Attention(
            config, weights, f"{name}.self_attn", rotary=config.rotary, window=config.window(index)
        )
        mlp = GatedMLP(config, weights, f"{name}.mlp")
        return DecoderLayer(config, weights, name, attention, mlp)


class Ministral(Mistral):
    """Mistral, under the name that transformers gives it when only some layers slide."""

    config_class = MinistralConfig
