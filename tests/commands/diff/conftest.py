import json

import pytest

from samebit.cli.main import run


@pytest.fixture
def batch(tiny, tmp_path):
    def batch(name, entries, *flags, model=tiny):
        (source := tmp_path / "in").write_text("\n".join(map(json.dumps, entries)))
        target = tmp_path / f"{name}.jsonl"
        run(["run-batch", *map(str, (model, "-i", source, "-o", target, "--seed", 1, *flags))])
        return target

    return batch


@pytest.fixture
def diff(tiny, tmp_path, capsys):
    """Returns the exit status, and keeps the report, its differences by name, and the output."""

    def diff(*words):
        capsys.readouterr()
        path = tmp_path / "report.json"
        status = run(["diff", *map(str, (*words, "--json", path, "--local", tiny.parent))])
        diff.out, diff.err = capsys.readouterr()
        diff.report = json.loads(path.read_text()) if path.exists() else {"differences": []}
        diff.found = {(own["custom_id"], own["choice"]): own for own in diff.report["differences"]}
        return status

    return diff
