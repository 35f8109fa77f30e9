"""Harmony, the format of gpt-oss, in which a reply is a series of messages on channels.

The prompt ends with `<|start|>assistant`. After any reasoning comes an answer or one call:

<|channel|>analysis<|message|>...<|end|><|start|>assistant
<|channel|>final<|message|>...<|return|>
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samebit.processing.chat.messages import Message
from samebit.processing.replies.call_reader import CallReader
from samebit.processing.replies.grammar_writer import ANY, GrammarWriter, either
from samebit.processing.replies.reasoning import ReasoningFormat, Thinking
from samebit.processing.replies.scanner import Emit, Paragraphs, Scanner, Waiting, discard
from samebit.processing.replies.tool_format import ToolFormat
from samebit.processing.replies.tools import BARE_NAME, ToolUse

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_RECIPIENT = "to=functions."
_HEADER = re.compile(
    r"(<\|start\|>\w*)?\s*(?P<to>to=[^\s<]*\s*)?(<\|channel\|>(?P<channel>\w*))?"
    r"\s*(?P<also_to>to=[^\s<]*)?\s*(<\|constrain\|>\w*)?"
)


@dataclass(frozen=True)
class _Messages:
    """Harmony's `Channels`."""

    def read(
        self,
        scanner: Scanner,
        calls: CallReader | None,
        reasoning: Emit,
        content: Emit,
        *,
        is_constrained: bool,
    ) -> Waiting[None]:
        thoughts, answer = Paragraphs(reasoning), Paragraphs(content)
        while (yield from _is_at_header(scanner)):
            start, pieces = scanner.at, list[str]()
            has_body = yield from scanner.until([_MESSAGE], pieces.append)
            header = _HEADER.match(text := "".join(pieces))
            assert header
            answer.begin()
            if header["to"] or header["also_to"]:
                scanner.at = start
                if not (calls and (yield from calls.read(start)) is None):
                    scanner.at = start  # it only looked like a call, so all of it is content
                    yield from _read_body(scanner, answer)
            elif not has_body:
                answer(text[header.end() :])
            elif header["channel"] == "analysis":
                thoughts.begin()
                yield from scanner.skip_space()
                yield from scanner.through([_END], thoughts)
            elif header["channel"] == "final" and is_constrained:
                break
            else:
                yield from _read_body(scanner, answer)
        answer.begin()
        yield from scanner.rest(answer)

    def grammar(self, writer: GrammarWriter, content: str | None, tools: ToolUse | None) -> str:
        start, channel, message = map(writer.marker, (_START, _CHANNEL, _MESSAGE))
        again = f'{message} {writer.text_through(_END)} {start} "assistant"'
        opening, answers = f'({channel} "analysis" {again})*', []
        if content or not (tools and tools.forced):
            body = content or f"/{ANY}/"
            answers.append(f'{channel} "final" {_content_type(writer)} {message} {body}')
        if tools:
            answers.append(tools.format.calls(writer, tools, ""))
            if not (content or tools.forced):  # the model may say what it is about to do
                opening += f' ({channel} "commentary" {again})?'
        return f"{opening} {either(answers)}"


def _is_at_header(scanner: Scanner) -> Waiting[bool]:
    return bool((yield from scanner.is_next(_START, _CHANNEL, " to=")))


def _read_body(scanner: Scanner, emit: Emit) -> Waiting[None]:
    """Reads content, in which `<|end|>` is only text unless another message or nothing follows."""
    while (yield from scanner.until([_END], emit)):
        if not (yield from scanner.peek()) or (yield from _is_at_header(scanner)):
            return
        emit(_END)


def _content_type(writer: GrammarWriter) -> str:
    return f'(" "? {writer.marker(_CONSTRAIN)} "json" | " json" | " code")?'


class _Reader(CallReader):
    """Reads one call, from the start of its message's header."""

    def read(self, start: int) -> Waiting[int | None]:
        scanner = self._scanner
        found = yield from scanner.through([_RECIPIENT, _MESSAGE], discard)
        if found and found[0] != _RECIPIENT:
            return start
        name = yield from scanner.run(BARE_NAME)
        yield from scanner.until([_MESSAGE], discard)
        yield from scanner.skip_space()
        if not (following := (yield from scanner.peek())):
            self.cut_off = True
            return start
        if name not in self._functions or following != "{" or self._is_full:
            return start
        yield from self._json_arguments(name)
        yield from scanner.take(_END)
        return None


