"""`samebit audit`: looks for wrong answers in a server, and prints the findings."""

import logging
import secrets
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from samebit.cli.files import AUDIT_PAGE, AUDIT_REPORT, file_errors, open_output
from samebit.cli.logs import log_to_stderr
from samebit.cli.parser import integer_in
from samebit.commands.client.addresses import check_model_name
from samebit.errors import ConfigError, RemoteError, brief

if TYPE_CHECKING:
    from samebit.commands.audit.report import CheckResult, Report
    from samebit.commands.audit.run import Plan

USAGE = "URL [FLAGS]"
_STYLES = {"exact": "green", "drift": "yellow", "diverged": "dark_orange", "corrupt": "bold red"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="An OpenAI-compatible server.")
    add("--model", help="Default: the first that generates, and the first that embeds.")
    add("--api-key", metavar="KEY", help="Sent only to URL.")
    add("--check", action="append", help="Run only this check. Repeat it for several.")
    add("--reference", metavar="MODEL", help="A Hub id or a folder, to score the answers with.")
    add("--against", metavar="URL", help="A second server, which gets the same requests.")
    add("--against-model", metavar="MODEL", help="Default: --model, or the first that it lists.")
    add("--against-api-key", metavar="KEY", help="Sent only to the second server.")
    add(
        "--hidden-size",
        type=integer_in(1, 2**16),
        metavar="N",
        help="The width of the model's embeddings.",
    )
    add("--seed", type=int, metavar="N", help="The seed of the prompts. Default: a random one.")
    add(
        "--timeout",
        type=integer_in(1, 10**6),
        default=120,
        metavar="SECONDS",
        help="The time to wait for a reply. Default: %(default)s.",
    )
    add(
        "--fail-on",
        choices=("drift", "diverged", "corrupt"),
        help="Exit with 1 if a check has this verdict, or a worse one.",
    )
    add("--json", type=Path, metavar="FILE", help="Write the report here, as JSON.")
    add("--html", type=Path, metavar="FILE", help="Write the report here, as a web page.")
    add("--replay", type=Path, metavar="FILE", help="A JSON report, whose findings are run again.")


def run(flags: Namespace) -> int:
    """Look for silent wrong answers in any OpenAI-compatible server."""
    from samebit.commands.audit.grading import severity
    from samebit.commands.audit.page import render
    from samebit.commands.audit.run import run_audit

    log_to_stderr(logging.WARNING)
    plan, fail_on = _plan(flags), flags.fail_on
    live = Live(Spinner("dots", "Connecting"), console=Console(stderr=True), transient=True)
    with (
        open_output("--json", flags.json, AUDIT_REPORT, flags.html, flags.replay) as json_output,
        open_output("--html", flags.html, AUDIT_PAGE, flags.replay) as html_output,
    ):
        with live:
            report = run_audit(plan, lambda report, name: live.update(_progress(report, name)))
        try:
            _show(report)
        finally:  # a closed pipe must not lose the reports
            if json_output:
                json_output.write(report.as_json())
            if html_output:
                html_output.write(render(report))
    if report.error:
        raise RemoteError(report.error)
    if all(result.verdict == "skipped" for result in report.checks):
        raise RemoteError("Every check was skipped.")
    if fail_on and any(severity(c.verdict) >= severity(fail_on) for c in report.checks):
        return 1
    return 0


def _plan(flags: Namespace) -> "Plan":
    from samebit.commands.audit.connection import Connection
    from samebit.commands.audit.report import read_report
    from samebit.commands.audit.run import Address, Plan

    check_model_name(flags.model)
    check_model_name(flags.against_model, "--against-model")
    if not flags.against and (flags.against_model or flags.against_api_key):
        raise ConfigError("--against-model and --against-api-key need --against.")
    if flags.replay and flags.seed is not None:
        raise ConfigError("--seed does not apply to --replay, whose requests are given.")
    with file_errors(flags.replay or Path()):
        earlier = read_report(flags.replay) if flags.replay else None
    servers = (earlier.server, earlier.against) if earlier else (None, None)
    recorded = [(own.model, own.embedding_model) if own else (None, None) for own in servers]
    against = None
    if flags.against:
        second = Connection(
            flags.against, flags.against_api_key, flags.timeout, "--against-api-key"
        )
        against = Address(second, flags.against_model or flags.model, *recorded[1])
    first = Connection(flags.url, flags.api_key, flags.timeout, "--api-key")
    seed = earlier.seed if earlier else flags.seed
    return Plan(
        Address(first, flags.model, *recorded[0]),
        secrets.randbelow(10**6) if seed is None else seed,
        against,
        flags.reference,
        flags.hidden_size,
        flags.check or (),
        earlier,
    )


def _table(results: list["CheckResult"]) -> Table:
    from samebit.commands.pages import visible

    names = (Column(name, no_wrap=True) for name in ("Check", "Verdict"))
    table = Table(*names, Column("What was seen", overflow="fold"), box=box.SIMPLE_HEAD)
    above = None
    for result in results:
        verdict = Text(result.verdict, _STYLES.get(result.verdict, "dim"))
        reason = "As above." if result.reason == above else visible(result.reason)
        table.add_row(result.name, verdict, Text(reason))
        above = result.reason
    return table


def _progress(report: "Report", running: str) -> RenderableType:
    done = [result.name for result in report.checks].index(running)
    spinner = Spinner("dots", f"Check {done + 1} of {len(report.checks)}: {running}")
    return Group(_table(report.checks[:done]), spinner)


def _show(report: "Report") -> None:
    if report.server.model is None:  # the server was never reached
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for label, server in (("Server", report.server), ("Against", report.against)):
        if server:
            is_other = server.embedding_model not in (None, server.model)
            embedder = f", with vectors from {brief(server.embedding_model)}" if is_other else ""
            console.print(f"{label}: {server.url}, {brief(server.model)}{embedder}")
    console.print(_table(report.checks))
    console.print(
        f"{report.requests} requests in {report.seconds:.0f} s, with --seed {report.seed}."
    )
