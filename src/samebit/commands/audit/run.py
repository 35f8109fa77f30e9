"""Runs an audit's checks in turn, and keeps their results even if a later step fails."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from samebit.commands.audit.checks import CHECKS
from samebit.commands.audit.connection import Connection, RefusedError
from samebit.commands.audit.context import AuditContext
from samebit.commands.audit.deployment import CannotRunError, Deployment
from samebit.commands.audit.grading import severity
from samebit.commands.audit.prompts import Prompts
from samebit.commands.audit.reference import Reference
from samebit.commands.audit.report import CheckResult, Comparison, Finding, Report, Server
from samebit.commands.audit.shrink import shrink
from samebit.commands.audit.trial import Outcome, Trial
from samebit.errors import ConfigError, InvalidRequestError, SamebitError, brief, did_you_mean

NOT_RUN = "The audit stopped before this check had finished."
INTERRUPTED = "The audit was interrupted."


class Address(NamedTuple):
    """The connection to a server and the model to request, before it is probed."""

    connection: Connection
    model: str | None
    recorded: str | None = None  # a replayed report's model: the default, if the server lists it
    recorded_embedder: str | None = None


@dataclass(frozen=True)
class Plan:
    """The settings of one audit: its servers, its seed and the checks to run."""

    server: Address
    seed: int
    against: Address | None = None
    reference: str | None = None
    hidden_size: int | None = None
    checks: Sequence[str] = ()  # by default, all that the other settings allow
    replay: Report | None = None

    def trials(self) -> Mapping[str, Callable[[Trial], object]]:
        """Returns a function for each check to run. Inconsistent settings raise `ConfigError`."""
        for name in self.checks:
            if name not in CHECKS:
                hint = did_you_mean(name, CHECKS)
                raise ConfigError(f"--check {brief(name)} is none of {', '.join(CHECKS)}.{hint}")
        trials = self._replays(self.replay) if self.replay else self._checks()
        for name, given in (("reference", self.reference), ("against", self.against)):
            if name in trials and not given:
                raise ConfigError(f"The check {name} needs --{name}.")
        for flag, value, users in (
            ("--against", self.against, ["against"]),
            ("--reference", self.reference, ["reference", "embeddings"]),
            ("--hidden-size", self.hidden_size, ["embeddings"]),
        ):
            if value and not trials.keys() & users:
                raise ConfigError(
                    f"{flag} is for the check {users[0]}, which this audit leaves out."
                )
        return trials

    def _checks(self) -> dict[str, Callable[[Trial], object]]:
        inputs = {"reference": self.reference, "against": self.against}
        names = self.checks or [name for name in CHECKS if inputs.get(name, True)]
        return {
            name: partial(check.run, prompts=Prompts(f"{self.seed} {name}"))  # type: ignore[call-arg]
            for name, check in CHECKS.items()
            if name in names
        }

    def _replays(self, report: Report) -> dict[str, Callable[[Trial], object]]:
        cases = {check.name: check.finding.case for check in report.checks if check.finding}
        for name in set(self.checks) - cases.keys():
            raise ConfigError(f"The report has no finding of the check {name}.")
        if not cases:
            raise ConfigError("The report has no finding to replay.")
        replay = partial(Trial.replay, may_warm_up=True)
        return {name: partial(replay, case=cases[name]) for name in self.checks or cases}


def run_audit(plan: Plan, on_check: Callable[[Report, str], None] = lambda *_: None) -> Report:
    """Runs the plan, and calls `on_check` as each check begins.

    An invalid plan raises `ConfigError`. Any other `SamebitError` is stored in `Report.error`.
    """
    trials, started = plan.trials(), time.monotonic()
    report = Report(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=plan.seed,
        server=Server(url=plan.server.connection.url),
        against=plan.against and Server(url=plan.against.connection.url),
        reference=plan.reference,
        checks=[CheckResult(name=name, verdict="skipped", reason=NOT_RUN) for name in trials],
    )
    try:
        with ExitStack() as stack:
            context = AuditContext(
                stack.enter_context(_probed(plan.server, report.server)),
                hidden_size=plan.hidden_size,
            )
            if plan.against and report.against:
                context.against = stack.enter_context(_probed(plan.against, report.against))
            if plan.reference:
                context.reference = stack.enter_context(closing(Reference(plan.reference)))
            for result in report.checks:
                on_check(report, result.name)
                worst = _run_check(
                    context, trials[result.name], result, is_replay=bool(plan.replay)
                )
                if worst and not plan.replay:
                    _shrink_finding(context, worst, result)
    except SamebitError as error:
        report.error = str(error)
    except KeyboardInterrupt:
        report.error = INTERRUPTED
    report.requests = sum(side.connection.requests for side in (plan.server, plan.against) if side)
    report.seconds = round(time.monotonic() - started, 1)
    return report


@contextmanager
def _probed(address: Address, server: Server) -> Iterator[Deployment]:
    """Yields the server's models, and names in `server` those that the audit came to use."""
    deployment = Deployment(*address)
    server.model, server.system_fingerprint = deployment.model, deployment.fingerprint
    try:
        yield deployment
    finally:
        server.embedding_model = deployment.found_embedder


def _run_check(
    context: AuditContext, run: Callable[[Trial], object], result: CheckResult, *, is_replay: bool
) -> Outcome | None:
    """Fills in `result`, and returns the worst outcome if it is a fault.

    A fault is recorded even if the rest of the check cannot run.
    """
    trial, skip_reason = Trial(context), NOT_RUN
    try:
        run(trial)
        skip_reason = ""
    except (CannotRunError, RefusedError, InvalidRequestError) as error:
        skip_reason = str(error)
    finally:
        result.comparisons = [
            Comparison(subjects=case.subjects, **dict(graded.grade))
            for case, graded in trial.outcomes
        ]
        worst = max(trial.outcomes, key=_badness, default=None)
        if worst and severity(worst.result.grade.verdict) > severity("skipped"):
            _note_finding(worst, result)
        elif skip_reason or not worst:
            result.reason = skip_reason
        elif worst.result.grade.verdict == "skipped" or is_replay:
            result.verdict, result.reason = worst.result.grade.verdict, worst.result.grade.reason
        else:
            result.verdict, result.reason = (
                "exact",
                " ".join([CHECKS[result.name].claim, *trial.notes]),
            )
    return worst if result.finding else None


def _shrink_finding(context: AuditContext, worst: Outcome, result: CheckResult) -> None:
    for smaller in shrink(context, worst):
        _note_finding(smaller, result)


def _badness(outcome: Outcome) -> tuple[int, float]:
    grade = outcome.result.grade
    return severity(grade.verdict), grade.shift or grade.distance or 0


def _note_finding(outcome: Outcome, result: CheckResult) -> None:
    case, (grade, answers, vectors) = outcome
    result.finding = Finding(case=case, answers=answers, vectors=dict(vectors), **dict(grade))
    labels = " | ".join(answers or case.subjects)
    result.verdict, result.reason = grade.verdict, f"{labels}: {grade.reason}"
