"""Shrinks a failing case to a smaller one that still reproduces the fault."""

from collections.abc import Iterator
from itertools import count

from samebit.commands.audit.context import AuditContext
from samebit.commands.audit.grading import severity
from samebit.commands.audit.requests import AuditRequest, VectorRequest
from samebit.commands.audit.trial import Case, Outcome, Request, Trial

MAX_ATTEMPTS = 8
_TOKENS_SHOWN = 8  # from the first that differs


def shrink(context: AuditContext, outcome: Outcome) -> Iterator[Outcome]:
    """Runs smaller cases, and yields each one whose verdict is at least as bad."""
    tried = {outcome.case}
    while len(tried) <= MAX_ATTEMPTS:
        if not (case := next((c for c in _smaller(context, outcome) if c not in tried), None)):
            return
        tried.add(case)
        attempt = Trial(context).replay(case)
        if severity(attempt.result.grade.verdict) >= severity(outcome.result.grade.verdict):
            yield (outcome := attempt)


def _smaller(context: AuditContext, outcome: Outcome) -> Iterator[Case]:
    """Yields a case with fewer tokens, which speeds up the rest, then cases with fewer requests.

    Without salts, a server's cache is still warm from earlier trials. A request that fills it
    would then seem needless, and the case would not replay on a fresh server.
    """
    case, token = outcome.case, outcome.result.grade.token

    def shortened(request: Request) -> Request:
        fills_a_cache = request.cache is not None and request.label not in case.subjects
        if token is None or fills_a_cache or isinstance(request, VectorRequest):
            return request
        return request.replace(max_tokens=min(request.max_tokens, token + _TOKENS_SHOWN))

    yield case.model_copy(update={"steps": tuple(tuple(map(shortened, s)) for s in case.steps)})
    yield from _with_fewer_texts(case)
    extras = [
        (i, j)
        for i, step in enumerate(case.steps)
        for j, request in enumerate(step)
        if request.label not in case.subjects
        and (
            request.cache is None
            or (isinstance(request, AuditRequest) and context.target.promises_salts)
        )
    ]
    for halvings in count():
        if not (size := len(extras) >> halvings):
            return
        for start in range(0, len(extras), size):
            dropped = extras[start : start + size]
            kept = (
                tuple(request for j, request in enumerate(step) if (i, j) not in dropped)
                for i, step in enumerate(case.steps)
            )
            yield case.model_copy(update={"steps": tuple(filter(None, kept))})


def _with_fewer_texts(case: Case) -> Iterator[Case]:
    """Yields cases whose batch has only the compared text and one other, the longest first."""
    requests = {request.label: request for step in case.steps for request in step}
    alone, batch = requests[case.subjects[0]], requests[case.subjects[-1]]
    if not (isinstance(alone, VectorRequest) and isinstance(batch, VectorRequest)):
        return
    for other in sorted((t for t in batch.texts if t not in alone.texts), key=len, reverse=True):
        pair = batch.replace(texts=[t for t in batch.texts if t in (other, *alone.texts)])
        steps = tuple(tuple(pair if r is batch else r for r in step) for step in case.steps)
        yield case.model_copy(update={"steps": steps})
