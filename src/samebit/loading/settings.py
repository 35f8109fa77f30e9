"""Reads `config.json` and `generation_config.json`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.files import read_json
from samebit.models.config import DecoderConfig
from samebit.models.families import FAMILIES
from samebit.sampling.params import SamplingParams, token_id_list

logger = logging.getLogger(__name__)

# Keys that cannot change an answer: provenance, training settings and other programs' hints.
INERT_KEYS = {
    *("architectures", "model_type", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "unk_token_id"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("attn_implementation", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("return_dict", "id2label", "label2id", "tokenizer_class"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed"),
}
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ModelSettings(NamedTuple):
    config: DecoderConfig
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]  # by the names of SamplingParams' fields


def read_settings(folder: Path, overrides: Mapping[str, Any]) -> ModelSettings:
    config = read_json(folder / "config.json") | dict(overrides)
    generation = read_json(folder / "generation_config.json", optional=True)
    try:
        eos = generation.get("eos_token_id")
        eos = config.get("eos_token_id") if eos is None else eos
        eos_ids = token_id_list("eos_token_id", [eos] if isinstance(eos, int) else eos or [])
        defaults = _sampling_defaults(generation)
    except InvalidRequestError as error:
        raise ModelError(f"The model's generation settings are invalid: {error}") from error
    return ModelSettings(parse_config(config), frozenset(eos_ids), defaults)


def parse_config(config: Mapping[str, Any]) -> DecoderConfig:
    family = _family_of(config)
    try:
        return family.model_validate({k: v for k, v in config.items() if not _is_inert(k)})
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            remedy = ""
            if len(problem["loc"]) == 1 and name != "quantization_config":
                unset = json.dumps({name: None})
                remedy = f" If it does not affect the model, pass --hf-overrides '{unset}'."
            message = f"samebit does not implement {brief(name)} for {family.architecture}.{remedy}"
        elif problem["type"] == "missing":
            message = f"{name} is missing."
        else:
            subject = f"{name} is {brief(problem['input'])}: " if name else ""
            message = f"{subject}{problem['msg'].removeprefix('Value error, ')}."
        raise ModelError(f"In config.json, {message}") from error


def _family_of(config: Mapping[str, Any]) -> type[DecoderConfig]:
    architectures, model_type = config.get("architectures"), config.get("model_type")
    for family in FAMILIES:
        if model_type == family.model_type and architectures in (None, [family.architecture]):
            return family
    raise ModelError(
        f"samebit does not implement the architecture {brief(architectures)} with model_type "
        f"{brief(model_type)}. It has {', '.join(family.architecture for family in FAMILIES)}."
    )


def _is_inert(key: str) -> bool:
    return key in INERT_KEYS or key.startswith("_") or key.endswith("_version")


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {k: v for k, v in generation.items() if v is not None and not _is_inert(k)}
    defaults = {name: given.pop(name) for name in SAMPLING_KEYS if name in given}
    if given.pop("do_sample", True) is False:
        defaults["temperature"] = 0.0
    if "max_new_tokens" in given:
        defaults["max_tokens"] = given.pop("max_new_tokens")
    if given:
        logger.warning(
            "Not applying %s from generation_config.json: samebit has no such sampling default.",
            ", ".join(map(brief, given)),
        )
    checked = SamplingParams(**defaults)
    return {name: getattr(checked, name) for name in defaults}
