"""Reads and validates a model's `config.json` and `generation_config.json`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.files import read_json
from samebit.loading.generation_config import (
    OWN_DEFAULTS,
    GenerationOptions,
    generation_in_config,
    read_generation_defaults,
)
from samebit.loading.quantization import Layout, parse_quantization
from samebit.loading.wrappers import unwrapped
from samebit.models.config import ModelConfig
from samebit.models.families import ENCODERS, FAMILIES
from samebit.models.pooling import Pooling
from samebit.models.rope import ROPE_KEYS, YarnRope, apply_overrides
from samebit.policy.configs import CONFIG, GGUF_KEY
from samebit.policy.screening import Problem, Screen, config_error, log_once, refuse, typos
from samebit.sampling_params import token_id_list
from samebit.validation import explain

# Keys that most configs have, and that are not worth a line in the log.
INERT_KEYS = {
    *("architectures", "model_type", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "unk_token_id"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("attn_implementation", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("return_dict", "id2label", "label2id", "tokenizer_class"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout", "output_past"),
}
_MAX_LOGGED_KEYS = 64


Schema = TypeVar("Schema", bound=BaseModel)


class ModelSettings(NamedTuple):
    """A model's parsed config, stop tokens, sampling defaults and quantization layout."""

    config: ModelConfig
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # by the names of SamplingParams' fields
    suppressed_ids: frozenset[int]
    layout: Layout | None
    pooling: Pooling | None = None  # set if the model embeds or scores, and does not generate
    default_length: int | None = None  # of the context, if the checkpoint declares one
    image_parts: int = 0  # as in `Decoder`, once a vision encoder has been found


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if modelopt := read_json(folder / "hf_quant_config.json", optional=True):
        config["quantization_config"] = config.get("quantization_config") or modelopt
    return config


def read_settings(
    folder: Path, overrides: Mapping[str, Any], generation: GenerationOptions = OWN_DEFAULTS
) -> ModelSettings:
    config, path = read_config(folder), folder / "generation_config.json"
    own = read_json(path) if path.exists() else generation_in_config({**config, **overrides})
    return parse_settings(config, own, overrides, generation)


def parse_settings(
    config: dict[str, Any],
    own_generation: Mapping[str, Any],
    overrides: Mapping[str, Any],
    generation: GenerationOptions = OWN_DEFAULTS,
    *,
    where: str = "config.json",
) -> ModelSettings:
    config, overrides = unwrapped(config, overrides)
    schema = _config_class(config | dict(overrides))
    known, config = _keys_of(schema) | schema.aliases.keys(), schema.respelled(config)
    known |= {"rope_local_base_freq"} if "local_rope_parameters" in known else set()
    unknown = without_inert_keys(overrides).keys() - known - config.keys()
    misplaced = [
        Problem(f"{brief(key)} belongs inside an object, such as rope_scaling, in --hf-overrides.")
        for key in sorted(unknown)
        if overrides[key] is not None and ("." in key or key in YarnRope.model_fields)
    ]
    refuse(misplaced or typos("config key", unknown, known), config_error)
    config = apply_overrides(config, overrides)
    try:
        sources = (generation.overrides, overrides, own_generation, config)
        eos: object = next(
            (s["eos_token_id"] for s in sources if s.get("eos_token_id") is not None), []
        )
        eos_ids = token_id_list("eos_token_id", [eos] if isinstance(eos, int) else eos)
        defaults, suppressed = read_generation_defaults(
            without_inert_keys(own_generation) if generation.uses_own else {},
            without_inert_keys(generation.overrides),
        )
    except InvalidRequestError as error:
        raise ModelError(f"The model's generation settings are invalid: {error}") from error
    older = config.pop("compression_config", None)  # compressed-tensors' name before 0.7
    layout = parse_quantization(config.pop("quantization_config", None) or older)
    parsed = parse_config(config, where)
    return ModelSettings(
        parsed,
        in_vocabulary(eos_ids, parsed),
        defaults,
        in_vocabulary(suppressed, parsed),
        layout,
    )


def in_vocabulary(token_ids: Iterable[int | None], config: ModelConfig) -> frozenset[int]:
    """Returns the ids that the model can sample. Some configs write -1 for "none"."""
    return frozenset(i for i in token_ids if i is not None and 0 <= i < config.vocab_size)


def parse_config(config: Mapping[str, Any], where: str = "config.json") -> ModelConfig:
    """Validates the keys that the family reads. Any other is refused by the policy, or logged."""
    schema = _config_class(config)
    fields = {key: config[key] for key in schema.model_fields.keys() & config.keys()}
    given = schema.respelled(without_inert_keys(config) | fields)
    known, layers = _keys_of(schema), given.get("layer_types")
    if isinstance(layers, list) and all(kind == "full_attention" for kind in layers):
        given |= dict.fromkeys({"layer_types", "sliding_window"} - known)
    unread = {key for key in given.keys() - known - CONFIG.keys() if given[key] is not None}
    decisions = dict(CONFIG)
    if where != "config.json":
        decisions |= dict.fromkeys(unread, GGUF_KEY)

    def refusal(message: str, key: str | None) -> ModelError:
        remedy = (
            f"If it does not affect the model, pass --hf-overrides '{json.dumps({key: None})}'."
        )
        return ModelError(f"In {where}: {message} {remedy}")

    read = {key: given[key] for key in given if key in known or key in decisions}
    with Screen("key", decisions, refusal, brief).options(read, known) as kept:
        parsed = validated(schema, kept, where)
    if unread:
        names = ", ".join(brief(key, 40) for key in sorted(unread)[:_MAX_LOGGED_KEYS])
        log_once(f"These keys of {where} are not part of {schema.architecture}: {names}.")
    return parsed


def _keys_of(schema: type[ModelConfig]) -> set[str]:
    has_rope = "rope_parameters" in schema.model_fields
    return {*schema.model_fields, *(ROPE_KEYS if has_rope else ())}


def without_inert_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _is_inert(key)}


def validated(schema: type[Schema], given: Mapping[str, Any], where: str) -> Schema:
    """Validates `given`, or raises a one-line `ModelError` that names the first bad setting."""
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise ModelError(f"In {where}: {explain(error, known=schema.model_fields)}") from error


def _config_class(config: Mapping[str, Any]) -> type[ModelConfig]:
    architectures, model_type = config.get("architectures"), config.get("model_type")
    known: list[type[ModelConfig]] = [family.config_class for family in FAMILIES.values()]
    known += (family.config_class for family in ENCODERS.values())
    for own in known:
        if model_type == own.model_type and architectures in (None, [own.architecture]):
            return own
    raise ModelError(
        f"samebit does not implement the architecture {brief(architectures)} with model_type "
        f"{brief(model_type)}. It has {', '.join(own.architecture for own in known)}."
    )


def _is_inert(key: str) -> bool:
    return key in INERT_KEYS or key.startswith("_") or key.endswith("_version")
