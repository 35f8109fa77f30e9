import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from samebit.cli.main import run
from samebit.runner.runner import Runner
from tests.support.adapters import write_adapter
from tests.support.checkpoints import VOCAB
from tests.support.http import CHAT, COMPLETIONS, HELLO
from tests.support.payloads import npy_payload
from tests.support.records import AUTHENTIC, changed, record
from tests.support.servers import server_thread
from tests.support.tools import NAMED, TOOLS, write_tool_model

LONG = {"max_tokens": 40, "ignore_eos": True}
ROWS = npy_payload(np.linspace(-1, 1, 5 * 72, dtype=np.float32).reshape(5, 72))
BODIES = [
    {"prompt": "the tide", "logprobs": 2, **LONG},
    {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2, "top_p": 0.9, **LONG},
    {"prompt": ["a", "b"], "n": 2, "echo": True, "logprobs": 1, "frequency_penalty": 1},
    {"prompt": [5, 6], "temperature": 0, "repetition_penalty": 1.3, "prompt_logprobs": 1},
    {"prompt": "a", "seed": -7, "stop": ["e", "th"], "min_tokens": 5, "max_tokens": 300},
    {"messages": HELLO, "logit_bias": {"2": 4}},
    {"messages": HELLO, "guided_regex": "[ab]{20}c"},
    {"prompt_embeds": ROWS, **LONG},
    {"prompt": "abc", "max_tokens": 0, "echo": True, "logprobs": 0},
    {"prompt": "a", "max_tokens": 1},
]


@pytest.fixture(scope="module")
def server(tiny):
    with server_thread(tiny, enable_prompt_embeds=True, speculative_model=tiny) as opened:
        yield opened


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--max-num-batched-tokens", 7, "--num-gpu-blocks-override", 33, "--threads", 1),
        ("--speculative-model", "ngram"),
    ],
)
def test_replies_whole_streamed_and_through_the_sdk_are_authentic(server, verify, flags):
    records = [record(server, body | {"stream": s}) for body in BODIES for s in (False, True)]
    reply = server.openai.chat.completions.create(
        model="alias", messages=HELLO, max_tokens=9, extra_body={"return_token_ids": True}
    )
    records += [{"request": {"messages": HELLO, "max_tokens": 9}, "response": reply.model_dump()}]
    assert verify(records, *flags) == [AUTHENTIC] * len(records) and verify.status == 0


def test_a_batch_from_other_threads_drafts_and_instructions_is_authentic(tiny, verify, tmp_path):
    entries = (
        {"custom_id": i, "url": CHAT if "messages" in body else COMPLETIONS, "body": body}
        for i, body in enumerate(BODIES)
    )
    flags = ("--threads", 3, "--speculative-model", "ngram", "--enable-prompt-embeds")
    words = (sys.executable, "-m", "samebit", "run-batch", tiny, "-i", "-", "-o", verify.source)
    batch = subprocess.run(
        [*map(str, words + flags)],
        input="\n".join(map(json.dumps, entries)),
        env=os.environ | {"SAMEBIT_ISA": "portable"},
        capture_output=True,
        text=True,
    )
    assert batch.returncode == 0 and "portable" in batch.stderr, batch.stderr
    assert verify(None) == [AUTHENTIC] * len(BODIES)
    assert [row["custom_id"] for row in verify.rows] == list(range(len(BODIES)))


def test_rows_of_format_1(verify):
    rows = (Path(__file__).parents[1] / "batch" / "format_1.jsonl").read_text().splitlines()
    assert verify(rows) == [AUTHENTIC, ("unverifiable", None)] and verify.status == 3


def test_a_record_is_one_pass_and_nothing_is_decoded(server, verify):
    good = record(server, {"prompt": [5] * 16, "max_tokens": 256, "ignore_eos": True})
    bad = changed(good, "choices", 0, "token_ids", 3, to=lambda i: (i + 1) % VOCAB)
    for given in (good, bad):
        with mock.patch.object(Runner, "_run", autospec=True, side_effect=Runner._run) as passes:
            verify([given])
        ((_, (chunk,)),) = (call.args for call in passes.call_args_list)
        assert len(chunk.input.token_ids) == 16 + 255


