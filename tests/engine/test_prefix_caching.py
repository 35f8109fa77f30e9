import asyncio

import pytest

from samebit import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from tests.support.answers import alone, answer, internals, token_ids
from tests.support.stepping import Turnstile

pytestmark = pytest.mark.usefixtures("device")

PROMPT = token_ids(0, 70)
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=1)


def cached(llm, prompt, **fields):
    return llm.generate({"prompt_token_ids": prompt, **fields}, PARAMS)[0].num_cached_tokens


def test_a_hit_stops_at_the_first_differing_block(llm):
    assert [cached(llm, PROMPT), cached(llm, PROMPT)] == [0, 64]
    assert cached(llm, [*PROMPT[:40], 1, *PROMPT[41:]]) == 32


def test_the_last_token_is_always_computed(llm):
    assert [cached(llm, PROMPT[:64]), cached(llm, PROMPT[:64])] == [0, 48]


def test_the_next_turn_hits_on_generated_tokens(tiny, llm):
    next_turn = [*PROMPT, *llm.generate(PROMPT, PARAMS)[0].outputs[0].token_ids, 5, 6]
    (output,) = llm.generate(next_turn, PARAMS)
    assert output.num_cached_tokens == 96
    assert [answer(output)] == alone(tiny, [(next_turn, PARAMS)])


def test_only_equal_salts_share_blocks(llm):
    salts = ["a", "b", None, "", "a", None]
    assert [cached(llm, PROMPT, cache_salt=salt) for salt in salts] == [0, 0, 0, 0, 64, 64]


def test_a_reset_makes_the_next_request_cold(llm):
    cached(llm, PROMPT)
    assert llm.reset_prefix_cache()
    assert cached(llm, PROMPT) == 0


def test_caching_can_be_turned_off(tiny):
    with LLM(tiny, enable_prefix_caching=False) as llm:
        assert [cached(llm, PROMPT), cached(llm, PROMPT)] == [0, 0]


def test_concurrent_requests_and_choices_compute_their_prefix_once(llm):
    with Turnstile(internals(llm)) as turnstile:
        pass
    outputs = llm.generate([[*PROMPT[:64], i] for i in range(6)], SamplingParams(n=2, max_tokens=1))
    assert [output.num_cached_tokens for output in outputs] == [0, 64, 64, 64, 64, 64]
    assert sum(len(c.input.token_ids) for plan in turnstile.plans for c in plan.chunks) == 64 + 12


@pytest.mark.parametrize("step", range(1, 10))
def test_a_prompt_aborted_at_any_step_leaves_no_unwritten_block_behind(tiny, step):
    async def last_output(engine):
        return [output async for output in engine.generate(PROMPT, PARAMS, "id")][-1]

    async def scenario(engine):
        with Turnstile(internals(engine)) as turnstile:
            first = asyncio.create_task(last_output(engine))
            await asyncio.to_thread(turnstile.hold_at, step)
            await engine.abort("id")
        assert (await first).outputs[0].finish_reason == "abort"
        assert len(turnstile.plans) == step
        return await last_output(engine)

    with AsyncLLM(AsyncEngineArgs(tiny, max_num_batched_tokens=10)) as engine:
        output = asyncio.run(scenario(engine))
    assert output.num_cached_tokens == min(64, 10 * step // 16 * 16)
    assert [answer(output)] == alone(tiny, [(PROMPT, PARAMS)])
