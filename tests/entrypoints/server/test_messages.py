"""The Messages routes, mostly through the anthropic SDK."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.agents import (
    CALL,
    MESSAGES,
    MESSAGES_TOOL,
    TEMPLATE,
    THOUGHT,
    anthropic_client,
    call,
    named_events,
    prompt_of,
    script,
    write_agent_model,
)
from tests.support.http import HELLO, post
from tests.support.servers import server_thread
from tests.support.tools import ARGUMENTS

ASK = {"model": "tiny", "messages": HELLO, "max_tokens": 300}
WITH_TOOL = ASK | {"tools": [MESSAGES_TOOL]}
NOW = {"name": "now", "input_schema": {"type": "object"}}


class Tide(BaseModel):
    port: str
    days: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = "{{ reasoning_effort }}" + TEMPLATE
    model = write_agent_model(tmp_path_factory.mktemp("model"), template)
    with (
        server_thread(model, http={"api_keys": ["none"], "max_body_mib": 1}) as running,
        anthropic_client(running) as client,
    ):
        running.http.headers["x-api-key"], running.messages = "none", client.messages
        yield running


def both_ways(server, speech, **body):
    """The message, once the SDK is seen to put the same one together from a stream."""
    body |= {"extra_body": {"seed": 1}}
    with script(server, speech), server.messages.stream(**body) as stream:
        streamed, whole = stream.get_final_message(), server.messages.create(**body)
    kept = {"content", "stop_reason", "stop_sequence", "seed", "system_fingerprint"}
    as_data = {"include": kept, "exclude_none": True, "warnings": False}
    assert streamed.model_dump(**as_data) == whole.model_dump(**as_data)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def with_result(**fields):
    use = {"type": "tool_use", "id": "a", "name": "tides", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", **fields}
    return [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def test_thinking_text_and_calls_fit_the_sdks_types(server):
    speech = f"{THOUGHT}Olé{CALL}"
    message = both_ways(server, speech, **WITH_TOOL)
    thinking, text, use = message.content
    assert (thinking.thinking, text.text, use.input) == ("Hm, Cádiz.", "Olé", json.loads(ARGUMENTS))
    assert thinking.signature and message.stop_reason == "tool_use"
    with script(server, speech):
        Message.model_validate(post(server, MESSAGES, **WITH_TOOL), strict=True)
        events = named_events(server, f"{MESSAGES}?beta=true", **WITH_TOOL)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    names = " ".join(event["type"].removeprefix("content_block_") for event in events)
    assert re.fullmatch("message_start (start (delta )+stop ){3}message_delta message_stop", names)


def test_the_sdk_parses_output_whole_and_streamed(server):
    tide = Tide(port="Cádiz", days=2)
    with script(server, THOUGHT + ARGUMENTS):
        assert server.messages.parse(**ASK, output_format=Tide).parsed_output == tide
        with server.messages.stream(**ASK, output_format=Tide) as stream:
            assert stream.get_final_message().parsed_output == tide
    with script(server, "Plain"), pytest.raises(anthropic.InternalServerError, match="NaN"):
        server.messages.parse(**ASK, output_format=Tide)


@pytest.mark.parametrize(
    ("speech", "fields", "ending"),
    [
        ("High EN water", {"stop_sequences": ["END"]}, ("High EN water", "end_turn", None)),
        ("High END water", {"stop_sequences": ["x", " END"]}, ("High", "stop_sequence", " END")),
        ("High", {"max_tokens": 2}, ("Hi", "max_tokens", None)),
        ("", {}, ("", "end_turn", None)),
    ],
)
def test_the_stop_reason_says_what_ended_the_message(server, speech, fields, ending):
    message = both_ways(server, speech, **ASK | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_call_that_is_cut_off_has_its_finished_values(server):
    message = both_ways(server, CALL, **WITH_TOOL | {"max_tokens": 53})
    assert (message.content[0].input, message.stop_reason) == ({"port": "Cádiz"}, "max_tokens")


def test_a_call_whose_input_json_cannot_hold_is_an_error(server):
    with script(server, CALL.replace("2", "1e999")):
        response = server.http.post(MESSAGES, json=WITH_TOOL)
    assert response.status_code == 500 and "cannot hold" in response.json()["error"]["message"]


def test_tool_choice_names_a_tool_forbids_calls_or_allows_one(server):
    def kinds(speech, **choice):
        message = both_ways(server, speech, **WITH_TOOL, tool_choice=choice)
        return [block.type for block in message.content], message.stop_reason

    assert kinds(CALL, type="tool", name="tides") == (["tool_use"], "tool_use")
    assert kinds(CALL, type="none") == (["text"], "end_turn")
    assert kinds(CALL * 2, type="auto") == (["tool_use"] * 2, "tool_use")
    with script(server, CALL * 2) as requests:
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        server.http.post(MESSAGES, json=WITH_TOOL | {"tool_choice": choice})
    assert not requests[0].constraints.layout.tools.parallel


def test_a_result_that_is_an_error_reads_as_one(server):
    good, bad, failed = (
        prompt_of(server, MESSAGES, messages=with_result(content="No port.", **fields))
        for fields in ({"is_error": False}, {"is_error": True}, {"status": "failed"})
    )
    assert bad == failed == good.replace("No port.", "Error: No port.") != good


def test_a_final_assistant_message_is_continued(server):
    messages = [*HELLO, *HELLO, {"role": "assistant", "content": "It is"}]
    prompt = prompt_of(server, MESSAGES, messages=messages)
    assert prompt == "<|im_start|>user\nhello\nhello<|im_end|>\n<|im_start|>assistant\nIt is"


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, ""),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 16384}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
    ],
)
def test_thinking_sets_the_templates_effort(server, fields, effort):
    assert prompt_of(server, MESSAGES, **ASK | fields).startswith(f"{effort}<|im_start|>")


def test_tools_are_loaded_added_and_removed_in_place(server):
    def offered(*changes, messages=HELLO, more=()):
        messages = [*messages, {"role": "system", "content": [*changes]}] if changes else messages
        tools = [MESSAGES_TOOL, NOW | {"defer_loading": True}, *more]
        with script(server, "") as requests:
            post(server, MESSAGES, messages=messages, tools=tools)
        names = [function.name for function in requests[0].constraints.layout.tools.functions]
        return names, requests[0].prompt.removesuffix("<|im_start|>assistant\n")

    names, start = offered()
    assert names == ["tides"] and "now" not in start
    found = with_result(content=[{"type": "tool_reference", "tool_name": "now"}])
    names, prompt = offered(messages=found)
    assert names == ["tides", "now"] and prompt.startswith(start) and '"name": "now"' in prompt
    definition = {"type": "tool_definition", "definition": NOW | {"name": "moon"}}
    names, prompt = offered(
        {"type": "tool_addition", "tool": definition},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tides"}},
    )
    assert names == ["moon"] and prompt.startswith(start) and "tides can no longer" in prompt
    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert offered(more=[search])[0] == ["tides", "now"]
    with script(server, call("now")):
        reply = post(server, MESSAGES, messages=found, tools=[NOW | {"defer_loading": True}])
    assert reply["content"][0]["name"] == "now"


def test_a_system_message_may_be_for_one_turn(server):
    brief = {"role": "system", "content": "Brief", "clear_at": "next_user_message"}
    assert "Brief" in prompt_of(server, MESSAGES, messages=[*HELLO, brief])
    later = [*HELLO, brief, {"role": "assistant", "content": "a"}, *HELLO]
    assert "Brief" not in prompt_of(server, MESSAGES, messages=later)


def test_tokens_are_counted_as_in_a_reply_and_beyond_the_context(server):
    body = {"model": "tiny", "messages": HELLO, "tools": [MESSAGES_TOOL], "system": "Be brief."}
    usage = server.messages.create(**body, max_tokens=1).usage
    counted = server.messages.count_tokens(**body).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    body["system"] += "x" * 2000
    assert server.messages.count_tokens(**body).input_tokens == counted + 2000
    wording = f"prompt is too long: {counted + 2000} tokens > 2047 maximum"
    with pytest.raises(anthropic.BadRequestError, match=wording):
        server.messages.create(**body, max_tokens=1, stream=True)


@pytest.mark.parametrize(
    ("request_", "status", "kind"),
    [
        ({"json": ASK, "headers": {"x-api-key": "wrong"}}, 401, "authentication_error"),
        ({"json": ASK, "headers": {"origin": "https://a.example"}}, 403, "permission_error"),
        ({"json": ASK | {"model": "other"}}, 404, "not_found_error"),
        ({"json": ASK | {"system": "x" * 2**20}}, 413, "request_too_large"),
        ({"json": []}, 400, "invalid_request_error"),
    ],
)
@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_every_error_has_anthropics_shape(server, path, request_, status, kind):
    response = server.http.post(path, **request_)
    error = {"type": kind, "message": response.json()["error"]["message"]}
    assert (response.status_code, response.json()) == (status, {"type": "error", "error": error})


def said(role, **block):
    return {"messages": [{"role": role, "content": [block]}, *HELLO]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            said("user", type="document", source={}),
            "messages[0].content[0] has the type 'document'",
        ),
        (said("assistant", type="redacted_thinking", data="a"), "'redacted_thinking'"),
        (said("assistant", type="thinking", thinking="", signature="EqQB"), "Invalid `signature`"),
        (said("assistant", type="tool_use", id="a", name="b"), "input must be an object"),
        (said("tool", type="text", text="a"), "messages[0].role must be"),
        ({"messages": with_result(status="running")}, "status must be"),
        ({"system": 5}, "system must be a string or a list"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be a string"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type must be"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget is not supported"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "edits[0]"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, words):
    response = server.http.post(MESSAGES, json=ASK | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
