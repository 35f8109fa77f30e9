"""The list of model families."""

from pkgutil import resolve_name

from samebit.models.base import Model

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
    "qwen3_moe:Qwen3Moe",
    "qwen3_5:Qwen35",
    "qwen3_5:Qwen35Moe",
    "smollm3:SmolLM3",
)

# By the `model_type` in config.json.
FAMILIES: dict[str, type[Model]] = {
    family.config_class.model_type: family
    for family in (resolve_name(f"samebit.models.{name}") for name in _CLASSES)
}
