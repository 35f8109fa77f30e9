"""Builds a model from its config and its checkpoint."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from samebit.backends.base import Backend
from samebit.errors import ConfigError
from samebit.loading.checkpoint import StoredTensor, read_checkpoint
from samebit.loading.formats.base import WEIGHT_TYPES
from samebit.loading.formats.online_quantization import OnlineQuantization
from samebit.loading.gguf.source import GgufSource
from samebit.loading.model_config import ModelSettings
from samebit.loading.names import DRAFT_HEAD, text_tensors
from samebit.loading.pooling_tensors import module_tensors, pooling_tensors
from samebit.loading.quantization import check_kind
from samebit.loading.sharding import ShardPlan
from samebit.loading.sources import Source
from samebit.loading.weights import WeightLoader
from samebit.models.base import Model
from samebit.models.config import DecoderConfig, ModelConfig
from samebit.models.families import ENCODERS, FAMILIES
from samebit.models.layers.decoder import Decoder
from samebit.models.pooling import Pooling, PoolingModel

_ONLINE: dict[str | None, OnlineQuantization] = {
    name: name for name in get_args(OnlineQuantization)
}


class OpenModel(NamedTuple):
    """A model whose weights are empty until `weights.read` has run."""

    model: Model
    weights: WeightLoader
    draft_tensors: Mapping[str, StoredTensor]  # of its multi-token head, which no answer depends on


def open_model(
    source: Source,
    settings: ModelSettings,
    backend: Backend,
    quantization: str | None = None,
    shard_plan: ShardPlan | None = None,
) -> OpenModel:
    """Builds the model, and checks the tensors' names and shapes."""
    config, layout, pooling = settings.config, settings.layout, settings.pooling
    check_kind(quantization, layout, has_mxfp4=settings.config.model_type == "gpt_oss")
    if isinstance(source, GgufSource):
        assert isinstance(config, DecoderConfig)
        tensors = source.read_tensors(config)
    elif quantization == "gguf":
        raise ConfigError("--quantization gguf needs a GGUF file, or a repository and a tag.")
    else:
        source.fetch_weights()
        stored = read_checkpoint(source.folder).values()
        tensors = text_tensors(stored, is_wrapped=bool(config.wrappers))
        tensors |= module_tensors(source, pooling) if pooling else {}
    drafting = {name: tensors.pop(name) for name in [*tensors] if name.startswith(DRAFT_HEAD)}
    if pooling:
        tensors = pooling_tensors(tensors, config, pooling)
    weights = WeightLoader(
        tensors, backend, layout, quantize=_ONLINE.get(quantization), shard_plan=shard_plan
    )
    narrow = {
        t.dtype for name, t in tensors.items() if not name.endswith("_ids")
    } - WEIGHT_TYPES.keys()
    if quantization in _ONLINE and narrow and not (quantization == "fp8" and weights.holds_fp8):
        kind = "FP8" if weights.holds_fp8 else "quantized"
        raise ConfigError(
            f"--quantization {quantization} cannot round a checkpoint that is already {kind}."
        )
    model = (
        _pooling_model(config, pooling, weights)
        if pooling
        else FAMILIES[config.model_type](config, weights)
    )
    if isinstance(model, Decoder):
        model.image_parts = settings.image_parts
    weights.refuse_unused_tensors()
    return OpenModel(model, weights, drafting)


def _pooling_model(config: ModelConfig, pooling: Pooling, weights: WeightLoader) -> Model:
    body: Model
    if isinstance(config, DecoderConfig):  # tied, so that it asks for no LM head
        tied = config.model_copy(update={"tie_word_embeddings": True})
        body = FAMILIES[config.model_type](tied, weights)
    else:
        body = ENCODERS[config.model_type](config, weights)
    return PoolingModel(body, config.hidden_size, pooling, weights)
