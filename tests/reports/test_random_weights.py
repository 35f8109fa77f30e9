"""The four reports' scenarios on each back end, with random weights, so that none is downloaded."""

import numpy as np
import pytest

from samebit import LLM, InputEmbeddings, SamplingParams
from tests.support.answers import FP8, alone, answer, internals, run, token_ids
from tests.support.checkpoints import numbers, tiny_config, tiny_tensors, write_checkpoint
from tests.support.drafters import eager_drafting, fit_mlp
from tests.support.http import CHAT, post
from tests.support.quantized import quantize
from tests.support.servers import server_thread

pytestmark = pytest.mark.interpreted


def test_vllm_7845_fp8_with_prefix_caching(tiny, device):
    def conversation(server):
        messages, replies = [], []
        for question in ("Tides?", "Again.", "A poem.")[: device.sized(3, 2)]:
            messages.append({"role": "user", "content": question})
            own = {
                "max_tokens": device.sized(16, 2),
                "logprobs": True,
                "temperature": int(not replies),
            }
            replies.append(post(server, CHAT, messages=messages, **own))
            messages.append(replies[-1]["choices"][0]["message"])
        cached = replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [reply["choices"] for reply in replies], cached

    with server_thread(tiny, seed=3407, **FP8) as server:
        (first, some), (second, more) = conversation(server), conversation(server)
    with server_thread(tiny, seed=3407, enable_prefix_caching=False, **FP8) as server:
        assert first == second == conversation(server)[0] and 0 < some < more


@pytest.mark.parametrize("drafter", ["draft model", "mlp"])
def test_vllm_9441_speculation_beside_seeded_requests(tiny, device, drafter, tmp_path):
    prompt, tokens = token_ids(0, 9), device.sized(16, 6)
    seeds = device.sized([None] * 5 + [*range(5)], [None, 1])

    def params(seed, is_greedy):
        own = {"max_tokens": tokens, "logprobs": 1, "ignore_eos": True}
        return SamplingParams(seed=seed, temperature=float(not is_greedy), **own)

    with LLM(tiny, device="cpu", speculation=False) as plain:
        model = fit_mlp(tmp_path, plain, [prompt]) if drafter == "mlp" else tiny
    with eager_drafting(), LLM(tiny, speculative_model=model, num_speculative_tokens=4) as llm:
        outputs = run(llm, [(prompt, params(seed, n % 2 == 0)) for n, seed in enumerate(seeds)])
        assert internals(llm).scheduler.counts.accepted_tokens
    solo = [(prompt, params(own.seed, n % 2 == 0)) for n, own in enumerate(outputs)]
    assert [*map(answer, outputs)] == alone(tiny, solo)


def test_vllm_13133_an_fp8_checkpoint_with_an_fp8_cache(device, tmp_path):
    """Noise would be as far from the CPU's float16 cache as another prompt's logprobs are."""
    config, stored, _ = quantize(
        config := tiny_config(), tiny_tensors(config), "compressed, channel"
    )
    folder, ids = write_checkpoint(tmp_path, config, stored), token_ids(0, device.sized(300, 40))

    def logprobs(**settings):
        with LLM(folder, **settings) as llm:
            (output,) = llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=0))
        entries = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        return np.array([entry[token].logprob for token, entry in entries])

    ours, reference = logprobs(kv_cache_dtype="fp8", swap_space=1), logprobs(device="cpu")
    assert 0 < np.abs(ours - reference).mean() < np.abs(np.diff(reference)).mean() / 10


def test_lmdeploy_4933_the_cache_and_supplied_embeddings(tiny, device):
    length, start, end = device.sized((450, 200, 264), (50, 20, 30))
    rows, ids = numbers("rows", end - start, tiny_config()["hidden_size"]), token_ids(0, length)
    params = SamplingParams(temperature=0, max_tokens=device.sized(8, 1), logprobs=3)
    plus, minus = (
        {"prompt_token_ids": ids, "input_embeddings": [InputEmbeddings(own, start, end)]}
        for own in (rows, -rows)
    )
    with LLM(tiny) as llm:
        outputs = [llm.generate(prompt, params)[0] for prompt in (plus, minus, plus, minus)]
    cached = [0, start // 16 * 16, *[length // 16 * 16] * 2]
    assert [output.num_cached_tokens for output in outputs] == cached
    assert answer(outputs[0]) == answer(outputs[2]) != answer(outputs[1])
    assert [answer(outputs[1])] == [answer(outputs[3])] == alone(tiny, [(minus, params)])
