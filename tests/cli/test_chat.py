import io

import pytest

from samebit import LLM, SamplingParams
from samebit.cli import chat
from samebit.cli.main import run
from tests.support.answers import SMOL


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def converse(monkeypatch, capsys):
    def with_input(stdin, *arguments):
        monkeypatch.setattr("sys.stdin", stdin)
        status = run(["chat", *map(str, arguments), "--temperature", "0", "--max-tokens", "12"])
        return status, *capsys.readouterr()

    return with_input


def test_a_conversation_remembers_until_it_is_cleared(converse):
    lines = "My name is Ada.\n\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nunread\n"
    status, out, _ = converse(io.StringIO(lines), SMOL, "--system-prompt", "Be brief.")
    with LLM(SMOL) as llm:

        def reply(*turns):
            roles = ["system", "user", "assistant", "user"]
            messages = [
                {"role": r, "content": c}
                for r, c in zip(roles, ["Be brief.", *turns], strict=False)
            ]
            return (
                llm.chat(messages, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
            )

        first = reply("My name is Ada.")
        expected = [
            first,
            reply("My name is Ada.", first, "What is my name?"),
            reply("What is my name?"),
        ]
    assert (status, out) == (0, "".join(f"{text}\n" for text in expected))
    assert expected[1] != expected[2]


def test_a_message_that_is_too_long_ends_a_script_but_not_a_person(converse, tiny):
    lines = f"{'x' * 600}\nhello\n"
    status, out, error = converse(io.StringIO(lines), tiny)
    assert (status, out) == (1, "") and "maximum context length" in error
    status, out, error = converse(Terminal(lines), tiny)
    assert (status, out.count("\n> ")) == (0, 3) and "/clear starts over" in error


def test_a_model_cannot_drive_the_terminal():
    assert chat._CONTROL.sub("", "a\x1b[2J\x07\x9b\r\tb\n") == "a[2J\tb\n"
