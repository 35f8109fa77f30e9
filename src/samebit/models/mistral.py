"""Mistral: Llama with a sliding window in every layer."""

from pydantic import PositiveInt

from samebit.models.config import DecoderConfig, LayerOptions


class MistralConfig(DecoderConfig):
    architecture = "MistralForCausalLM"
    model_type = "mistral"

    sliding_window: PositiveInt | None = 4096

    def layer(self, index: int) -> LayerOptions:
        return LayerOptions(window=self.sliding_window)
