"""Mixtral: Mistral with a mixture of experts. Its GGUF files say that they are Llama."""

from pydantic import Field, PositiveInt

from samebit.models.base import Weights
from samebit.models.config import ExpertsConfig, Window
from samebit.models.layers.attention import Attention
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.experts import SparseMLP


class MixtralConfig(ExpertsConfig):
    """The `config.json` of a Mixtral model."""

    architecture = "MixtralForCausalLM"
    model_type = "mixtral"
    default_rope_theta = 1_000_000.0

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: float = Field(1e-5, ge=0)
    sliding_window: Window | None = None


class Mixtral(Decoder[MixtralConfig]):
    """The Mixtral model family."""

    config_class = MixtralConfig

    def make_layer(
        self, config: MixtralConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = Attention(
            config, weights, f"{name}.self_attn", rotary=config.rotary, window=config.sliding_window
        )
        mlp = SparseMLP(weights, f"{name}.mlp", config.expert_shape)
        return DecoderLayer(config, weights, name, attention, mlp)
