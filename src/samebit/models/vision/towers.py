"""The list of vision encoders."""

from typing import Any

from samebit.models.vision.base import Tower
from samebit.models.vision.gemma4 import Gemma4Tower
from samebit.models.vision.qwen import QwenTower
from samebit.models.vision.siglip import Gemma3Tower, Idefics3Tower

# By the `model_type` in config.json.
TOWERS: dict[str, type[Tower[Any]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3Tower),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), QwenTower),
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
}
