"""The promise: a request's answer equals that of the request run alone and cold."""

import random
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from samebit import LLM, SamplingParams
from tests.support.answers import (
    PROSE,
    SMOL,
    alone,
    answer,
    entry_bits,
    few_requests,
    internals,
    mixed_requests,
    run,
    token_ids,
)
from tests.support.checkpoints import ALL_FAMILIES, FAMILIES
from tests.support.pinned import PINNED, answer_digest

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.interpreted
def test_under_any_schedule(tiny_models, device):
    requests = device.sized(mixed_requests(), few_requests())
    expected = cache(lambda family: alone(tiny_models[family], requests))
    unshrunk = {"phases": [Phase.generate]} if device.name == "cuda" else {}  # for lack of time

    @settings(**unshrunk, **device.sized({}, {"max_examples": 2}))
    @given(
        family=st.sampled_from(device.sized([*FAMILIES], ["qwen3"])),
        order=st.permutations(range(len(requests))),
        block_size=st.sampled_from([1, 5, 8, 16, 32, 48]),
        pool_tokens=st.sampled_from([180, 260, 4000]),
        others=st.fixed_dictionaries(
            {
                "max_num_batched_tokens": st.integers(device.sized(1, 37), 400),
                "max_num_seqs": st.integers(device.sized(1, 4), 12),
                "threads": st.integers(1, 4),
                "enable_prefix_caching": st.sampled_from([True, False]),
                "enforce_eager": st.booleans(),
            }
        ),
    )
    def check(family, order, block_size, pool_tokens, others):
        pool = {"block_size": block_size, "num_gpu_blocks_override": -(-pool_tokens // block_size)}
        with LLM(tiny_models[family], **pool, **others) as llm:
            for _ in ("cold", "warm"):
                outputs = run(llm, [requests[i] for i in order])
                assert list(map(answer, outputs)) == [expected(family)[i] for i in order]
            assert internals(llm).scheduler.pool.held == 0

    check()


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_on_every_kernel_set_and_every_machine(tiny_models, family, kernel_set, monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    assert answer_digest(tiny_models[family]) == PINNED[family]


@pytest.mark.parametrize("caching", [True, False])
def test_when_preempted(tiny, caching):
    params = [
        SamplingParams(seed=i, max_tokens=60, logprobs=1, ignore_eos=True, frequency_penalty=0.3)
        for i in range(4)
    ]
    requests = [(token_ids(i, 20), own) for i, own in enumerate(params)]
    with LLM(tiny, num_gpu_blocks_override=8, enable_prefix_caching=caching) as llm:
        outputs = run(llm, requests)
        assert internals(llm).scheduler.counts.preemptions >= 2
    assert list(map(answer, outputs)) == alone(tiny, requests)
    assert [len(output.outputs[0].logprobs) for output in outputs] == [60] * 4


@pytest.mark.parametrize("cached", [0, 16, 48, 128, 144])
@pytest.mark.parametrize("kind", ["float16", "fp8"])
def test_however_much_of_the_prompt_is_cached(tiny, device, cached, kind):
    prompt = token_ids(0, 150)
    params = SamplingParams(seed=1, logprobs=5, max_tokens=device.sized(16, 2))
    with LLM(tiny, kv_cache_dtype=kind) as llm:
        llm.generate([*prompt[:cached], 1], SamplingParams(max_tokens=1))
        (output,) = llm.generate(prompt, params)
    assert output.num_cached_tokens == cached
    assert [answer(output)] == alone(tiny, [(prompt, params)], kv_cache_dtype=kind)


def assert_scoring_equals_decoding(llm, prompt):
    (decoded,) = llm.generate(
        prompt, SamplingParams(seed=3, max_tokens=40, logprobs=4, ignore_eos=True)
    )
    ids = decoded.prompt_token_ids + decoded.outputs[0].token_ids
    first, second = (
        llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=4))[0] for _ in range(2)
    )
    assert answer(first) == answer(second)
    assert len(first.prompt_logprobs) == len(ids) and first.prompt_logprobs[0] is None
    assert entry_bits(first.prompt_logprobs[-40:]) == entry_bits(decoded.outputs[0].logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_scoring_gives_the_logprobs_of_decoding(tiny_models, family):
    with LLM(tiny_models[family], max_num_batched_tokens=150) as llm:
        assert_scoring_equals_decoding(llm, token_ids(0, 200))


@pytest.mark.slow
class TestOnRealWeights:
    REQUESTS = (
        (PROSE[:650], SamplingParams(temperature=0, max_tokens=24, logprobs=5)),
        (PROSE[:400], SamplingParams(seed=7, top_p=0.95, max_tokens=24, logprobs=5, n=2)),
        ("The tide", SamplingParams(seed=8, max_tokens=40, logprobs=5, prompt_logprobs=1)),
    )

    @classmethod
    @cache
    def solo(cls, device):
        return alone(SMOL, cls.REQUESTS, device=device.name)

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"max_num_batched_tokens": 37, "block_size": 8, "threads": 3},
            {"num_gpu_blocks_override": 13, "enable_prefix_caching": False},
        ],
        ids=["defaults", "small chunks", "preempted"],
    )
    def test_among_strangers_cold_and_warm(self, device, settings):
        solo = self.solo(device)
        strangers = [
            (PROSE[i * 90 :][:60], SamplingParams(top_k=i, max_tokens=30, min_tokens=30))
            for i in range(4)
        ]
        requests, shuffler = [*self.REQUESTS, *strangers], random.Random(0)
        with LLM(SMOL, **settings) as llm:
            for _ in ("cold", "warm"):
                order = shuffler.sample(range(len(requests)), len(requests))
                outputs = dict(zip(order, run(llm, [requests[i] for i in order]), strict=True))
                assert [answer(outputs[i]) for i in range(len(solo))] == solo, order
            counts = internals(llm).scheduler.counts
            assert (
                counts.preemptions
                if "num_gpu_blocks_override" in settings
                else counts.cache_hit_tokens
            )

    def test_scoring_gives_the_logprobs_of_decoding(self):
        with LLM(SMOL) as llm:
            assert_scoring_equals_decoding(llm, PROSE[:500])

    @pytest.mark.cpu_only
    def test_on_every_kernel_set(self, kernel_set, monkeypatch):
        monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
        with LLM(SMOL) as llm:
            (output,) = llm.generate("The tide", SamplingParams(seed=8, max_tokens=3, logprobs=0))
        (choice,) = output.outputs
        logprobs = [
            entry[i].logprob.hex()
            for i, entry in zip(choice.token_ids, choice.logprobs, strict=True)
        ]
        assert (output.system_fingerprint, choice.text, logprobs) == (
            "samebit-f32-v1-42183e784a8d980f",
            "\u2019s increasing",
            ["-0x1.a199740000000p+2", "-0x1.e165d40000000p-3", "-0x1.eb2f620000000p+2"],
        )
