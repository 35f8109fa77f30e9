"""The list of model families."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from samebit.models.base import DecoderFamily, EncoderFamily

_CLASSES = (
    "gemma3:Gemma3",
    "gemma4:Gemma4",
    "gpt_oss:GptOss",
    "granite:Granite",
    "granite:GraniteMoe",
    "llama:Llama",
    "mistral:Mistral",
    "mistral:Ministral",
    "mixtral:Mixtral",
    "phi3:Phi3",
    "qwen2:Qwen2",
    "qwen3:Qwen3",
    "qwen3:Qwen3Vl",
    "qwen3_moe:Qwen3Moe",
    "qwen3_5:Qwen35",
    "qwen3_5:Qwen35Moe",
    "smollm3:SmolLM3",
)
_ENCODER_CLASSES = ("bert:Bert", "bert:Roberta", "bert:XlmRoberta", "mpnet:MPNet")


def _by_model_type(names: Sequence[str]) -> dict[str, Any]:
    families = (resolve_name(f"samebit.models.{name}") for name in names)
    return {family.config_class.model_type: family for family in families}


# By the `model_type` in config.json.
FAMILIES: dict[str, type[DecoderFamily]] = _by_model_type(_CLASSES)
ENCODERS: dict[str, type[EncoderFamily]] = _by_model_type(_ENCODER_CLASSES)
