"""Finds where two answers part, and how far their logprobs are apart."""

import math
import os
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import BaseModel

from samebit.commands.diff.answers import Answer

Kind: TypeAlias = Literal["equal", "drifted", "parted", "only_in_a", "only_in_b", "skipped"]
_BEFORE, _AFTER = 300, 600  # the characters that are kept around a parting


class Branch(BaseModel):
    """One run's side of a comparison."""

    place: str | None = None  # its file and line
    seed: int | None = None
    finish_reason: str | None = None
    token_id: int | None = None  # these four are about the first token that differs
    token: str | None = None
    logprob: float | None = None
    other_logprob: float | None = None  # what this run's model gives the other run's token
    before: str = ""  # the text around it
    at: str = ""
    after: str = ""


class Comparison(BaseModel):
    """The result for one choice, vector or score. See docs/reference/records.md."""

    kind: Kind
    custom_id: str | int | None = None
    choice: int = 0
    prompt: str = ""
    note: str | None = None
    token: int | None = None
    character: int | None = None
    shift: float | None = None
    cosine: float | None = None
    a: Branch | None = None
    b: Branch | None = None

    def with_shift(self) -> "Comparison":
        """Sets `shift` from the two tokens' logprobs, as far as both runs have them."""
        assert self.a and self.b
        pairs = ((self.a.logprob, self.b.other_logprob), (self.b.logprob, self.a.other_logprob))
        shifts = [abs(x - y) for x, y in pairs if x is not None and y is not None]
        self.shift = max(shifts, default=None)
        return self


def compare(a: Answer, b: Answer) -> tuple[Comparison, list[float]]:
    """Also returns B's logprob less A's, for each token before they part."""
    if a.numbers and b.numbers:
        return _between_numbers(a, b), []
    place = first_difference(a, b)
    pairs = [*zip(a.prompt_logprobs, b.prompt_logprobs, strict=False)]
    prompt = len(pairs := pairs if all(_first(x) == _first(y) for x, y in pairs) else [])
    pairs += zip(a.logprobs, b.logprobs, strict=False)
    if place is None and (a.texts, a.finish, a.form) == (b.texts, b.finish, b.form):
        shifts = [_own(y) - _own(x) for x, y in pairs]
        moves = [max((abs(x[k] - y[k]) for k in x.keys() & y.keys()), default=0) for x, y in pairs]
        if not any(moves):
            return Comparison(kind="equal"), shifts
        found = Comparison(kind="drifted", shift=max(moves), a=whole(a), b=whole(b))
        if (first_move := next(i for i, move in enumerate(moves) if move)) < prompt:
            found.note = "They begin in the prompt's logprobs."
        else:
            found.token = first_move - prompt
        return found, shifts
    cut = len(os.path.commonprefix([a.text, b.text]))  # noqa: RUF071
    first, second = _branch(a, b, place, cut), _branch(b, a, place, cut)
    found = Comparison(kind="parted", token=place, character=cut, a=first, b=second)
    if a.seed != b.seed and None not in (a.seed, b.seed):
        found.note = "The seeds differ."
    if place is None and a.text == b.text:
        found.note = (
            "The text is the same, but it ends or splits into reasoning and calls otherwise."
        )
    return found.with_shift(), [_own(y) - _own(x) for x, y in pairs[: prompt + (place or 0)]]


def first_difference(a: Answer, b: Answer) -> int | None:
    """Returns the index of the first token that differs, if both answers tell their tokens."""
    tokens: tuple[list[Any], ...] = ([*a.token_ids], [*b.token_ids])
    if not all(tokens):
        tokens = tuple([next(iter(entry)) for entry in own.logprobs] for own in (a, b))
    if not all(tokens) or tokens[0] == tokens[1]:
        return None
    return len(os.path.commonprefix(tokens))  # noqa: RUF071


def whole(answer: Answer) -> Branch:
    return around(answer.text, 0, 0).model_copy(
        update={"seed": answer.seed, "finish_reason": answer.finish}
    )


def around(text: str, start: int, end: int) -> Branch:
    before, after = text[:start], text[end:]
    return Branch(
        before="…" * (len(before) > _BEFORE) + before[-_BEFORE:],
        at=text[start:end],
        after=after[:_AFTER] + "…" * (len(after) > _AFTER),
    )


def _branch(own: Answer, other: Answer, place: int | None, cut: int) -> Branch:
    text = own.text
    start = max(text.rfind(" ", 0, cut), text.rfind("\n", 0, cut), cut - 20, -1) + 1
    end = min(i for i in (text.find(" ", cut + 1), text.find("\n", cut + 1), cut + 20) if i >= 0)
    branch = around(text, start, end)
    branch.seed, branch.finish_reason = own.seed, own.finish
    if place is not None and place < len(own.token_ids):
        branch.token_id = own.token_ids[place]
    if place is not None and place < len(own.logprobs):
        branch.token, branch.logprob = next(iter(own.logprobs[place].items()))
        if (
            place < len(other.logprobs)
            and (theirs := next(iter(other.logprobs[place]))) != branch.token
        ):
            branch.other_logprob = own.logprobs[place].get(theirs)
    return branch


def _between_numbers(a: Answer, b: Answer) -> Comparison:
    if (a.texts, a.numbers) == (b.texts, b.numbers):
        return Comparison(kind="equal")
    found = Comparison(kind="parted", a=whole(a), b=whole(b))
    if a.texts == b.texts and len(a.numbers) == len(b.numbers):
        x, y = np.array(a.numbers), np.array(b.numbers)
        found.kind, found.shift = "drifted", _finite(np.abs(x - y).max())
        if len(x) > 1 and (norms := np.linalg.norm(x) * np.linalg.norm(y)):
            found.cosine = _finite(x @ y / norms)
    return found


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _first(entry: dict[str, float]) -> str:
    return next(iter(entry))


def _own(entry: dict[str, float]) -> float:
    return next(iter(entry.values()))