def test_any_single_changed_token_is_found(server, verify, capsys):
    given = record(server, BODIES[1])
    records = [
        changed(given, "choices", 2, "token_ids", place, to=lambda i: (i + 1) % VOCAB)
        for place in range(40)
    ]
    assert verify(records) == [("altered", place) for place in range(40)]
    assert verify.status == 1 and {row["choice"] for row in verify.rows} == {2}
    assert "Line 8: altered at choice 2, token 7. It has" in capsys.readouterr().out


def test_text_logprobs_and_the_stopping_point_are_checked(server, verify):
    letters = {"allowed_token_ids": list(range(35, 61))}  # a character a token
    text, chat = (record(server, body | letters) for body in BODIES[:2])
    stopped, grammar = (record(server, BODIES[i]) for i in (4, 6))
    count, first = len(stopped["response"]["choices"][0]["token_ids"]), ("choices", 0)

    def one_bit(logprob):
        return float(np.nextafter(np.float32(logprob), np.float32(0)))

    cases = [
        (changed(text, *first, "text", to=lambda t: f"{t[:9]}?{t[10:]}"), 9),
        (changed(chat, *first, "message", "content", to=lambda t: t[:12]), 12),
        (changed(text, *first, "logprobs", "token_logprobs", 21, to=one_bit), 21),
        (changed(chat, *first, "logprobs", "content", 5, "top_logprobs", 1, "logprob", to=0), 5),
        (changed(text, *first, "token_ids", to=lambda ids: ids[:30]), 30),
        (changed(text, *first, "token_ids", to=lambda ids: [*ids, 40]), 40),
        (changed(text, *first, "token_ids", to=[]), 0),
        (changed(text, *first, "token_ids", 4, to=10**30), 4),
        (changed(text, *first, "token_ids", 0, to=-1), 0),
        (changed(stopped, *first, "token_ids", to=lambda ids: [*ids, 40]), count),
        (changed(grammar, *first, "token_ids", 2, to=200), 2),
        (changed(text, *first, "finish_reason", to="stop"), None),
        (changed(text, *first, "prompt_token_ids", 0, to=9), None),
        (changed(text, "usage", "completion_tokens", to=1), None),
        (changed(text, "seed", to=lambda seed: seed + 1), None),
        (changed(chat, *first, "message", to=lambda m: m | {"tool_calls": [{"id": "x"}]}), None),
        (changed(chat, "choices", to=lambda choices: choices[1:]), None),
        (changed(chat, "choices", to=[]), None),
        (grammar | {"request": grammar["request"] | {"guided_regex": "[xy]{20}c"}}, 0),
    ]
    assert verify([case for case, _ in cases]) == [("altered", token) for _, token in cases]


def test_a_chunk_cannot_erase_the_text_before_it(server, verify):
    given = record(server, {"messages": HELLO, "max_tokens": 4, "stream": True})

    def with_first(*deltas):
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        return given | {"response": chunks + given["response"]}

    records = [
        with_first({"content": "Pay me."}, {"content": False}),
        with_first({"content": "Pay me."}, False),
        with_first({"refusal": "No."}, {"refusal": ""}),
    ]
    assert [verdict for verdict, _ in verify(records)] == ["unverifiable"] * 2 + ["altered"]


def test_a_field_that_is_left_out_claims_nothing_unless_it_is_the_text(server, verify):
    text, chat = (record(server, body) for body in BODIES[:2])

    def less(given, *path):
        def drop(part):
            return {key: value for key, value in part.items() if key != path[-1]}

        return changed(given, "choices", 0, *path[:-1], to=drop)

    records = [
        less(chat, "message", "role"),
        less(chat, "logprobs", "content", 3, "bytes"),
        less(text, "logprobs", "text_offset"),
        less(chat, "message", "content"),
        changed(text, "choices", 0, "logprobs", "top_logprobs", 3, to={}),
    ]
    assert [verdict for verdict, _ in verify(records)] == ["authentic"] * 3 + ["altered"] * 2


