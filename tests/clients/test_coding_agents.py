"""Codex CLI and Claude Code each run a tool, set up as docs/guides/agents.md says.

They are large, so these run only if SAMEBIT_NPM_BIN names a folder with `codex` and `claude`.
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import THOUGHT, call, is_all_cached, script
from tests.support.servers import metrics

BIN = os.environ.get("SAMEBIT_NPM_BIN")
pytestmark = [
    pytest.mark.clients,
    pytest.mark.isolated,
    pytest.mark.skipif(not BIN, reason="SAMEBIT_NPM_BIN is not set"),
]

CODEX_CONFIG = """
model = "tiny"
model_provider = "samebit"
model_context_window = 131072
analytics.enabled = false

[model_providers.samebit]
name = "samebit"
base_url = "{url}/v1"
env_key = "SAMEBIT_API_KEY"
"""
SECRET, ANSWER = "High water is at 06:42.", "The note gives the time."


@pytest.fixture
def run(tmp_path):
    """Runs an agent with a home of its own, in a folder that holds a note."""
    (project := tmp_path / "project").mkdir()
    (project / "note.txt").write_text(SECRET)

    def run(name, *words, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        return subprocess.run(
            [Path(BIN) / name, *words],
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=500,
        )

    return run


@pytest.fixture
def codex(agent_server, run, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=agent_server.url))
    # Its own sandbox needs namespaces that it may not get inside the test's.
    words = ("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access")
    return lambda prompt: run("codex", *words, prompt, SAMEBIT_API_KEY="key")


@pytest.fixture
def claude(agent_server, run):
    variables = {
        "ANTHROPIC_BASE_URL": agent_server.url,
        "ANTHROPIC_API_KEY": "key",
        "ANTHROPIC_MODEL": "tiny",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return lambda prompt: run("claude", "-p", prompt, **variables)


def converse(server, agent, *calls):
    """Returns the last prompt, once each turn is seen to have found the one before in the cache."""
    speeches = [THOUGHT + speech for speech in (*calls, ANSWER)]
    hits = metrics(server)["vllm:prefix_cache_hits_total"]
    with script(server, *speeches) as requests:
        result = agent("What does note.txt say?")
    assert result.returncode == 0 and ANSWER in result.stdout, result.stdout + result.stderr
    assert len(requests) == len(speeches)
    for before, speech, after in zip(requests, speeches, requests[1:], strict=False):
        assert after.prompt.startswith(before.prompt + speech)
    hits = metrics(server)["vllm:prefix_cache_hits_total"] - hits
    assert is_all_cached(hits, sum(len(request.prompt_ids) for request in requests[:-1]))
    return requests[-1].prompt


def test_codex_runs_a_command_and_a_tool_in_a_namespace(agent_server, codex):
    calls = (call("exec_command", cmd="cat note.txt"), call("goals__get_goal"))
    prompt = converse(agent_server, codex, *calls)
    assert SECRET in prompt and "unsupported call" not in prompt


def test_codex_understands_that_the_context_is_full(agent_server, codex):
    with script(agent_server, ANSWER) as requests:
        result = codex("tide " * 25_000)
    assert "ran out of room in the model's context window" in result.stderr and not requests


def test_claude_code_reads_a_file_and_loads_a_deferred_tool(agent_server, claude, tmp_path):
    read = call("Read", file_path=str(tmp_path / "project" / "note.txt"))
    calls = (read, call("ToolSearch", query="select:CronList"), call("CronList"))
    prompt = converse(agent_server, claude, *calls)
    assert SECRET in prompt and '<function>{"name": "CronList"' in prompt
    assert "x-anthropic-billing-header" not in prompt and "Error: " not in prompt[-2000:]


def test_claude_code_understands_that_the_context_is_full(agent_server, claude):
    with script(agent_server, ANSWER) as requests:
        result = claude("tide " * 25_000)
    assert result.stdout.startswith("Prompt is too long") and not requests
