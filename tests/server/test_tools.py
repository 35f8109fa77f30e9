"""Tool calls and reasoning, over HTTP."""

import json
import re
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest

from tests.support.drafters import eager_drafting
from tests.support.http import CHAT, COMPLETIONS, HELLO, events, joined, post
from tests.support.servers import metrics, server_thread
from tests.support.tools import NAMED, SCHEMA, STRICT_TOOLS, TOOLS, saying, write_tool_model

ARGUMENTS = '{"port": "Cádiz", "days": 2}'
TIDES = f'{{"name": "tides", "arguments": {ARGUMENTS}}}'
NOW = '{"name": "now", "arguments": {}}'
SPEECH = {
    "hermes": f"<tool_call>\n{TIDES}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
    "mistral": f"[TOOL_CALLS] [{TIDES}, {NOW}]",
    "llama3_json": f"{TIDES}; {NOW}".replace("arguments", "parameters"),
}
ASK = {"messages": HELLO, "tools": TOOLS, "seed": 1, "max_tokens": 400}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    models = {s: write_tool_model(tmp_path_factory.mktemp("m"), special=s) for s in (True, False)}

    @cache
    def opened(parser, special=True, reasoning="qwen3", **settings):
        api = {"tool_call_parser": parser, "enable_auto_tool_choice": parser is not None}
        return stack.enter_context(
            server_thread(models[special], api=api, reasoning_parser=reasoning, **settings)
        )

    with ExitStack() as stack:
        yield opened


def ask(server, **changes):
    """The first choice, once its stream has been seen to add up to it."""
    whole = post(server, CHAT, **ASK | changes)["choices"]
    for choice, streamed in zip(whole, joined(events(server, CHAT, **ASK | changes)), strict=True):
        choice["message"]["content"] = choice["message"]["content"] or ""
        streamed["message"]["content"] = streamed["message"]["content"] or ""
        assert streamed == choice
    return whole[0]


def is_forbidden(server, **changes):
    """Where the script and the grammar disagree, no token is left with a finite score."""
    return "NaN or an infinity" in server.http.post(CHAT, json=ASK | changes).text


def calls_of(choice):
    return [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]