@dataclass(frozen=True, kw_only=True)
class _HarmonyCalls(ToolFormat):
    def arranged(self, messages: Sequence[Message]) -> list[Message]:
        """The template reads reasoning as `thinking`, and shows one call of each message.

        It names each result after the call before it. It shows a call's content only in place of
        reasoning, and only until an answer follows.
        """
        answers = (i for i, m in enumerate(messages) if _is_answer(m))
        last_answer, arranged, index = max(answers, default=-1), [], 0
        while index < len(messages):
            message, index = messages[index], index + 1
            if "tool_calls" not in message:
                thinking = {"thinking": message["reasoning"]} if "reasoning" in message else {}
                arranged.append(message | thinking)
                continue
            if index <= last_answer and "".join(message["content"]).strip():
                arranged.append({"role": "assistant", "content": message["content"]})
            results: list[Message] = []
            while index < len(messages) and messages[index]["role"] == "tool":
                results.append(messages[index])
                index += 1
            arranged += _exchanges(message, results)
        return arranged

    def needs_whole_grammar(
        self, tools: ToolUse, thinking: Thinking, special_id: Callable[[str], int | None]
    ) -> bool:
        return True

    def reader(self, scanner: Scanner, tools: ToolUse) -> CallReader:
        return _Reader(scanner, tools)

    def calls(self, writer: GrammarWriter, tools: ToolUse, opening: str) -> str:
        """Matches one call, since its stop token ends the reply. It begins with its header."""
        channel = f'{writer.marker(_CHANNEL)} ("commentary" | "analysis")'
        body = writer.rule("body", f"{_content_type(writer)} {writer.marker(_MESSAGE)}")
        ways, free = [], writer.arguments(None)
        for function in tools.functions:
            to = json.dumps(f" {_RECIPIENT}{function.name}")
            arguments = writer.arguments(function.schema) if tools.holds(function) else free
            ways.append(f"({channel} {to} | {to} {channel}) {body} {arguments}")
        return writer.rule("call", " | ".join(ways))


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _exchanges(message: Message, results: Sequence[Message]) -> list[Message]:
    """Returns a message for each call, followed by its results: by id, or else by position."""
    calls, thoughts = message["tool_calls"], [message.get("reasoning", ""), *message["content"]]
    places = {call.get("id"): place for place, call in enumerate(calls)}
    has_ids = len(places) == len(calls) and None not in places
    exchanges = [[{"role": "assistant", "content": [""], "tool_calls": [call]}] for call in calls]
    for position, result in enumerate(results):
        place = places.get(result.get("tool_call_id"), position) if has_ids else position
        exchanges[min(place, len(calls) - 1)].append(result)
    exchanges[0][0] = message | exchanges[0][0]
    if thinking := "\n".join(filter(str.strip, thoughts)):
        exchanges[0][0]["thinking"] = thinking
    return [one for exchange in exchanges for one in exchange]


@dataclass(frozen=True, kw_only=True)
class _HarmonyReasoning(ReasoningFormat):
    def thinking_after(self, prompt: str, continued: str | None, *, structured: bool) -> Thinking:
        """A reply starts at a header, unless the prompt ends inside a message."""
        is_at_header = prompt.endswith(f"{_START}assistant") or (
            continued == "" and prompt.endswith(_END)
        )
        return Thinking.MAY_BEGIN if is_at_header and not continued else Thinking.OVER


CALLS = _HarmonyCalls(
    syntax=re.compile(r"to=functions\.[^<]+<\|(channel|constrain|message)\|>"),
    markers=(_RECIPIENT,),
    stop_tokens=("<|call|>", "<|return|>"),
    name_syntax=BARE_NAME,
    channels=_Messages(),
)

REASONING = _HarmonyReasoning(
    syntax=re.compile(r"<\|channel\|>(analysis|final)<\|message\|>"),
    other_tokens=(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END),
    efforts=("low", "medium", "high"),
    channels=_Messages(),
)
