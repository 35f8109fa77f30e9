"""GGUF files written by the `gguf` package, in the manner of llama.cpp's converter."""

import json
import math
import tempfile
from itertools import cycle, islice
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from samebit.loading.ggml_types import GGML_TYPES
from tests.support.blocks import random_blocks
from tests.support.checkpoints import tiny_config, tiny_tensors
from tests.support.tokenizers import write_byte_level

# Every row is whole blocks of any type.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def plain_config(family="llama", **changes):
    """Without what a GGUF cannot state to the last bit."""
    plain = {
        "llama": {"rope_scaling": None},
        "smollm3": {"no_rope_layer_interval": None, "no_rope_layers": [0, 1], "rope_theta": 5e6},
    }
    return tiny_config(family, **plain.get(family, {})) | changes


def config_metadata(config):
    keys = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": float(config.get("rope_theta", 10000)),
    }
    keys["expert_count"] = config.get("num_local_experts")
    keys["expert_used_count"] = config.get("num_experts_per_tok")
    if pattern := config.get("no_rope_layers"):
        keys["attention.rope_pattern"] = [*map(bool, pattern)]
    if config.get("use_sliding_window"):
        layers, first = range(config["num_hidden_layers"]), config["max_window_layers"]
        keys["attention.sliding_window_pattern"] = [layer >= first for layer in layers]
    if rope := config.get("rope_scaling"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {f"{_architecture(config)}.{key}": value for key, value in keys.items()}


def tokenizer_metadata(folder, size, pre="gpt-2"):
    source = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    tokens, types = [f"[PAD{i}]" for i in range(size)], [gguf.TokenType.UNUSED] * size
    is_pieces = source["model"]["byte_fallback"]
    for token, i in source["model"]["vocab"].items():
        is_byte = is_pieces and token.startswith("<0x")
        tokens[i], types[i] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in source["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    keys = {"tokens": tokens, "token_type": [*map(int, types)]}
    if is_pieces:
        keys |= {"model": "llama", "pre": "default", "scores": [-float(i) for i in range(size)]}
    else:
        merges = [m if isinstance(m, str) else " ".join(m) for m in source["model"]["merges"]]
        keys |= {"model": "gpt2", "pre": pre, "merges": merges}
    for short, name in _SPECIAL.items():
        if token := settings.get(f"{short}_token"):
            keys[f"{name}_token_id"] = tokens.index(token)
    template = {"tokenizer.chat_template": settings["chat_template"]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def mixed_tensors(config, first=0):
    """Matrices of one quantized type after another, as (bytes, type)."""
    types = islice(cycle([*GGML_TYPES, "F16"]), first, None)
    tensors = tiny_tensors(config, np.float16)
    for name in [name for name in tensors if ".experts.0." in name]:
        each = (
            name.replace("experts.0.", f"experts.{n}.") for n in range(config["num_local_experts"])
        )
        tensors[name.replace("experts.0.", "experts.")] = np.stack([*map(tensors.pop, each)])
    for seed, (name, values) in enumerate(tensors.items()):
        if values.ndim >= 2 and (kind := next(types)) != "F16":
            *outer, inputs = values.shape
            blocks = random_blocks(kind, seed, math.prod(outer), inputs, size=0.25)
            tensors[name] = blocks.reshape(*outer, -1), kind
    return tensors


def write_gguf(path, config=None, tensors=None, tokenizer=write_byte_level, keys=None, **options):
    """Tensors have Hugging Face's names, or else go in as they are. A None in `keys` drops one.

    Returns the first file.
    """
    config = plain_config() if config is None else config
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer(Path(scratch))
        own = tokenizer_metadata(Path(scratch), config["vocab_size"])
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, _architecture(config), **options)
    for key, value in (config_metadata(config) | own | (keys or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in (tiny_tensors(config) if tensors is None else tensors).items():
        _add_tensor(writer, config, name, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_mixed_gguf(path, family="llama", first=0, **options):
    config = plain_config(family, **WIDE)
    return write_gguf(path, config, mixed_tensors(config, first), **options)


def _architecture(config):
    return config["model_type"].replace("mistral", "llama").replace("mixtral", "llama")


def _add_tensor(writer, config, name, stored):
    values, kind = stored if isinstance(stored, tuple) else (stored, None)
    if values.ndim == 1:
        values = values.astype(np.float32)
    elif values.dtype == ml_dtypes.bfloat16:
        values, kind = values.view(np.uint8), "BF16"
    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    if _architecture(config) in ("llama", "smollm3") and (count := heads.get(name.split(".")[-2])):
        halves = values.reshape(config[count], 2, -1, *values.shape[1:])
        values = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
    architecture = gguf.MODEL_ARCH[_architecture(config).upper()]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    own = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
    writer.add_tensor(own, values, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