@pytest.mark.parametrize("special", [True, False], ids=["special markers", "plain markers"])
@pytest.mark.parametrize("parser", SPEECH)
@pytest.mark.parametrize(
    "changes",
    [{}, {"tools": STRICT_TOOLS}, {"tool_choice": "required"}],
    ids=["auto", "strict", "required"],
)
def test_reasoning_and_then_calls(servers, parser, special, changes):
    with saying(server := servers(parser, special), f"<think>\nHm.\n</think>\n\n{SPEECH[parser]}"):
        choice = ask(server, **changes)
    message = choice["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Hm." and not message["content"]
    assert calls_of(choice) == [("tides", ARGUMENTS), ("now", "{}")]
    assert choice["finish_reason"] == "tool_calls"
    ids = {call["id"] for call in message["tool_calls"]}
    assert len(ids) == 2
    assert all(
        re.fullmatch("[a-z0-9]{9}" if parser == "mistral" else r"call_\w{24}", i) for i in ids
    )


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("parser", SPEECH)
def test_strict_tools_leave_text_free_and_hold_arguments_to_the_schema(servers, parser, special):
    with saying(server := servers(parser, special), "No tool {is} needed."):
        choice = ask(server, tools=STRICT_TOOLS)
    assert choice["message"]["content"] == "No tool {is} needed."
    assert choice["finish_reason"] == "stop"
    with saying(server, SPEECH[parser].replace("2", '"two"')):
        assert "two" in calls_of(ask(server))[0][1]
        assert is_forbidden(server, tools=STRICT_TOOLS)


@pytest.mark.parametrize("parser", [*SPEECH, None])
@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_a_model_of_noise_is_forced_into_valid_calls_with_drafts_too(servers, parser, choice):
    changes = {"tool_choice": choice, "parallel_tool_calls": False, "n": 3, "logprobs": True}
    choices = post(plain := servers(parser, reasoning=None), CHAT, **ASK | changes)["choices"]
    for one in choices:
        ((name, arguments),) = calls_of(one)
        schema = SCHEMA if choice == NAMED or name == "tides" else {"const": {}}
        jsonschema.validate(json.loads(arguments), schema)
        assert one["finish_reason"] == ("stop" if choice == NAMED else "tool_calls")
        assert one["message"]["content"] is None
    assert len({one["message"]["tool_calls"][0]["id"] for one in choices}) == 3
    drafted = servers(parser, reasoning=None, speculative_model=plain.background.args.model)
    with eager_drafting():
        assert post(drafted, CHAT, **ASK | changes)["choices"] == choices
    assert metrics(drafted)["vllm:spec_decode_num_accepted_tokens_total"] > 0


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
@pytest.mark.parametrize("cut", [{"max_tokens": 3}, {"max_tokens": 40}, {"stop": "port"}], ids=str)
def test_a_call_that_is_cut_off_is_not_labelled_complete(servers, choice, cut):
    with saying(server := servers("hermes"), SPEECH["hermes"]):
        assert ask(server, tool_choice=choice, **cut)["finish_reason"] == "length"


def test_a_later_call_that_is_cut_off_counts_only_if_it_would_be_returned(servers):
    with saying(server := servers("hermes"), SPEECH["hermes"]):
        assert ask(server, tool_choice="required", stop="now")["finish_reason"] == "length"
        assert ask(server, parallel_tool_calls=False, stop="now")["finish_reason"] == "tool_calls"


def test_a_completions_form_waits_only_for_reasoning_that_its_prompt_opens(servers):
    server, form = servers("hermes", True, "deepseek_r1"), {"guided_choice": ["high", "low"]}
    choices = post(server, COMPLETIONS, prompt="The tide is ", n=8, seed=1, **form)["choices"]
    assert {choice["text"] for choice in choices} <= {"high", "low"}
    with saying(server, "Hm</think>low"):
        (choice,) = post(server, COMPLETIONS, prompt="<think>", **form)["choices"]
    assert choice["text"] == "Hm</think>low"


def test_none_parses_nothing_and_one_call_can_be_asked_for(servers):
    with saying(server := servers("hermes", False), SPEECH["hermes"]):
        assert ask(server, tool_choice="none")["message"]["content"] == SPEECH["hermes"]
        assert calls_of(ask(server, parallel_tool_calls=False)) == [("tides", ARGUMENTS)]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_response_format_holds_after_the_reasoning_and_beside_tools(servers, special, opening):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    server = servers("hermes", special, "deepseek_r1")
    with saying(server, f"{opening}Not JSON.</think>\n{ARGUMENTS}"):
        message = ask(server, response_format=form)["message"]
    assert (message["reasoning"], message["content"]) == ("Not JSON.", ARGUMENTS)
    with saying(server, f"{opening}Hm.</think>{SPEECH['hermes']}"):
        assert len(calls_of(ask(server, response_format=form))) == 2
    with saying(server, "Hm.</think>Not JSON."):
        assert is_forbidden(server, response_format=form)


def test_a_reply_can_be_sent_back_with_the_tools_result(servers):
    with saying(server := servers("hermes"), f"<think>Hm.</think>{SPEECH['hermes']}"):
        message = post(server, CHAT, **ASK)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "High"}
    turn = {"messages": [*HELLO, message, result], "tools": TOOLS}
    ids = post(server, CHAT, **turn, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert post(server, "/tokenize", **turn)["tokens"] == ids
    prompt = post(server, "/detokenize", tokens=ids)["prompt"]
    assert f"<tool_call>\n{TIDES}\n</tool_call>" in prompt and "<tool_response>\nHigh" in prompt


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


@pytest.mark.parametrize(
    ("parser", "changes", "message"),
    [
        (None, {}, "--enable-auto-tool-choice"),
        ("hermes", {"tools": [], "tool_choice": "required"}, "tools is empty"),
        ("hermes", {"tool_choice": "any"}, "Invalid tool_choice"),
        ("hermes", function() | {"tool_choice": NAMED}, "'tides', which is not among"),
        ("hermes", {"tools": TOOLS * 2}, "two functions named 'tides'"),
        ("hermes", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("hermes", function(paramters={}), "Did you mean 'parameters'"),
        ("hermes", function(parameters={"type": "string"}), "parameters.type must be object"),
        ("hermes", function(parameters={"not": {}}, strict=True), "The tool 'f' does not compile"),
        ("llama3_json", {"guided_json": SCHEMA}, "guided_json cannot be used with tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(servers, parser, changes, message):
    response = servers(parser).http.post(CHAT, json=ASK | changes)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_template_that_cannot_show_tools_or_calls_refuses_them(server):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    history = {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}
    for body, what in ((ASK | {"tool_choice": "none"}, "tools"), (history, "tool_calls")):
        error = server.http.post(CHAT, json=body).json()["error"]
        assert f"cannot show {what}." in error["message"]


def test_a_models_own_template_for_tools_is_used(tmp_path):
    settings = json.loads(
        (path := write_tool_model(tmp_path) / "tokenizer_config.json").read_text()
    )
    templates = {"default": "{{ messages[0].content }}", "tool_use": settings["chat_template"]}
    settings["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    path.write_text(json.dumps(settings))
    with server_thread(tmp_path) as server:
        counts = [post(server, "/tokenize", messages=HELLO, tools=t)["count"] for t in ([], TOOLS)]
    assert counts[0] == 4 and counts[1] > 300
