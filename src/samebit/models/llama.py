"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from samebit.models.base import GgufTraits, Weights
from samebit.models.config import DecoderConfig, Wrapper
from samebit.models.layers.attention import Attention
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.mlp import GatedMLP


class LlamaConfig(DecoderConfig):
    """The `config.json` of a Llama model."""

    architecture = "LlamaForCausalLM"
    model_type = "llama"
    wrappers = (
        Wrapper("idefics3", "Idefics3ForConditionalGeneration"),
        Wrapper("smolvlm", "SmolVLMForConditionalGeneration"),
    )

    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(Decoder[LlamaConfig]):
    """The Llama model family."""

    config_class = LlamaConfig
    gguf = GgufTraits(interleaves_rope=True)

    def make_layer(
        self, config: LlamaConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = Attention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.rotary,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        mlp = GatedMLP(config, weights, f"{name}.mlp", bias=config.mlp_bias)
        return DecoderLayer(config, weights, name, attention, mlp)
