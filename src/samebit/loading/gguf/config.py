"""Translates GGUF metadata into the equivalent `config.json` and `generation_config.json`."""

from collections.abc import Mapping
from typing import Any

from samebit.errors import ModelError, brief
from samebit.loading.gguf.architectures import OWN_FIELDS
from samebit.loading.gguf.header import Metadata
from samebit.loading.gguf.keys import MetadataReader
from samebit.loading.gguf.source import ARCHITECTURES, GgufDescription
from samebit.loading.gguf.tensors import ROPE_DIVISORS
from samebit.loading.gguf.vocabulary import TokenType
from samebit.loading.sentence_transformers import Modules
from samebit.models.families import FAMILIES
from samebit.models.rope import replaces_rope_scaling

_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
# Unknown keys of an architecture are refused, but these are accepted with these values.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
    "attention.causal": True,
}
_LAST_TOKEN = 3  # a pooling_type
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}
# These have an effect only together with mirostat or xtc_probability.
_DEPENDENT_SAMPLING = ("mirostat_tau", "mirostat_eta", "xtc_threshold")
# Converters keep only one of a model's stop tokens. These control tokens are the usual others.
_STOP_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>")
# What a file is, by its general.type or general.architecture.
_NOT_MODELS = {
    "adapter": "This is a LoRA adapter, which samebit reads only in PEFT's format. ",
    **dict.fromkeys(
        ("mmproj", "clip", "clip-vision"), "This is a vision projector, for --mmproj. "
    ),
}
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}


