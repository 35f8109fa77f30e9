"""How each family's reasoning and calls are read, wherever the text is cut."""

import io
import json
from types import SimpleNamespace

import pytest

from samebit.processing.replies import scanner
from samebit.processing.replies.call_tracker import CallTracker, OpenCall
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser, open_call_in
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.tools import Function, ToolUse
from tests.support.replies import parse, parse_however_cut, parse_with, tool_use

F, G = '{"name": "f", "arguments": {"a": "]"}}', '{"name": "g", "arguments": {}}'
CALLS = [("f", '{"a": "]"}'), ("g", "{}")]
XML_F = "<tool_call>\n<function=f>\n<parameter=a>\n]\n</parameter>\n</function>\n</tool_call>"
XML_G = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
BARE_F = XML_F.removeprefix("<tool_call>\n")
GEMMA_F, GEMMA_G = (f"<|tool_call>call:{call}<tool_call|>" for call in ('f{a:<|"|>]<|"|>}', "g{}"))
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
TO_F = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "]"}'


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("granite", f"<|tool_call|>[{F}, {G}]", ("", "", CALLS)),
        ("granite", f"So.\n<tool_call> [{F}]</tool_call>", ("", "So.", CALLS[:1])),
        ("granite", "<|tool_call|>g{}", ("", "<|tool_call|>g{}", [])),
        (
            "granite",
            "Here is my thought process:\nHm.\n\nHere's my response: So.",
            ("Hm.", "So.", []),
        ),
        ("granite", "<think>Hm.</think><response>\nSo. </response>", ("Hm.", "So.", [])),
        ("granite", "Here is my list: <response>", ("", "Here is my list: <response>", [])),
        ("granite4", f"<tool_call>\n{F}\n</tool_call>", ("", "", CALLS[:1])),
        ("phi4_mini_json", f"<|tool_call|>[{F},{G}]<|/tool_call|>", ("", "", CALLS)),
        ("phi4_mini_json", f"So. functools[{F}, {G}]", ("", "So.", CALLS)),
        ("phi4_mini_json", "import functools\n[1]", ("", "import functools\n[1]", [])),
        ("qwen3_coder", f"<think>Hm.</think>\n\nSo.\n\n{XML_F}\n{XML_G}", ("Hm.", "So.", CALLS)),
        ("qwen3_xml", f"<think>Hm. {XML_F}", ("Hm.", "", CALLS[:1])),
        ("qwen3_xml", "<think>A <tool_call> tag.</think>So.", ("A <tool_call> tag.", "So.", [])),
        ("qwen3_xml", XML_F.replace("\n", ""), ("", "", CALLS[:1])),
        ("qwen3_xml", f"So.\n{BARE_F}\n{XML_G}", ("", "So.", CALLS)),
        ("qwen3_xml", f"<think>{BARE_F}</think>So.", (BARE_F, "So.", [])),
        ("qwen3_xml", "A <function=h> tag.", ("", "A <function=h> tag.", [])),
        ("qwen3_xml", XML_G.replace("=g", "=h"), ("", XML_G.replace("=g", "=h"), [])),
        (
            "gemma4",
            f"<|channel>thought\nHm.\n<channel|>So.{GEMMA_F}{GEMMA_G}",
            ("Hm.", "So.", CALLS),
        ),
        ("gemma4", "<|channel>thought\n<channel|>thought", ("", "thought", [])),
        ("gemma4", f"<|channel>thought\nHm.{GEMMA_F}", ("Hm.", "", CALLS[:1])),
        ("gemma4", GEMMA_G.replace(":g", ":h"), ("", GEMMA_G.replace(":g", ":h"), [])),
        ("openai", f"{ANALYSIS}Hm. {NEXT}{FINAL} So. ", ("Hm.", " So. ", [])),
        ("openai", f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{TO_F}", ("A\nB", "", CALLS[:1])),
        ("openai", f"<|channel|>commentary<|message|>So.{NEXT}{TO_F}", ("", "So.", CALLS[:1])),
        ("openai", " to=functions.g<|channel|>commentary json<|message|>{}", ("", "", CALLS[1:])),
        ("openai", f"{FINAL}Write <|end|> last.<|end|>", ("", "Write <|end|> last.", [])),
        ("openai", f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", ("Hm.", "", [])),
        ("openai", "<|channel|>final No header.", ("", "No header.", [])),
        ("openai", "No header.", ("", "No header.", [])),
        ("openai", TO_F.replace(".f", ".h"), ("", TO_F.replace(".f", ".h"), [])),
        ("openai", TO_F.replace("functions.", ""), ("", TO_F.replace("functions.", ""), [])),
    ],
    ids=lambda value: value if value in list(TOOL_FORMATS) else "",
)
def test_a_reply_is_split(form, text, expected):
    assert parse_however_cut(text, form, Thinking.MAY_BEGIN) == (*expected, False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, ' 007 "a"\n\\ </parameter> 潮\n', ' 007 "a"\n\\ </parameter> 潮\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " -007 ", -7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["</parameter>", {"a": null}]', ["</parameter>", {"a": None}]),
        ({"$ref": "#/$defs/count"}, "1", 1),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1", 1),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
        ({"type": "int"}, "1", 1),
        ({"$ref": "#/properties/a"}, "a", "a"),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, text, value):
    root = {"type": "object", "properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}
    tools = ToolUse(
        TOOL_FORMATS["qwen3_xml"], [Function("f", json.dumps(root), False)], False, True
    )
    reply = XML_F.replace("]", f"{text}\n</parameter>\n<parameter=unlisted>\n1")
    _, _, calls, cut_off = parse_however_cut(reply, Layout(Thinking.OVER, tools), parse=parse_with)
    assert json.dumps(json.loads(calls[0][1])) == json.dumps({"a": value, "unlisted": "1"})
    assert not cut_off


@pytest.mark.parametrize("thinking", [Thinking.MAY_BEGIN, Thinking.OVER])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\n<channel|>\nSo.", ("", "So.", [])),
        ("<channel|>So. <channel|>Yes.<channel|>", ("", "So. Yes.", [])),
        (
            "<|channel>thought\nA<channel|>So.\n<|channel>thought\nB<channel|>Yes.",
            ("A\nB", "So.\nYes.", []),
        ),
        (f"So.<|channel>thought\nHm.{GEMMA_F}", ("Hm.", "So.", CALLS[:1])),
    ],
)
def test_gemmas_channel_is_never_content(thinking, text, expected):
    form = REASONING_FORMATS["gemma4"]
    layout = Layout(thinking, tool_use("gemma4"), reasoning=form, asides=form)
    assert parse_however_cut(text, layout, parse=parse_with) == (*expected, False)