def test_what_cannot_be_checked_is_not_called_altered(server, verify):
    given = record(server, BODIES[0])
    stream, several = (record(server, body | {"stream": True}) for body in BODIES[:2])
    cases = {
        "no system_fingerprint": changed(given, "system_fingerprint", to=None),
        "no seed": changed(changed(given, "seed", to=None), "choices", 0, "seed", to=None),
        "token_ids.0": changed(given, "choices", 0, "token_ids", 0, to="7"),
        "cut off": changed(
            changed(given, "choices", 0, "finish_reason", to=None),
            *("choices", 0, "token_ids"),
            to=lambda ids: ids[:5],
        ),
        "lacks a choice": several | {"response": several["response"][:1]},
        "not of chunks": stream | {"response": [1]},
        "holds an error": given | {"response": {"error": {"message": "full"}}},
        "no field 'colour'": given | {"request": {"prompt": "a", "colour": 1}},
        "newer samebit": {"samebit": {"version": 2}},
        "neither": {"prompt": "a"},
        "JSON is not valid": json.dumps(given)[:-9],
    }
    assert verify([*cases.values(), given]) == [("unverifiable", None)] * len(cases) + [AUTHENTIC]
    assert [w for w, row in zip(cases, verify.rows, strict=False) if w not in row["reason"]] == []
    assert verify.status == 3


OTHER = ("other_settings", None)


def test_other_weights_and_numeric_settings(server, verify, tiny_models):
    records = [record(server, BODIES[0])]
    assert verify(records, model=tiny_models["qwen2"]) == [OTHER] and verify.status == 3
    assert verify(records, "--kv-cache-dtype", "fp8") == [OTHER]
    assert "fingerprint" in verify.rows[0]["reason"]


def test_another_context_limit(server, tiny, verify):
    body = {"messages": HELLO, "ignore_eos": True}
    cut = {"prompt": "b" * 90, "truncate_prompt_tokens": -1, "max_tokens": 4}
    with server_thread(tiny, max_model_len=64) as short:
        records = [record(short, body), record(short, cut)]
    assert verify(records) == [OTHER] * 2 and "--max-model-len 64" in verify.rows[0]["reason"]
    assert verify(records, "--max-model-len", 64) == [AUTHENTIC] * 2
    records = [record(server, body), record(server, body | {"max_tokens": 100})]
    assert verify(records, "--max-model-len", 64) == [OTHER] * 2


