import json

import pytest

from tests.released.harness import (
    DATA,
    keys_of,
    read_lines,
    repeatable,
    samebit,
    stored,
    write_lines,
)
from tests.released.requests import REQUESTS, url_of
from tests.support.http import post


@pytest.fixture
def verify(released_flags, tmp_path):
    def run(records, server="tiny"):
        verdicts = tmp_path / "verdicts.jsonl"
        status = samebit("verify", records, *released_flags[server], "--json", verdicts)
        return status, read_lines(verdicts)

    return run


@pytest.mark.parametrize("server", REQUESTS)
def test_http_records_are_authentic(verify, server):
    status, verdicts = verify(DATA / f"records_{server}.jsonl", server)
    assert {row["custom_id"] for row in verdicts} >= REQUESTS[server].keys()
    assert [row for row in verdicts if row["verdict"] != "authentic"] == [] and status == 0


def test_the_server_gives_the_stored_replies_again(released_server):
    for record in read_lines(DATA / "records_tiny.jsonl"):
        if not (body := record["request"]).get("stream"):
            old = repeatable(record["response"])
            new = repeatable(post(released_server, url_of(body), **body))
            assert keys_of(old, new) == old, record["custom_id"]


def test_records_get_the_same_verdicts(verify):
    """The words of a reason may change."""
    status, verdicts = verify(DATA / "doubtful.jsonl")
    old, new = (
        [row | {"reason": bool(row["reason"])} for row in rows]
        for rows in (read_lines(DATA / "verdicts.jsonl"), verdicts)
    )
    assert old[6]["verdict"] == "unverifiable"  # it has no ids, and is now generated again
    old[6] |= {"verdict": "authentic", "reason": False}
    assert keys_of(old, new) == old and status == 1


def test_a_batch_output_is_authentic(verify):
    rows, (_, verdicts) = (
        read_lines(DATA / "batch_output.jsonl"),
        verify(DATA / "batch_output.jsonl"),
    )
    expected = ["unverifiable" if row["error"] else "authentic" for row in rows]
    assert [row["verdict"] for row in verdicts] == expected


def _substance(row):
    """Less what differs each time, and the words of an error."""
    if error := row["error"]:
        status = row["response"] and row["response"]["status_code"]
        return row | {"response": status, "error": error | {"message": bool(error["message"])}}
    response = row["response"]
    body, has_id = repeatable(response["body"]), response["request_id"] == response["body"]["id"]
    return row | {"response": response | {"body": body, "request_id": has_id}}


@pytest.mark.parametrize("kept", [0, 4])
def test_a_batch_resumes_with_entries_added(released_flags, tmp_path, kept):
    entries, rows = (read_lines(DATA / f"batch_{name}.jsonl") for name in ("input", "output"))
    source = write_lines(tmp_path / "in.jsonl", [*entries, entries[0] | {"custom_id": "added"}])
    part = b"".join((DATA / "batch_output.jsonl").read_bytes().splitlines(keepends=True)[:kept])
    (target := tmp_path / "out.jsonl").write_bytes(part + b'{"id": "batch_req_')
    assert samebit("run-batch", *released_flags["tiny"], "-i", source, "-o", target) == 0
    *new, added = map(_substance, read_lines(target))
    old = [*map(_substance, rows)]
    assert keys_of(old, new) == old and target.read_bytes().startswith(part)
    assert (added["custom_id"], added["error"]) == ("added", None)


def test_the_findings_of_an_audit_replay(released_server, tmp_path):
    url, old, report = released_server.url, stored("audit.json"), tmp_path / "report.json"
    servers = (url, "--api-key", "none", "--against", url, "--against-api-key", "none")
    assert samebit("audit", *servers, "--replay", DATA / "audit.json", "--json", report) == 0
    new = json.loads(report.read_text())
    found = [check["name"] for check in old["checks"] if check["finding"]]
    verdicts = {check["name"]: check["verdict"] for check in new["checks"]}
    # Random weights write text that is tokenized otherwise as a prompt, so it cannot be scored.
    assert verdicts == dict.fromkeys(found, "exact") | {"scoring": "skipped"}
    assert new.keys() >= old.keys() and new["checks"][0].keys() >= old["checks"][0].keys()
