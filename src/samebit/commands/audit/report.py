"""The stored report of an audit. docs/guides/audit.md describes the format."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from samebit.commands.audit.answers import Answer
from samebit.commands.audit.distances import Excerpt
from samebit.commands.audit.grading import Grade, Verdict
from samebit.commands.audit.trial import Case
from samebit.errors import ConfigError, brief
from samebit.validation import explain
from samebit.version import __version__

FORMAT, FORMAT_VERSION = "samebit-audit", 1


class Comparison(Grade):
    """The grade of one comparison, with the labels of the requests that were compared."""

    subjects: tuple[str, ...]


class Finding(Grade):
    """A check's worst result, with the smallest case that was found to reproduce it."""

    answers: dict[str, Answer]
    vectors: dict[str, Excerpt] = Field(default_factory=dict)
    case: Case


class CheckResult(BaseModel):
    """The verdict of one check, with all its comparisons."""

    name: str = Field(pattern=r"^[a-z_]{1,40}$")
    verdict: Verdict
    reason: str
    comparisons: list[Comparison] = []
    finding: Finding | None = None


class Server(BaseModel):
    """Identifies an audited server in a report."""

    url: str
    model: str | None = None
    system_fingerprint: str | None = None
    embedding_model: str | None = None


class Report(BaseModel):
    """The result of a whole audit, which `--json` writes and `--replay` reads."""

    format: Literal["samebit-audit"] = "samebit-audit"
    version: int = FORMAT_VERSION
    samebit_version: str = __version__
    started: str
    seed: int
    server: Server
    against: Server | None = None
    reference: str | None = None
    requests: int = 0
    seconds: float = 0.0
    error: str | None = None  # why it could not finish
    checks: list[CheckResult] = Field(max_length=64)

    def as_json(self) -> str:
        """Returns ASCII JSON, which can hold a server's strings even if they are not Unicode."""
        return json.dumps(self.model_dump(), indent=1, allow_nan=False) + "\n"


def read_report(path: Path) -> Report:
    try:
        given = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON. Give the file that --json wrote.") from error
    if not isinstance(given, dict) or given.get("format") != FORMAT:
        raise ConfigError(f"{path} is not the report of an audit. Give the file that --json wrote.")
    if (version := given.get("version")) != FORMAT_VERSION:
        raise ConfigError(f"{path} is from a newer samebit, in format {brief(version)}.")
    try:
        return Report.model_validate(given)
    except ValidationError as error:
        raise ConfigError(f"In {path}: {explain(error)}") from error
