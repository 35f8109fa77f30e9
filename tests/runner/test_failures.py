"""A request that fails does not affect the others."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samebit import LLM, EngineDeadError, GenerationError, SamplingParams
from tests.support.answers import (
    alone,
    answer,
    few_requests,
    internals,
    mixed_requests,
    run,
    token_ids,
)
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.servers import wait_until
from tests.support.stepping import Turnstile

pytestmark = pytest.mark.usefixtures("device")

CURSED = 1
PARAMS = SamplingParams(seed=1, logprobs=2, max_tokens=12, logit_bias={CURSED: -100})


def side_by_side(llm, bad_prompt, good_prompt):
    """Runs the two in one batch. Returns the first's error and the second's answer."""
    with ThreadPoolExecutor() as pool:
        with Turnstile(internals(llm)) as turnstile:
            good = pool.submit(llm.generate, good_prompt, PARAMS)
            turnstile.hold_at(1)
            bad = pool.submit(llm.generate, bad_prompt, PARAMS)
            wait_until(llm._background._commands.qsize)
        error, (output,) = bad.exception(), good.result()
    assert len(turnstile.plans[1].chunks) == 2
    return error, answer(output)


def test_a_nan_fails_its_request_alone_and_is_not_cached(tmp_path):
    config = tiny_config("mistral")
    tensors = tiny_tensors(config)
    tensors["model.embed_tokens.weight"][CURSED, 5] = np.nan
    folder = write_checkpoint(tmp_path, config, tensors)
    # The window hides the NaN from the last row, so only the check on the cache can find it.
    bad, good = [*token_ids(0, 20), CURSED, *token_ids(1, 100)], token_ids(2, 30)
    with LLM(folder) as llm:
        error, survivor = side_by_side(llm, bad, good)
        assert isinstance(error, GenerationError) and "NaN" in str(error)
        assert [survivor] == alone(folder, [(good, PARAMS)])
        with pytest.raises(GenerationError):
            llm.generate(bad, PARAMS)
        assert llm.generate(bad[:20], PARAMS)[0].num_cached_tokens == 0
        assert internals(llm).scheduler.pool.held == 0


def test_an_exception_inside_a_step_fails_only_the_request_that_causes_it(tiny, llm):
    forward = internals(llm).runner._forward
    real = forward.run

    def fragile(chunks, *others):
        if any(CURSED in chunk.input.token_ids for chunk in chunks):
            raise MemoryError("planted")
        return real(chunks, *others)

    forward.run = fragile
    error, survivor = side_by_side(llm, [5, CURSED], [5, 6])
    assert isinstance(error, GenerationError) and "planted" in str(error)
    assert [survivor] == alone(tiny, [([5, 6], PARAMS)])


@pytest.mark.interpreted
def test_free_blocks_full_of_nans_change_nothing(tiny, device):
    requests = device.sized(mixed_requests(), few_requests()[2:])
    with LLM(tiny, num_gpu_blocks_override=60, block_size=7) as llm:
        for cache in internals(llm).runner.caches.layers:
            if device.name == "cpu":
                cache.view()[:] = 0xFF
            else:
                for tensor in cache.cache:
                    tensor.fill_(np.nan)
        assert list(map(answer, run(llm, requests))) == alone(tiny, requests)


def test_a_dead_loop_fails_everyone_and_hangs_nobody(llm):
    internals(llm).scheduler.commit = lambda *_: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
            llm.generate("a")
