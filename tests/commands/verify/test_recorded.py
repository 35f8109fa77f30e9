"""Folders that a server recorded: their manifests and their chains."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from samebit.cli.main import run
from tests.support.adapters import write_adapter
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.answers import SMOL
from tests.support.http import CHAT, COMPLETIONS, HELLO, post
from tests.support.pooling import extra_models
from tests.support.records import entry
from tests.support.servers import server_thread

FILE = "records-000000000001.jsonl"


@pytest.fixture(scope="module")
def original(tiny, pooling_models, tmp_path_factory):
    """The lines of 9 exchanges with an int8 server, after their manifest."""
    folder, api = tmp_path_factory.mktemp("records"), {"extra_models": extra_models(pooling_models)}
    with server_thread(tiny, api=api, record=folder, quantization="int8", threads=2) as server:
        for stream in (False, True):
            for path in (CHAT, MESSAGES):
                server.http.post(path, json={"messages": HELLO, "max_tokens": 9, "stream": stream})
        first = post(server, RESPONSES, input="a", max_output_tokens=5)
        post(server, RESPONSES, input="b", max_output_tokens=5, previous_response_id=first["id"])
        post(server, "/v1/embeddings", input=["a", "b"])
        post(server, "/v1/rerank", query="a", documents=["b", "c"])
        post(server, COMPLETIONS, prompt="a", max_tokens=6, allowed_token_ids=[67, 68])
    return (folder / FILE).read_text().splitlines(keepends=True)


@pytest.fixture
def check(tiny, pooling_models, tmp_path, capsys):
    """Verifies lines as a folder. Returns the status, and each reason that is not a pass."""
    (folder := tmp_path / "records").mkdir()
    local = ["--local", str(tiny), "--local", str(pooling_models["bert"].parent)]

    def check(lines, *flags, local=local, target=folder):
        (folder / FILE).write_bytes(lines if isinstance(lines, bytes) else "".join(lines).encode())
        status = run(["verify", str(target), "--json", str(tmp_path / "out"), *local, *flags])
        check.rows = [*map(json.loads, (tmp_path / "out").read_text().splitlines())]
        check.out = capsys.readouterr().out
        return status, [row["reason"] for row in check.rows if row["verdict"] != "authentic"]

    check.folder = folder
    return check


def last_hash(lines):
    return "--last-hash", json.loads(lines[-1])["hash"]


def rehashed(line):
    body = line[: line.rindex(',"hash":')]
    return f'{body},"hash":"{hashlib.sha256(body.encode()).hexdigest()}"}}\n'


def with_manifest(lines, **changes):
    """The same exchanges in a batch's rows, with other fields in their first model's manifest."""
    first, record = map(json.loads, (lines[0], lines[1]))
    first["manifest"]["models"][0] |= changes
    pair = {name: record[name] for name in ("request", "response")}
    return [json.dumps(pair | {"samebit": {"manifest": first["manifest"]}})]


def test_a_folder_verifies_alone_on_other_threads_and_kernels(original, check, monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", "portable")
    assert check(original, "--threads", "1", *last_hash(original)) == (0, [])
    assert len(check.rows) == 9 and "7 matched 'llama' with --quantization 'int8'" in check.out
    assert "ends with the --last-hash" in check.out
    assert check.rows[0]["unchecked"] == [
        *("created", "id", "model", "object", "samebit_revision", "usage.prompt_tokens_details")
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_that_windows_saved_is_intact(original, check, encoding):
    assert check("".join(original).replace("\n", "\r\n").encode(encoding)) == (0, [])


def test_each_kind_of_tampering_is_named(original, check):
    def reasons(lines, *flags):
        status, found = check(lines, *flags)
        assert status == 1
        return " | ".join(found)

    lines, word = original, re.sub(r'"text":"\w', '"text":"Z', original[9])
    assert reasons([*lines[:9], word]).startswith("Record 10 was edited")
    assert check.rows[-1]["token"] == 0
    assert reasons([*lines[:3], *lines[4:]]) == "Record 4 is missing before this line."
    assert reasons([*lines[:3], lines[4], lines[3], *lines[5:]]) == (
        "Record 4 is out of order: it stands after record 5."
    )
    assert reasons(lines[1:2]).startswith("Its manifest is missing")
    assert reasons([*lines, lines[2]]).startswith("Record 3 is there twice")
    retimed = lines[2].replace('"time":"2', '"time":"1')
    assert reasons([*lines[:2], retimed, *lines[3:]]).startswith("Record 3 was edited")
    assert reasons([*lines[:2], rehashed(retimed), *lines[3:]]).startswith(
        "Record 4 does not follow from record 3"
    )
    assert "no part of the chain" in reasons(
        [*lines[:2], with_manifest(lines)[0] + "\n", *lines[2:]]
    )
    assert "has reformatted it" in reasons([*lines[:9], json.dumps(json.loads(lines[9]))])
    assert "The chain ends here, at record 9" in reasons(lines[:9], *last_hash(lines))
    assert check(lines, *last_hash(lines[:5])) == (0, []) and "up to record 5" in check.out
    assert check(with_manifest(lines), *last_hash(lines))[0] == 1


def test_a_folder_must_begin_its_chain_and_a_named_file_need_not(tiny, check, tmp_path):
    for _ in range(2):
        with server_thread(tiny, record=tmp_path / "made") as server:
            post(server, COMPLETIONS, prompt="a")
    later = max((tmp_path / "made").iterdir()).read_bytes()
    assert check(later) == (1, ["Records 1 to 2 are missing before this line."])
    assert check(later, target=check.folder / FILE) == (0, [])
    assert run(["verify", *map(str, sorted((tmp_path / "made").iterdir())), str(tiny)]) == 0


def test_flags_that_name_a_model_overrule_the_manifest(original, check, tiny):
    status, (reason,) = check(original[:2], str(tiny))
    assert status == 3 and "Its manifest names 'llama' with --quantization 'int8'" in reason
    assert check(original[:2], str(tiny), "--quantization", "int8") == (0, [])


def test_another_copy_of_the_model_is_told_apart(original, check, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / tiny.name)
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "differs in its chat_template" in check(original[:2], local=["--local", str(copy)])[1][0]


def test_a_manifest_opens_no_path_that_the_user_did_not_allow(original, check, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    commit, opened, real = "0" * 40, [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: opened.append(path) or real(path, *a, **k)
    )
    cases = [
        ("--local PATH", {}),
        ("--local PATH", {"model": {"name": str(tiny)}}),
        ("is not a Hub id", {"model": {"name": str(tiny), "commit": commit}}),
        ("is not a Hub id", {"model": {"name": f"../{tiny.parent.name}", "commit": commit}}),
        ("A path here has that", {"model": {"name": tiny.name, "commit": commit}}),
        ("takes no 'download_dir'", {"settings": {"download_dir": str(tiny)}}),
        ("auto or vllm", {"settings": {"generation_config": str(tiny)}}),
        ("template's text", {"has_own_template": True, "chat_template": str(tiny / "config.json")}),
    ]
    for cause, changes in cases:
        status, (reason,) = check(with_manifest(original, **changes), local=[])
        assert status == 3 and cause in reason
    assert opened and not [path for path in opened if tiny.parent in path.absolute().parents]
    outside = with_manifest(original, model={"name": f"../{tiny.parent.name}/{tiny.name}"})
    assert "--local PATH" in check(outside, local=["--local", str(tiny.parent)])[1][0]


def test_an_adapter_that_was_replaced_is_found_for_each_record(tiny, check, tmp_path):
    adapters = [write_adapter(tmp_path / "adapters" / name, name) for name in "ab"]
    with server_thread(tiny, record=tmp_path / "made", enable_lora=True) as server:
        for adapter in (*adapters, adapters[0]):
            server.api.registry.load("tuned", str(adapter))
            post(server, COMPLETIONS, prompt="a", model="tuned")
    lines = (tmp_path / "made" / FILE).read_bytes()
    assert check(lines, "--local", str(tmp_path / "adapters")) == (0, [])
    assert len({row["system_fingerprint"] for row in check.rows}) == 2
    status, (reason,) = check(lines, "--local", str(adapters[0]))
    assert status == 3 and "Its adapter, 'b', cannot be loaded" in reason


def test_a_hub_model_needs_no_flag_in_a_batch_and_one_for_saved_replies(tmp_path):
    source, target, manifest = (tmp_path / name for name in ("in", "out.jsonl", "manifest.json"))
    source.write_text(json.dumps(entry("a", CHAT)))
    flags = ["-i", str(source), "-o", str(target), "--kv-cache-dtype", "fp8"]
    assert run(["run-batch", SMOL, *flags]) == 0 == run(["verify", str(target)])
    row = json.loads(target.read_text())
    manifest.write_text(json.dumps(row["samebit"]["manifest"]))
    source.write_text(
        json.dumps({"request": entry("a", CHAT)["body"], "response": row["response"]["body"]})
    )
    assert run(["verify", str(source), "--manifest", str(manifest)]) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_without_ids_is_generated_again(tiny, verify, stream):
    common = {"model": "tiny", "max_tokens": 9, "n": 2, "stream": stream}
    chat = common | {"messages": HELLO, "logprobs": True, "extra_body": {"top_k": 3}, "timeout": 60}
    completion = common | {"prompt": ["a", "b"], "extra_body": {"allowed_token_ids": [67, 68]}}
    with server_thread(tiny) as server:
        client, records = server.openai, []
        for route, arguments in ((client.chat.completions, chat), (client.completions, completion)):
            reply = route.create(**arguments)
            saved = [own.model_dump() for own in reply] if stream else reply.model_dump()
            records.append({"request": arguments, "response": saved})
        del chat["stream"]
        with client.chat.completions.stream(**chat) as helper:
            saved = [own.model_dump(warnings=False) for own in helper]
            final = helper.current_completion_snapshot.model_dump(warnings=False)
        records.append({"request": chat, "response": saved if stream else final})
    forged = re.sub(r'"text": "\w', '"text": "Z', json.dumps(records[1]), count=1)
    assert verify([*records, forged]) == [("authentic", None)] * 3 + [("altered", 0)], verify.rows
