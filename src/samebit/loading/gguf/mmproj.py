"""Reads a vision encoder from llama.cpp's mmproj file."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.gguf.keys import MetadataReader
from samebit.loading.gguf.names import is_gguf_name, tagged
from samebit.loading.gguf.source import GgufSource
from samebit.loading.model_config import validated
from samebit.loading.views import DerivedTensor, elements, rearranged
from samebit.loading.vision import VisionSource, in_tower_form
from samebit.models.config import DecoderConfig
from samebit.models.vision.towers import TOWERS

# Each projector's wrapper, and the families that it fits.
_KINDS = {
    "idefics3": ("idefics3", ("llama",)),
    "qwen3vl_merger": ("qwen3_vl", ("qwen3_vl_text", "qwen3_5_text", "qwen3_5_moe_text")),
    "gemma3": ("gemma3", ("gemma3_text",)),
    "gemma4v": ("gemma4", ("gemma4_text",)),
}
_SIZES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "patch_size": "patch_size",
    "image_size": "image_size",
}
_SIGLIP = {
    "v.patch_embd": "vision.embeddings.patch_embedding",
    "v.position_embd": "vision.embeddings.position_embedding",
    "v.post_ln": "vision.post_layernorm",
    "v.blk": "vision.encoder.layers",
    **{f"attn_{own}": f"self_attn.{own}_proj" for own in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    "mm.model.fc": "projector.modality_projection.proj",
    "mm.soft_emb_norm": "projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "projector.mm_input_projection_weight",
}
_QWEN = {
    "v.patch_embd": "vision.patch_embed.proj",
    "v.position_embd": "vision.pos_embed",
    "v.post_ln": "vision.merger.norm",
    "v.blk": "vision.blocks",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln1": "norm1",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "mm.0": "vision.merger.linear_fc1",
    "mm.2": "vision.merger.linear_fc2",
    "fc1": "linear_fc1",
    "fc2": "linear_fc2",
}
_GEMMA4_LINEARS = {
    **{f"attn_{own}": f"self_attn.{own[0]}_proj" for own in ("q", "k", "v", "out")},
    **{f"ffn_{own}": f"mlp.{own}_proj" for own in ("gate", "up", "down")},
}
_GEMMA4 = {
    "v.patch_embd": "vision.patch_embedder.input_proj",
    "v.position_embd.weight": "vision.patch_embedder.position_embedding_table",
    **{f"v.std_{own}": f"vision.std_{own}" for own in ("bias", "scale")},
    "v.blk": "vision.encoder.layers",
    **{f"{name}.weight": f"{own}.linear.weight" for name, own in _GEMMA4_LINEARS.items()},
    **_GEMMA4_LINEARS,
    **{f"attn_{own}_norm": f"self_attn.{own}_norm" for own in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "mm.input_projection": "projector.embedding_projection",
}


def choose_mmproj(files: Iterable[str]) -> str | None:
    """Returns a repository's mmproj file, preferring the precise ones that llama.cpp does."""
    names = (name for name in files if is_gguf_name(name) and not Path(name).name.startswith("._"))
    found = {name[: -len(".gguf")]: name for name in names if "mmproj" in name.lower()}
    choices = (tagged(found, tag) for tag in ("F16", "BF16", "F32", "Q8_0"))
    if len(best := next(filter(None, choices), sorted(found.values()))) > 1:
        raise ModelError(
            f"There are several mmproj files. Give one with --mmproj: {brief(best, 600)}."
        )
    return best[0] if best else None


