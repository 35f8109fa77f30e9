"""Builds a model from its config and its checkpoint."""

from typing import get_args

from samebit.backends.base import Backend
from samebit.errors import ConfigError
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.formats.base import WEIGHT_TYPES
from samebit.loading.formats.online_quantization import OnlineQuantization
from samebit.loading.gguf.source import GgufSource
from samebit.loading.model_config import ModelSettings
from samebit.loading.names import text_tensors
from samebit.loading.quantization import check_kind
from samebit.loading.sharding import ShardPlan
from samebit.loading.sources import Source
from samebit.loading.weights import WeightLoader
from samebit.models.base import Model
from samebit.models.families import FAMILIES

_ONLINE: dict[str | None, OnlineQuantization] = {
    name: name for name in get_args(OnlineQuantization)
}


def open_model(
    source: Source,
    settings: ModelSettings,
    backend: Backend,
    quantization: str | None = None,
    shard_plan: ShardPlan | None = None,
) -> tuple[Model, WeightLoader]:
    """Builds the model, and checks the tensors' names and shapes.

    The weights are empty until the returned loader's `read` has run.
    """
    layout = settings.layout
    check_kind(quantization, layout, has_mxfp4=settings.config.model_type == "gpt_oss")
    if isinstance(source, GgufSource):
        tensors = source.read_tensors(settings.config)
    elif quantization == "gguf":
        raise ConfigError("--quantization gguf needs a GGUF file, or a repository and a tag.")
    else:
        source.fetch_weights()
        stored = read_checkpoint(source.folder).values()
        tensors = text_tensors(stored, is_wrapped=settings.config.wrapper is not None)
    weights = WeightLoader(
        tensors, backend, layout, quantize=_ONLINE.get(quantization), shard_plan=shard_plan
    )
    narrow = {tensor.dtype for tensor in tensors.values()} - WEIGHT_TYPES.keys()
    if quantization in _ONLINE and narrow and not (quantization == "fp8" and weights.holds_fp8):
        kind = "FP8" if weights.holds_fp8 else "quantized"
        raise ConfigError(
            f"--quantization {quantization} cannot round a checkpoint that is already {kind}."
        )
    model = FAMILIES[settings.config.model_type](settings.config, weights)
    weights.refuse_unused_tensors()
    return model, weights
