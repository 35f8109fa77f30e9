from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit import LLM, SamplingParams
from samebit.speculation import suffix
from samebit.speculation.suffix import SuffixDrafter
from tests.support.answers import internals, token_ids
from tests.support.drafters import eager_drafting
from tests.support.servers import server_thread
from tests.support.simulator import make_sequence

PASSAGE = [*range(100, 140)]


def drafted(drafter, sequence, count):
    drafts = []
    while len(drafts) < count and (found := drafter.propose({sequence: drafts})):
        drafts.append(found[sequence].token_id)
    return drafts


def finished(prompt, output, **options):
    sequence = make_sequence(0, prompt, 10**6, **options)
    sequence.output_ids += output
    return sequence


@pytest.fixture
def drafter():
    return SuffixDrafter(shares_replies=True)


def test_the_longest_match_wins_then_the_commonest_token_then_the_latest(drafter):
    for number, (prompt, expected) in enumerate(
        [([1, 2, 7, 2, 8, 2, 8, 1, 2], 7), ([2, 7, 2, 7, 2, 8, 9, 2], 7), ([2, 7, 2, 8, 9, 2], 8)]
    ):
        assert drafted(drafter, make_sequence(number, prompt, 9), 1) == [expected]
    assert drafted(drafter, make_sequence(9, [1, 2, 3], 9), 1) == []


@pytest.mark.parametrize(
    ("edit", "resumed"), [([7], 121), ([7, 8, 9, 121], 122), ([7, 8, 125], 126), ([7, 120], 121)]
)
def test_a_copy_resumes_past_an_edit(drafter, edit, resumed):
    sequence = make_sequence(0, [*PASSAGE, 121, 1, 125, 2, 120, 3], 99)
    for token_id in [*PASSAGE[:20], *edit]:
        sequence.output_ids.append(token_id)
        drafts = drafted(drafter, sequence, 3)
    assert drafts == [resumed, resumed + 1, resumed + 2]


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 3), max_size=9)] * 3), max_size=12))
def test_any_drafts_may_follow_any_others(steps):
    drafter, sequence = SuffixDrafter(shares_replies=True), make_sequence(0, [0, 1, 2, 3], 999)
    for new, *tries in steps:
        sequence.output_ids += new
        for drafts in tries:
            found = drafter.propose({sequence: drafts})
            assert all(0 <= token.token_id < 4 and 0 < token.prior < 1 for token in found.values())
        drafter.remember(sequence)


def test_replies_are_shared_only_within_a_scope(drafter):
    drafter.remember(finished([5, 6], PASSAGE, salt="a"))
    same, salted, adapted = (make_sequence(n, [5, 6], 9, salt=own) for n, own in enumerate("aba"))
    adapted.prompt = replace(adapted.prompt, adapter="digest")
    assert [drafted(drafter, own, 99) for own in (same, salted, adapted)] == [PASSAGE, [], []]
    drafter.reset_prefix_cache()
    assert drafted(drafter, same, 9) == []


def test_the_history_is_bounded_and_keeps_the_latest(drafter, monkeypatch):
    for name, limit in {"SCOPE_TOKENS": 200, "HISTORY_TOKENS": 1000, "MAX_SCOPES": 12}.items():
        monkeypatch.setattr(suffix, name, limit)
    for number in range(600):
        reply = [*range(1000 * number, 1000 * number + (3, 40, 500)[number // 200])]
        drafter.remember(finished([1], reply, salt=(salt := str(number % 3 and number))))
        texts = drafter._replies.values()
        assert len(texts) <= 12 and max(text.size for text in texts) <= 200
        assert sum(text.size - 1 for text in texts) == drafter._history_tokens <= 1000
        assert drafted(drafter, make_sequence(number, reply[-3:-1], 9, salt=salt), 1) == reply[-1:]


@pytest.mark.parametrize("caching", [True, False])
def test_a_repeated_request_is_drafted_unless_the_prefix_cache_is_off(tiny, caching):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    with eager_drafting(), LLM(tiny, enable_prefix_caching=caching) as llm:
        first, second = (llm.generate(token_ids(0, 9), params)[0].outputs[0] for _ in range(2))
        assert (internals(llm).scheduler.counts.accepted_tokens > 40) == caching
    assert first.token_ids == second.token_ids


def test_api_keys_do_not_share_replies(tiny):
    body = {"prompt": token_ids(0, 9), "seed": 1, "max_tokens": 60, "ignore_eos": True}
    with eager_drafting(), server_thread(tiny, http={"api_keys": ["a", "b"]}) as server:
        counts, gains = server.background.engine.scheduler.counts, []
        for key in "aba":
            before, headers = counts.accepted_tokens, {"Authorization": f"Bearer {key}"}
            server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
            gains.append(counts.accepted_tokens - before > 40)
    assert gains == [False, False, True]
