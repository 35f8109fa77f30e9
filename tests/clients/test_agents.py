"""The OpenAI Agents SDK and pydantic-ai call a tool, set up as docs/guides/agents.md says."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support.agents import CALL, MESSAGES, RESPONSES, THOUGHT, call, is_all_cached, script

pytestmark = [pytest.mark.clients, pytest.mark.isolated]

QUESTION, RESULT = "When is high water at Cádiz?", "At 06:42 in Cádiz, for 2 days."


class Tide(BaseModel):
    hour: int


def tides(port: str, days: int) -> str:
    """Returns the time of high water."""
    return f"At 06:42 in {port}, for {days} days."


@pytest.fixture(autouse=True)
def environment(agent_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", agent_server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")


@pytest.fixture(scope="module")
def runner():
    """The Agents SDK keeps one HTTP client, which belongs to one event loop."""
    with asyncio.Runner() as opened:
        yield opened


def assert_second_turn_extends_the_first(requests):
    first, second = requests
    assert second.prompt.startswith(first.prompt + THOUGHT + CALL) and RESULT in second.prompt


@pytest.mark.parametrize("is_chained", [False, True], ids=["whole history", "by id"])
@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
def test_the_agents_sdk_calls_a_tool_and_parses_the_answer(
    agent_server, runner, is_streamed, is_chained
):
    from agents import Agent, Runner, function_tool

    agent = Agent("Pilot", tools=[function_tool(tides)], model="tiny", output_type=Tide)
    options = {"auto_previous_response_id": is_chained}

    async def run():
        if not is_streamed:
            return await Runner.run(agent, QUESTION, **options)
        result = Runner.run_streamed(agent, QUESTION, **options)
        assert [event async for event in result.stream_events()]
        return result

    with script(agent_server, THOUGHT + CALL, THOUGHT + '{"hour": 6}') as requests:
        result = runner.run(run())
    assert result.final_output == Tide(hour=6)
    assert_second_turn_extends_the_first(requests)
    first, second = (response.usage for response in result.raw_responses)
    assert is_all_cached(second.input_tokens_details.cached_tokens, first.total_tokens)


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("provider", "path"), [("openai", RESPONSES), ("anthropic", MESSAGES)])
def test_pydantic_ai_calls_a_tool_and_parses_the_answer(
    agent_server, runner, caplog, provider, path, is_streamed
):
    from pydantic_ai import Agent

    async def run():
        agent = Agent(f"{provider}:tiny", tools=[tides], output_type=Tide)
        if not is_streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    with script(agent_server, THOUGHT + CALL, THOUGHT + call("final_result", hour=6)) as requests:
        assert runner.run(run()) == Tide(hour=6)
    assert f"POST {path} " in caplog.text
    assert_second_turn_extends_the_first(requests)
