"""Random checkpoints with the widths of an 8B Llama, which are written in seconds."""

import math

import ml_dtypes
import numpy as np

from tests.support.checkpoints import tiny_config, tiny_shapes

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
# Its sums still have two spans, and Triton's interpreter can run it.
NARROW = {"hidden_size": 64, "intermediate_size": 1040, "max_position_embeddings": 1024}
NARROW |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def wide_config(sizes, **changes):
    return tiny_config(**sizes | {"tie_word_embeddings": False, "rope_scaling": None} | changes)


def wide_tensors(config):
    """Each matrix is another window on one array. Activations and scores are of order 1."""
    shapes = tiny_shapes(config)
    count = max(map(math.prod, shapes.values())) + len(shapes)
    noise = np.random.default_rng(0).standard_normal(count, np.float32)
    noise = (noise / np.float32(math.sqrt(config["hidden_size"]))).astype(ml_dtypes.bfloat16)
    return {
        name: noise[start : start + math.prod(shape)].reshape(shape)
        if len(shape) == 2
        else np.ones(shape, noise.dtype)
        for start, (name, shape) in enumerate(shapes.items())
    }
