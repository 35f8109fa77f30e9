"""SmolLM2-135M, taken apart so that tests can write it again in other forms."""

import json
import shutil

import ml_dtypes  # noqa: F401  # it teaches NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file

from samebit.loading.hub import ModelSource
from tests.support.answers import SMOL
from tests.support.checkpoints import write_checkpoint


def smol():
    (source := ModelSource(SMOL)).fetch_weights()
    config = json.loads((source.folder / "config.json").read_text())
    return config, load_file(source.folder / "model.safetensors")


def write_like_smol(folder, config, tensors):
    def copy_tokenizer(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(ModelSource(SMOL).folder / name, folder)

    return write_checkpoint(folder, config, tensors, copy_tokenizer)


def smol_as_qwen2():
    """With key biases of 200, as Qwen2's have, in the three slowest pairs of RoPE's channels."""
    config, tensors = smol()
    key_bias = np.zeros((3, 2, 32), np.float32)  # [head, half, pair]
    key_bias[:, 0, -3:], key_bias[:, 1, -3:] = 200, -200
    for layer in range(config["num_hidden_layers"]):
        for name, bias in (("q", np.zeros(576)), ("k", key_bias.ravel()), ("v", np.zeros(192))):
            tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = bias.astype(np.float32)
    config = {k: v for k, v in config.items() if k not in ("attention_bias", "mlp_bias")}
    return config | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, tensors
