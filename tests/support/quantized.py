"""FP8 checkpoints in each published layout, and their dequantised twins."""

from copy import deepcopy

import ml_dtypes
import numpy as np


def compressed(strategy, stored="float-quantized", **extras):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **extras}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": {"dynamic": True}}
    return {
        "quant_method": "compressed-tensors",
        "format": stored,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*layers\.0\.mlp\.up_proj"],
        "quantization_status": "compressed",
        "sparsity_config": {},
    }


SKIPPED = "model.layers.0.mlp.up_proj"
NATIVE = {"quant_method": "fp8", "activation_scheme": "static"}
# The config, the block that shares a scale, the scale's name and its type.
LAYOUTS = {
    "compressed, tensor": (
        compressed("tensor", "naive-quantized"),
        None,
        "weight_scale",
        np.float32,
    ),
    "compressed, channel": (
        compressed("channel"),
        (1, 1 << 30),
        "weight_scale",
        ml_dtypes.bfloat16,
    ),
    "compressed, block": (
        compressed("block", block_structure=[48, 32]),
        (48, 32),
        "weight_scale",
        ml_dtypes.bfloat16,
    ),
    "fp8, tensor": (NATIVE | {"ignored_layers": [SKIPPED]}, None, "weight_scale", np.float32),
    "fp8, block": (
        NATIVE
        | {"fmt": "e4m3", "weight_block_size": [128, 128], "modules_to_not_convert": [SKIPPED]},
        (128, 128),
        "weight_scale_inv",
        np.float32,
    ),
}


def quantize(config, tensors, layout):
    """Returns the FP8 checkpoint's config and tensors, and the twin's tensors."""
    settings, block, scale_name, scale_type = LAYOUTS[layout]
    stored, twin = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight") or (module := name.removesuffix(".weight")) == SKIPPED:
            continue
        weight, (rows, columns) = tensor.astype(np.float32), block or tensor.shape
        starts = [
            range(0, size, step) for size, step in zip(weight.shape, (rows, columns), strict=True)
        ]
        peaks = np.maximum.reduceat(
            np.maximum.reduceat(np.abs(weight), starts[0]), starts[1], axis=1
        )
        scales = (peaks / 440).astype(scale_type)
        each = scales.astype(np.float32)[np.arange(len(weight)) // rows][
            :, np.arange(weight.shape[1]) // columns
        ]
        stored[name] = (weight / each).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{module}.{scale_name}"] = scales if block else scales.reshape(())
        stored[f"{module}.input_scale"] = np.ones(1, np.float32)
        twin[name] = stored[name].astype(np.float32) * each
    stored["model.layers.0.self_attn.k_scale"] = np.ones((), np.float32)
    return config | {"quantization_config": deepcopy(settings)}, stored, twin
