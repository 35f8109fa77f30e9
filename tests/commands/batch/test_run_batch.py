import fcntl
import json
import subprocess
import sys
from pathlib import Path

import pytest

from samebit.commands.batch import entries
from tests.support.http import CHAT, post
from tests.support.records import entry
from tests.support.servers import server_thread, wait_until


def test_rows_are_in_order_and_equal_the_servers_replies(batch, tiny):
    entries = [
        entry("slow", max_tokens=200, ignore_eos=True, logprobs=1),
        entry("chat", CHAT, n=2, guided_regex="[ab]{3}"),
        *(entry(i) for i in range(20)),
    ]
    batch.write(entries)
    assert batch.run("--max-num-seqs", "2", "--speculative-model", "ngram") == 0
    with server_thread(tiny) as server:
        for given, row in zip(entries, batch.rows(), strict=True):
            reply, request = row["response"]["body"], row["samebit"]["request"]
            assert (row["custom_id"], row["error"]) == (given["custom_id"], None)
            assert (row["response"]["status_code"], request["body"]) == (200, given["body"])
            again = post(
                server, request["url"], **request["body"], seed=reply["seed"], return_token_ids=True
            )
            assert again["choices"] == reply["choices"]
            assert again["system_fingerprint"] == reply["system_fingerprint"]


def test_under_a_seed_an_answer_follows_its_custom_id(batch):
    answers = []
    for names in ("ab", "ba"):
        batch.write(map(entry, names))
        batch.target.unlink(missing_ok=True)
        assert batch.run("--seed", "1") == 0
        answers.append(batch.answers())
    assert answers[0] == answers[1][::-1] and answers[0][0][2] != answers[0][1][2]


def test_a_bad_line_gives_an_error_row_and_the_rest_run(batch):
    bad = {
        "{oops": "JSON is not valid",
        "5": "must be an object",
        '{"custom_id": "\udcff"}': "not valid text",
        json.dumps(entry("nan", temperature=float("nan"))): "NaN",
        json.dumps(entry(None)): "'custom_id' is required",
        json.dumps(entry("url", "/v1/moderations")): "/v1/chat/completions",
        json.dumps(entry("field", temprature=1)): "Did you mean 'temperature'",
        json.dumps(entry("stream", stream=True)): "cannot stream",
        json.dumps(entry("model", model="gpt-4")): "does not exist",
        json.dumps(entry("long", prompt=[5] * 600)): "600 tokens",
    }
    batch.write([entry("first"), "", *bad, entry("last")])
    assert batch.run() == 0
    first, *rows, last = batch.rows()
    assert first["error"] is last["error"] is None and last["custom_id"] == "last"
    for line, (row, message) in enumerate(zip(rows, bad.values(), strict=True), 3):
        assert row["error"]["line"] == line and message in row["error"]["message"]
    assert [(row["custom_id"], row["response"]["status_code"]) for row in rows[-2:]] == [
        ("model", 404),
        ("long", 400),
    ]


def test_after_kill_9_a_rerun_loses_and_doubles_nothing(batch):
    batch.write(["bad", *(entry(i, max_tokens=60, ignore_eos=True) for i in range(150))])
    flags = ("--seed", "1", "--max-num-seqs", "2")
    with subprocess.Popen([sys.executable, "-m", "samebit", *batch.words, *flags]) as process:
        wait_until(lambda: batch.target.exists() and batch.target.read_bytes().count(b"\n") > 3)
        process.kill()
    before = batch.target.read_bytes().rpartition(b"\n")[0]
    assert before.count(b"\n") < 150 and batch.run(*flags[:2]) == 0
    resumed = batch.answers()
    assert batch.target.read_bytes().startswith(before)
    batch.target.unlink()
    assert batch.run(*flags[:2]) == 0 and batch.answers() == resumed and len(resumed) == 151


@pytest.mark.parametrize("kept", [0, 1, 30, -1])
def test_a_torn_row_is_done_again_even_from_another_form_of_the_input(batch, kept):
    batch.write(entries := [entry(name, seed=1) for name in "abc"])
    assert batch.run() == 0
    expected, lines = batch.answers(), batch.target.read_bytes().splitlines(keepends=True)
    batch.target.write_bytes(lines[0] + lines[1][:kept])
    batch.source.write_text(json.dumps(entries, indent=1), "utf-16")
    assert batch.run() == batch.run() == 0 and batch.answers() == expected


