"""Each sampling parameter does what it says."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from samebit import LLM, SamplingParams
from tests.support.answers import answer, token_ids
from tests.support.checkpoints import VOCAB
from tests.support.tokenizers import EOS

pytestmark = pytest.mark.usefixtures("device")

PROMPT = [*token_ids(0, 11), 70]  # it ends with a whole character


@pytest.fixture
def llm(tiny_models):
    with LLM(tiny_models["qwen2"], max_logprobs=VOCAB) as opened:
        yield opened


def one(llm, **settings):
    return llm.generate(PROMPT, SamplingParams(**{"seed": 1, **settings}))[0].outputs[0]


def letters(llm, text):
    return [llm._model.tokenizer.encode(letter)[0] for letter in text]


@pytest.mark.parametrize(
    "setting", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-9}]
)
def test_the_narrowest_filters_are_greedy(llm, setting):
    assert one(llm, **setting).token_ids == one(llm, temperature=0).token_ids != one(llm).token_ids


def test_top_k_of_zero_or_minus_one_is_off(llm):
    assert one(llm, top_k=0) == one(llm, top_k=-1) == one(llm, top_k=VOCAB)


def test_frequencies_follow_the_models_distribution(llm):
    (entry,) = one(llm, max_tokens=1, logprobs=VOCAB).logprobs
    p = np.array([math.exp(entry[token].logprob / 1.3) for token in range(VOCAB)])
    outputs = llm.generate(
        [PROMPT[:]] * 8,
        [SamplingParams(seed=s, n=1000, max_tokens=1, temperature=1.3) for s in range(8)],
    )
    counts = np.bincount(
        [c.token_ids[0] for output in outputs for c in output.outputs], minlength=VOCAB
    )
    expected = p / p.sum() * counts.sum()
    common = expected >= 5
    pooled = [np.append(x[common], x[~common].sum()) for x in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.7},
        {"frequency_penalty": 0.4},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.3, "presence_penalty": 2},
    ],
    ids=str,
)
def test_penalties_follow_their_formulas(llm, setting):
    choice = one(llm, temperature=0, max_tokens=60, ignore_eos=True, logprobs=VOCAB, **setting)
    assert choice.token_ids != one(llm, temperature=0, max_tokens=60, ignore_eos=True).token_ids
    for position, entry in enumerate(choice.logprobs):
        seen = Counter(choice.token_ids[:position])
        if "repetition_penalty" in setting:  # it scales logits, which logprobs do not show
            unseen = [token for token in entry if token not in seen and token not in PROMPT]
            token = choice.token_ids[position]
            assert token not in unseen or entry[token].rank == min(entry[t].rank for t in unseen)
        else:
            penalty = {
                t: setting.get("frequency_penalty", 0) * n + setting.get("presence_penalty", 0)
                for t, n in seen.items()
            }
            assert choice.token_ids[position] == max(
                entry, key=lambda t: entry[t].logprob - penalty.get(t, 0)
            )


def test_the_repetition_penalty_covers_the_prompt_and_the_others_do_not(llm):
    favourite = {"temperature": 0, "max_tokens": 1, "logit_bias": {PROMPT[0]: 20}}
    assert one(llm, **favourite, frequency_penalty=2, presence_penalty=2).token_ids == PROMPT[:1]
    assert one(llm, **favourite, repetition_penalty=1000).token_ids != PROMPT[:1]


def test_logprobs_are_of_the_raw_logits(llm):
    raw = one(llm, max_tokens=1, logprobs=VOCAB).logprobs[0]
    choice = one(llm, max_tokens=1, logprobs=2, temperature=0.3, logit_bias={9: 100})
    best = sorted(raw, key=lambda token: raw[token].rank)[:2]
    assert list(choice.logprobs[0].items()) == [(token, raw[token]) for token in (9, *best)]
    assert choice.cumulative_logprob == raw[9].logprob
    assert sum(math.exp(item.logprob) for item in raw.values()) == pytest.approx(1, abs=1e-5)


def test_zero_logprobs_gives_the_chosen_token_alone(llm):
    choice = one(llm, logprobs=0)
    assert [list(entry) for entry in choice.logprobs] == [[token] for token in choice.token_ids]
    assert one(llm).logprobs is None


def test_choices_differ_repeat_and_begin_with_the_single_answer(llm):
    first, second = llm.generate([PROMPT] * 2, SamplingParams(seed=1, n=4))
    assert answer(first) == answer(second)
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 4
    assert first.outputs[0] == one(llm)


def test_end_of_sequence_stops_unless_it_is_ignored(llm):
    choice = one(llm, logit_bias={EOS: 100})
    assert (choice.token_ids, choice.text, choice.finish_reason, choice.stop_reason) == (
        [EOS],
        "",
        "stop",
        None,
    )
    choice = one(
        llm, logit_bias={EOS: 100}, ignore_eos=True, max_tokens=2, skip_special_tokens=False
    )
    assert (choice.text, choice.finish_reason) == ("<|im_end|><|im_end|>", "length")


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, "x")])
def test_a_stop_id_stays_in_the_ids_and_leaves_the_text(llm, include, text):
    x = letters(llm, "x")
    choice = one(
        llm,
        allowed_token_ids=x,
        stop_token_ids=x,
        include_stop_str_in_output=include,
        ignore_eos=True,
    )
    assert (choice.token_ids, choice.text, choice.stop_reason) == (x, text, x[0])


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_may_span_tokens(llm, include):
    settings = {"allowed_token_ids": letters(llm, "xyz"), "temperature": 100, "max_tokens": 200}
    whole = one(llm, **settings).text
    end = whole.index("xyz") + 3
    choice = one(llm, **settings, stop=["q", "xyz"], include_stop_str_in_output=include)
    assert (choice.text, len(choice.token_ids)) == (whole[: end if include else end - 3], end)
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "xyz")


def test_a_half_matched_stop_string_is_not_lost_at_the_end(llm):
    assert one(llm, allowed_token_ids=letters(llm, "x"), stop="xxxy", max_tokens=5).text == "xxxxx"


def test_min_tokens_holds_off_every_kind_of_stop(llm):
    assert one(llm, logit_bias={EOS: 100}, min_tokens=5).token_ids.index(EOS) == 5
    assert one(llm, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=3).token_ids.index(9) == 3
    assert one(llm, allowed_token_ids=letters(llm, "x"), stop="x", min_tokens=4).text == "xxxx"


def test_generation_ends_at_the_context_limit(llm):
    for max_tokens in (None, 10_000):
        choice = one(llm, max_tokens=max_tokens, ignore_eos=True)
        assert (len(PROMPT) + len(choice.token_ids), choice.finish_reason) == (512, "length")


def test_the_prompt_is_cut_only_on_request(llm):
    assert (
        llm.generate(PROMPT, SamplingParams(truncate_prompt_tokens=5))[0].prompt_token_ids
        == PROMPT[-5:]
    )
    (output,) = llm.generate(PROMPT * 50, SamplingParams(truncate_prompt_tokens=-1, max_tokens=12))
    assert output.prompt_token_ids == (PROMPT * 50)[-500:]
