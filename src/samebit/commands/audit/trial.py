"""Sends a check's requests, and records the sequence of requests behind each result."""

import inspect
import secrets
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self, TypeAlias

from pydantic import Discriminator, Field, Tag, model_validator

from samebit.commands.audit.context import AuditContext
from samebit.commands.audit.deployment import CannotRunError
from samebit.commands.audit.requests import AuditRequest, StrictModel, VectorRequest
from samebit.commands.audit.rules import RULES, Exchange, Rule, RuleResult, equal_vectors
from samebit.commands.audit.vectors import VectorExchange


def _task_of(request: object) -> str:
    has_texts = isinstance(request, dict) and "texts" in request
    return "embed" if has_texts or isinstance(request, VectorRequest) else "generate"


Request: TypeAlias = Annotated[
    Annotated[AuditRequest, Tag("generate")] | Annotated[VectorRequest, Tag("embed")],
    Discriminator(_task_of),
]
Step = Annotated[tuple[Request, ...], Field(min_length=1, max_length=16)]  # sent concurrently


class Case(StrictModel):
    """A replayable test case: requests to send, and the rule that grades their replies.

    Only the replies to the requests that `subjects` names are graded.
    """

    rule: str
    subjects: tuple[str, ...] = Field(min_length=1)
    steps: tuple[Step, ...] = Field(max_length=16)

    @model_validator(mode="after")
    def _check_rule_and_subjects(self) -> Self:
        labels = [request.label for step in self.steps for request in step]
        if any(labels.count(label) != 1 for label in self.subjects):
            raise ValueError("each subject must label one request")
        if any(len({request.to for request in step}) > 1 for step in self.steps):
            raise ValueError("a step must go to one server")
        try:
            inspect.signature(RULES[self.rule]).bind(None, *self.subjects)
        except (KeyError, TypeError) as error:
            raise ValueError("there is no such rule for so many subjects") from error
        return self

    @model_validator(mode="after")
    def _check_vectors(self) -> Self:
        requests = [request for step in self.steps for request in step]
        of_vectors = RULES[self.rule] is equal_vectors
        if any(isinstance(request, VectorRequest) != of_vectors for request in requests):
            raise ValueError("the rule does not grade this kind of request")
        if texts := {r.label: r.texts for r in requests if isinstance(r, VectorRequest)}:
            alone, other = (texts[label] for label in self.subjects)
            if len(alone) != 1 or alone[0] not in other:
                raise ValueError("the first subject must have one text, which the second has too")
        return self


class Outcome(NamedTuple):
    """A case and the result of running it."""

    case: Case
    result: RuleResult


class Trial:
    """Sends and records the requests of one run of a check, or of a replayed case.

    It has a new cache salt, so its prefix caches start empty.
    """

    def __init__(self, context: AuditContext) -> None:
        self.context = context
        self.outcomes: list[Outcome] = []
        self.notes: list[str] = []  # sentences that qualify the claim of a check that passes
        self._salt = secrets.token_hex(16)
        self._steps: list[tuple[Request, ...]] = []

    def send(self, request: AuditRequest, label: str = "", **changes: object) -> Exchange:
        return self.send_concurrently(request.replace(label=label, **changes))[0]

    def send_concurrently(self, *requests: AuditRequest) -> list[Exchange]:
        replies = self.context.server_of(requests[0]).target.send(requests, self._salt)
        self._steps.append(requests)
        return list(map(Exchange, requests, replies))

    def embed(self, *texts: str, label: str = "", **settings: object) -> VectorExchange:
        request = VectorRequest(texts=texts, label=label).replace(**settings)
        return self.embed_concurrently(request)[0]

    def embed_concurrently(self, *requests: VectorRequest) -> list[VectorExchange]:
        exchanges = self.context.server_of(requests[0]).embedder.send(requests, self._salt)
        self._steps.append(requests)
        return exchanges

    def judge(self, rule: Rule, *subjects: Exchange | VectorExchange) -> None:
        """Applies `rule`, and records the steps that sent a subject or filled its cache."""
        requests = [subject.request for subject in subjects]
        caches = {request.cache for request in requests} - {None}
        last = max(i for i, step in enumerate(self._steps) if set(step) & set(requests))
        steps = tuple(
            step
            for step in self._steps[: last + 1]
            if any(request in requests or request.cache in caches for request in step)
        )
        case = Case(
            rule=rule.__name__, subjects=tuple(request.label for request in requests), steps=steps
        )
        self.outcomes.append(Outcome(case, rule(self.context, *subjects)))

    def replay(self, case: Case, *, may_warm_up: bool = False) -> Outcome:
        """With `may_warm_up`, a case that proves nothing is sent again, to a warm cache."""
        requests = (r for step in case.steps for r in step if isinstance(r, AuditRequest))
        for rows in (request.embeddings for request in requests if request.embeddings):
            if (width := self.context.embedding_width(rows.width)) != rows.width:
                raise CannotRunError(f"Its embeddings are {rows.width} wide, and not {width}.")
        for _ in range(2 if may_warm_up else 1):
            sent = {e.request.label: e for s in case.steps for e in self._send_step(s)}
            result = RULES[case.rule](self.context, *(sent[label] for label in case.subjects))
            if result.grade.verdict != "skipped":
                break
        self.outcomes.append(outcome := Outcome(case, result))
        return outcome

    def _send_step(self, step: Step) -> Sequence[Exchange | VectorExchange]:
        if embeds := [request for request in step if isinstance(request, VectorRequest)]:
            return self.embed_concurrently(*embeds)
        return self.send_concurrently(*(r for r in step if isinstance(r, AuditRequest)))
