"""Grades the difference between two answers. docs/guides/audit.md has the calibration."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, TypeAlias, get_args

from pydantic import BaseModel

from samebit.commands.audit.answers import END, Answer, Token
from samebit.errors import brief

Verdict: TypeAlias = Literal["exact", "skipped", "drift", "diverged", "corrupt"]

# In nats. Rounding, even to 8 bits, moves the likeliest token's logprob by less than this.
MAX_ROUNDING_SHIFT = 1.5
_TIE = 1e-3

NO_LOGPROBS = "The server gives no logprobs, so equal texts prove little."


def severity(verdict: Verdict) -> int:
    return get_args(Verdict).index(verdict)


class Grade(BaseModel):
    """The verdict of one comparison, with its reason and where the answers differ."""

    verdict: Verdict
    reason: str
    token: int | None = None  # the first that differs: in text, or else in its logprobs
    shift: float | None = None  # the most that the logprob of a likeliest token moved
    distance: float | None = None  # between two vectors, as a share of the larger norm


def skipped(reason: str) -> Grade:
    return Grade(verdict="skipped", reason=reason)


def corrupt(reason: str) -> Grade:
    return Grade(verdict="corrupt", reason=reason)


def compare(first: Answer, second: Answer, *, is_greedy: bool) -> Grade:
    """Grades two answers to one request. `is_greedy` means each token should be the likeliest."""
    same_text = (first.text, first.finish_reason) == (second.text, second.finish_reason)
    if not (first.logprobs and second.logprobs):
        if same_text:
            return skipped(NO_LOGPROBS)
        reason = "The text changed. Without logprobs, nothing says whether that was at a near-tie."
        return Grade(verdict="diverged", reason=reason)
    fork = _first_difference(first.tokens, second.tokens)
    # At the first differing token the contexts are still equal, unless one list omits tokens.
    lined_up = fork is None or not _only_lists_differ(first, second, fork)
    shared = slice(None if fork is None else fork + lined_up)
    grade = compare_scores(first.tokens[shared], second.tokens[shared])
    if grade.verdict == "corrupt" or (same_text and fork is None):
        return grade
    if fork is None:
        return corrupt(_why_unequal(first, second))
    if not lined_up:
        listed = f"the logprobs are listed for other tokens from token {fork} on"
        if same_text and grade.verdict == "drift":
            return grade
        reason = f"The text {'is equal' if same_text else 'changed'}, but {listed}."
        verdict: Verdict = "skipped" if same_text else "diverged"
        return Grade(verdict=verdict, reason=reason, token=fork, shift=grade.shift)
    change = " became ".join(brief(_text_at(a, fork), 30) for a in (first, second))
    if cause := _beyond_a_tie(first, second, fork, is_greedy=is_greedy):
        reason = f"At token {fork}, {change}, {cause}."
        return Grade(verdict="corrupt", reason=reason, token=fork, shift=grade.shift)
    moved = f"Up to there, logprobs moved by at most {grade.shift or 0:.2g}."
    reason = f"At token {fork}, {change}. {moved}"
    return Grade(verdict="diverged", reason=reason, token=fork, shift=grade.shift)


def compare_scores(first: Sequence[Token], second: Sequence[Token]) -> Grade:
    """Grades the logprobs of two token lists whose contexts are equal at each position."""
    pairs = {
        position: (a, b)
        for position, (a, b) in enumerate(zip(first, second, strict=False))
        if a.logprob is not None and b.logprob is not None
    }
    if not pairs:
        return skipped(NO_LOGPROBS)
    shifts = {position: shift_at(*pair) for position, pair in pairs.items()}
    shift = max(shifts.values())
    if shift > MAX_ROUNDING_SHIFT:
        position = next(position for position, own in shifts.items() if own > MAX_ROUNDING_SHIFT)
        reason = (
            f"At token {position}, the likeliest token's logprob moved by {shifts[position]:.2f}."
        )
        return Grade(verdict="corrupt", reason=reason, token=position, shift=shift)
    for position, pair in pairs.items():
        if not _has_same_scores(*pair):
            reason = f"Logprobs moved by up to {shift:.2g}, from token {position} on."
            return Grade(verdict="drift", reason=reason, token=position, shift=shift)
    return Grade(verdict="exact", reason="Every logprob is equal.", shift=0)


def passes_over_likeliest(answer: Answer) -> bool:
    """Whether any token of the answer was not the likeliest at its position."""
    return any(token.shortfall > _TIE for token in answer.tokens)


def _first_difference(first: Sequence[Token], second: Sequence[Token]) -> int | None:
    """Returns the first position at which the tokens differ. A missing end token is ignored."""
    texts = zip_longest((t.text for t in first), (t.text for t in second), fillvalue=END)
    return next((position for position, (a, b) in enumerate(texts) if a != b), None)


def _only_lists_differ(first: Answer, second: Answer, fork: int) -> bool:
    """Whether the texts agree past the differing token. Streams omit tokens that they hold back."""
    if first.text == second.text:
        return first.finish_reason == second.finish_reason
    reach = max(sum(len(t.text) for t in answer.tokens[: fork + 1]) for answer in (first, second))
    return first.text[:reach] == second.text[:reach]


def _text_at(answer: Answer, position: int) -> str:
    return "".join(token.text for token in answer.tokens[position : position + 1]) or "<end>"


def shift_at(a: Token, b: Token) -> float:
    """Returns how far the logprob of either side's likeliest token moved."""
    if not (a.top and b.top):
        assert a.logprob is not None and b.logprob is not None
        return abs(a.logprob - b.logprob) if a.text == b.text else 0.0
    return max(_move(a.likeliest, a, b), _move(b.likeliest, b, a))


def _move(text: str, here: Token, there: Token) -> float:
    if text in there.top:
        return abs(here.top[text] - there.top[text])
    # `there` ranks it below all its listed tokens, except perhaps the sampled one.
    listed = [value for other, value in there.top.items() if other != there.text]
    return max(0.0, here.top[text] - min(listed, default=there.top[there.likeliest]))


def _has_same_scores(a: Token, b: Token) -> bool:
    if a.text == b.text and a.logprob != b.logprob:
        return False
    return all(a.top[text] == b.top[text] for text in a.top.keys() & b.top.keys())


def _beyond_a_tie(first: Answer, second: Answer, fork: int, *, is_greedy: bool) -> str | None:
    """Returns why a near-tie cannot explain the differing token, or None if it can."""
    shorter = min(first, second, key=lambda answer: len(answer.tokens))
    if fork < len(shorter.tokens):
        a, b = first.tokens[fork], second.tokens[fork]
        if len(a.top.keys() & b.top.keys()) > 1 and _has_same_scores(a, b):
            return "though no logprob moved there"
    elif shorter.finish_reason != "stop" and all(
        map(_has_same_scores, first.tokens, second.tokens)
    ):
        return "though no logprob moved, and the shorter answer did not stop by itself"
    for one, other in ((first, second), (second, first)):
        worst = max(token.shortfall for token in one.tokens)
        if is_greedy and worst > MAX_ROUNDING_SHIFT and not passes_over_likeliest(other):
            return f"and one greedy answer has a token {worst:.2f} below the likeliest"
    return None


def _why_unequal(first: Answer, second: Answer) -> str:
    if first.text != second.text:
        return "The tokens are equal, and the texts made of them are not."
    reasons = f"{brief(first.finish_reason)} and {brief(second.finish_reason)}"
    return f"The tokens are equal, and the finish reasons are {reasons}."