@pytest.mark.parametrize(
    ("token", "opens"), [(b"=", True), (b"=get", True), (b"=get_it>\n", True), (b"=set", False)]
)
def test_a_call_without_its_marker_opens_only_if_it_can_name_a_tool(token, opens):
    tracker = CallTracker.of(tool_use("qwen3_xml", names=["get_it"]), Thinking.OVER)
    call = tracker.after(b"So. <function").after(token).call
    assert call == (OpenCall(2, b"<function" + token) if opens else None)


def test_gemma_values_become_json():
    text = 'a b:[ -01.5e3, {c:None,d:[]},true ], <|"|>e:<|"|>:<|"|>"}<tool_call|>\n<|"|>'
    _, _, calls, cut_off = parse_however_cut(f"<|tool_call>call:f{{{text}}}<tool_call|>", "gemma4")
    expected = {"a b": [-1.5e3, {"c": None, "d": []}, True], "e:": '"}<tool_call|>\n'}
    assert (json.loads(calls[0][1]), cut_off) == (expected, False)


@pytest.mark.parametrize("form", ["qwen3_xml", "gemma4", "granite", "phi4_mini_json"])
def test_a_past_call_is_written_as_it_is_read(form):
    arguments = {"a": 'x\n"y"', "b:": "1"}
    text = TOOL_FORMATS[form].write([{"name": name, "arguments": arguments} for name in "fg"])
    calls = [(name, json.loads(found)) for name, found in parse([text], form)[2]]
    assert calls == [("f", arguments), ("g", arguments)]


