"""The metadata of single GGUF architectures that is more than another name for a config key.

Each function takes the keys that it reads, and returns fields of `config.json`. Where a file is
silent, it assumes what llama.cpp does.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from samebit.errors import ModelError
from samebit.loading.gguf.keys import MetadataReader
from samebit.loading.gguf.source import GgufDescription
from samebit.loading.gguf.tensors import LONG_DIVISORS, ROPE_DIVISORS, SHORT_DIVISORS

Fields: TypeAlias = dict[str, Any]

_WINDOW = "attention.sliding_window"
_GEMMA3_27B_LAYERS = 62


def _llama(keys: MetadataReader, model: GgufDescription) -> Fields:
    if not (experts := keys.take("expert_count", int)):
        return {}
    return {
        "model_type": "mixtral",
        "num_local_experts": experts,
        "num_experts_per_tok": keys.need("expert_used_count", int),
        "sliding_window": keys.take(_WINDOW, int) or None,
    }


def _qwen3_moe(keys: MetadataReader, model: GgufDescription) -> Fields:
    keys.take("expert_shared_feed_forward_length", int)  # it has no shared expert
    return {"norm_topk_prob": keys.take("expert_weights_norm", bool) is not False}


def _phi3(keys: MetadataReader, model: GgufDescription) -> Fields:
    head_dim = keys.peek("embedding_length") // max(1, keys.peek("attention.head_count"))
    fields: Fields = {
        "partial_rotary_factor": _share(keys.take("rope.dimension_count", int), head_dim),
        "sliding_window": keys.take(_WINDOW, int) or None,
    }
    if LONG_DIVISORS in model.rope_divisors:
        fields["rope_scaling"] = {
            "rope_type": "longrope",
            "long_factor": model.rope_divisors[LONG_DIVISORS],
            "short_factor": model.rope_divisors.get(SHORT_DIVISORS),
            "attention_factor": keys.take("rope.scaling.attn_factor", float),
            "original_max_position_embeddings": keys.take(
                "rope.scaling.original_context_length", int
            ),
        }
    return fields


def _rope_sections(keys: MetadataReader) -> Fields:
    sections = keys.take_list("rope.dimension_sections", int)[:3]
    return {"mrope_section": sections} if sections else {}


def _qwen3_vl(keys: MetadataReader, model: GgufDescription) -> Fields:
    keys.take("n_deepstack_layers", int)  # the mmproj file says which
    return _rope_sections(keys)


def _qwen3_5(keys: MetadataReader, model: GgufDescription) -> Fields:
    layers = keys.need("block_count", int) - (keys.take("nextn_predict_layers", int) or 0)
    heads, values = keys.need("ssm.time_step_rank", int), keys.need("ssm.inner_size", int)
    is_recurrent = keys.take_list("attention.recurrent_layers", bool)[:layers]
    kinds = ["linear_attention" if own else "full_attention" for own in is_recurrent]
    rotated = keys.need("rope.dimension_count", int)
    return {
        **_rope_sections(keys),
        "num_hidden_layers": layers,
        "intermediate_size": keys.take("feed_forward_length", int),
        "layer_types": kinds or None,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": values // max(1, heads),
        "partial_rotary_factor": _share(rotated, keys.peek("attention.key_length")),
    }


def _gemma3(keys: MetadataReader, model: GgufDescription) -> Fields:
    scalar = keys.peek("attention.key_length")
    if keys.peek("block_count") == _GEMMA3_27B_LAYERS:
        scalar = keys.peek("embedding_length") // max(1, keys.peek("attention.head_count"))
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": (window := keys.take(_WINDOW, int) or None),
        "sliding_window_pattern": keys.take(f"{_WINDOW}_pattern", int) if window else 1,
    }


def _gemma4(keys: MetadataReader, model: GgufDescription) -> Fields:
    slides = keys.take_list(f"{_WINDOW}_pattern", bool)
    if len(slides) != keys.peek("block_count") or all(slides) or not any(slides):
        raise keys.refusal(f"{_WINDOW}_pattern", slides, "It must list layers of both kinds.")
    widths = keys.take_per_layer("feed_forward_length", len(slides))
    kv_heads = keys.take_per_layer("attention.head_count_kv", len(slides))
    local, full = slides.index(True), slides.index(False)
    local_dim = _one_of(keys, "attention.key_length_swa", "attention.value_length_swa")
    full_dim = _one_of(keys, "attention.key_length", "attention.value_length")
    for key, size in (("rope.dimension_count_swa", local_dim), ("rope.dimension_count", full_dim)):
        if (rotated := keys.take(key, int)) not in (None, size):
            raise keys.refusal(key, rotated, "It must be the size of a head.")
    if ROPE_DIVISORS not in model.rope_divisors:
        raise ModelError(f"The GGUF lacks the tensor {ROPE_DIVISORS}.")
    return {
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides],
        "sliding_window": keys.need(_WINDOW, int),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": kv_heads[local],
        "num_global_key_value_heads": kv_heads[full],
        "head_dim": local_dim,
        "global_head_dim": full_dim,
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in model.tensor_names,
        "enable_moe_block": bool(keys.peek("expert_count")),
    }


def _gpt_oss(keys: MetadataReader, model: GgufDescription) -> Fields:
    """Older converters did not say that its YaRN is not truncated."""
    keys.assume("rope.scaling.yarn_truncate", False)
    return {"sliding_window": keys.need(_WINDOW, int)}


def _one_of(keys: MetadataReader, first: str, second: str) -> int:
    if (value := keys.need(first, int)) != (other := keys.need(second, int)):
        raise keys.refusal(second, other, f"It must equal {first}.")
    return value


def _share(part: int | None, whole: int) -> float | None:
    """Returns a `partial_rotary_factor` that gives `part`, however the product is rounded."""
    if part is None or whole <= 0:
        return None
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 2)


OWN_FIELDS: dict[str, Callable[[MetadataReader, GgufDescription], Fields]] = {
    "llama": _llama,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "qwen3vl": _qwen3_vl,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