@pytest.mark.parametrize(
    ("entries", "flags", "output", "message"),
    [
        ([entry("a", max_tokens=6), entry("b")], (), None, "does not answer line 1 of the input"),
        ([], (), None, "does not answer anything"),
        ([entry("a"), entry("b")], ("--kv-cache-dtype", "fp8"), None, "system_fingerprint"),
        ([entry("a"), entry("b")], ("--seed", "4"), None, "begun with the seed None"),
        ([entry("a")], (), "My notes", "was not written by run-batch"),
        ([entry("a")], (), '{"id": "batch_req_1"}', "was not written by run-batch"),
        ([entry("a")], (), '{"id": 1}\n', "was not written by run-batch"),
    ],
)
def test_an_output_of_another_run_is_left_alone(batch, capsys, entries, flags, output, message):
    batch.write([entry("a")])
    assert batch.run() == 0
    batch.target.write_text(before := output or batch.target.read_text())
    batch.write(entries)
    assert batch.run(*flags) == 1 and message in capsys.readouterr().err
    assert batch.target.read_text() == before


def test_mistakes_with_the_files_are_one_line(batch, capsys):
    assert batch.run() == 1 and "No such file" in capsys.readouterr().err
    assert not batch.target.exists()
    batch.write([entry("a")])
    assert batch.run("-o", str(batch.source)) == 1 and "overwrite" in capsys.readouterr().err
    assert batch.run("-o", "/dev/full") == 1 and "No space" in capsys.readouterr().err
    with batch.target.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert batch.run() == 1 and "Another run" in capsys.readouterr().err


def test_a_file_for_another_model_is_refused_until_it_is_given_that_name(batch, capsys):
    batch.write(["bad", entry("a", model="gpt-4o")])
    assert batch.run() == 1 and "--served-model-name" in capsys.readouterr().err
    assert batch.run("--served-model-name", "gpt-4o") == 0 and batch.rows()[1]["error"] is None


def test_a_dash_is_standard_input_or_output(batch):
    command = [sys.executable, "-m", "samebit", *batch.words, "-i", "-", "-o", "-"]
    done = subprocess.run(command, input=json.dumps(entry("a")), capture_output=True, text=True)
    assert json.loads(done.stdout)["response"]["status_code"] == 200


def test_it_reads_no_further_ahead_than_its_window(batch, monkeypatch):
    ahead, read = [], entries.read_entries

    def watched(*arguments):
        for number, item in enumerate(read(*arguments)):
            if batch.target.exists():
                ahead.append(number - batch.target.read_bytes().count(b"\n"))
            yield item

    monkeypatch.setattr(entries, "read_entries", watched)
    batch.write(entry(i, max_tokens=1) for i in range(100))
    assert batch.run("--max-num-seqs", "2") == 0 and len(ahead) >= 100 and max(ahead) < 8


def test_an_output_in_format_1_is_taken_up(batch):
    stored = (Path(__file__).parent / "format_1.jsonl").read_text()
    batch.target.write_text(stored)
    batch.write([entry("a"), "bad", entry("b")])
    assert batch.run("--seed", "1") == 0 and batch.target.read_text().startswith(stored)
    assert [row["custom_id"] for row in batch.rows()] == ["a", None, "b"]


@pytest.mark.parametrize("flags", [(), ("--enable-log-requests",)])
def test_requests_are_logged_only_on_request(batch, caplog, flags):
    batch.write([entry("a")])
    assert batch.run(*flags) == 0
    assert ("prompt tokens" in caplog.text) == bool(flags) and "changes nothing" not in caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_gets_one_error(batch, capsys, delimiter):
    batch.write([f"id{delimiter}prompt", f"a{delimiter}hello"])
    assert batch.run() == 1 and not batch.target.exists()
    (error,) = capsys.readouterr().err.splitlines()
    assert "looks like a CSV" in error
    batch.write([f"Requests{delimiter} 2026", entry("a")])
    assert batch.run() == 0 and [row["custom_id"] for row in batch.rows()] == [None, "a"]
