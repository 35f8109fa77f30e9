"""Tiny checkpoints, the same on every machine and written without PyTorch.

No size is a multiple of a tile, and the weights are large enough that every part of a layer counts.
"""

import hashlib
import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from samebit.models import families
from tests.support.families import LATER_FAMILIES
from tests.support.tokenizers import EOS, write_byte_level
from tests.support.unloaded import tensor_shapes

VOCAB = 301
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE},
    "mistral": {"sliding_window": 37},
    "qwen2": {"rope_scaling": YARN_ROPE},
    "qwen3": {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "smollm3": {"tie_word_embeddings": True, "no_rope_layer_interval": 2},
}
ALL_FAMILIES = FAMILIES | LATER_FAMILIES


def numbers(label, *shape):
    """Uniform in [-1, 1)."""
    stream = hashlib.shake_128(label.encode()).digest(2 * math.prod(shape))
    return (np.frombuffer(stream, "<i2").astype(np.float32) / 2**15).reshape(shape)


def tiny_config(family="llama", **changes):
    names = {
        "model_type": family,
        "architectures": [families.FAMILIES[family].config_class.architecture],
    }
    return names | BASE | ALL_FAMILIES[family] | changes


def tiny_shapes(config):
    if config["model_type"] in LATER_FAMILIES:  # tests/reference checks their names
        return tensor_shapes(config)
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = (config[f"num_{n}_heads"] * head_dim for n in ("attention", "key_value"))
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    for name, width in (("q", queries), ("k", keys), ("v", keys)):
        layer[f"self_attn.{name}_proj.weight"] = (width, hidden)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (width,)
        if config["model_type"] == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (head_dim,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def tiny_tensors(config, dtype=ml_dtypes.bfloat16):
    return {
        name: tiny_values(name, shape).astype(dtype) for name, shape in tiny_shapes(config).items()
    }


def trained_tensors(step, config=None):
    """Every tensor differs a little from that of any other step."""
    tensors = tiny_tensors(config or tiny_config(), np.float32)
    return {
        name: (own + numbers(f"{name} {step}", *own.shape) / 16).astype(ml_dtypes.bfloat16)
        for name, own in tensors.items()
    }


def tiny_values(name, shape):
    if "norm" in name or name.endswith(("scale", "scalar")):
        return 1 + numbers(name, *shape) / 2
    return numbers(name, *shape) / (4 if len(shape) == 2 else 1)


def write_checkpoint(folder, config=None, tensors=None, tokenizer=write_byte_level):
    config = tiny_config() if config is None else config
    tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny_tensors(config) if tensors is None else tensors, folder / "model.safetensors")
    return folder
