"""What reads a model's output as it is written. Nothing may depend on where it was cut."""

import json
from itertools import accumulate
from random import Random

from samebit.processing.replies.call_tracker import CallTracker
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.scanner import Scanner
from samebit.processing.replies.tool_format import InlineFormat
from samebit.processing.replies.tools import Function, ToolUse
from samebit.processing.tokenization.stop_strings import StopStrings
from tests.fuzz.targets import pieces_of, target

CALL = r'{"name": "f", "arguments": {"a": ["}", "\"]", "\\", {"b": "</tool_call>潮"}]}}'
REORDERED = '{"parameters": "{}", "name": "g"}'
STRICT = '{"type": "function", "name": "g", "parameters": {}}'
REPLIES = (
    f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{CALL}\n</tool_call> <tool_call>{REORDERED}",
    f"[TOOL_CALLS] [{CALL}, {REORDERED}] Done.[TOOL_CALLS]f[ARGS]{{}}",
    f"<|python_tag|>{CALL}; {REORDERED}\n{CALL}",
    f"<think>Hm <tool_call>{STRICT}</tool_call></think>",
    f"So. {STRICT}",
    f"Here is my thought process: Hm. Here's my response: <|tool_call|>[{CALL}, {STRICT}]",
    f"<think>Hm</think><response>So.</response> functools[{CALL}] <|tool_call|>[{STRICT}]",
    "<think>Hm</think><tool_call>\n<function=f>\n<parameter=a>\n[007]\n</parameter>\n"
    "<parameter=b>潮</parameter></function>\n</tool_call><tool_call><function=g></function>",
    '<|channel>thought\nHm<channel|>So.<|tool_call>call:f{a:[<|"|>}"<|"|>,{b:-01.5}],'
    '<|"|>c<|"|>:None}<tool_call|><|tool_call>call:g{}',
    "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>So."
    '<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"a": 1}',
    "<|channel|>final<|message|>a <|end|> b<|end|>",
    "So. <function=g>\n</function>\n</tool_call> <channel|>So. <|channel>thought\nHm<channel|>",
)
FORMATS = list(dict.fromkeys(TOOL_FORMATS.values()))
SCHEMA = '{"properties": {"a": {"type": ["array", "null"]}, "b": {}}}'


def tool_use(form, parallel):
    functions = [Function("f", SCHEMA, strict=False), Function("g", "{}", strict=True)]
    return ToolUse(form, functions, forced=False, parallel=parallel)


def reasoning_for(form, random):
    return random.choice([x for x in REASONING_FORMATS.values() if x.channels == form.channels])


def parse_reply(pieces, layout):
    parser, reasoning, content, calls = ReplyParser(layout), "", "", []
    for number, text in enumerate(pieces, 1):
        new = parser.push(text, last=number == len(pieces))
        reasoning, content = reasoning + new.reasoning, content + new.content
        for index, piece in new.calls.items():
            assert (piece.name is not None) == (index == len(calls))
            if piece.name is not None:
                calls.append([piece.name, ""])
            calls[index][1] += piece.arguments
    return reasoning, content, calls, parser.cut_off


@target(*REPLIES)
def reply_parser(data):
    """A whole call is a tool's name and an object. What is no call is content, to the letter."""
    pieces, random = pieces_of(text := data.decode(errors="replace")), Random(data)
    for form in FORMATS:
        parallel, structured = random.random() < 0.8, random.random() < 0.2
        thinking = random.choice(list(Thinking))
        tools, reasoning = tool_use(form, parallel), reasoning_for(form, random)
        layout = Layout(thinking, tools, structured=structured, reasoning=reasoning)
        _, content, calls, cut_off = whole = parse_reply([text], layout)
        assert parse_reply(pieces, layout) == whole
        assert calls or thinking is not Thinking.OVER or content == text
        if reasoning.recurs and not structured:
            layout = layout._replace(asides=reasoning)
            assert parse_reply(pieces, layout) == parse_reply([text], layout)
        for name, arguments in calls:
            assert name in ("f", "g") and arguments.encode()
            assert cut_off or isinstance(json.loads(arguments), dict)


@target(*REPLIES)
def call_tracker(data):
    """If the parser finds a whole call of a strict tool, the masks saw a call open."""
    text, random = data.decode(errors="replace"), Random(data)
    for form in (form for form in FORMATS if isinstance(form, InlineFormat)):
        tools, reasoning = tool_use(form, parallel=True), reasoning_for(form, random)
        layout = Layout(Thinking.MAY_BEGIN, tools, reasoning=reasoning)
        _, _, calls, cut_off = parse_reply([text], layout)
        if cut_off or "g" not in dict(calls):
            continue
        tokens = (bytes([byte]) for byte in text.encode())
        start = CallTracker.of(tools, Thinking.MAY_BEGIN, reasoning=reasoning)
        assert any(t.call for t in accumulate(tokens, CallTracker.after, initial=start))


def scanned(pieces, steps):
    """What steps(scanner, emit) emits and returns, and the text that it leaves."""
    scanner, emitted = Scanner(), []
    waiting = steps(scanner, emitted.append)
    for number, piece in enumerate(pieces, 1):
        scanner.add(piece, last=number == len(pieces))
        try:
            next(waiting)
        except StopIteration as done:
            return "".join(emitted), done.value, "".join(pieces)[scanner.at :]
    raise AssertionError("It waits for more after the end.")


@target(f"{CALL} a <e <end  \n<end> b", "[[], 1]<end>")
def scanner(data):
    """It finds a marker where str.partition does, and the end of JSON where json does."""
    pieces = pieces_of(text := data.decode(errors="replace"))
    before, found, after = text.partition("<end>")
    before = before.rstrip()
    expected = (before, (found, len(before)), after) if found else (text, None, "")
    assert scanned(pieces, lambda scanner, emit: scanner.through(["<end>"], emit)) == expected
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return
    if isinstance(value, list | dict):
        assert scanned(pieces, Scanner.brackets) == (text[:end], True, text[end:])


def is_text_and_stops(value):
    return type(value) is list and len(value) > 1 and all(type(x) is str and x for x in value)


def slow_stops(pieces, stops, include_stop):
    """After each piece: all the text that is final, and the stop string if there is one."""
    text = ""
    for piece in pieces:
        text += piece
        if found := [(text.find(stop), stop) for stop in stops if stop in text]:
            start, stop = min(found)
            yield text[:start] + stop * include_stop, stop
            return
        open_tails = (
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in stops)
        )
        yield text[: next(open_tails)], None


@target(
    ["aabaabaaab c", "aaab", "abaaa", "b c"],
    ["ababac 潮潮 abab", "ababc", "潮潮!", "bab!"],
    shape=lambda value: is_text_and_stops(value) and len(value[0]) < 400,
)
def stop_strings(given):
    """It equals a search of the whole text after each piece."""
    pieces, stops = pieces_of(given[0]), given[1:]
    for include_stop in (False, True):
        finder, sent = StopStrings(stops, include_stop=include_stop), ""
        for piece, expected in zip(pieces, slow_stops(pieces, stops, include_stop), strict=False):
            new, stop = finder.push(piece)
            assert (sent := sent + new, stop) == expected
        assert stop or sent + finder.flush() == given[0]
