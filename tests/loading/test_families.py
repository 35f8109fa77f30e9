"""Wrapped checkpoints, and the ways in which experts are stored."""

import json

import numpy as np
import pytest

from samebit import LLM, InvalidRequestError, LoRARequest, ModelError, SamplingParams
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import answer, internals, token_ids
from tests.support.checkpoints import numbers, tiny_config, tiny_tensors, write_checkpoint
from tests.support.packed import KINDS, pack
from tests.support.quantized import quantize

PROMPT, PARAMS = token_ids(0, 40), SamplingParams(seed=1, logprobs=2, max_tokens=4)


def answer_of(folder, adapter=None, **settings):
    with LLM(folder, enable_lora=True, **settings) as llm:
        return answer(*llm.generate(PROMPT, PARAMS, lora_request=adapter))


def stacked(tensors, count, arrange=lambda stack: stack):
    """Returns the first layer's experts in transformers' two tensors."""
    tensors, name = dict(tensors), "model.layers.0.mlp.experts"
    for stem, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        each = [[tensors.pop(f"{name}.{n}.{p}_proj.weight") for p in parts] for n in range(count)]
        tensors[f"{name}.{stem}"] = np.ascontiguousarray(arrange(np.stack([*map(np.vstack, each)])))
    return tensors


@pytest.mark.parametrize("inner", [72, 36])
def test_stacked_experts_are_never_read_transposed(tmp_path, inner):
    config = tiny_config("qwen3_moe", moe_intermediate_size=inner)
    tensors = tiny_tensors(config)
    expected = answer_of(write_checkpoint(tmp_path / "single", config, tensors))
    assert (
        answer_of(write_checkpoint(tmp_path / "stacked", config, stacked(tensors, 7))) == expected
    )
    older = stacked(tensors, 7, lambda stack: stack.swapaxes(1, 2))
    with pytest.raises(ModelError, match=r"experts\.\w+_proj has the shape"):
        LLM(write_checkpoint(tmp_path / "older", config, older))


def test_experts_in_two_layouts_or_too_few_are_refused(tmp_path):
    tensors = tiny_tensors(config := tiny_config("qwen3_moe"))
    with pytest.raises(ModelError, match="twice, in two layouts"):
        LLM(write_checkpoint(tmp_path / "both", config, tensors | stacked(tensors, 7)))
    with pytest.raises(ModelError, match="choose 8 of 7 experts"):
        LLM(write_checkpoint(tmp_path / "few", config | {"num_experts_per_tok": 8}, tensors))


def test_costs_count_only_the_experts_that_a_token_uses(tiny_models):
    with LLM(tiny_models["mixtral"]) as llm:
        costs = internals(llm)._model.costs
    assert costs.layer_weights == 2 * 72 * (2 * 120 + 2 * 40 + 5 + 3 * 3 * 41)


@pytest.mark.parametrize("kind", ["fp8", "gptq, desc_act", "awq"])
def test_quantized_experts_are_close_to_their_float_twin(tmp_path, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_experts_per_tok": 5}
    config = tiny_config("mixtral", **sizes, head_dim=32)
    tensors = {k: v if v.ndim == 1 else v / 4 for k, v in tiny_tensors(config).items()}
    packer, how = (quantize, "compressed, block") if kind == "fp8" else (pack, KINDS[kind])
    own, stored, twin = packer(config, tensors, how)
    scores = []
    for folder, *given in (("own", own, stored), ("twin", config, twin)):
        with LLM(write_checkpoint(tmp_path / folder, *given)) as llm:
            (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))
        scores.append([next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]])
    assert np.abs(np.subtract(*scores)).mean() < 0.01


