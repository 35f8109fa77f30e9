"""Gives tensors one name each, however a family or a version of transformers spells them."""

import re
from collections.abc import Iterable
from dataclasses import replace

from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import StoredTensor

_RENAMES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\b(model\.language_model|model\.text_model|language_model\.model)\.": "model.",
        r"^(base_model\.model\.)?(model\.)?mtp\.": "mtp.",
        r"^language_model\.lm_head\.": "lm_head.",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"(\.mlp\.router(\.layer)?|\.router\.proj)\.": ".mlp.gate.",
        r"(?<=\d)\.experts\.": ".mlp.experts.",
        r"(?<=\d)\.w1\.": ".gate_proj.",
        r"(?<=\d)\.w2\.": ".down_proj.",
        r"(?<=\d)\.w3\.": ".up_proj.",
    }.items()
)
DRAFT_HEAD = "mtp."  # the prefix of a head that only drafts tokens
# Encoders of images and sound.
_NOT_TEXT = re.compile(
    r"(base_model\.model\.)?(model\.)?"
    r"(visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio|connector"
    r"|multi_modal_projector)\."
)


def standard_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def text_tensors(tensors: Iterable[StoredTensor], *, is_wrapped: bool) -> dict[str, StoredTensor]:
    """Returns the tensors by their standard names, without a wrapper's encoders."""
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if is_wrapped and _NOT_TEXT.match(tensor.name):
            continue
        if other := found.get(name := standard_name(tensor.name)):
            raise ModelError(f"{brief(tensor.name)} and {brief(other.spelling)} are one tensor.")
        found[name] = replace(tensor, name=name, stored_name=tensor.name)
    return found
