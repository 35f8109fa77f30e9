"""Decides whether a checkpoint generates, embeds or scores, and how it pools."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt

from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.model_config import ModelSettings, validated
from samebit.loading.sentence_transformers import Modules
from samebit.models.config import EncoderConfig, ModelConfig
from samebit.models.pooling import SCORE_MODULE, Dense, Pooling, PoolingMode

# "pooling" is whichever of embed and score suits the checkpoint.
Task: TypeAlias = Literal["auto", "generate", "pooling", "embed", "score"]

_CLASSIFIER = "ForSequenceClassification"
_HEADS = ("Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)
_ACTIVATES = {"Sigmoid": True, "Identity": False}
_MODES: dict[str, PoolingMode] = {"CLS": "cls", "LAST": "last", "MEAN": "mean", "MAX": "max"}


class PoolerConfig(BaseModel):
    """vLLM's `--pooler-config`, which overrides what the checkpoint declares."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = Field(
        None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    dimensions: PositiveInt | None = None
    task: Literal["embed", "classify", "score"] | None = None
    enable_chunked_processing: Literal[False] = False


class PoolingOptions(NamedTuple):
    """What the flags say about a model's task."""

    task: Task = "generate"
    pooler: PoolerConfig = PoolerConfig()


class Head(BaseModel):
    """The keys of config.json that describe a model's head and not its layers."""

    architectures: list[str] | None = None
    id2label: dict[Any, Any] | None = None
    num_labels: PositiveInt | None = None
    classifier_from_token: list[str] | None = Field(None, min_length=2, max_length=2)  # no, yes
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None
    # Any vector can be cut, and `classifier_from_token` says the rest.
    is_matryoshka: Any = None
    matryoshka_dimensions: Any = None
    is_original_qwen3_reranker: Any = None
    method: Literal["from_2_way_softmax"] | None = None

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith(_CLASSIFIER) for name in self.architectures or ())


def pooling_task(
    head: Head, modules: Modules, asked: Task, *, is_encoder: bool
) -> Literal["embed", "score"] | None:
    """Returns None for a model that generates."""
    if asked == "generate":
        if is_encoder or head.is_classifier:
            raise ModelError(f"{brief(head.architectures)} cannot generate text.")
        return None
    scores = head.is_classifier or head.classifier_from_token or modules.label_tokens
    if asked == "embed" and scores:
        raise ConfigError("This model is a reranker, so it cannot be converted to embed.")
    if scores or asked == "score":
        return "score"
    return "embed" if asked != "auto" or is_encoder or modules.modes else None


def without_head(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the head's keys, and an architecture that is a standard head on its `model_type`."""
    kept = {key: value for key, value in config.items() if key not in Head.model_fields}
    names = config.get("architectures")
    stem = "".join(filter(str.isalnum, str(config.get("model_type")).removesuffix("_text")))
    standard = [[(stem + head).lower()] for head in _HEADS]
    is_standard = (
        isinstance(names, list) and [str(n).lower().replace("_", "") for n in names] in standard
    )
    return kept if is_standard else kept | {"architectures": names}


def with_pooling(
    settings: ModelSettings,
    task: Literal["embed", "score"],
    head: Head,
    modules: Modules,
    pooler: PoolerConfig,
) -> ModelSettings:
    config = settings.config
    pooling = (_embedding if task == "embed" else _scoring)(config, head, modules)._replace(
        prompts=modules.prompts,
        default_prompt=modules.default_prompt,
        lowercases=modules.lowercases,
        adds_generation_prompt=modules.adds_generation_prompt,
    )
    if pooler.pooling_type:
        pooling = pooling._replace(mode=_MODES[pooler.pooling_type])
    elif modules.modes:
        pooling = pooling._replace(mode=modules.mode())
    elif task == "embed" and isinstance(config, EncoderConfig):
        raise ModelError(
            "This checkpoint has no modules.json to say how it pools. Choose CLS or MEAN, as in "
            """--pooler-config '{"pooling_type": "MEAN"}'."""
        )
    if pooler.use_activation is not None:
        pooling = pooling._replace(activates=pooler.use_activation)
    pooling = pooling._replace(dimensions=pooler.dimensions or modules.dimensions)
    _check(pooling, config, modules)
    return settings._replace(pooling=pooling, default_length=modules.max_length)


def vector_size(pooling: Pooling, hidden_size: int) -> int:
    return pooling.layers[-1].outputs if pooling.layers else hidden_size


def read_head(config: Mapping[str, Any]) -> Head:
    return validated(Head, config, "config.json")


def _embedding(config: ModelConfig, head: Head, modules: Modules) -> Pooling:
    return Pooling("embed", "last", modules.normalizes or not modules.modes, modules.layers)


def _scoring(config: ModelConfig, head: Head, modules: Modules) -> Pooling:
    declared = (head.sentence_transformers or {}).get("activation_fn")
    name = modules.activation or declared or head.sbert_ce_default_activation_function or "Sigmoid"
    if (activates := _ACTIVATES.get(str(name).rpartition(".")[2])) is None:
        raise ModelError(f"samebit does not implement the activation {brief(name)} on a score.")
    is_encoder = isinstance(config, EncoderConfig)
    if not is_encoder and (head.classifier_from_token or not head.is_classifier):
        no, yes = head.classifier_from_token or ("no", "yes")
        tokens = modules.label_tokens or (yes, no)
        layer = Dense(SCORE_MODULE, len(tokens), False, False)
        return Pooling("score", "last", activates, (layer,), tokens)
    if not head.is_classifier:
        raise ConfigError("This encoder has no classifier. As an embedder, it scores by cosine.")
    if (labels := head.num_labels or len(head.id2label or "01")) != 1:
        raise ModelError(
            f"This classifier has {labels} labels. samebit serves those with one, as rerankers."
        )
    if not isinstance(config, EncoderConfig):
        return Pooling("score", "last", activates, (Dense(SCORE_MODULE, 1, False, False),))
    inner, outer = config.classifier_names
    layers = (Dense(inner, config.hidden_size, True, True), Dense(outer, 1, True, False))
    return Pooling("score", "cls", activates, layers)


def _check(pooling: Pooling, config: ModelConfig, modules: Modules) -> None:
    if pooling.mode != "last" and not isinstance(config, EncoderConfig):
        raise ModelError(
            f"samebit pools a decoder's last token, and this one asks for {pooling.mode} pooling."
        )
    if not modules.pools_prompts and pooling.mode != "last" and any(modules.prompts.values()):
        raise ModelError("samebit does not implement a Pooling module with include_prompt false.")
    if (pooling.dimensions or 0) > (size := vector_size(pooling, config.hidden_size)):
        raise ConfigError(
            f"dimensions is {pooling.dimensions}, and this model's outputs have {size}."
        )
