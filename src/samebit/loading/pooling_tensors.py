"""Presents a pooling model's tensors under the names that its layers and its head ask for."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor, read_checkpoint
from samebit.loading.formats.base import WEIGHT_TYPES
from samebit.loading.ggml_types import GGML_TYPES
from samebit.loading.hub import ModelSource
from samebit.loading.views import DerivedTensor
from samebit.models.config import EncoderConfig, ModelConfig
from samebit.models.pooling import SCORE_MODULE, Pooling

# A checkpoint has its body's prefix only if it was saved with a head.
_ENCODER_RENAMES = {
    r"^(bert|roberta|mpnet)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}
_DECODER_RENAMES = {r"^(?=(embed_tokens|layers|norm)\.)": "model."}


def pooling_tensors(
    stored: dict[str, StoredTensor], config: ModelConfig, pooling: Pooling
) -> dict[str, StoredTensor]:
    """Renames the tensors. Of a decoder's LM head, it keeps only the rows of the label tokens."""
    renames, tensors = (
        _ENCODER_RENAMES if isinstance(config, EncoderConfig) else _DECODER_RENAMES,
        {},
    )
    for name, tensor in stored.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if name in tensors:
            raise ModelError(f"The checkpoint holds {name} twice, under two names.")
        tensors[name] = replace(tensor, name=name, stored_name=tensor.spelling)
    if pooling.label_tokens:
        is_tied = getattr(config, "tie_word_embeddings", False)
        head = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
        tensors[f"{SCORE_MODULE}.weight"] = _label_rows(tensors.get(head), head, pooling)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("lm_head.")}


def module_tensors(source: ModelSource, pooling: Pooling) -> dict[str, StoredTensor]:
    """Returns the tensors of the layers that have folders of their own."""
    folders = [layer.module.partition("/")[0] for layer in pooling.layers if "/" in layer.module]
    source.fetch([f"{folder}/model.safetensors" for folder in folders])
    return {
        f"{folder}/{name}": replace(tensor, name=f"{folder}/{name}")
        for folder in folders
        for name, tensor in read_checkpoint(source.folder / folder).items()
    }


def _label_rows(head: StoredTensor | None, name: str, pooling: Pooling) -> StoredTensor:
    if head is None or head.dtype not in (*WEIGHT_TYPES, *GGML_TYPES) or len(head.shape) != 2:
        raise ModelError(f"A reranker needs {name}, as floats or in a GGUF file.")
    if (last := max(ids := [*map(int, pooling.label_tokens)])) >= head.rows:
        raise ModelError(f"The label token {last} is outside the vocabulary of {head.rows}.")

    def derive() -> NDArray[np.uint8]:
        rows = np.empty((len(ids), head.row_bytes), np.uint8)
        for token_id, row in zip(ids, rows, strict=True):
            head.read_rows(token_id, row)
        return rows

    return DerivedTensor.of(
        head, derive, name=f"{SCORE_MODULE}.weight", shape=(len(ids), head.shape[1])
    )
