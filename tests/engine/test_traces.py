"""Scoring a rollout with trace_decode_token_ids gives all that sampling it gave."""

from dataclasses import replace

import pytest

from samebit import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from tests.support.answers import answer, internals, mixed_requests

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_trace_gives_the_sampled_logprobs(tiny_models, family, mode):
    digits = SamplingParams(
        seed=1, logprobs=2, structured_outputs=StructuredOutputsParams(regex=r"\d{9}")
    )
    with LLM(tiny_models[family], logprobs_mode=mode, max_num_batched_tokens=20) as llm:
        for prompt, params in [*mixed_requests(), ("a", digits)]:
            for choice in answer(*llm.generate(prompt, params))[0]:
                traced = replace(params, n=1, seed=99, trace_decode_token_ids=choice[1])
                assert answer(*llm.generate(prompt, traced))[0] == [(0, *choice[1:])]


@pytest.mark.interpreted
def test_a_trace_takes_one_step_and_may_hold_any_token(tiny):
    trace = [40, 2, 71, 41, 299]  # with an end of sequence, and a stop string
    params = SamplingParams(
        top_k=2, logprobs=0, stop="e", max_tokens=1, trace_decode_token_ids=trace
    )
    with LLM(tiny, logprobs_mode="processed_logprobs") as llm:
        (choice,) = llm.generate([5], params)[0].outputs
        counts = internals(llm).scheduler.counts
    assert (choice.token_ids, choice.finish_reason) == (trace, "length")
    assert (counts.drafts, counts.accepted_tokens) == (1, 4)
    assert min(entry[i].logprob for i, entry in zip(trace, choice.logprobs, strict=True)) < -9998


@pytest.mark.parametrize(
    ("trace", "message"), [([], "at least one"), ([301], "301"), ([5] * 512, "room for 511")]
)
def test_a_bad_trace_is_refused(llm, trace, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate([5], SamplingParams(trace_decode_token_ids=trace))


def test_a_trace_that_breaks_its_grammar_fails_alone(llm):
    form = StructuredOutputsParams(regex=r"\d{9}")
    with pytest.raises(InvalidRequestError, match=r"forbids trace_decode_token_ids\[1\]"):
        llm.generate(
            [5], SamplingParams(structured_outputs=form, trace_decode_token_ids=[20, 70, 20])
        )
    assert llm.generate([5])
