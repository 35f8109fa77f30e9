"""Renders an audit's report as one HTML page."""

import json
import os
from collections import Counter
from typing import NamedTuple

from samebit.commands.audit.answers import Answer, Token
from samebit.commands.audit.distances import MAX_DRIFT_DISTANCE, MAX_ROUNDING_DISTANCE
from samebit.commands.audit.grading import MAX_ROUNDING_SHIFT, Verdict, severity
from samebit.commands.audit.report import Finding, Report
from samebit.commands.pages import render_page

_ROWS = 6  # of tokens, from the first that differs


class Side(NamedTuple):
    """One answer in the side-by-side view, split at the first difference."""

    label: str
    answer: Answer
    before: str
    at: str  # the first token that differs
    after: str
    rows: list[tuple[int, Token]]


class Bar(NamedTuple):
    """One bar of the chart: the difference between two answers' logprobs of a token."""

    place: int
    text: str
    difference: float


def render(report: Report) -> str:
    return render_page(
        __package__,
        report=report,
        overall=_overall(report),
        line=MAX_ROUNDING_SHIFT,
        distances=(MAX_DRIFT_DISTANCE, MAX_ROUNDING_DISTANCE),
        sides=_sides,
        bars=_bars,
        steps=_steps,
    )


def _overall(report: Report) -> tuple[Verdict, str]:
    """Returns the worst verdict of the checks that ran, and how many checks had each verdict."""
    counts = Counter(check.verdict for check in report.checks)
    ran: list[Verdict] = [verdict for verdict in counts if verdict != "skipped"]
    worst = max(ran or counts, key=severity)
    tally = ", ".join(f"{counts[own]} {own}" for own in sorted(counts, key=severity, reverse=True))
    if report.error and worst == "exact":
        return "skipped", tally
    return worst, tally


def _sides(finding: Finding) -> list[Side]:
    texts = [answer.text for answer in finding.answers.values()]
    cut = len(os.path.commonprefix(texts))  # noqa: RUF071
    sides = []
    for label, answer in finding.answers.items():
        if (place := finding.token) is None or not answer.tokens:
            text = answer.text
            parts = (text[:cut], text[cut : cut + 1] or "<end>", text[cut + 1 :])
            parts = parts if len(set(texts)) > 1 else ("", "", text)
            sides.append(Side(label, answer, *parts, []))
            continue
        pieces = [token.text for token in answer.tokens]
        at = "".join(pieces[place : place + 1]) or "<end>"
        rows = list(enumerate(answer.tokens))[place : place + _ROWS]
        before, after = "".join(pieces[:place]), "".join(pieces[place + 1 :])
        is_rescored = finding.case.rule == "agrees_with_reference" and sides
        if is_rescored and rows and rows[0][1].top and rows[0][1].likeliest != at:
            # The reference scored the server's tokens, so its own text is known only this far.
            label, at, after = "what the reference prefers", rows[0][1].likeliest or "<end>", ""
        sides.append(Side(label, answer, before, at, after, rows))
    return sides


def _bars(finding: Finding) -> list[Bar]:
    """Returns a bar for each token of the first answer, as long as the contexts are equal."""
    if len(finding.answers) != 2 or finding.shift is None:
        return []
    bars, (first, second) = [], finding.answers.values()
    for place, (a, b) in enumerate(zip(first.tokens, second.tokens, strict=False)):
        other = b.logprob if a.text == b.text else b.top.get(a.text)
        if a.logprob is not None and other is not None:
            bars.append(Bar(place, a.text, other - a.logprob))
        if a.text != b.text:
            break
    return bars


def _steps(finding: Finding) -> str:
    steps = finding.case.model_dump(mode="json", exclude_defaults=True)["steps"]
    return json.dumps(steps, indent=1, ensure_ascii=False)
