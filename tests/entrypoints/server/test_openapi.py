"""Fuzzes the routes: any body gets a reply or a well-formed error. conftest.py seeds the runs."""

import copy
import json
import math
from collections import Counter

import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.entrypoints.server.openapi import AnthropicErrorBody, ErrorBody
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.http import CHAT, COMPLETIONS, HELLO
from tests.support.payloads import npy_payload
from tests.support.servers import server_thread
from tests.support.tools import SCHEMA, TOOLS, write_tool_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_thread(
        write_tool_model(tmp_path_factory.mktemp("model")),
        api={"enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
        reasoning_parser="qwen3",
        enable_prompt_embeds=True,
        max_model_len=800,
    ) as running:
        yield running


@pytest.fixture(scope="module")
def described(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def status_of(response):
    """Returns the status, after checking for an error-free reply or a short, well-formed error."""
    if response.status_code == 200:
        has_failed = 'data: {"error"' in response.text or "event: error" in response.text
        assert not has_failed or "invalid_request_error" in response.text
    else:
        assert 400 <= response.status_code < 500, response.text
        shape, kind = ErrorBody, "invalid_request_error"
        if MESSAGES in str(response.request.url):
            shape = AnthropicErrorBody
            kind = "not_found_error" if response.status_code == 404 else kind
        error = shape.model_validate(json.loads(response.text), strict=True).error
        assert 0 < len(error.message) < 1000 and error.type == kind
    return response.status_code


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_no_request_is_a_server_error(described, mode):
    statuses = set()
    for operation in (result.ok() for result in described.get_all_operations()):
        if mode is schemathesis.GenerationMode.NEGATIVE and not operation.body:
            continue

        @given(operation.as_strategy(mode))
        def check(case):
            statuses.add(status_of(case.call()))

        check()
    assert 400 in statuses and (200 in statuses or mode is schemathesis.GenerationMode.NEGATIVE)


@pytest.mark.parametrize(
    ("path", "valid"),
    [
        (CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 4}),
        (COMPLETIONS, {"prompt": "a", "guided_json": SCHEMA, "max_tokens": 4}),
        ("/tokenize", {"messages": HELLO, "tools": TOOLS}),
    ],
)
def test_changing_a_few_fields_of_a_valid_request_causes_no_server_error(described, path, valid):
    """Whole random bodies seldom get past the first check."""
    statuses = Counter()

    @given(described[path]["POST"].as_strategy(), st.randoms(use_true_random=False))
    @settings(max_examples=2 * settings.default.max_examples)
    def check(case, draw):
        fields = [item for item in case.body.items() if item[0] not in ("n", "max_tokens")]
        case.body = valid | dict(draw.sample(fields, min(2, len(fields))))
        statuses[status_of(case.call())] += 1

    check()
    assert min(statuses[200], statuses[400]) >= 5, statuses


ROWS = npy_payload(np.ones((2, 72), np.float32))
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAMPLED = {"max_tokens": 2, "n": 2, "stop": ["x"], "logit_bias": {"5": 1}, "cache_salt": "s"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "b"},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [], "encrypted_content": "samebit:YQ=="},
    {"type": "custom_tool_call", "call_id": "a", "name": "f", "namespace": "n", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "a", "output": "b"},
]
CUSTOM = {"type": "custom", "name": "f", "format": {"type": "text"}}
RESPONSE = {
    "input": ITEMS,
    "tools": [{"type": "namespace", "name": "n", "tools": [CUSTOM]}],
    "tool_choice": {"type": "custom", "name": "f", "namespace": "n"},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "text"}},
    "max_output_tokens": 2,
    "stream": True,
}
THINKING = {"type": "thinking", "thinking": "", "signature": "samebit:YQ=="}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}
FOUND = [{"type": "tool_reference", "tool_name": "f"}]
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
MESSAGE = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [THINKING, USE]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": FOUND}],
        },
        {"role": "system", "content": [REMOVAL]},
    ],
    "tools": [{"name": "f", "input_schema": {}, "defer_loading": True}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    "stop_sequences": ["x"],
    "max_tokens": 2,
}
RICH = [
    (RESPONSES, RESPONSE),
    (MESSAGES, MESSAGE),
    (CHAT, SAMPLED | {"messages": HISTORY, "tools": TOOLS, "logprobs": True, "top_logprobs": 1}),
    (CHAT, SAMPLED | {"messages": HELLO, "response_format": FORMAT, "stream": True}),
    (COMPLETIONS, SAMPLED | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1}),
    (COMPLETIONS, SAMPLED | {"prompt_embeds": [ROWS], "structured_outputs": {"choice": ["a"]}}),
    (COMPLETIONS, {"prompt": [5, 6], "input_embeddings": [{"start": 0, "end": 2, "data": ROWS}]}),
    ("/tokenize", {"messages": HISTORY, "tools": TOOLS, "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 200], "model": "tiny"}),
]
AWKWARD = [None, True, 0, 1, -1, 2**31, 2**64, 10**400, 0.5, math.nan, math.inf]
AWKWARD += ["", "a", "\0", "\udc00", "🌊", "x" * 5000, "[" * 2000, [], [[]], [None], {}, {"": {}}]


def places(value):
    """Yields each container in a body, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize(("path", "valid"), RICH)
def test_an_awkward_value_at_any_depth_causes_no_server_error(server, path, valid):
    """Schemathesis cannot see into messages, tools and schemas, and it sends only sound JSON."""

    def send(body):
        headers = {"content-type": "application/json"}
        return status_of(server.http.post(path, content=json.dumps(body), headers=headers))

    statuses = Counter()

    @given(st.randoms(use_true_random=False))
    @settings(max_examples=2 * settings.default.max_examples)
    def check(draw):
        container, key = draw.choice([*places(body := copy.deepcopy(valid))])
        container[key] = draw.choice(AWKWARD)
        statuses[send(body)] += 1

    check()
    assert send(valid) == 200 and statuses[400] >= 5, statuses