def wrapped(folder, family, prefix, **outer):
    config = tiny_config(family)
    name = config.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    tensors = {k.replace("model.", prefix, 1): v for k, v in tiny_tensors(config).items()}
    tensors |= dict.fromkeys(("model.visual.a", "vision_tower.b", "mtp.fc.weight"), numbers("v", 2))
    outer |= {"model_type": family.removesuffix("_text"), "architectures": [name]}
    return write_checkpoint(folder, outer | {"text_config": config, "vision_config": {}}, tensors)


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("qwen3_5_text", "model.language_model."), ("gemma3_text", "language_model.model.")],
)
def test_a_wrapped_model_and_its_adapter_answer_as_the_bare_ones(
    tiny_models, tmp_path, family, prefix
):
    tensors = adapter_tensors("a", ["o_proj"], base=tiny_tensors(tiny_config(family)))
    bare = LoRARequest("a", 1, write_adapter(tmp_path / "bare", "a", tensors, ["o_proj"]))
    inside = {k.replace(".model.model.", f".model.{prefix}"): v for k, v in tensors.items()}
    pattern = r".*language_model.*\.o_proj"
    inside = LoRARequest("a", 1, write_adapter(tmp_path / "inside", "a", inside, pattern))
    model = wrapped(tmp_path / "model", family, prefix)
    assert answer_of(model) == answer_of(tiny_models[family])
    assert answer_of(model, inside) == answer_of(tiny_models[family], bare) != answer_of(model)


def test_overrides_reach_the_text_config(tmp_path):
    model = wrapped(tmp_path, "qwen3_5_text", "model.language_model.")
    rope = {"rope_type": "yarn", "factor": 4.0, "mrope_section": [2, 2, 1]}
    answers = [
        answer_of(model, hf_overrides=overrides, max_model_len=2048)
        for overrides in ({"text_config": {"rope_parameters": rope}}, {"rope_scaling": rope})
    ]
    assert answers[0] == answers[1] != answer_of(model)


def test_gemmas_rope_has_the_same_fingerprint_in_both_spellings(tmp_path):
    older = tiny_config("gemma3_text", rope_theta=5e5, rope_local_base_freq=50.0)
    newer = tiny_config("gemma3_text", rope_scaling=None) | {
        "rope_parameters": {
            "full_attention": older["rope_scaling"] | {"rope_theta": 5e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    }
    fingerprints = set()
    for name, config in {"older": older, "newer": newer}.items():
        with LLM(write_checkpoint(tmp_path / name, config)) as llm:
            fingerprints.add(llm.system_fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "per_layer_config", {"0": {"head_dim": 8}}),
        ("gpt_oss", "swiglu_limit", 6.0),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("granite", "partial_rotary_factor", 0.5),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(tmp_path, family, key, value):
    write_checkpoint(tmp_path, config := tiny_config(family))
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(ModelError, match=key):
        LLM(tmp_path)


def test_an_adapter_for_experts_is_refused(tiny_models, tmp_path):
    tensors = adapter_tensors("a", ["up_proj"], base=tiny_tensors(tiny_config("mixtral")))
    adapter = LoRARequest("a", 1, write_adapter(tmp_path, "a", tensors, ["up_proj"]))
    with pytest.raises((InvalidRequestError, ModelError), match="trains experts or their router"):
        answer_of(tiny_models["mixtral"], adapter)


def test_prompt_embeddings_are_refused_where_layers_read_token_ids(tiny_models):
    with LLM(tiny_models["gemma4_text"]) as llm, pytest.raises(InvalidRequestError, match="id"):
        llm.generate({"prompt_embeds": numbers("E", 3, 72)})


def test_an_adapter_may_cover_the_keys_that_a_layer_shares(tmp_path):
    config = tiny_config("gemma4_text", enable_moe_block=False)
    model, targets = write_checkpoint(tmp_path / "model", config), ["q_proj", "k_proj"]
    used = adapter_tensors("a", targets, base=tiny_tensors(config))
    unshared = tiny_tensors(config | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False})
    every = adapter_tensors("a", targets, base=unshared) | used
    assert len(every) > len(used)
    first, second = (
        answer_of(model, LoRARequest("a", 1, write_adapter(tmp_path / name, "a", own, targets)))
        for name, own in {"used": used, "every": every}.items()
    )
    assert first == second != answer_of(model)


def test_modules_to_skip_are_matched_by_their_stored_names(tmp_path):
    config = tiny_config("mixtral", hidden_size=128, intermediate_size=256, head_dim=32)
    own, stored, _ = quantize(config, tiny_tensors(config), "compressed, block")
    stored = {name.replace("gate_proj", "w1"): tensor for name, tensor in stored.items()}
    plain = answer_of(write_checkpoint(tmp_path / "plain", own, stored))
    own["quantization_config"]["ignore"] = ["lm_head", "re:.*gate"]
    assert answer_of(write_checkpoint(tmp_path / "skips", own, stored)) == plain
