"""Recurrent states and sliding windows keep only some of the past, and still give the same bits."""

import pytest

from samebit import LLM, SamplingParams
from samebit.step import CacheKind
from tests.support.answers import alone, answer, internals, run, token_ids
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.drafters import eager_drafting
from tests.support.tokenizers import EOS

LONG = {"max_position_embeddings": 4096}
SMALL_STEPS = {"max_num_batched_tokens": 64}
PARAMS = SamplingParams(seed=1, logprobs=1, max_tokens=40, ignore_eos=True)
BRIEF = SamplingParams(seed=1, logprobs=1, max_tokens=2)


def text(seed, count):
    """Tokens without the end of a message."""
    return [token if token != EOS else 9 for token in token_ids(seed, count)]


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma3_text", "mistral"])
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), tiny_config(request.param, **LONG))


def hits_in_turn(model, prompts, params=BRIEF):
    with LLM(model, **SMALL_STEPS) as llm:
        assert len(internals(llm).scheduler.tables.managers) == 2
        outputs = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert list(map(answer, outputs)) == alone(model, [(prompt, params) for prompt in prompts])
    return [output.num_cached_tokens for output in outputs]


def test_a_repeat_hits_and_so_does_the_second_prompt_that_parts_from_it(model):
    opening = text(0, 640)
    first, *branches = (opening + text(seed, 700) for seed in (1, 2, 3))
    hits = hits_in_turn(model, [first, first, *branches])
    assert hits in ([0, 1328, 0, 640], [0, 1328, 512, 640])  # a window keeps a prompt's opening


def test_a_shared_system_prompt_hits_at_once(model):
    system = [*text(0, 700), EOS]
    assert hits_in_turn(model, [system + text(seed, 700) for seed in (1, 2)]) == [0, 688]


def test_a_new_question_about_a_long_text_hits(model):
    prompts = [text(0, 1500) + text(seed, 100) for seed in (1, 2)]
    assert hits_in_turn(model, prompts)[1] >= 1500 - 32


def test_a_chats_next_turn_hits_with_or_without_the_reply(model):
    prompt = text(0, 1000)
    with LLM(model, **SMALL_STEPS) as llm:
        reply = llm.generate(prompt, PARAMS)[0].outputs[0].token_ids
        turns = [prompt + reply + text(1, 20), prompt[:-4] + text(2, 20)]
        outputs = [llm.generate(turn, BRIEF)[0] for turn in turns]
    assert [output.num_cached_tokens for output in outputs] == [1024, 992]
    assert list(map(answer, outputs)) == alone(model, [(turn, BRIEF) for turn in turns])


def test_prompts_that_arrive_together_compute_their_opening_once(model):
    requests = [(text(0, 640) + text(seed, 700), BRIEF) for seed in (1, 2, 3)]
    with LLM(model, max_num_batched_tokens=2048) as llm:
        outputs = run(llm, requests)
    assert [output.num_cached_tokens for output in outputs] == [0, 640, 640]
    assert list(map(answer, outputs)) == alone(model, requests)


@pytest.mark.parametrize("drafter", ["[ngram]", "itself", "qwen3_5_moe_text"])
def test_rejected_drafts_leave_no_trace_in_the_answer_or_the_cache(model, tiny_models, drafter):
    prompt = text(0, 9) * 5
    params = SamplingParams(
        seed=1, logprobs=1, max_tokens=100, temperature=4, allowed_token_ids=prompt[:3]
    )
    name = {"[ngram]": drafter, "itself": model}.get(drafter) or tiny_models[drafter]
    with eager_drafting(), LLM(model, speculative_model=name, **SMALL_STEPS) as llm:
        (first,) = llm.generate(prompt, params)
        (second,) = llm.generate(longer := prompt + first.outputs[0].token_ids, BRIEF)
        counts = internals(llm).scheduler.counts
    assert counts.accepted_tokens > 10 and second.num_cached_tokens == 144
    assert (counts.accepted_tokens == counts.draft_tokens) == (drafter == "itself")
    assert [answer(first), answer(second)] == alone(model, [(prompt, params), (longer, BRIEF)])


@pytest.mark.parametrize("swap_space", [0, 1])
def test_preempted_sequences_resume(model, swap_space):
    params = SamplingParams(seed=1, logprobs=1, max_tokens=150, ignore_eos=True)
    requests = [(text(seed, 90), params) for seed in range(4)]
    pool = {"num_gpu_blocks_override": 25, "max_model_len": 400, "swap_space": swap_space}
    with LLM(model, **pool, **SMALL_STEPS) as llm:
        outputs = run(llm, requests)
        counts = internals(llm).scheduler.counts
    assert counts.preemptions >= 2 and bool(counts.swapped_in_blocks) == bool(swap_space)
    assert list(map(answer, outputs)) == alone(model, requests)


def test_a_snapshot_comes_back_from_swap(tiny_models):
    model, prompts = tiny_models["qwen3_5_text"], [text(seed, 30) for seed in range(30)]
    with LLM(model, num_gpu_blocks_override=32, swap_space=1) as llm:
        first, *_ = llm.generate(prompts, BRIEF)
        (again,) = llm.generate(prompts[0], BRIEF)
        assert internals(llm).runner.caches.swappers[CacheKind.STATE]._checksums
    assert again.num_cached_tokens == 16 and answer(again) == answer(first)


def test_at_32000_tokens_five_windowed_layers_in_six_need_under_a_quarter(tmp_path):
    """It counts every block that was ever written, whether a sequence or the cache holds it."""
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "hidden_size": 8}
    layers = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 1024}
    config = tiny_config("gemma3_text", max_position_embeddings=32768, **sizes, **layers)
    with LLM(write_checkpoint(tmp_path, config), max_num_batched_tokens=512) as llm:
        llm.generate([*text(0, 999), EOS, *text(1, 31000)], BRIEF)
        full, window = (own.pool._touched for own in internals(llm).scheduler.tables.managers)
    print(f"share of the KV memory: {(share := (full + 5 * window) / (6 * full)):.3f}")
    assert full == 2001 and share < 0.25
