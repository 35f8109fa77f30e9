"""The stages, and a run of them within a time limit."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.gpu_host import wheels

STAGE_SECONDS, TOTAL_SECONDS = 570, 1180  # set-up included
TEST_SECONDS, REPORT_SECONDS = 280, 10  # for one test, and for pytest's report once it is stopped
RESERVED_SECONDS = 60  # for each later stage, so that one that hangs cannot take all the time


class Stage(NamedTuple):
    tests: str = ""  # pytest's arguments
    benchmark: str = ""  # or else a module
    needs_card: bool = False  # a rehearsal runs its code, which proves nothing
    diagnosis: dict[str, str] | None = None  # after a failure, it runs again with these variables


STAGES = {
    "start-up": Stage("tests/cuda/test_start_up.py tests/cuda/test_kernels.py"),
    "races": Stage("tests/cuda/test_races.py", needs_card=True, diagnosis={"DISABLE_MMA_V3": "1"}),
    "bits": Stage("tests/cuda/test_wide_model.py"),
    "reports": Stage("tests/reports/test_random_weights.py"),
    "timings": Stage(benchmark="benchmarks.gpu", needs_card=True),
    "engine": Stage(
        "tests/cuda/test_lifetime.py tests/runner/test_failures.py tests/runner/test_swap.py "
        "tests/engine/test_same_bits.py tests/engine/test_prefix_caching.py "
        "tests/engine/test_adapters.py tests/engine/test_embeddings.py tests/engine/test_traces.py "
        "tests/speculation/test_drafters.py"
    ),
    "sanitizer": Stage("tests/cuda/test_sanitizer.py", needs_card=True),  # the least predictable
}


class Run:
    def __init__(self, logs, *, is_rehearsal):
        self._logs, self._is_rehearsal, self._is_set_up = logs, is_rehearsal, False
        self._variables = os.environ | {
            "PYTHONPATH": str(wheels.SITE),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # of the host's own plugins
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": str(int(is_rehearsal)),
        }

    def all(self, stages):
        """Returns the exit status."""
        self._logs.mkdir(parents=True, exist_ok=True)
        end, verdicts = time.monotonic() + TOTAL_SECONDS, []
        for number, (name, stage) in enumerate(stages.items(), 1):
            start, reserved = time.monotonic(), RESERVED_SECONDS * (len(stages) - number)
            self._deadline = min(start + STAGE_SECONDS, end - reserved)
            with (
                (self._logs / f"{name}.log").open("w", buffering=1) as self._log,
                tempfile.TemporaryDirectory() as self._variables["TMPDIR"],
            ):
                try:
                    verdicts.append(self._set_up() or self._verdict(stage))
                except subprocess.TimeoutExpired:
                    verdicts.append("FAILED: out of time")
                line = f"{name}: {verdicts[-1]} ({time.monotonic() - start:.0f} s)"
                with (self._logs / "summary.txt").open("a") as summary:
                    for file in (self._log, summary, sys.stdout):
                        print(line, file=file, flush=True)
        return int(any(verdict.startswith("FAILED") for verdict in verdicts))

    def _set_up(self):
        """Returns a verdict if the stage cannot run."""
        if not self._is_set_up:
            if not any(wheels.FOLDER.glob("*.whl")):
                return "FAILED: no wheels. With a network, run python3 -m tests.gpu_host gather"
            if self._call([sys.executable, "-m", "tests.gpu_host.versions"]):
                return "FAILED: it needs torch, Triton and a GPU. Without a GPU, add --rehearse"
            shutil.rmtree(wheels.SITE, ignore_errors=True)
            if any(map(self._call, wheels.install_commands())):
                return "FAILED: samebit could not be built"
            self._is_set_up = True
        return None

    def _verdict(self, stage):
        if stage.benchmark:
            size = ["tiny"] * self._is_rehearsal
            status = self._call([sys.executable, "-m", stage.benchmark, *size])
            verdict = f"FAILED: exit status {status}" if status else "measured"
        else:
            verdict = self._test(stage.tests)
        if verdict.startswith("FAILED"):
            if stage.diagnosis:
                verdict += f". With {stage.diagnosis}, {self._test(stage.tests, stage.diagnosis)}"
            return verdict
        if self._is_rehearsal:
            return "skipped: it needs a GPU" if stage.needs_card else f"interpreted, {verdict}"
        return verdict

    def _test(self, paths, variables=None):
        report = Path(self._variables["TMPDIR"], "report.xml")
        report.unlink(missing_ok=True)
        pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-v", "-rfEs"]
        options = [
            "-m",
            "cuda and not slow",
            "--tb=short",
            "--durations=5",
            f"--junit-xml={report}",
        ]
        limits = [f"--timeout={TEST_SECONDS}", f"-ofaulthandler_timeout={TEST_SECONDS - 5}"]
        gpu = ["--gpu"] * (not self._is_rehearsal)
        status = self._call([*pytest, *options, *limits, *gpu, *paths.split()], variables)
        return verdict_of(status, report)

    def _call(self, command, variables=None):
        print(f"$ {shlex.join(map(str, command))}", file=self._log)
        with subprocess.Popen(
            command,
            cwd=wheels.ROOT,
            env=self._variables | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        ) as process:
            try:
                return process.wait(max(0, self._deadline - time.monotonic()))
            finally:
                process.send_signal(signal.SIGINT)  # on which pytest prints the failures so far
                with suppress(subprocess.TimeoutExpired):
                    process.wait(REPORT_SECONDS)
                with suppress(ProcessLookupError):  # its children too, which may hold the GPU
                    os.killpg(process.pid, signal.SIGKILL)


def verdict_of(status, report):
    if not report.exists() or status not in (0, 1):
        return f"FAILED: pytest's exit status is {status}"
    cases = [*ElementTree.parse(report).iter("testcase")]
    skips = [skip.get("message") for case in cases for skip in case.iter("skipped")]
    failed = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
    if status:
        return f"FAILED: {failed} of {len(cases)} tests"
    if len(skips) == len(cases):
        return f"skipped: {skips[0]}"
    return f"passed: {len(cases) - len(skips)} tests, and {len(skips)} skipped"
