"""Reads --extra-model: the further models that one server holds, each with its own settings."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from samebit.engine.args import EngineArgs, checked
from samebit.engine.flags import from_flag
from samebit.entrypoints.server.openai.model_registry import parse_lora_modules
from samebit.entrypoints.server.options import ApiOptions
from samebit.errors import ConfigError, brief

# The first model's settings that all share. None of them is about one model.
_SHARED = (
    *("threads", "download_dir", "hf_token", "seed", "scheduling_policy", "enable_prefix_caching"),
    *("weight_cache", "weight_cache_gib", "rehash_weights", "kv_cache_dir", "kv_cache_dir_gib"),
    *("vary_repeats", "allowed_media_domains", "allowed_local_media_path"),
    *("speculation", "disable_log_stats", "disable_log_requests", "enable_log_requests"),
)
_ONLY_FIRST = ("threads", "tensor_parallel_size", "data_parallel_size", "ray_address")
_SETTINGS = {setting.name: setting for setting in fields(EngineArgs)}


def models_to_serve(args: EngineArgs, options: ApiOptions) -> list[tuple[EngineArgs, ApiOptions]]:
    """Returns the settings of the first model and of each extra one, with their names filled in."""
    models = [(args, replace(options, model_names=options.model_names or [str(args.model)]))]
    for entry in options.extra_models:
        try:
            models.append(_extra_model(_settings(entry), args, options))
        except ConfigError as error:
            raise ConfigError(f"In --extra-model {brief(entry)}: {error}") from error
    taken: set[str] = set()
    for _, own in models:
        if shared := taken & (names := {*served_names(own)}):
            raise ConfigError(
                f"Two models are named {brief(min(shared))}. Give one a served_model_name."
            )
        taken |= names
    return models


def served_names(options: ApiOptions) -> list[str]:
    return [*options.model_names, *parse_lora_modules(options.lora_modules)]


def _settings(entry: str) -> dict[str, Any]:
    try:
        given = json.loads(entry) if entry.lstrip().startswith("{") else {"model": entry}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"This is not valid JSON: {error}.") from error
    settings = {key.removeprefix("--").replace("-", "_"): value for key, value in given.items()}
    if not settings.get("model"):
        raise ConfigError("It needs a model.")
    for name in filter(settings.__contains__, _ONLY_FIRST):
        raise ConfigError(f"Only the first model can set {name}.")
    return settings


def _extra_model(
    settings: dict[str, Any], first: EngineArgs, options: ApiOptions
) -> tuple[EngineArgs, ApiOptions]:
    own = replace(
        options,
        model_names=_strings(settings, "served_model_name") or [str(settings["model"])],
        lora_modules=_strings(settings, "lora_modules"),
        tool_call_parser=settings.pop("tool_call_parser", None),
        enable_auto_tool_choice=bool(settings.pop("enable_auto_tool_choice", False)),
        extra_models=(),
    )
    shared = {name: getattr(first, name) for name in _SHARED}
    return checked(EngineArgs(**shared | _converted(settings))), own


def _converted(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k: from_flag(_SETTINGS[k], v) if k in _SETTINGS else v for k, v in settings.items()}


def _strings(settings: dict[str, Any], name: str) -> list[str]:
    given = settings.pop(name, None) or []
    items = given if isinstance(given, list) else [given]
    return [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
