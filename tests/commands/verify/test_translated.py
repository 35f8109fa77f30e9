"""Records of /v1/responses and /v1/messages, from the wire, from the SDKs and from run-batch."""

import copy
import json

import pytest
from pydantic import BaseModel

from samebit.cli.main import run
from tests.support.agents import (
    MESSAGES,
    RESPONSES,
    anthropic_client,
    named_events,
    write_agent_model,
)
from tests.support.http import HELLO, post
from tests.support.records import AUTHENTIC, changed
from tests.support.servers import server_thread

SCHEMA = {"const": {"port": "Dover", "days": 2}}
TEXT = {
    RESPONSES: {"input": "hello", "max_output_tokens": 12, "top_logprobs": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 12},
}
CALLS = {
    RESPONSES: {
        "input": "hello",
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "none"},
        "max_output_tokens": 120,
    },
    MESSAGES: {
        "messages": HELLO,
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "disabled"},
        "max_tokens": 120,
    },
}


class Answer(BaseModel):
    high: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("model"), context=512)


@pytest.fixture(scope="module")
def server(model):
    with server_thread(model) as running:
        yield running


def record(server, path, body, **more):
    body = {"seed": 3} | body | more
    send = named_events if body.get("stream") else post
    return {"request": body, "response": send(server, path, **body)}


def test_replies_are_authentic_whole_and_streamed_with_and_without_ids(server, verify, model):
    records = [
        record(server, path, bodies[path], stream=stream, return_token_ids=has_ids)
        for bodies in (TEXT, CALLS)
        for path in bodies
        for stream in (False, True)
        for has_ids in (False, True)
    ]
    records += [record(server, path, body, seed=None) for path, body in TEXT.items()]
    assert verify(records, model=model) == [AUTHENTIC] * 18, verify.rows


def test_what_the_sdks_save_is_authentic(server, verify, model):
    records, extra = [], {"seed": 3, "return_token_ids": True}

    def keep(saved, is_list=False):
        dumps = [x.model_dump(mode="json", warnings=False) for x in (saved if is_list else [saved])]
        records.append({"request": sent[-1], "response": dumps if is_list else dumps[0]})

    sent = []
    with anthropic_client(server) as client:
        for own in (client, server.openai):
            own._client.event_hooks["request"] = [lambda x: sent.append(json.loads(x.content))]
        ask = {"model": "tiny", "extra_body": extra}
        body = ask | {"input": "a", "text_format": Answer, "reasoning": {"effort": "none"}}
        keep(server.openai.responses.parse(**body))
        with server.openai.responses.stream(**body) as stream:
            keep([*stream], is_list=True)
            keep(stream.get_final_response())
        body = ask | {"messages": HELLO, "max_tokens": 300, "thinking": {"type": "disabled"}}
        keep(client.messages.parse(**body, output_format=Answer))
        for more in ({"output_format": Answer}, CALLS[MESSAGES]):
            with client.messages.stream(**body | more) as stream:
                keep([*stream], is_list=True)
                keep(stream.get_final_message())
    records.append(changed(records[0], "output", 0, "content", 0, "parsed", to={"high": 5}))
    records.append(changed(records[3], "content", 0, "parsed_output", to={"high": 5}))
    assert verify(records, model=model) == [AUTHENTIC] * 8 + [("unverifiable", None)] * 2, (
        verify.rows
    )


@pytest.mark.parametrize("has_ids", [False, True])
def test_any_change_is_found(server, verify, model, has_ids):
    response, message, function, use = (
        record(server, path, bodies[path], return_token_ids=has_ids)
        for bodies in (TEXT, CALLS)
        for path in bodies
    )
    assert use["response"]["content"][0]["input"] == SCHEMA["const"]
    part = ("output", 0, "content", 0)
    forged = [
        changed(response, *part, "text", to=lambda text: text + "!"),
        changed(response, *part, "logprobs", 0, "logprob", to=-1.0),
        changed(response, "status", to="completed"),
        changed(response, "usage", "input_tokens", to=1),
        changed(response, "output", to=lambda items: items * 2),
        changed(message, "content", 0, to={"type": "text"}),
        changed(message, "stop_reason", to="end_turn"),
        changed(message, "seed", to=4),
        changed(message, "role", to="user"),
        changed(response, "instructions", to="Lie."),
        changed(response, "temperature", to=0.5),
        response | {"response": response["response"] | {"output_text": "Forged."}},
        changed(function, "output", 0, "name", to="g"),
        changed(function, "output", 0, "call_id", to="call_1"),
        changed(use, "content", 0, "input", to={"port": "Dover"}),
        changed(use, "content", to=[]),
        message | {"request": message["request"] | {"system": "Lie."}},
    ]
    assert [verdict for verdict, _ in verify(forged, model=model)] == ["altered"] * 17, verify.rows


