"""Puts a model's settings and its checkpoint together."""

from typing import Literal

from samebit.backends.base import Backend
from samebit.errors import ConfigError
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.hub import ModelSource
from samebit.loading.settings import ModelSettings
from samebit.loading.shares import Share
from samebit.loading.weights import WeightLoader
from samebit.models.decoder import Decoder

_ROUNDINGS: dict[str | None, Literal["fp8", "int8"]] = {"fp8": "fp8", "int8": "int8"}


def open_decoder(
    source: ModelSource,
    settings: ModelSettings,
    backend: Backend,
    quantization: str | None = None,
    share: Share | None = None,
) -> tuple[Decoder, WeightLoader]:
    """The decoder is empty until the loader's `read` has returned."""
    layout = settings.fp8_layout
    if quantization == "compressed-tensors" and not (layout and layout.method == quantization):
        raise ConfigError(f"--quantization {quantization} needs a checkpoint of that kind.")
    source.fetch_weights()
    tensors = read_checkpoint(source.folder)
    weights = WeightLoader(
        tensors, backend, layout, quantize=_ROUNDINGS.get(quantization), share=share
    )
    if quantization == "int8" and weights.holds_fp8:
        raise ConfigError("--quantization int8 cannot round a checkpoint that is already FP8.")
    decoder = Decoder(settings.config, weights)
    weights.refuse_leftovers()
    return decoder, weights
