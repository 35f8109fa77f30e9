"""Finds a checkpoint's vision encoder: its config, its processor's settings and its tensors."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor, read_checkpoint
from samebit.loading.files import read_json
from samebit.loading.hub import ModelSource
from samebit.loading.model_config import validated
from samebit.loading.views import rearranged
from samebit.models.vision.base import Tower, VisionConfig, section
from samebit.models.vision.towers import TOWERS

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PREFIXES = {
    "vision.": re.compile(
        r"(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\."
    ),
    "projector.": re.compile(r"(model\.)?(connector|multi_modal_projector|embed_vision)\."),
}


class VisionSource(NamedTuple):
    """A vision encoder whose config has been read."""

    tower: type[Tower[Any]]
    config: VisionConfig
    # Reads the headers. The names start with `vision.` or `projector.`, and then are transformers'.
    read_tensors: Callable[[], Mapping[str, StoredTensor]]


def has_vision(source: ModelSource) -> bool:
    """If so, it also downloads the image processor's files."""
    config = read_json(source.folder / "config.json")
    if found := str(config.get("model_type")) in TOWERS and bool(config.get("vision_config")):
        source.fetch(PROCESSOR_FILES, is_small=True)
    return found


def read_vision(source: ModelSource) -> VisionSource:
    config = read_json(source.folder / "config.json")
    older, newer = (read_json(source.folder / name, optional=True) for name in PROCESSOR_FILES)
    tower, where = TOWERS[config["model_type"]], "the vision encoder's configs"
    try:
        if not (processor := section(newer, "image_processor") or section({"": older}, "")):
            raise ModelError(f"The model has no {PROCESSOR_FILES[0]}.")
        fields = tower.config_class.fields_in(config, processor)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ModelError(f"In {where}: {str(error).rstrip('.')}.") from error
    return VisionSource(
        tower, validated(tower.config_class, fields, where), lambda: _tensors(source)
    )


def in_tower_form(tensor: StoredTensor) -> StoredTensor:
    """Makes a convolution a matrix, a scalar a vector, and Gemma 3's projection a layer."""
    if tensor.name == "projector.mm_input_projection_weight":
        return replace(
            rearranged(tensor, tensor.shape[::-1], lambda x: x.T),
            name="projector.projection.weight",
        )
    if len(tensor.shape) > 3:
        return replace(tensor, shape=(tensor.rows, math.prod(tensor.shape[1:])))
    return tensor if tensor.shape else replace(tensor, shape=(1,))


def _tensors(source: ModelSource) -> dict[str, StoredTensor]:
    source.fetch_weights()
    found = (
        in_tower_form(replace(tensor, name=prefix + name[match.end() :], stored_name=name))
        for name, tensor in read_checkpoint(source.folder).items()
        for prefix, pattern in _PREFIXES.items()
        if (match := pattern.match(name))
    )
    return {tensor.name: tensor for tensor in found}
