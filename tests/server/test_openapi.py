"""Schemathesis, on the server's own description of itself."""

import pytest
import schemathesis
from hypothesis import given
from schemathesis.checks import not_a_server_error

from tests.support.servers import server_thread
from tests.support.tools import write_tool_model


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    with server_thread(
        write_tool_model(tmp_path_factory.mktemp("model")),
        api={"enable_auto_tool_choice": True, "tool_call_parser": "hermes"},
        reasoning_parser="qwen3",
        enable_prompt_embeds=True,
        max_model_len=64,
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
