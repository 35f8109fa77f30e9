import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.text.reasoning import Thinking, thinking_after
from samebit.text.reply_parser import ReplyParser
from samebit.text.tools import TOOL_FORMATS, Function, ToolUse

ARGUMENTS = r'{"a": ["}", "\"]", "\\", {"b": "</tool_call>潮"}]}'
F = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
G = '{"name":"g","parameters":{}}'
CALLS = [("f", ARGUMENTS), ("g", "{}")]


def parse(pieces, form=None, thinking=Thinking.OVER):
    functions = [Function(name, "{}", strict=False) for name in "fg"]
    tools = form and ToolUse(TOOL_FORMATS[form], functions, forced=False, parallel=True)
    parser = ReplyParser(thinking, tools)
    reasoning, content, calls = "", "", []
    for number, text in enumerate(pieces, 1):
        new = parser.push(text, last=number == len(pieces))
        reasoning, content = reasoning + new.reasoning, content + new.content
        for index, piece in new.calls.items():
            assert (piece.name is not None) == (index == len(calls))
            calls += [(piece.name, "")] * (piece.name is not None)
            calls[index] = (calls[index][0], calls[index][1] + piece.arguments)
    return reasoning, content, calls, parser.cut_off is not None


def parse_however_cut(text, *settings):
    whole = parse([text], *settings)
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *settings) == whole
    assert parse([*text, ""], *settings) == whole
    return whole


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
        ("hermes", '<tool_call>{"arguments": {"é":1}, "name": "h"}', "", [("h", '{"é": 1}')]),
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
        ("mistral", f"So.[TOOL_CALLS] [{F}, {G}]", "So.", CALLS),
        ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", "", CALLS),
        ("llama3_json", f"{F}; {G}", "", CALLS),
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


def test_content_and_arguments_are_passed_on_before_they_end():
    tools = ToolUse(TOOL_FORMATS["hermes"], [], forced=False, parallel=True)
    parser = ReplyParser(Thinking.MAY_BEGIN, tools)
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
        (Thinking.UNDER_WAY, f"<think><tool_call>{G}</think>", f"<tool_call>{G}", ""),
        (Thinking.OVER, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert parse_however_cut(text, "hermes", thinking) == (reasoning, content, [], False)


@pytest.mark.parametrize(
    ("parser", "tail", "continued", "expected"),
    [
        (None, "<think>\n", "", Thinking.OVER),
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
    assert thinking_after(parser, tail, continued) is expected


WORDS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", F, G, F[:27]]


@settings(max_examples=5 * settings.default.max_examples)
@given(
    st.lists(st.sampled_from([*WORDS, *' \n{}[],;"\\<f'])).map("".join),
    st.sampled_from(list(TOOL_FORMATS)),
    st.sampled_from(Thinking),
)
def test_no_text_depends_on_where_it_is_cut(text, form, thinking):
    assert parse([*text, ""], form, thinking) == parse([text], form, thinking)