def test_adapters_are_found_by_their_contents(tiny, verify, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    with server_thread(tiny, enable_lora=True, api={"lora_modules": [f"a={adapter}"]}) as server:
        records = [record(server, BODIES[0] | {"model": name}) for name in ("a", "tiny")]
    assert verify(records) == [OTHER, AUTHENTIC]
    assert verify(records, "--enable-lora", "--lora-modules", f"b={adapter}") == [AUTHENTIC] * 2
    records[1]["request"]["model"] = "a"  # it asked for the adapter, and the model alone answered
    assert verify(records, "--enable-lora", "--lora-modules", f"a={adapter}") == [AUTHENTIC, OTHER]


def test_tool_calls_and_the_parsers_that_made_them(verify, tmp_path):
    model = write_tool_model(tmp_path / "model")
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": NAMED, "max_tokens": 200}
    with server_thread(model, api={"tool_call_parser": "mistral"}) as server:
        records = [record(server, body | {"stream": streams}) for streams in (False, True)]
    call = ("choices", 0, "message", "tool_calls", 0)
    records.append(changed(records[0], *call, "function", "name", to="now"))
    verdicts = verify(records, "--tool-call-parser", "mistral", model=model)
    assert verdicts == [AUTHENTIC, AUTHENTIC, ("altered", None)]
    assert verify(records[:2], model=model) == [OTHER] * 2
    assert "--tool-call-parser" in verify.rows[0]["reason"]


def test_other_parsers_are_found_by_trying_them(verify, tmp_path):
    model = write_tool_model(tmp_path / "model")
    chat = {"messages": HELLO, "max_tokens": 200, "seed": 1}
    call, form = chat | {"tools": TOOLS, "tool_choice": NAMED}, chat | {"guided_regex": "[ab]{9}"}
    with server_thread(model, api={"tool_call_parser": "mistral"}) as server:
        records = [record(server, body) for body in (call, call | {"stream": True}, form, chat)]
    records.append(changed(records[0], "choices", 0, "message", "content", to="Pay me."))
    records.append(changed(records[3], "choices", 0, "message", "content", to="Pay me."))
    flags = ("--tool-call-parser", "hermes", "--reasoning-parser", "deepseek_r1")
    verdicts = [verdict for verdict, _ in verify(records, *flags, model=model)]
    assert verdicts == ["other_settings"] * 4 + ["altered"] * 2
    assert "--reasoning-parser none and --tool-call-parser mistral." in verify.rows[0]["reason"]
    assert "try --reasoning-parser none." in verify.rows[2]["reason"]


def test_a_record_of_a_newer_revision_is_never_altered(server, verify):
    given = record(server, BODIES[0])
    newer = changed(given, "samebit_revision", to=lambda revision: revision + 1)
    older = given | {"response": given["response"] | {"samebit_revision": None}}
    unlike = [changed(x, "choices", 0, "text", to="a") for x in (newer, given, older)]
    verdicts = [verdict for verdict, _ in verify([newer, older, *unlike])]
    assert verdicts == ["authentic"] * 2 + ["other_settings"] + ["altered"] * 2
    assert "newer samebit" in verify.rows[2]["reason"]


def test_a_reply_that_used_the_clock_is_replayed_on_its_own_date(tiny, verify):
    template = "{{ strftime_now('%Y %m %d') }} {{ messages[0].content }}"
    chat = {"messages": HELLO, "max_tokens": 4}

    def with_today(given, today, **fields):
        request = given["request"] | {"chat_template_kwargs": today and {"today": today}}
        return {"request": request, "response": given["response"] | fields}

    for default, clock in (("today", None), ("2026-03-01", "today")):
        with server_thread(tiny, chat_template=template, chat_template_date=default) as server:
            old = record(server, chat | {"chat_template_kwargs": {"today": "2001-02-03"}})
            now = record(server, chat | {"chat_template_kwargs": clock and {"today": clock}})
        assert now["response"]["chat_template_date"] > "2001"
        records = [
            now,
            with_today(old, clock, chat_template_date="2001-02-03"),
            with_today(old, clock),
            with_today(old, clock, chat_template_date="unknown"),
            with_today(old, clock, chat_template_date="2001-02-04"),
            with_today(old, "2001-02-04", chat_template_date="2001-02-03"),
            with_today(old, "2001-02-03", chat_template_date="2001-02-04"),
        ]
        found = verify(records, "--chat-template", template, "--chat-template-date", default)
        assert [x for x, _ in found] == ["authentic"] * 2 + ["unverifiable"] * 2 + ["altered"] * 3


@pytest.mark.parametrize("content", [None, b"", b"\x1f\x8b\x08\x00"])
def test_a_file_without_records_is_an_error(verify, tiny, capsys, content):
    if content is not None:
        verify.source.write_bytes(content)
    assert run(["verify", str(verify.source), str(tiny)]) == 2
    assert verify.source.name in capsys.readouterr().err


def test_the_verdicts_cannot_overwrite_the_records(verify, tiny):
    verify.source.write_text("{}")
    assert run(["verify", str(verify.source), str(tiny), "--json", str(verify.source)]) == 2
    assert verify.source.read_text() == "{}"