def read_mmproj(path: Path, text: DecoderConfig) -> VisionSource:
    source = GgufSource([path])
    metadata = source.description.metadata
    keys = MetadataReader(metadata, "clip.vision.")
    kind = keys.take("projector_type", str) or metadata.get("clip.projector_type")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ModelError(f"{path} has the projector {brief(kind)}, not one of {', '.join(_KINDS)}.")
    wrapper, families = _KINDS[kind]
    if text.model_type not in families or keys.take("projection_dim", int) != text.hidden_size:
        raise ModelError(f"{path} is the vision encoder of another model.")
    fields: dict[str, Any] = {field: keys.need(key, int) for key, field in _SIZES.items()}
    fields |= {f"image_{own}": keys.take_list(f"image_{own}", float) for own in ("mean", "std")}
    fields["layer_norm_eps"] = keys.need("attention.layer_norm_epsilon", float)
    deep = [i for i, own in enumerate(keys.take_list("is_deepstack_layers", bool)) if own]
    deep = deep if text.model_type == "qwen3_vl_text" else []
    merge = keys.take("projector.scale_factor", int) or keys.take("spatial_merge_size", int)
    match wrapper:
        case "idefics3":
            longest = keys.take("preproc_image_size", int) or 4 * fields["image_size"]
            fields |= {"merge_size": merge or 2, "size": {"longest_edge": longest}}
        case "qwen3_vl":
            side = fields["image_size"] // max(1, fields["patch_size"])
            fields |= {"merge_size": merge or 2, "num_position_embeddings": side**2}
            fields |= {"deepstack_visual_indexes": deep, "layer_norm_eps": 1e-6}
        case "gemma3":
            fields["merge_size"] = merge or 4
        case _:
            fields |= _gemma4_fields(source, fields["num_attention_heads"], text)
            fields["merge_size"] = merge or 3
    config = validated(TOWERS[wrapper].config_class, fields, str(path))
    return VisionSource(
        TOWERS[wrapper], config, lambda: _tensors(source, wrapper, deep, config.hidden_size)
    )


def _gemma4_fields(source: GgufSource, heads: int, text: DecoderConfig) -> dict[str, Any]:
    """A GGUF does not say so, but images are two-way in the models without per-layer inputs."""
    names = source.description.tensor_names
    return {
        "head_dim": _shape_of(source, "v.blk.0.attn_q.weight")[0] // max(1, heads),
        "position_embedding_size": _shape_of(source, "v.position_embd.weight")[-2],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in names,
        "standardize": "v.std_bias" in names,
        "is_two_way": text.takes_embeddings,
    }


def _shape_of(source: GgufSource, name: str) -> tuple[int, ...]:
    if (tensor := source.stored_tensors().get(name)) is None or len(tensor.shape) < 2:
        raise ModelError(f"The mmproj file lacks the matrix {name}.")
    return tensor.shape


def _tensors(
    source: GgufSource, wrapper: str, deep: list[int], hidden: int
) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {
        name: tensor
        for name, tensor in source.stored_tensors().items()
        if not name.startswith(("a.", "mm.a."))  # of an encoder of sound
    }
    names = dict({"qwen3_vl": _QWEN, "gemma4": _GEMMA4}.get(wrapper, _SIGLIP))
    names |= {f"v.deepstack.{i}": f"vision.deepstack_merger_list.{n}" for n, i in enumerate(deep)}
    if (up := stored.get("v.blk.0.ffn_up.weight")) and up.shape[-1] != hidden:  # in early files
        names["ffn_up"], names["ffn_down"] = names["ffn_down"], names["ffn_up"]
    _restore(stored, wrapper)
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])({words})(?![^.])")
    found = (
        in_tower_form(replace(own, name=pattern.sub(lambda m: names[m[0]], name), stored_name=name))
        for name, own in stored.items()
    )
    return {tensor.name: tensor for tensor in found}


def _restore(stored: dict[str, StoredTensor], wrapper: str) -> None:
    """Undoes what llama.cpp's converter does to some tensors."""
    if (patch := stored.get(name := "v.patch_embd.weight")) and len(patch.shape) == 4:
        shape = (patch.rows, np.prod(patch.shape[1:]).item())
        if wrapper == "gemma4":
            stored[name] = rearranged(patch, shape, lambda x: x.transpose(0, 2, 3, 1))
        elif (second := stored.pop(f"{name}.1", None)) and second.shape == patch.shape:
            stored[name] = rearranged(
                patch, (shape[0], 2 * shape[1]), lambda x: np.stack([x, elements(second)], axis=2)
            )
    if (norm := stored.get(name := "mm.soft_emb_norm.weight")) and norm.dtype == "F32":
        stored[name] = DerivedTensor.of(norm, lambda: norm.floats() - np.float32(1))
