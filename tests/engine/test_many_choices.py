"""Work that a request's choices share is done once, and per-choice work only when needed."""

import asyncio
from unittest import mock

from samebit import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from samebit.cache import keys
from samebit.engine import core
from samebit.scheduler.fair_queue import MAX_QUEUED
from tests.support.answers import internals, token_ids
from tests.support.drafters import eager_drafting
from tests.support.servers import wait_until
from tests.support.stepping import Turnstile


def test_the_salt_and_the_prompt_are_hashed_once_for_all_choices(llm):
    prompt = {"prompt_token_ids": token_ids(0, 10 * 16 + 1), "cache_salt": "salt"}
    with mock.patch.object(keys, "_key", wraps=keys._key) as hashes:
        llm.generate(prompt, SamplingParams(n=50, max_tokens=2))
    assert hashes.call_count == 1 + 10


def test_choices_that_never_get_their_turn_cost_nothing(tiny):
    async def main(engine):
        with Turnstile(internals(engine)) as turnstile:
            outputs = engine.generate("a", SamplingParams(n=1000, ignore_eos=True), "many")
            first = asyncio.ensure_future(anext(outputs))
            await asyncio.to_thread(turnstile.hold_at, 1)
            assert internals(engine).load().waiting == 1000 - MAX_QUEUED
            await engine.abort("many")
        return [await first, *[output async for output in outputs]][-1]

    with (
        mock.patch.object(core, "TextStopChecker", wraps=core.TextStopChecker) as checkers,
        AsyncLLM(AsyncEngineArgs(tiny)) as engine,
    ):
        last = asyncio.run(main(engine))
        wait_until(lambda: not internals(engine).has_work)
    assert [choice.finish_reason for choice in last.outputs] == ["abort"] * 1000
    assert checkers.call_count == MAX_QUEUED


def test_a_draft_model_catches_up_with_a_long_prompt_over_several_steps(tiny):
    settings = {"speculative_model": tiny, "num_speculative_tokens": 1, "max_num_seqs": 4}
    with eager_drafting(), LLM(tiny, max_num_batched_tokens=32, **settings) as llm:
        engine, calls = internals(llm), mock.Mock()
        for name, runner in (
            ("step", engine.runner),
            ("draft", engine.speculator.drafters[-1]._runner),
        ):
            runner.execute = mock.Mock(wraps=runner.execute)
            calls.attach_mock(runner.execute, name)
        llm.generate(token_ids(0, 200), SamplingParams(max_tokens=24, ignore_eos=True, seed=0))
    assert engine.scheduler.counts.accepted_tokens
    assert "draft draft" not in " ".join(name for name, _, _ in calls.mock_calls)
