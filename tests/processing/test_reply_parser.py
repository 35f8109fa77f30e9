import io
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.processing.replies import scanner
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser
from samebit.processing.replies.reasoning import Thinking
from tests.support.replies import parse, parse_however_cut, tool_use

ARGUMENTS = r'{"a": ["}", "\"]", "\\", {"b": "</tool_call>潮"}]}'
F = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
G = '{"name":"g","parameters":{}}'
CALLS = [("f", ARGUMENTS), ("g", "{}")]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            "hermes",
            f"So. \n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "So.",
            CALLS,
        ),
        ("hermes", f"<tool_call>[{F}, {G}]</tool_call> Done.", "Done.", CALLS),
        ("hermes", f"<tool_call>{F}", "", CALLS[:1]),
        ("hermes", f"A\n<tool_call>{F}</tool_call>\nB", "A\nB", CALLS[:1]),
        ("hermes", '<tool_call>{"arguments": {"é":1}, "name": "g"}', "", [("g", '{"é": 1}')]),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", CALLS[1:]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", CALLS[1:]),
        (
            "hermes",
            '<tool_call>{"name": "g", "arguments": {}, "id": [1]}</tool_call>',
            "",
            CALLS[1:],
        ),
        (
            "hermes",
            f"<tool_call>no</tool_call> <tool_call>{G}",
            "<tool_call>no</tool_call>",
            CALLS[1:],
        ),
        ("mistral", "A[TOOL_CALLS]g{} B", "A B", CALLS[1:]),
        ("mistral", f"So.[TOOL_CALLS] [{F}, {G}]", "So.", CALLS),
        ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", "", CALLS),
        ("hermes", f"<tool_call>{F}\n{G}</tool_call>", "", CALLS),
        (
            "hermes",
            r'<tool_call>{"arguments": {"a": "\ud800"}, "name": "g"}',
            "",
            [("g", r'{"a": "\ud800"}')],
        ),
        ("llama3_json", f"{F}; {G}", "", CALLS),
        ("llama3_json", f'{F}\n{{"name": "g"}}', "", CALLS),
        ("llama3_json", f"So {{ [a]:\n{F}\nand <|python_tag|>{G}", "So { [a]:\nand", CALLS),
        ("llama3_json", f"So: [{F}, {G}]", "So:", CALLS),
        ("llama3_json", f" <|python_tag|>{G}", "", CALLS[1:]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", CALLS[1:]),
    ],
)
def test_calls(form, text, content, calls):
    assert parse_however_cut(text, form) == ("", content, calls, False)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        " a < b [c] \n",
        "It ends in <tool_",
        "[TOOL_CALLS] [1, 2] <tool_call> {not json} </tool_call> ",
        '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>',
        '{"name": "Alice", "arguments": {}} is no tool',
        "[1, 2]",
        '<tool_call>{"name": "h", "arguments": {}}</tool_call>[TOOL_CALLS]h{} So {"name": "f"}.',
    ],
)
def test_what_is_no_call_is_content_to_the_letter(form, text):
    assert parse_however_cut(text, form) == ("", text, [], False)


def test_a_call_that_is_cut_off_says_so():
    for form, text in (("hermes", "<tool_call>"), ("mistral", "[TOOL_CALLS]f[ARGS]")):
        assert parse_however_cut(text, form) == ("", text, [], True)
    assert parse_however_cut(f"<tool_call>{F[:20]}", "hermes")[1:] == (
        f"<tool_call>{F[:20]}",
        [],
        True,
    )
    assert parse_however_cut(f"<tool_call>{F[:34]}", "hermes") == ("", "", [("f", '{"a": [')], True)


