"""A run goes on after a failure, and calls nothing passed that did not run."""

import psutil
import pytest

from tests.gpu_host import stages, wheels
from tests.gpu_host.stages import Run, Stage
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

BODIES = {
    "fails": "assert os.environ.get('CURE')",
    "crashes": "os.abort()",
    "skips": "pytest.skip('no tool')",
    "passes": "assert os.environ['HF_HUB_OFFLINE']",
    "hangs": "os.system('sleep 99 & echo $! > pid'), __import__('time').sleep(99)",
}


@pytest.fixture
def verdicts(tmp_path, monkeypatch, capsys):
    for name, body in BODIES.items():
        test = f"import os, pytest\n@pytest.mark.cuda\ndef test():\n    {body}\n"
        (tmp_path / f"test_{name}.py").write_text(test)
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')"
    )
    monkeypatch.setattr(wheels, "ROOT", tmp_path)
    monkeypatch.setattr(Run, "_set_up", lambda _: None)

    def run(*, is_rehearsal=False, **named):
        status = Run(tmp_path / "logs", is_rehearsal=is_rehearsal).all(named)
        lines = capsys.readouterr().out.splitlines()
        for name, line in zip(named, lines, strict=True):
            assert (tmp_path / "logs" / f"{name}.log").read_text().endswith(f"{line}\n")
        return status, [line.split(": ", 1)[1].rpartition(" (")[0] for line in lines]

    return run


def test_each_outcome_has_its_verdict(verdicts):
    assert verdicts(
        a=Stage("test_fails.py", diagnosis={"CURE": "1"}),
        b=Stage("test_crashes.py"),
        c=Stage("test_skips.py"),
        d=Stage("test_passes.py test_skips.py"),
        e=Stage(benchmark="absent"),
    ) == (
        1,
        [
            "FAILED: 1 of 1 tests. With {'CURE': '1'}, passed: 1 tests, and 0 skipped",
            "FAILED: pytest's exit status is -6",
            "skipped: no tool",
            "passed: 1 tests, and 1 skipped",
            "FAILED: exit status 1",
        ],
    )


def test_a_rehearsal_never_passes_what_needs_a_card(verdicts):
    own = {"a": Stage("test_passes.py", needs_card=True), "b": Stage("test_passes.py")}
    expected = ["skipped: it needs a GPU", "interpreted, passed: 1 tests, and 0 skipped"]
    assert verdicts(is_rehearsal=True, **own) == (0, expected)


def test_a_stage_that_hangs_is_stopped_with_its_children(verdicts, monkeypatch, tmp_path):
    monkeypatch.setattr(stages, "STAGE_SECONDS", 15)
    _, (first, second) = verdicts(a=Stage("test_fails.py test_hangs.py"), b=Stage(benchmark="this"))
    assert "assert os.environ.get('CURE')" in (tmp_path / "logs" / "a.log").read_text()
    assert (first, second) == ("FAILED: out of time", "measured")
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 20)


def test_every_stage_names_files_that_exist():
    paths = [path for stage in stages.STAGES.values() for path in stage.tests.split()]
    assert paths and all((wheels.ROOT / path).is_file() for path in paths)
