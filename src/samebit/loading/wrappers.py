"""Takes the text model's config out of the multimodal one in which it is published."""

from collections.abc import Mapping
from typing import Any

from samebit.errors import ModelError, brief
from samebit.models.families import FAMILIES

# Where both have one of these, the wrapper's counts.
_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings", "quantization_config", "compression_config")


def unwrapped(
    config: dict[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Returns the text model's config and overrides. These may be given inside `text_config`."""
    schemas = (family.config_class for family in FAMILIES.values())
    pairs = ((own, wrapper) for own in schemas for wrapper in vars(own).get("wrappers", ()))
    for schema, wrapper in pairs:  # a subclass is another family, and inherits none
        architectures = config.get("architectures")
        if config.get("model_type") != wrapper.model_type:
            continue
        if architectures not in (None, [wrapper.architecture], [schema.architecture]):
            break
        inner, changes = config.get("text_config") or {}, overrides.get("text_config") or {}
        if not isinstance(inner, dict) or not isinstance(changes, dict):
            raise ModelError("text_config must be an object.")
        if (kind := inner.get("model_type", schema.model_type)) != schema.model_type:
            raise ModelError(f"samebit does not implement {wrapper.model_type} on {brief(kind)}.")
        outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
        names = {"model_type": schema.model_type, "architectures": None}
        rest = {key: value for key, value in overrides.items() if key != "text_config"}
        return inner | outer | names, rest | changes
    return config, overrides
