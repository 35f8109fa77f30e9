"""LoRA adapters for the tiny checkpoints, as PEFT saves them."""

import json

from safetensors.numpy import save_file

from tests.support.checkpoints import numbers, tiny_config, tiny_tensors

TARGETS = ["q_proj", "v_proj", "down_proj"]


def adapter_tensors(label, targets=TARGETS, rank=5, base=None):
    tensors = {}
    for name, weight in (base or tiny_tensors(tiny_config())).items():
        if name.split(".")[-2] in targets and weight.ndim == 2:
            prefix, (outputs, inputs) = (
                f"base_model.model.{name.removesuffix('.weight')}",
                weight.shape,
            )
            tensors[f"{prefix}.lora_A.weight"] = numbers(f"{label} A {name}", rank, inputs) / 8
            tensors[f"{prefix}.lora_B.weight"] = numbers(f"{label} B {name}", outputs, rank) / 8
    return tensors


def write_adapter(folder, label="a", tensors=None, targets=TARGETS, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "peft_type": "LORA",
        "r": 5,
        "lora_alpha": 12,
        "target_modules": targets,
        "use_dora": False,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(
        adapter_tensors(label, targets) if tensors is None else tensors,
        folder / "adapter_model.safetensors",
    )
    return folder
