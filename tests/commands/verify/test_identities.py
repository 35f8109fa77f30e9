"""Which model, adapter and entry a record belongs to."""

import json

import pytest

from samebit.cli.main import run
from tests.support.adapters import write_adapter
from tests.support.http import CHAT, HELLO
from tests.support.records import AUTHENTIC, entry, record
from tests.support.servers import server_thread
from tests.support.tokenizers import CHATML

BODY = {"messages": HELLO, "max_tokens": 3}


def batch(tiny, folder, entries, *flags):
    (source := folder / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
    status = run([*map(str, ("run-batch", tiny, "-i", source, "-o", folder / "out.jsonl", *flags))])
    return status, [*map(json.loads, (folder / "out.jsonl").read_text().splitlines())]


def test_an_adapter_is_found_under_another_name(tiny, verify, tmp_path):
    old, new = (write_adapter(tmp_path / name, name) for name in ("old", "new"))
    with server_thread(tiny, enable_lora=True, api={"lora_modules": [f"a={old}"]}) as server:
        adapted, plain = record(server, BODY | {"model": "a"}), record(server, BODY)
    relabelled = plain | {"request": plain["request"] | {"model": "a"}}
    verdicts = verify(
        [adapted, relabelled], "--enable-lora", "--lora-modules", f"a={new}", f"b={old}"
    )
    assert verdicts == [AUTHENTIC, ("other_settings", None)]


def test_another_fingerprint_names_the_flags_to_try(tiny, verify, tmp_path):
    _, rows = batch(tiny, tmp_path, [entry("a")], "--quantization", "int8")
    assert (
        verify(rows) == [("other_settings", None)] and "--quantization" in verify.rows[0]["reason"]
    )


def test_a_changed_custom_id_does_not_pass(tiny, verify, tmp_path):
    unusual = {"note": None, **dict(reversed(entry(2).items()))}
    _, rows = batch(tiny, tmp_path, [entry("a"), unusual])
    assert verify([*rows, json.dumps(rows[0], sort_keys=True)]) == [AUTHENTIC] * 3
    assert verify([row | {"custom_id": "b"} for row in rows]) == [("altered", None)] * 2
    del rows[0]["samebit"]["custom_id_digest"]  # as in an older row
    assert verify([rows[0], rows[0] | {"custom_id": "b"}]) == [AUTHENTIC, ("unverifiable", None)]


@pytest.mark.parametrize("ends", [("\n", "\r\n"), ("\r\n", "\n")])
def test_a_templates_line_ends_do_not_matter(tiny, verify, tmp_path, ends):
    flags = ("--chat-template", path := tmp_path / "t.jinja")
    entries = [entry(name, CHAT) for name in "ab"]
    for count, end in enumerate(ends, 1):
        path.write_bytes((CHATML + "\n" * (count - 1)).replace("\n", end).encode())
        status, rows = batch(tiny, tmp_path, entries[:count], *flags)
        assert status == 0 and verify(rows, *flags) == [AUTHENTIC] * count
    assert len({row["response"]["body"]["system_fingerprint"] for row in rows}) == 2


def test_tokens_that_a_flag_wrote_as_ids(tiny, verify):
    with server_thread(tiny, api={"return_tokens_as_token_ids": True}) as server:
        records = [
            record(server, BODY | {"logprobs": True}),
            record(server, {"prompt": "a", "logprobs": 1}),
        ]
    assert verify(records) == [AUTHENTIC] * 2


@pytest.mark.parametrize("words", ["a.jsonl b.jsonl", "a b c", "a.jsonl b.jsonl --model m"])
def test_a_missing_file_is_named_before_any_model_loads(words, capsys):
    assert run(["verify", *words.split()]) == 2
    assert f"{words.split()[0]}: No such file" in capsys.readouterr().err


def test_a_full_disk_is_blamed_on_the_output(tiny, tmp_path, capsys):
    batch(tiny, tmp_path, [entry("a")])
    assert run(["verify", str(tmp_path / "out.jsonl"), str(tiny), "--json", "/dev/full"]) == 2
    assert "error: /dev/full: No space left" in capsys.readouterr().err


def test_a_batch_for_another_model_is_refused_before_loading(tmp_path, capsys):
    assert batch(tmp_path / "absent", tmp_path, [entry("a", model="gpt-4o")])[0] == 1
    assert "--served-model-name" in capsys.readouterr().err
