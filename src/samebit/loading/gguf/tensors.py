"""Presents a GGUF's tensors with Hugging Face's names and row order."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.gguf.header import stored_bytes
from samebit.loading.gguf.recurrent import restore_layer
from samebit.loading.names import DRAFT_HEAD
from samebit.loading.views import DerivedTensor
from samebit.loading.weights import listed
from samebit.models.base import GgufTraits
from samebit.models.config import DecoderConfig
from samebit.models.qwen3_5 import Qwen35Config

# These are read into the config, and not as weights.
DIVISORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
ROPE_DIVISORS, LONG_DIVISORS, SHORT_DIVISORS = DIVISORS

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
}
_DRAFT_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
_NAME = re.compile(r"(?:blk\.([0-9]{1,9})\.)?(\w+)(\.\w+)?")


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """A tensor in a GGUF file. Reading undoes llama.cpp's permutation of query and key rows."""

    # If set, the file interleaves the two halves of each head of this many rows.
    interleaved_rows: int | None = None

    @property
    def size_bytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)

    def read_rows(self, first: int, rows: NDArray[np.uint8]) -> None:
        if (head := self.interleaved_rows) is None:
            super().read_rows(first, rows)
            return
        size, skipped = self.row_bytes, first % head
        heads = np.empty((-(-(skipped + len(rows) // size) // head), head // 2, 2, size), np.uint8)
        super().read_rows(first - skipped, heads.reshape(-1))
        rows[:] = heads.swapaxes(1, 2).reshape(-1)[skipped * size :][: len(rows)]


def renamed(
    tensors: Iterable[GgufTensor], traits: GgufTraits, config: DecoderConfig, *, has_drafters: bool
) -> dict[str, StoredTensor]:
    """Returns the tensors as a safetensors checkpoint has them."""
    found: dict[str, StoredTensor] = {}
    unknown = []
    for tensor in tensors:
        layer = _LAYER.fullmatch(tensor.name) if has_drafters else None
        if layer and (index := int(layer[1]) - config.num_hidden_layers) >= 0:
            name: str | None = DRAFT_HEAD + _draft_name(index, layer[2], traits.modules)
        else:
            name = _hugging_face_name(tensor.name, traits.modules)
        if name:
            own = replace(tensor, name=name, stored_name=tensor.name)
            found[name] = _restored(own, traits, config.head_dim)
        elif tensor.name not in DIVISORS:
            unknown.append(tensor.name)
    if unknown:
        raise ModelError(f"The GGUF holds tensors that samebit has no use for: {listed(unknown)}.")
    if isinstance(config, Qwen35Config):
        for name in [name for name in found if name.endswith(".linear_attn.A_log")]:
            restore_layer(found, name.removesuffix(".A_log"), config.recurrent_spec)
    return found


def _draft_name(index: int, rest: str, own: Mapping[str, str]) -> str:
    module = rest.removeprefix("nextn.").removesuffix(".weight")
    if index == 0 and module in _DRAFT_MODULES:
        return f"{_DRAFT_MODULES[module]}.weight"
    name = f"blk.{index}.{rest}"
    return (_hugging_face_name(name, own) or name).removeprefix("model.")


def _hugging_face_name(stored: str, own: Mapping[str, str]) -> str | None:
    if not (match := _NAME.fullmatch(stored)):
        return None
    layer, module, kind = match.groups("")
    prefix, modules = (f"model.layers.{layer}.", _LAYER_MODULES) if layer else ("", _MODULES)
    if whole := own.get(module + kind):
        return prefix + whole
    name = own.get(module) or modules.get(module)
    return prefix + name + kind if name and kind in (".weight", ".bias") else None


def _restored(tensor: GgufTensor, traits: GgufTraits, head_dim: int) -> StoredTensor:
    module = tensor.name.rpartition(".")[0]
    if traits.interleaves_rope and module.endswith((".q_proj", ".k_proj")):
        return replace(tensor, interleaved_rows=head_dim)
    if module.endswith(".shared_expert_gate"):
        return replace(tensor, shape=(1, *tensor.shape)[-2:])  # some converters store a vector
    is_norm = "norm" in module.rpartition(".")[2]
    if traits.adds_one_to_norms and is_norm and "linear_attn" not in module:
        if tensor.dtype != "F32":
            raise ModelError(f"{tensor.spelling} is {tensor.dtype}, not F32.")
        return DerivedTensor.of(tensor, lambda: tensor.floats() - np.float32(1))
    return tensor