def config_of(model: GgufDescription, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the equivalent of `config.json`.

    An unknown key keeps its GGUF name, so that errors and `--hf-overrides` can refer to it.
    """
    architecture, names = _architecture(model.metadata), model.tensor_names
    keys = MetadataReader(model.metadata, f"{architecture}.")
    model_type, traits = ARCHITECTURES[architecture]
    own = OWN_FIELDS[architecture](keys, model) if architecture in OWN_FIELDS else {}
    config: dict[str, Any] = own | {
        field: keys.need(key, int) for key, field in _SIZES.items() if field not in own
    }
    head_dim = keys.take("attention.key_length", int)
    if head_dim is None:
        head_dim = config["hidden_size"] // max(1, config["num_attention_heads"])
    tokens = MetadataReader(model.metadata, "tokenizer.ggml.").take_list("tokens", str)
    config |= {
        "model_type": model_type,
        "vocab_size": keys.take("vocab_size", int) or len(tokens),
        "num_key_value_heads": keys.take("attention.head_count_kv", int),
        "head_dim": head_dim,
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in names,
        "rope_theta": keys.take("rope.freq_base", float),
        "eos_token_id": _stop_ids(model.metadata, architecture),
    }
    config |= own
    fields = FAMILIES[config["model_type"]].config_class.model_fields
    config |= {field: name in names for field, name in _BIASES.items() if field in fields}
    config |= _window(keys, architecture, config["max_position_embeddings"])
    is_replaced = replaces_rope_scaling(overrides)
    if not is_replaced and "rope_scaling" not in own:
        config["rope_scaling"] = _rope_scaling(keys, model.rope_divisors.get(ROPE_DIVISORS))
    neutral = _NEUTRAL | dict.fromkeys(("attention.value_length", "rope.dimension_count"), head_dim)
    return config | {
        traits.config_fields.get(key, keys.prefix + key): value
        for key, value in keys.left().items()
        if value != neutral.get(key) and not (is_replaced and key.startswith("rope.scal"))
    }


def modules_of(config: dict[str, Any], overrides: Mapping[str, Any]) -> Modules:
    """Takes the key out of `config` that marks an embedding model, which pools its last token."""
    for key in [key for key in config if key.endswith(".pooling_type") and key not in overrides]:
        if config[key] == _LAST_TOKEN:
            del config[key]
            return Modules(modes=("lasttoken",), normalizes=True)
    return Modules()


def generation_of(metadata: Metadata) -> dict[str, Any]:
    keys = MetadataReader(metadata, "general.sampling.")
    settings: dict[str, Any] = {name: keys.take(key, float) for key, name in _SAMPLING.items()}
    settings["top_k"] = keys.take("top_k", int)
    penalty, reach = keys.take("penalty_repeat", float), keys.take("penalty_last_n", int)
    settings["repetition_penalty"] = None if reach == 0 else penalty
    unsupported = {k: v for k, v in keys.left().items() if v and k not in _DEPENDENT_SAMPLING}
    if penalty not in (None, 1) and reach and reach > 0:  # ours always covers the whole context
        unsupported["penalty_last_n"] = reach
    if unsupported:
        key = min(unsupported)
        raise ModelError(
            f"samebit does not implement {brief(keys.prefix + key)}, which the GGUF sets to "
            f"{brief(unsupported[key])}. Pass --generation-config vllm to set its sampling "
            "settings aside."
        )
    suppressed = MetadataReader(metadata, "tokenizer.ggml.").take_list("suppress_tokens", int)
    return settings | {"suppress_tokens": suppressed}


def _architecture(metadata: Metadata) -> str:
    general = MetadataReader(metadata, "general.")
    if (kind := general.take("type", str)) is not None and kind != "model":
        raise general.refusal("type", kind, f"{_NOT_MODELS.get(kind, '')}Give the file of a model.")
    if (architecture := general.need("architecture", str)) not in ARCHITECTURES:
        why = f"samebit implements {', '.join(ARCHITECTURES)}."
        raise general.refusal("architecture", architecture, _NOT_MODELS.get(architecture, "") + why)
    if (version := general.take("quantization_version", int)) not in (None, 2):
        raise general.refusal("quantization_version", version, "samebit reads version 2.")
    return architecture


def _window(keys: MetadataReader, architecture: str, context: int) -> dict[str, Any]:
    """Translates sliding windows. Llama with one is Mistral; others must list their layers."""
    key = "attention.sliding_window"
    window, slides = keys.take(key, int), keys.take_list(f"{key}_pattern", bool)
    if not window or window >= context:
        return {}
    if architecture == "llama" and all(slides):
        return {"model_type": "mistral", "sliding_window": window}
    if architecture == "llama" or not slides:
        return {keys.prefix + key: window}
    kinds = ["sliding_attention" if own else "full_attention" for own in slides]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


def _rope_scaling(keys: MetadataReader, divisors: list[float] | None) -> dict[str, Any] | None:
    kind = keys.take("rope.scaling.type", str)
    factor, older = keys.take("rope.scaling.factor", float), keys.take("rope.scale_linear", float)
    factor = factor or older or 1.0
    original = keys.take("rope.scaling.original_context_length", int)
    keys.take("rope.scaling.finetuned", bool)  # informational only
    if kind not in (None, "none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", kind, "samebit implements linear and yarn.")
    if kind == "none" or (kind != "yarn" and factor == 1):
        return None if divisors is None else {"rope_type": "divided", "divisors": divisors}
    if divisors is not None:
        why = f"samebit does not implement that together with {ROPE_DIVISORS}."
        raise keys.refusal("rope.scaling.factor", factor, why)
    if kind != "yarn":
        return {"rope_type": "linear", "factor": factor}
    if (ambiguous := keys.take("rope.scaling.yarn_attn_factor", float)) is not None:
        raise keys.refusal(
            "rope.scaling.yarn_attn_factor",
            ambiguous,
            "Converters store both attention_factor and attn_factor there, which differ in "
            "meaning. Give the rope_scaling of the original config.json with --hf-overrides.",
        )
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.take("rope.scaling.yarn_beta_fast", float),
        "beta_slow": keys.take("rope.scaling.yarn_beta_slow", float),
        "truncate": keys.take("rope.scaling.yarn_truncate", bool),
        "attn_factor": keys.take("rope.scaling.attn_factor", float),
    }


def _stop_ids(metadata: Metadata, architecture: str) -> list[int]:
    keys = MetadataReader(metadata, "tokenizer.ggml.")
    named = [keys.take(f"{name}_token_id", int) for name in ("eos", "eot", "eom")]
    stop_tokens = _STOP_TOKENS + ARCHITECTURES[architecture][1].stop_tokens
    tokens = zip(keys.take_list("tokens", str), keys.take_list("token_type", int), strict=False)
    return [
        *(token_id for token_id in named if token_id is not None),
        *keys.take_list("eos_token_ids", int),
        *(
            i
            for i, (t, kind) in enumerate(tokens)
            if t in stop_tokens and kind == TokenType.CONTROL
        ),
    ]
