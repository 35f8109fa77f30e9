"""Schemathesis, on the server's own description of itself."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from tests.support.http import CHAT, COMPLETIONS, HELLO
from tests.support.servers import server_thread
from tests.support.tools import SCHEMA, TOOLS, write_tool_model


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    with server_thread(
        write_tool_model(tmp_path_factory.mktemp("model")),
        api={"enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
        reasoning_parser="qwen3",
        enable_prompt_embeds=True,
        max_model_len=800,
    ) as server:
        yield schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_no_request_is_a_server_error(described, mode):
    statuses = set()
    for operation in (result.ok() for result in described.get_all_operations()):
        if mode is schemathesis.GenerationMode.NEGATIVE and not operation.body:
            continue

        @given(operation.as_strategy(mode))
        def check(case):
            statuses.add(case.call_and_validate(checks=[not_a_server_error]).status_code)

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
def test_nor_is_a_valid_one_with_a_few_fields_changed(described, path, valid):
    """Whole random bodies seldom get past the first check."""
    statuses = Counter()

    @given(described[path]["POST"].as_strategy(), st.randoms(use_true_random=False))
    @settings(max_examples=2 * settings.default.max_examples)
    def check(case, draw):
        fields = [item for item in case.body.items() if item[0] not in ("n", "max_tokens")]
        case.body = valid | dict(draw.sample(fields, min(2, len(fields))))
        statuses[case.call_and_validate(checks=[not_a_server_error]).status_code] += 1

    check()
    assert min(statuses[200], statuses[400]) >= 5, statuses
