"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from pydantic import Field

from samebit.models.config import LayerOptions
from samebit.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    head_dim: int = Field(128, gt=0, le=1024, multiple_of=2)
    attention_bias: bool = False

    def layer(self, index: int) -> LayerOptions:
        bias = self.attention_bias
        return LayerOptions(
            qkv_bias=bias, output_bias=bias, qk_norm=True, window=self._window(index)
        )