@pytest.mark.parametrize(
    ("form", "call", "closer"),
    [("qwen3_xml", XML_F, "\n</tool_call>"), ("gemma4", GEMMA_F, "<tool_call|>")],
)
def test_a_call_that_ends_early_is_cut_off_and_can_be_continued(form, call, closer):
    layout = Layout(Thinking.OVER, tool_use(form))
    for end in range(len(TOOL_FORMATS[form].marker), len(call)):
        assert parse([call[:end]], form)[3] == (end < len(call.removesuffix(closer)))
        assert open_call_in(f"So. {call[:end]}", layout) == call[:end]
        rest = parse_with([call[end:]], layout._replace(open_call=call[:end]))
        assert rest == ("", "", CALLS[:1], False)
    assert open_call_in(call, layout) == ""


def test_a_harmony_call_that_ends_early_is_cut_off():
    for end in range(TO_F.index("functions"), len(TO_F)):
        assert parse([TO_F[:end]], "openai", Thinking.MAY_BEGIN)[3]


@pytest.mark.parametrize(
    ("form", "start", "arguments"),
    [
        ("qwen3_xml", "<tool_call><function=f><parameter=a>\nab\n</par", '{"a": "ab'),
        ("gemma4", '<|tool_call>call:f{a:[<|"|>ab<|', '{"a": ["ab'),
        ("openai", TO_F[:-2], '{"a": "]'),
    ],
)
def test_a_string_is_passed_on_before_it_ends(form, start, arguments):
    reasoning = REASONING_FORMATS["openai_gptoss" if form == "openai" else "qwen3"]
    parser = ReplyParser(Layout(Thinking.MAY_BEGIN, tool_use(form), reasoning=reasoning))
    assert parser.push(start, last=False).calls[0].arguments == arguments


@pytest.mark.parametrize(
    ("form", "start", "word"),
    [
        ("qwen3_xml", "", "<tool_call><function=f"),
        ("qwen3_xml", "", " <function="),
        ("qwen3_xml", "<think>", XML_F),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>\n", "\n <"),
        ("gemma4", "", "<|tool_call>call:f{a"),
        ("gemma4", "<|tool_call>call:f{a:", "[ "),
        ("granite", "<think>", "Here is "),
        ("openai", "", f" to=x<|message|>{NEXT}"),
        ("openai", "", "<|channel|>"),
        ("openai", FINAL, "<|end|> "),
    ],
)
def test_the_text_that_is_read_is_linear_in_the_reply(monkeypatch, form, start, word):
    class Counting(io.StringIO):
        def read(self, size):
            read.append(len(text := super().read(size)))
            return text

    monkeypatch.setattr(scanner, "io", SimpleNamespace(StringIO=Counting))
    totals = []
    for count in (200, 800):
        read = []
        parse([start, *[word] * count], form, Thinking.MAY_BEGIN)
        totals.append(sum(read))
    assert totals[1] < 6 * totals[0]


@pytest.mark.parametrize(
    ("parser", "prompt", "continued", "expected"),
    [
        ("gemma4", "<|turn>model\n", "", Thinking.MAY_BEGIN),
        ("gemma4", "<tool_response|><|channel>thought\n", "", Thinking.UNDER_WAY),
        ("gemma4", "<|channel>thought\n<channel|>", "", Thinking.OVER),
        ("granite", "Think after 'Here is my thought process:'. assistant", "", Thinking.MAY_BEGIN),
        ("granite", "Be brief. assistant", "", Thinking.OVER),
        ("openai_gptoss", "<|start|>assistant", "", Thinking.MAY_BEGIN),
        ("openai_gptoss", f"{FINAL}It is", "It is", Thinking.OVER),
        ("openai_gptoss", "The tide is", None, Thinking.OVER),
    ],
)
def test_the_prompt_says_where_the_reasoning_stands(parser, prompt, continued, expected):
    assert REASONING_FORMATS[parser].thinking_after(prompt, continued, structured=False) is expected
