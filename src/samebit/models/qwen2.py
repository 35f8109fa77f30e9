"""Qwen2 and 2.5: Llama with biases on queries, keys and values, and a window in chosen layers."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from samebit.models.config import DecoderConfig, LayerOptions, Window


class Qwen2Config(DecoderConfig):
    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"

    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    max_window_layers: NonNegativeInt = 28  # despite its name, the first layer that has a window
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    use_mrope: Literal[False] = False

    def layer(self, index: int) -> LayerOptions:
        return LayerOptions(qkv_bias=True, window=self._window(index))

    def _window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = index >= self.max_window_layers
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if slides and self.use_sliding_window else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is None:
            return self
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        has_window = self.use_sliding_window and self.sliding_window
        if "sliding_attention" in self.layer_types and not has_window:
            raise ValueError("layer_types slides, but use_sliding_window or sliding_window is off")
        return self
