"""What the Responses and Messages routes share: one chat path, events, keys and keep-alives."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from anthropic.types.beta import message_create_params
from openai.types.responses import response_create_params

from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.entrypoints.server.translation import conversation, encoder
from samebit.step import ChunkResult, StepResult
from tests.support.agents import (
    CALL,
    FUNCTION,
    MESSAGES,
    MESSAGES_TOOL,
    RESPONSES,
    RESPONSES_TOOL,
    TEMPLATE,
    THOUGHT,
    is_all_cached,
    named_events,
    prompt_of,
    script,
    write_agent_model,
)
from tests.support.http import CHAT, HELLO, open_socket, post
from tests.support.http import head as http_head
from tests.support.servers import server_thread, wait_until
from tests.support.stepping import Turnstile
from tests.support.tools import ARGUMENTS

HELLOS = {RESPONSES: {"input": "hello"}, MESSAGES: {"messages": HELLO}}
CAPS = {RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
RECORDED = Path(__file__).parent / "recorded"
each_route = pytest.mark.parametrize("path", HELLOS)

_CALL = {"name": "tides", "arguments": ARGUMENTS}
CONVERSATION = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "One moment.",
                "tool_calls": [{"id": "a", "type": "function", "function": _CALL}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "06:42"},
            {"role": "system", "content": "It is May."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": 24,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            *HELLO,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", **_CALL},
            {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
            {"type": "function_call_output", "call_id": "a", "output": "06:42"},
            {"role": "developer", "content": "It is May."},
        ],
        "tools": [RESPONSES_TOOL],
        "max_output_tokens": 24,
    },
    MESSAGES: {
        "system": "Be brief.",
        "messages": [
            *HELLO,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "any"},
                    {"type": "text", "text": "One moment."},
                    {
                        "type": "tool_use",
                        "id": "a",
                        "name": "tides",
                        "input": json.loads(ARGUMENTS),
                    },
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": "06:42"}],
            },
            {"role": "system", "content": "It is May."},
        ],
        "tools": [MESSAGES_TOOL],
        "max_tokens": 24,
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("model"), context=4096)
    with server_thread(model, http={"api_keys": ["one", "two"]}) as running:
        running.http.headers["x-api-key"] = "one"
        yield running


@pytest.mark.parametrize(
    "options",
    [
        ({}, {}, {}),
        (
            {"reasoning_effort": "none", "tool_choice": "required"},
            {"reasoning": {"effort": "none"}, "tool_choice": "required"},
            {"thinking": {"type": "disabled"}, "tool_choice": {"type": "any"}},
        ),
    ],
    ids=["free", "forced"],
)
def test_a_conversation_has_the_same_tokens_on_all_three_routes(server, options):
    sampled = {"seed": 7, "temperature": 0.9, "top_k": 50, "return_token_ids": True}
    chat, *others = (
        post(server, path, **body, **own, **sampled)
        for (path, body), own in zip(CONVERSATION.items(), options, strict=True)
    )
    prompt = server.http.post("/detokenize", json={"tokens": chat["prompt_token_ids"]}).text
    assert all(word in prompt for word in ("High water", "Hm.", "moment", "days", "06:42"))
    for reply in others:
        assert reply["prompt_token_ids"] == chat["prompt_token_ids"]
        assert reply["token_ids"] == chat["choices"][0]["token_ids"]
        assert (reply["seed"], reply["system_fingerprint"]) == (7, chat["system_fingerprint"])
    assert len(chat["choices"][0]["token_ids"]) > 8


def test_a_call_has_the_same_id_on_all_three_routes(server):
    with script(server, CALL):
        chat, response, message = (post(server, p, **_uncapped(p), seed=1) for p in CONVERSATION)
    call_id = chat["choices"][0]["message"]["tool_calls"][0]["id"]
    assert response["output"][0]["call_id"] == message["content"][0]["id"] == call_id


def _uncapped(path):
    return {name: x for name, x in CONVERSATION[path].items() if not name.startswith("max_")}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_next_message_finds_all_of_the_turn_before_in_the_cache(server, display):
    body = _uncapped(MESSAGES) | {"thinking": {"type": "adaptive", "display": display}}
    with script(server, f"{THOUGHT}{display}{CALL}", "Done."):
        first = post(server, MESSAGES, **body)
        result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": "6"}
        turn = [
            {"role": "assistant", "content": first["content"]},
            {"role": "user", "content": [result]},
        ]
        second = post(server, MESSAGES, **body | {"messages": body["messages"] + turn})
    assert first["content"][0]["thinking"] == ("" if display == "omitted" else "Hm, Cádiz.")
    counts = ("input_tokens", "cache_read_input_tokens", "output_tokens")
    before = sum(first["usage"][name] for name in counts)
    assert is_all_cached(second["usage"]["cache_read_input_tokens"], before)


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_the_next_response_finds_all_of_the_turn_before_in_the_cache(server, kept):
    body = _uncapped(RESPONSES) | {"include": ["reasoning.encrypted_content"], "store": False}
    with script(server, f"{THOUGHT}{kept}{CALL}", "Done."):
        first = post(server, RESPONSES, **body)
        reasoning, text, call = first["output"]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "6"}
        turn = [{"type": "reasoning", kept: reasoning[kept]}, text, call, result]
        second = post(server, RESPONSES, **body | {"input": body["input"] + turn})
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert is_all_cached(cached, first["usage"]["total_tokens"])


@each_route
def test_blocks_are_in_the_models_order_however_its_tokens_arrive(server, path):
    key, body = "output" if path == RESPONSES else "content", _uncapped(path) | {"seed": 1}
    read = server.background.batches

    async def all_at_once(*arguments):
        batches = [batch async for batch in read(*arguments)]
        outputs = [output.outputs[0] for batch in batches for _, output in batch]
        outputs[-1].text = "".join(output.text for output in outputs)
        outputs[-1].token_ids = [i for output in outputs for i in output.token_ids]
        yield batches[-1]

    with script(server, f"{THOUGHT}Before {CALL} between{CALL} after"):
        singly = post(server, path, **body)
        with mock.patch.object(server.background, "batches", all_at_once):
            together = post(server, path, **body)
    assert [x | {"id": 0} for x in singly[key]] == [x | {"id": 0} for x in together[key]]
    assert [bool(block.get("name")) for block in singly[key]] == [0, 0, 1, 0, 1, 0]
    field = "input" if path == RESPONSES else "messages"
    turn = singly[key] if path == RESPONSES else [{"role": "assistant", "content": singly[key]}]
    prompt = prompt_of(server, path, **body | {field: [*HELLO, *turn, *HELLO]})
    assert f"{THOUGHT}Before between after{CALL}{CALL}<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("path", "name", "shown", "hidden"),
    [
        (RESPONSES, "codex-0.177.3", ['"name": "goals__get_goal", "arguments"'], ["web_search"]),
        (
            MESSAGES,
            "claude-code-2.1.358",
            ['<function>{"name": "CronList"', "<|im_start|>system\nThe folder is"],
            ["billing", "DeferredToolPlaceholder"],
        ),
    ],
)
def test_a_coding_agents_recorded_request_is_understood(server, caplog, path, name, shown, hidden):
    """The prose and the labels in these recordings are ours, and most tools are left out."""
    prompt = prompt_of(server, path, **json.loads((RECORDED / f"{name}.json").read_text()))
    assert all(text in prompt for text in [*shown, "You write code.", THOUGHT, "06:42"])
    assert not any(text in prompt for text in hidden) and "unknown" not in caplog.text


@pytest.mark.parametrize(
    ("sdk", "body"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
        (message_create_params.MessageCreateParamsStreaming, MessagesBody),
    ],
)
def test_no_field_of_the_sdk_or_of_a_chat_counts_as_unknown(sdk, body):
    names = sdk.__required_keys__ | sdk.__optional_keys__ | ChatBody.model_fields.keys()
    assert names - body.model_fields.keys() - body.decisions.keys() <= {"betas"}  # a header


@each_route
def test_an_unknown_field_is_logged_once_and_a_chats_field_is_refused(server, caplog, path):
    field = "input" if path == RESPONSES else "messages"
    novel = {field: [HELLO[0] | {"mood\nERROR": "secret"}], "novelty": "secret"}
    for _ in range(2):
        assert prompt_of(server, path, **novel) == prompt_of(server, path, **HELLOS[path])
    notes = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert len(notes) == 2 and "'novelty'" in notes[0] and "'mood\\nERROR'" in notes[1]
    assert "secret" not in caplog.text
    refused = server.http.post(path, json=HELLOS[path] | {"logit_bias": {"5": 1}})
    assert refused.status_code == 400 and "logit_bias" in refused.json()["error"]["message"]


@each_route
def test_keys_share_no_cache_and_either_header_gives_one(server, path):
    def cached(**headers):
        body = _uncapped(path) | {CAPS[path]: 1, "cache_salt": path}
        usage = server.http.post(path, json=body, headers=headers).json()["usage"]
        return usage.get("input_tokens_details", {}).get("cached_tokens") or usage.get(
            "cache_read_input_tokens"
        )

    assert not cached() and cached() and cached(authorization="Bearer stale")
    assert not cached(authorization="Bearer two") and cached(**{"x-api-key": "two"})
    assert server.http.post(path, json={}, headers={"x-api-key": "three"}).status_code == 401


@each_route
def test_the_limit_on_tokens_is_lowered_to_the_room_in_the_context(server, path):
    field = "input" if path == RESPONSES else "messages"
    body = {field: [{"role": "user", "content": "x" * 4060}], CAPS[path]: 32000}
    with script(server, "y" * 99):
        reply = post(server, path, **body, return_token_ids=True)
    assert len(reply["prompt_token_ids"]) + len(reply["token_ids"]) == 4096
    ending = reply.get("stop_reason") or reply["status"]
    assert ending == ("incomplete" if path == RESPONSES else "model_context_window_exceeded")


@pytest.mark.parametrize(
    ("path", "name"), [(RESPONSES, b"event: response.in_progress"), (MESSAGES, b"event: ping")]
)
def test_a_long_prefill_is_kept_alive_and_a_disconnect_ends_it(tiny, monkeypatch, path, name):
    monkeypatch.setattr(encoder, "KEEP_ALIVE_SECONDS", 0.01)
    content = json.dumps(HELLOS[path] | {"stream": True}).encode()
    with server_thread(tiny) as server:
        with Turnstile(server.background.engine) as turnstile:
            with open_socket(server, http_head(len(content), path) + content) as connection:
                received = b""
                while received.count(name) < 4:
                    received += connection.recv(2**16)
                turnstile.hold_at(1)
            wait_until(server.background._commands.qsize)
        wait_until(lambda: not server.background._output_queues)
        assert len(turnstile.plans) == 1 and b"delta" not in received


def test_a_failure_is_an_error_in_each_protocols_shape(tiny):
    with server_thread(tiny) as server, ThreadPoolExecutor() as pool:
        server.background.engine.runner.execute = lambda plan: StepResult(
            (ChunkResult(error="planted"),) * len(plan.chunks)
        )
        wholes = [*pool.map(lambda path: server.http.post(path, json=HELLOS[path]), HELLOS)]
        *_, error, failed = named_events(server, RESPONSES, input="a")
        last = named_events(server, MESSAGES, messages=HELLO)[-1]
        assert server.http.get(f"{RESPONSES}/{failed['response']['id']}").status_code == 404
    assert [(x.status_code, x.json()["error"]["type"]) for x in wholes] == [
        (500, "server_error"),
        (500, "api_error"),
    ]
    assert last == wholes[1].json() and "planted" in error["error"]["message"]
    assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}{% endfor %}"
        + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"),
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        + TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses", "drops", "moves"],
)
def test_a_later_system_message_stays_in_place_as_user_text_if_it_must(tmp_path, template):
    roles = ["system", "user", "system", "assistant", "system", "system", "user", "assistant"]
    turns = [{"role": role, "content": str(i)} for i, role in enumerate([*roles, "system"])]
    with server_thread(write_agent_model(tmp_path, template)) as server:
        prompt = prompt_of(server, MESSAGES, messages=turns)
        assert prompt == prompt_of(server, RESPONSES, input=turns)
        after_result = prompt_of(server, RESPONSES, **CONVERSATION[RESPONSES])
    shown = [turn.removesuffix("<|im_end|>\n") for turn in prompt.split("<|im_start|>")[-6:-1]]
    assert shown == ["user\n1\n2", "assistant\n3", "user\n4\n5\n6", "assistant\n7", "user\n8"]
    assert "<|im_start|>tool\n06:42\nIt is May.<|im_end|>" in after_result


@each_route
@pytest.mark.parametrize("limit", ["MAX_PARTS", "MAX_MESSAGES"])
def test_a_conversation_is_limited_as_it_is_read(server, monkeypatch, path, limit):
    monkeypatch.setattr(conversation, limit, 6)
    field = "input" if path == RESPONSES else "messages"
    turns = [*HELLO, {"role": "assistant", "content": "a"}] * 3 + HELLO
    assert prompt_of(server, path, **{field: turns[:5]})
    error = server.http.post(path, json={field: turns}).json()["error"]
    assert error["message"].startswith(f"{field} comes to more than 6")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"messages": HELLO, "tools": [MESSAGES_TOOL | {"type": "function"}]}),
        (RESPONSES, {"input": "a", "tools": [RESPONSES_TOOL | {"type": "funtion"}]}),
    ],
)
def test_a_tool_with_a_schema_is_never_taken_for_a_hosted_one(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and "tools[0] has the type" in response.text
