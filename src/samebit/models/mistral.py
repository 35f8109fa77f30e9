"""Mistral: Llama with a sliding window in every layer."""

from typing import Literal

from samebit.models.config import DecoderConfig, LayerOptions, Window


class MistralConfig(DecoderConfig):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    sliding_window: Window | None = 4096
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def layer(self, index: int) -> LayerOptions:
        return LayerOptions(window=self.sliding_window)