def test_no_event_of_a_stream_can_be_forged(server, verify, model):
    response, message = (record(server, path, body, stream=True) for path, body in TEXT.items())
    kinds = [event["type"].removeprefix("response.") for event in response["response"]]
    forged = [
        changed(message, 0, "message", "content", to=[{"type": "text", "text": "Forged."}]),
        changed(response, kinds.index("content_part.added"), "part", "text", to="Forged."),
        changed(response, kinds.index("output_text.delta"), "logprobs", 0, "logprob", to=-9.0),
    ]
    verdicts = [verdict for verdict, _ in verify(forged, model=model)]
    assert verdicts == ["altered", "unverifiable", "unverifiable"]


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_reply_that_another_context_ended_is_not_called_altered(server, verify, model, has_ids):
    body = {"messages": [{"role": "user", "content": "x" * 480}], "max_tokens": 32000}
    full = record(server, MESSAGES, body, return_token_ids=has_ids)
    assert full["response"]["stop_reason"] == "model_context_window_exceeded"
    assert verify([full], model=model) == [AUTHENTIC]
    assert verify([full], "--max-model-len", 505, model=model) == [("other_settings", None)]


def test_a_record_that_cannot_be_checked_says_why(server, verify, model):
    first = record(server, RESPONSES, TEXT[RESPONSES])
    streams = [record(server, path, body, stream=True) for path, body in TEXT.items()]
    edited = copy.deepcopy(streams[0])
    next(event for event in edited["response"] if "delta" in event)["delta"] += "!"
    cases = {
        "whole history": record(
            server, RESPONSES, TEXT[RESPONSES], previous_response_id=first["response"]["id"]
        ),
        "do not add up": edited,
        "no finish_reason": streams[0] | {"response": streams[0]["response"][:-1]},
        "cut off": streams[1] | {"response": streams[1]["response"][:-2]},
        "ends in an error": record(server, RESPONSES, {"input": "x" * 3000}, stream=True),
        "not a reply of /v1/responses": changed(first, "output", to=5),
    }
    assert verify(cases.values(), model=model) == [("unverifiable", None)] * len(cases)
    assert [
        words for words, row in zip(cases, verify.rows, strict=True) if words not in row["reason"]
    ] == []


def test_a_batch_answers_both_routes_as_the_server_does(server, verify, model, tmp_path):
    bodies = [(path, body | {"seed": 3}) for path, body in (*TEXT.items(), *CALLS.items())]
    bodies += [(MESSAGES, TEXT[MESSAGES] | {"stream": True})]
    bodies += [(RESPONSES, TEXT[RESPONSES] | {"previous_response_id": "resp_1"})]
    lines = ({"custom_id": i, "url": path, "body": body} for i, (path, body) in enumerate(bodies))
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert (
        run(["run-batch", "-i", str(source), "-o", str(verify.source), "--model", str(model)]) == 0
    )
    *answered, streamed, chained = map(json.loads, verify.source.read_text().splitlines())
    for (path, body), row in zip(bodies, answered, strict=False):
        again = post(server, path, **body, return_token_ids=True)
        assert row["response"]["body"]["token_ids"] == again["token_ids"]
    assert (streamed["error"]["param"], streamed["response"]["body"]["type"]) == ("stream", "error")
    assert chained["error"]["param"] == "previous_response_id"
    assert verify(None, model=model) == [AUTHENTIC] * 4 + [("unverifiable", None)] * 2
