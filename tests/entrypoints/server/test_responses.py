"""The Responses routes, mostly through the openai SDK."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from samebit.entrypoints.server.errors import UnknownResponseError
from samebit.entrypoints.server.openai.responses import routes, store
from samebit.entrypoints.server.openai.responses.store import ResponseStore, Stored
from samebit.errors import InvalidRequestError
from tests.support.agents import (
    CALL,
    RESPONSES,
    RESPONSES_TOOL,
    THOUGHT,
    call,
    named_events,
    prompt_of,
    script,
    write_agent_model,
)
from tests.support.http import CHAT, HELLO, post
from tests.support.servers import server_thread
from tests.support.tools import ARGUMENTS

ASK = {"model": "tiny", "input": "hello", "tools": [RESPONSES_TOOL]}
PATCH = {"type": "custom", "name": "patch"}
SEA = {"type": "namespace", "name": "sea", "description": "Salt.", "tools": [RESPONSES_TOOL, PATCH]}


class Tide(BaseModel):
    port: str
    days: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_thread(write_agent_model(tmp_path_factory.mktemp("model"))) as running:
        yield running


def without_ids(output):
    return [item | {"id": None} for item in output]


def test_a_stream_fits_the_sdks_types_and_adds_up_to_the_whole_response(server):
    body = ASK | {"tools": [SEA], "seed": 1, "top_logprobs": 1}
    calls = CALL.replace("tides", "sea__tides") + call("sea__patch", input='a"')
    speech = f"{THOUGHT}Olé 🌊{calls}"
    with script(server, speech):
        whole, events = post(server, RESPONSES, **body), named_events(server, RESPONSES, **body)
    Response.model_validate(whole, strict=True)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    assert [x["item"] for x in events if x["type"] == "response.output_item.done"] == output
    texts = [
        "".join(x.get("delta", "") for x in events if x.get("item_id") == item["id"])
        for item in output
    ]
    assert texts == ["Hm, Cádiz.", "Olé 🌊", ARGUMENTS, 'a"']
    assert [(item["type"], item["namespace"], item["name"]) for item in output[2:]] == [
        ("function_call", "sea", "tides"),
        ("custom_tool_call", "sea", "patch"),
    ]
    scores = output[1]["content"][0]["logprobs"]
    assert [
        score for event in events if "delta" in event for score in event.get("logprobs", ())
    ] == scores
    assert bytes(byte for score in scores for byte in score["bytes"]).decode() == "Olé 🌊"
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len("Hm, Cádiz.".encode())
    again = prompt_of(server, RESPONSES, **body | {"input": [*HELLO, *output]})
    assert speech in again and again.count("sea__*: Salt.") == 1


def test_logprobs_are_those_of_a_chat(server):
    with script(server, "High water"):
        chat = post(server, CHAT, messages=HELLO, logprobs=True, top_logprobs=3)
        response = post(server, RESPONSES, input="hello", top_logprobs=3)
    *scores, end = chat["choices"][0]["logprobs"]["content"]
    assert (
        response["output"][0]["content"][0]["logprobs"] == scores and end["token"] == "<|im_end|>"
    )


def test_the_sdk_parses_text_and_calls_whole_and_streamed(server):
    client, tools = server.openai.responses, [openai.pydantic_function_tool(Tide, name="tides")]
    tide = Tide(port="Cádiz", days=2)
    with script(server, THOUGHT + ARGUMENTS):
        assert client.parse(model="tiny", input="a", text_format=Tide).output_parsed == tide
        with client.stream(model="tiny", input="a", text_format=Tide) as stream:
            assert stream.get_final_response().output_parsed == tide
    with script(server, CALL), client.stream(model="tiny", input="a", tools=tools) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == tide


@pytest.mark.parametrize(
    ("speech", "fields"),
    [
        ("Plain", {"text": {"format": {"type": "json_object"}}}),
        ("Plain", {"tools": [RESPONSES_TOOL], "tool_choice": "required"}),
        (CALL, {"tools": [RESPONSES_TOOL, PATCH], "tool_choice": PATCH}),
        (
            CALL,
            {
                "tools": [RESPONSES_TOOL, PATCH],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [PATCH]},
            },
        ),
        (
            call("patch", input="12a"),
            {
                "tools": [
                    PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"}}
                ]
            },
        ),
    ],
)
def test_a_constraint_forbids_what_does_not_fit(server, speech, fields):
    free = {"tools": [RESPONSES_TOOL, PATCH]}
    with script(server, speech):
        assert post(server, RESPONSES, input="a", **free)["status"] == "completed"
        assert "NaN" in server.http.post(RESPONSES, json={"input": "a"} | fields).text


def test_a_call_that_is_cut_off_is_incomplete(server):
    with script(server, CALL):
        last = named_events(server, RESPONSES, **ASK, max_output_tokens=40)[-1]
    response = last["response"]
    assert last["type"] == "response.incomplete" and response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_stored_turn_gives_the_prompt_of_the_history_sent_in_full(server):
    with script(server, f"{THOUGHT}One moment.{CALL}"):
        first = post(server, RESPONSES, **ASK, instructions="Not kept.")
    result = {
        "type": "function_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "6",
    }
    with script(server, "At six."):
        body = ASK | {"input": [result], "previous_response_id": first["id"]}
        second = named_events(server, RESPONSES, **body)[-1]["response"]
    history = [*HELLO, *first["output"], result, *second["output"], *HELLO]
    prompt = prompt_of(server, RESPONSES, **ASK, previous_response_id=second["id"])
    assert prompt == prompt_of(server, RESPONSES, **ASK | {"input": history})
    assert CALL in prompt and "At six." in prompt and "Not kept." not in prompt
    assert server.http.get(f"{RESPONSES}/{second['id']}").json() == second
    server.openai.responses.delete(first["id"])
    for lost, name in ((first, "There is no"), (second, first["id"])):
        with pytest.raises(openai.NotFoundError, match=name) as raised:
            server.openai.responses.create(**ASK, previous_response_id=lost["id"])
        assert raised.value.code == "previous_response_not_found"
    assert server.openai.responses.retrieve(second["id"]).output_text == "At six."


def test_each_key_has_a_bounded_store_of_its_own(tiny, monkeypatch):
    monkeypatch.setattr(routes, "STORE_BYTES", 2 * 5000)

    def create(key, **fields):
        body = {"input": "a", "max_output_tokens": 1} | fields
        return server.http.post(RESPONSES, json=body, headers={"x-api-key": key})

    def status(key, response, method="GET"):
        path = f"{RESPONSES}/{response.json()['id']}"
        return server.http.request(method, path, headers={"x-api-key": key}).status_code

    with server_thread(tiny, http={"api_keys": ["one", "two"]}) as server:
        own, others = create("one"), [create("two") for _ in range(4)]
        assert status("two", own) == status("two", own, "DELETE") == 404
        assert create("two", previous_response_id=own.json()["id"]).status_code == 404
        assert [status("two", others[0]), status("two", others[-1]), status("one", own)] == [
            404,
            200,
            200,
        ]
        for fields in ({"store": False}, {"metadata": {"a": "b" * 5000}}):
            unkept = create("one", **fields)
            assert (unkept.json()["store"], status("one", unkept), status("one", own)) == (
                False,
                404,
                200,
            )


def test_a_conversation_in_use_outlives_older_ones_and_has_a_limited_length(monkeypatch):
    monkeypatch.setattr(store, "MAX_MESSAGES", 3)
    responses = ResponseStore(4 * Stored(None, b"a", b"").size)
    for name, previous in (("a", None), ("b", "a"), ("x", None), ("c", "b")):
        responses.add(name, Stored(previous, name.encode(), b""))
    assert responses.resume("c") == [b"a", b"b", b"c"]
    responses.add("d", Stored("c", b"d", b""))
    with pytest.raises(UnknownResponseError, match="expired"):
        responses.find("x")
    with pytest.raises(InvalidRequestError, match="more than 3 responses"):
        responses.resume("d")


def test_a_prompt_that_is_too_long_is_reported_as_codex_and_the_sdk_expect(server):
    body = {"model": "tiny", "input": "x" * 3000}
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.responses.create(**body)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    failed = named_events(server, RESPONSES, **body)[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(server.openai.responses.create(**body, stream=True))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "input is empty"),
        ({"input": 5}, "input must be a string or a list"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "needs an image_url"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id must be a string"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "another service"),
        ({"tools": [{"type": "local_shell"}]}, "'local_shell'"),
        (
            {
                "tools": [
                    PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": ""}}
                ]
            },
            "regex",
        ),
        ({"tools": [SEA | {"tools": [PATCH] * 1025}]}, "more than 1024 tools"),
        ({"tools": [SEA | {"name": "a" * 257}]}, "at most 256 characters"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type must be"),
        ({"max_output_tokens": 0}, "max_output_tokens must be at least 1"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort must be"),
        ({"truncation": "auto"}, "truncation='auto' is not supported"),
        ({"background": True}, "background=True is not supported"),
        ({"conversation": "conv_1"}, "previous_response_id"),
        ({"metadata": {"a": float("nan")}}, "metadata has a NaN"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, words):
    content, headers = json.dumps({"input": "a"} | fields), {"content-type": "application/json"}
    response = server.http.post(RESPONSES, content=content, headers=headers)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
