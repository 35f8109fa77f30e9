import io
from types import SimpleNamespace

import pytest

from samebit import LLM, SamplingParams
from samebit.cli.main import run
from samebit.engine.background import BackgroundEngine
from samebit.processing.tokenization.tokenizer import Tokenizer
from tests.support.answers import SMOL
from tests.support.records import recorded
from tests.support.reply_families import write_family_model
from tests.support.servers import server_thread
from tests.support.tools import saying
from tests.support.vision import chat_of, picture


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


def test_reasoning_whose_markers_are_not_printed_goes_to_standard_error(converse, tmp_path):
    model = SimpleNamespace(tokenizer=Tokenizer(write_family_model(tmp_path, "gemma4")))
    flags = ("--default-chat-template-kwargs", '{"enable_thinking": true}')
    with saying(SimpleNamespace(background=SimpleNamespace(model=model)), "<|channel>H<channel|>Y"):
        assert converse(io.StringIO("a\n"), tmp_path, *flags) == (0, "Y\n", "H")


def test_a_message_that_is_too_long_ends_a_script_but_not_a_person(converse, tiny):
    lines = f"{'x' * 600}\nhello\n"
    status, out, error = converse(io.StringIO(lines), tiny)
    assert (status, out) == (1, "") and "maximum context length" in error
    status, out, error = converse(Terminal(lines), tiny)
    assert (status, out.count("\n> ")) == (0, 3) and "/clear starts over" in error


def test_a_model_cannot_drive_the_terminal(converse, tiny, monkeypatch):
    monkeypatch.setattr(Tokenizer, "token_bytes", lambda *_, **__: b"a\x1b\x07\r\t")
    assert set(converse(io.StringIO("hi\n"), tiny)[1]) == {"a", "\t", "\n"}


def test_ctrl_c_stops_a_reply_or_a_line_and_not_the_conversation(converse, tiny, monkeypatch):
    typed, results = iter([None, "first", "second", "/exit"]), BackgroundEngine.results
    prompts = []

    def read(prompt):
        if (line := next(typed)) is None:
            raise KeyboardInterrupt
        return line

    def interrupted(self, requests):
        prompts.append(requests[0].prompt)
        yield next(results(self, requests))
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr(BackgroundEngine, "results", interrupted)
    assert converse(Terminal(), tiny)[0] == 0
    assert "first" in prompts[1] and "second" in prompts[1]


def test_input_that_is_not_text_is_one_line(converse, tiny):
    status, _, error = converse(io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"), tiny)
    assert (status, error) == (1, "samebit: error: The input is not utf-8 text.\n")


def test_help_is_not_sent_and_a_cut_reply_is_marked(converse, tiny):
    _, out, err = converse(io.StringIO("/help\n"), tiny)
    assert out == "" and "/clear starts over" in err
    assert "[Cut off" in converse(io.StringIO("a\n"), tiny)[2]


def test_a_chat_with_a_server_equals_the_local_one(converse, tiny):
    lines = "a\nb\n"
    with server_thread(tiny, http={"api_keys": ["secret"]}) as server:
        remote = ("--url", f"{server.url}/v1")
        assert converse(io.StringIO(lines), *remote, "--api-key", "secret") == converse(
            io.StringIO(lines), tiny
        )
        for flags, cause in (
            ((), "Give a key"),
            (("--api-key", "secret", "--model-name", "absent"), "'absent' does not exist"),
            (("--quantization", "int8"), "leave out --quantization"),
        ):
            status, out, err = converse(io.StringIO(lines), *remote, *flags)
            assert (status, out) == (1, "") and cause in err


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_conversation_shows_its_seeds_and_is_saved_as_records(
    converse, tiny, tmp_path, is_remote
):
    saved, kept = tmp_path / "my chat", tmp_path / "kept"
    lines = f"a\n/clear\nb\n/seed\n/save {saved}\nc\n/save {saved}\n"
    with server_thread(tiny) as server:
        place = ("--url", server.url) if is_remote else (tiny,)
        status, out, err = converse(io.StringIO(lines), *place, "--record", kept, "--show-seed")
    assert status == 0 and err.count("[Seed 0, fingerprint 'samebit-") == 4
    assert [own["request"]["messages"][-1]["content"] for own in recorded(saved)] == ["b", "c"]
    assert len(recorded(kept)) == 3 and out
    assert run(["verify", str(saved), str(kept), "--local", str(tiny)]) == 0


def test_max_tokens_may_exceed_the_room_in_the_context(converse, tiny):
    assert converse(io.StringIO("a\n"), tiny, "--max-model-len", 30)[0] == 0


def test_a_picture_is_attached_to_the_next_message(converse, vision_models, tmp_path):
    picture("a").save(path := tmp_path / "my picture.png")
    with LLM(model := vision_models["idefics3"]) as llm:
        params = SamplingParams(temperature=0, max_tokens=12)
        texts = [
            llm.chat(chat_of(own), params)[0].outputs[0].text
            for own in ([picture("a"), "Hi"], "Hi")
        ]
    assert texts[0] != texts[1]
    expected = converse(
        io.StringIO(), model, "--image", path, "-q", "Hi", "--record", tmp_path / "r"
    )
    assert recorded(tmp_path / "r")[0]["response"]["choices"][0]["message"]["content"] == texts[0]
    for typed in (path, f"'{path}'", str(path).replace(" ", "\\ ")):
        assert converse(io.StringIO(f"/image {typed}\nHi\n"), model)[:2] == expected[:2]
    status, _, error = converse(io.StringIO(f"/image {tmp_path}/none.png\n"), model)
    assert status and "cannot be attached: No such file" in error
