"""The families with experts, recurrent layers or other ops of their own, against transformers."""

import pytest

from samebit import LLM
from tests.support.answers import token_ids
from tests.support.families import LATER_FAMILIES
from tests.support.random_models import VISION, random_model, routed_logprobs, save
from tests.support.removals import Removal
from tests.support.transformers import mean_difference

pytestmark = pytest.mark.reference

BOUND = 0.002
IDS = token_ids(0, 300)
DENSE_GEMMA4 = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
VARIANTS = {
    "renormalized": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "every second layer sparse": ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}),
    "square experts": ("qwen3_moe", {"moe_intermediate_size": 72}),
    "granite biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "phi window": ("phi3", {"sliding_window": 40, "rope_scaling": None}),
    "as many key heads": ("qwen3_5_text", {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 2}),
    "gemma 3 cap": ("gemma3_text", {"final_logit_softcapping": 3.0, "rope_local_base_freq": 50.0}),
    "gemma 4 plain": (
        "gemma4_text",
        DENSE_GEMMA4 | {"num_kv_shared_layers": 0, "attention_k_eq_v": False},
    ),
    "square gpt-oss": ("gpt_oss", {"intermediate_size": 72}),
}


def difference(folder, reference, ids=IDS, **settings):
    logprobs, is_clear = reference
    return mean_difference(folder, ids, logprobs, where=is_clear, **settings)


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_each_family_matches_and_would_not_without_any_of_its_ops(family, tmp_path, tiny):
    model = random_model(family, LATER_FAMILIES[family])
    reference = routed_logprobs(model, IDS)
    save(model, tmp_path, max_shard_size="100KB")
    LLM(tiny).close()  # the kernels' self-check must not run without an op
    with Removal().applied() as whole:
        print(f"mean |logprob difference|: {(found := difference(tmp_path, reference)):.5f}")
    assert found < BOUND

    harmless = []
    for part in sorted(whole.parts):
        with Removal(part).applied():
            harmless += [part] * int(difference(tmp_path, reference) < 2 * BOUND)
    assert len(whole.parts) > 6
    # In Gemma 4, two scales and the router's sum are factors on a whole row, which a norm undoes.
    kinds = [part.split(" at ")[0] for part in harmless]
    assert kinds == ["scale", "scale", "the router's kind of softmax"] * (family == "gemma4_text")


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_match_in_transformers_own_layout(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model = random_model(family, LATER_FAMILIES[family] | changes)
    save(model, tmp_path, save_original_format=False)
    assert difference(tmp_path, routed_logprobs(model, IDS)) < BOUND


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_5_moe_text"])
def test_both_layouts_of_experts_have_one_fingerprint(family, tmp_path):
    model, fingerprints = random_model(family, LATER_FAMILIES[family]), set()
    for is_original in (True, False):
        with LLM(save(model, tmp_path / str(is_original), save_original_format=is_original)) as llm:
            fingerprints.add(llm.generate([1])[0].system_fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("wrapper", VISION)
def test_a_multimodal_checkpoint_loads_as_it_is(wrapper, tmp_path):
    model = random_model(f"{wrapper}_text", LATER_FAMILIES[f"{wrapper}_text"], wrapped=True)
    assert difference(save(model, tmp_path), routed_logprobs(model, IDS)) < BOUND


def test_long_rope_follows_max_model_len(tmp_path):
    model = random_model("phi3", LATER_FAMILIES["phi3"])
    short = routed_logprobs(model, IDS[:60])
    assert difference(save(model, tmp_path), short, IDS[:60], max_model_len=64) < BOUND
    assert difference(tmp_path, short, IDS[:60]) > 10 * BOUND