@pytest.mark.parametrize("arguments", ['{"a": 0x7}', '{"a": NaN}', '{"a": 1]'])
def test_arguments_that_are_not_json_are_never_whole(arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
    assert parse_however_cut(text, "hermes") == ("", "", [("f", arguments)], True)


@pytest.mark.parametrize(
    "spelling", ['{{"name": "f", "arguments": {}}}', '{{"arguments": {}, "name": "f"}}']
)
def test_numbers_lose_their_leading_zeros_and_nothing_else(spelling):
    kept = r'"b": [0, 100, 0.05, 1e-07, " 007", "\" 007"]}'
    text = "<tool_call>" + spelling.format('{"a": [007, -0070, 00, 00.5], ' + kept)
    calls = [("f", '{"a": [7, -70, 0, 0.5], ' + kept)]
    assert parse_however_cut(text, "hermes") == ("", "", calls, False)


def test_a_call_that_is_cut_off_after_a_zero_keeps_it():
    text = '<tool_call>{"name": "f", "arguments": {"a": 0'
    assert parse_however_cut(text, "hermes") == ("", "", [("f", '{"a": 0')], True)


def test_a_call_too_many_is_content_and_is_not_dropped():
    second = '{"parameters": {}, "name": "g"}'
    parsed = parse_however_cut(f"{F}\n{second}", "llama3_json", Thinking.OVER, False)
    assert parsed == ("", second, CALLS[:1], False)


@pytest.mark.parametrize(
    ("after", "reasoning", "content", "calls"),
    [
        ("", "Hm.", "", CALLS[:1]),
        ("\n</think>\n\nDone.", "Hm.", "Done.", CALLS[:1]),
        (" So.</think>\n", "Hm. So.", "", CALLS[:1]),
        (f"</think><tool_call>{G}", "Hm.", "", CALLS),
        (f"</think>So: <tool_call>{F}", f"Hm. <tool_call>{F}</tool_call>", "So:", CALLS[:1]),
        (f" No.</think><tool_call>{G}", f"Hm. <tool_call>{F}</tool_call> No.", "", CALLS[1:]),
    ],
)
def test_a_call_in_the_reasoning_counts_unless_it_is_a_draft(after, reasoning, content, calls):
    text = f"Hm. <tool_call>{F}</tool_call>{after}"
    parsed = parse_however_cut(text, "hermes", Thinking.UNDER_WAY)
    assert parsed == (reasoning, content, calls, False)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("thinking", [Thinking.OVER, Thinking.UNDER_WAY])
@pytest.mark.parametrize("word", [" ", "<[{", '{"name" ', f"<tool_call>{G}a", "[TOOL_CALLS]{"])
def test_the_text_that_it_reads_is_linear_in_the_reply(monkeypatch, form, thinking, word):
    class Counting(io.StringIO):
        def read(self, size):
            read.append(len(text := super().read(size)))
            return text

    monkeypatch.setattr(scanner, "io", SimpleNamespace(StringIO=Counting))
    totals = []
    for count in (300, 1200):
        read = []
        parse(["a", word * count], form, thinking)
        totals.append(sum(read))
    assert totals[1] < 6 * totals[0]


def test_content_and_arguments_are_passed_on_before_they_end():
    parser = ReplyParser(Layout(Thinking.MAY_BEGIN, tool_use("hermes")))
    assert parser.push("<think>Hm, </th", last=False).reasoning == "Hm,"
    assert parser.push("ink>\nWell <tool", last=False).content == "Well"
    assert parser.push(f"_call>{F[:34]}", last=False).calls[0].arguments == '{"a": ['


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.MAY_BEGIN, "<think>\nHm.\n</think>\n\nYes </think>", "Hm.", "Yes </think>"),
        (Thinking.MAY_BEGIN, " Yes <think>", "", " Yes <think>"),
        (Thinking.MAY_BEGIN, "<think>Hm </thi", "Hm </thi", ""),
        (Thinking.UNDER_WAY, "Hm.</think>\n  Yes", "Hm.", "  Yes"),
        (Thinking.UNDER_WAY, "A <tool_call> tag.</think>Yes", "A <tool_call> tag.", "Yes"),
        (Thinking.UNDER_WAY, f"<tool_call>{G} No.</think>Yes", f"<tool_call>{G} No.", "Yes"),
        (Thinking.OVER, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert parse_however_cut(text, "hermes", thinking) == (reasoning, content, [], False)


@pytest.mark.parametrize(
    ("parser", "tail", "continued", "expected"),
    [
        ("qwen3", "assistant\n", "", Thinking.MAY_BEGIN),
        ("qwen3", "assistant\n<think>\n", "", Thinking.UNDER_WAY),
        ("qwen3", "<think>\n\n</think>\n\n", "", Thinking.OVER),
        ("deepseek_r1", "assistant\n", "", Thinking.UNDER_WAY),
        ("deepseek_r1", "It is", "It is", Thinking.OVER),
        ("deepseek_r1", "The tide is", None, Thinking.OVER),
        ("qwen3", "<think>", None, Thinking.UNDER_WAY),
        ("qwen3", "Hm, so", "<think>Hm, so", Thinking.UNDER_WAY),
    ],
)
def test_the_prompt_says_where_the_reasoning_stands(parser, tail, continued, expected):
    assert REASONING_FORMATS[parser].thinking_after(tail, continued, structured=False) is expected


WORDS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", F, G, F[:27]]


@settings(max_examples=5 * settings.default.max_examples)
@given(
    st.lists(st.sampled_from([*WORDS, *' \n{}[],;"\\<f'])).map("".join),
    st.sampled_from(list(TOOL_FORMATS)),
    st.sampled_from(Thinking),
)
def test_no_text_depends_on_where_it_is_cut(text, form, thinking):
    assert parse([*text, ""], form, thinking) == parse([text], form, thinking)
