"""Small random models of transformers' own classes, saved as it saves them."""

import copy
import re
from contextlib import ExitStack

import numpy as np

from tests.support.checkpoints import BASE
from tests.support.tokenizers import write_byte_level
from tests.support.transformers import reference_logprobs

NEAR_TIE = 0.02  # between the last chosen expert's logit and the next
VISION = {
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    "gemma3": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 2,
    },
    "gemma4": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "position_embedding_size": 8,
    },
}
VISION["qwen3_5_moe"] = VISION["qwen3_5"]


def random_model(family, settings, *, wrapped=False):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = copy.deepcopy(BASE | settings)
    if not wrapped:
        return randomized(AutoModelForCausalLM, AutoConfig.for_model(family, **text), family)
    outer = family.removesuffix("_text")
    config = AutoConfig.for_model(outer, text_config=text, vision_config=dict(VISION[outer]))
    return randomized(AutoModelForImageTextToText, config, family)


def randomized(model_class, config, family):
    """Its weights are exact in bfloat16, and large enough that every part of a layer counts."""
    import torch

    torch.manual_seed(0)
    model = model_class.from_config(config, dtype=torch.float32, experts_implementation="eager")
    is_centered = family.startswith(("qwen3_5", "gemma3"))
    for name, values in model.state_dict().items():
        mean, spread = _distribution(name, family, is_centered)
        values.copy_(values.normal_(mean, spread).bfloat16())
    return model.eval()


def _distribution(name, family, is_centered):
    if name.endswith(("_min", "_max")):
        return 1.5 if name.endswith("_max") else -2, 0.1
    if family == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.5, 0.1  # its scores are not scaled
    if name.endswith("norm.weight") and is_centered and not re.search("linear_attn|vis", name):
        return 0, 0.3
    if "norm" in name or name.endswith(("scale", "scalar")):
        return 1, 0.3
    if name.endswith("router.proj.weight"):
        return 0, 1  # its input is scaled down
    if name.endswith("A_log"):
        return -2, 1
    if name.endswith("sinks"):
        return 2, 1
    if family == "gpt_oss" and name.endswith("gate_up_proj"):
        return 0, 0.5  # so that the activation's limit is reached
    if family == "gpt_oss" and name.endswith("down_proj"):
        return 0, 0.01
    return 0, 0.5 if "bias" in name or "conv" in name else 0.13


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_byte_level(folder)
    return folder


def routed_logprobs(model, ids):
    """Returns the reference's logprobs, and which positions have no near-tie in any router."""
    import torch

    config, is_clear = model.config.get_text_config(), np.ones(len(ids), bool)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)

    def watch(module, _, outputs):
        logits = outputs[0].log() if "Gemma" in type(module).__name__ else outputs[0]
        last, following = torch.topk(logits, chosen + 1).values[:, -2:].T
        is_clear[:] &= (last - following > NEAR_TIE).numpy()

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(watch))
        logprobs = reference_logprobs(model, ids)
    assert is_clear.mean() > 0.6
    return logprobs, is_clear[:-1]
