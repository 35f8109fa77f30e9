"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from samebit.models.config import DecoderConfig, LayerOptions


class LlamaConfig(DecoderConfig):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> LayerOptions:
        bias = self.attention_bias
        return LayerOptions(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)
