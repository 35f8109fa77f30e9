"""Splits a streamed chat reply into its reasoning, its content and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samebit.processing.replies.call_reader import Call, CallReader
from samebit.processing.replies.json_reader import JsonReader
from samebit.processing.replies.reasoning import THINK_TAGS, Channels, ReasoningFormat, Thinking
from samebit.processing.replies.scanner import Emit, Paragraphs, Scanner, Waiting, discard
from samebit.processing.replies.tool_format import InlineFormat
from samebit.processing.replies.tools import LLAMA_TAG, ToolUse

_LINE_BREAKS = re.compile(r"[\r\n]*")


class Layout(NamedTuple):
    """Where reasoning, content and calls may occur in a reply. Grammars and parsers share it."""

    thinking: Thinking
    tools: ToolUse | None = None
    holds_all: bool = False  # one grammar covers the reply, and its reasoning has no calls
    structured: bool = False  # the content is a structured output, in which markers are only text
    blank_line: bool = False  # one ends the reasoning, since the output may start with a newline
    open_call: str = ""  # the start of a call, which the prompt holds and the reply completes
    reasoning: ReasoningFormat = THINK_TAGS
    asides: ReasoningFormat | None = None  # set if more reasoning may interrupt the answer

    @property
    def channels(self) -> Channels | None:
        """Set if the reply is a series of messages. After the reasoning it is only content."""
        return None if self.thinking is Thinking.OVER else self.reasoning.channels


@dataclass
class CallPiece:
    """The delta of one tool call: its name, or more of its arguments."""

    name: str | None = None  # only in a call's first piece
    arguments: str = ""


@dataclass
class MessagePiece:
    """The delta of a message: new reasoning, content and tool calls."""

    reasoning: str = ""
    content: str = ""
    calls: dict[int, CallPiece] = field(default_factory=dict)  # by their place in the reply


class ReplyParser:
    """Parses reasoning and tool calls incrementally, in time linear in the reply's length.

    A call is emitted once its name is known, and its arguments then follow as they arrive. Text
    that only looked like a call is returned as content.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scanner = Scanner()
        self._scanner.add(layout.open_call, last=False)
        self._reader = (
            layout.tools.format.reader(self._scanner, layout.tools) if layout.tools else None
        )
        self._reasoning: list[str] = []
        self._thoughts = Paragraphs(self._reasoning.append)
        self._content: list[str] = []
        self._has_content = False
        self._sent = (0, 0)  # how many calls, and how many pieces of the last one's arguments
        self._steps = self._parse()

    @property
    def calls(self) -> list[Call]:
        return self._reader.calls if self._reader else []

    @property
    def cut_off(self) -> bool:
        """Whether some call is incomplete."""
        return bool(self._reader and self._reader.cut_off)

    @property
    def open_from(self) -> int | None:
        """The offset of the call inside which the text ended, if it ended inside one."""
        return self._reader.open_from if self._reader else None

    def push(self, text: str, *, last: bool) -> MessagePiece:
        """Adds text, and returns the part of the message that is now certain."""
        self._scanner.add(text, last=last)
        next(self._steps, None)
        piece = MessagePiece("".join(self._reasoning), "".join(self._content))
        self._reasoning.clear()
        self._content.clear()
        count, sent = self._sent
        if count and (more := "".join(self.calls[count - 1].arguments[sent:])):
            piece.calls[count - 1] = CallPiece(None, more)
        for index, call in enumerate(self.calls[count:], count):
            piece.calls[index] = CallPiece(call.name, "".join(call.arguments))
        self._sent = (len(self.calls), len(self.calls[-1].arguments) if self.calls else 0)
        return piece

    def _parse(self) -> Waiting[None]:
        scanner, layout, emit = self._scanner, self._layout, self._add_content
        if channels := layout.channels:
            yield from channels.read(
                scanner, self._reader, self._reasoning.append, emit, is_constrained=layout.holds_all
            )
        else:
            if (yield from self._opens_reasoning()):
                yield from self._read_reasoning()
                yield from self._begin_answer()
            yield from self._read_answer()
        yield from scanner.rest(emit)

    @property
    def _markers(self) -> tuple[str, ...]:
        return self._layout.tools.format.markers if self._layout.tools else ()

    def _opens_reasoning(self) -> Waiting[bool]:
        scanner, thinking, form = self._scanner, self._layout.thinking, self._layout.reasoning
        if thinking is Thinking.OVER:
            return False
        start = scanner.at
        if thinking is Thinking.UNDER_WAY or not self._layout.structured:
            yield from scanner.skip_space()
        if not (opener := (yield from scanner.is_next(*form.openers))):
            scanner.at = start
            return thinking is Thinking.UNDER_WAY
        scanner.at += len(opener)
        if form.label:
            yield from scanner.take(form.label)
        return True

    def _read_reasoning(self) -> Waiting[None]:
        scanner, tools, emit = self._scanner, self._layout.tools, self._thoughts
        closers = self._layout.reasoning.closers
        yield from scanner.skip_space()
        if tools and isinstance(form := tools.format, InlineFormat) and not self._layout.holds_all:
            while found := (yield from scanner.through([*closers, *form.markers], emit)):
                (marker, start), end = found, scanner.at
                if marker in closers:
                    return
                yield from scanner.skip_space()
                if (yield from scanner.is_next(*form.starts)):
                    scanner.at = start
                    if (yield from self._takes_calls_in_reasoning(tools)):
                        return
                    scanner.at = start
                    break
                scanner.at = end
                emit(scanner.since(start))
        yield from scanner.through(closers, emit)

    def _begin_answer(self) -> Waiting[None]:
        """Drops what separates the answer from the reasoning, and reads an answer in tags."""
        scanner, layout, form = self._scanner, self._layout, self._layout.reasoning
        if layout.blank_line:
            for _ in "\n\n":
                scanner.at += len((yield from scanner.peek()))
            return
        yield from scanner.run(_LINE_BREAKS if layout.structured else form.gap)
        if form.answer_tags and not layout.structured:
            opener, closer = form.answer_tags
            if (yield from scanner.take(opener)):
                yield from scanner.run(form.gap)
                yield from self._read_marked(self._reader, self._add_content, [closer])

    def _read_answer(self) -> Waiting[None]:
        if not (reader := self._reader):
            if self._layout.asides:
                yield from self._read_marked(None, self._add_content)
        elif not self._markers:
            assert isinstance(reader, JsonReader)
            yield from self._read_unmarked(reader)
        elif not self._layout.structured or (yield from self._scanner.is_next(*self._markers)):
            yield from self._read_marked(reader, self._add_content)

    def _takes_calls_in_reasoning(self, tools: ToolUse) -> Waiting[bool]:
        """Reads the rest of the reasoning, unless its calls are only drafts.

        They are drafts if the model thinks on and then answers, or makes one of them again.
        """
        scanner, closers, thoughts = self._scanner, self._layout.reasoning.closers, list[str]()
        early, later = tools.format.reader(scanner, tools), tools.format.reader(scanner, tools)
        last_call = 0
        while found := (yield from scanner.through([*closers, *self._markers], thoughts.append)):
            if found[0] in closers:
                break
            if (yield from self._read_calls(early, found[1], thoughts.append)):
                last_call = len(thoughts)
        end = scanner.at
        yield from scanner.skip_space()
        if (yield from scanner.peek()) and "".join(thoughts[last_call:]).strip():
            return False
        yield from self._read_marked(later, discard)
        again = {*map(_spelling, early.calls)} & {*map(_spelling, later.calls)}
        if not (early.calls or early.cut_off) or again or (later.calls and not tools.parallel):
            return False
        scanner.at, self._reader = end, early
        self._thoughts("".join(thoughts))
        return True

    def _read_marked(
        self, reader: CallReader | None, emit: Emit, ends: Sequence[str] = ()
    ) -> Waiting[None]:
        """Reads text and calls, through the first of `ends` if there is one."""
        tools, asides = self._layout.tools, self._layout.asides
        markers = [*ends, *self._markers, *(asides.tokens if asides else ())]
        markers += [tools.format.bare_opener] if tools and tools.format.bare_opener else []
        while found := (yield from self._scanner.through(markers, emit)):
            if asides and found[0] in asides.tokens:
                yield from self._read_aside(asides, *found, emit)
            elif not reader or found[0] in ends:
                return
            else:
                yield from self._read_calls(reader, found[1], emit)

    def _read_aside(
        self, form: ReasoningFormat, marker: str, start: int, emit: Emit
    ) -> Waiting[None]:
        """Reads the reasoning that `marker` opens in an answer, up to its closer or a call.

        A closer that closes nothing is dropped.
        """
        scanner, thoughts = (
            self._scanner,
            Paragraphs(discard) if emit is discard else self._thoughts,
        )
        if self._has_content:
            emit(scanner.since(start).removesuffix(marker))
        if marker in form.openers:
            thoughts.begin()
            yield from scanner.take(form.label)
            yield from scanner.skip_space()
            found = yield from scanner.through([*form.closers, *self._markers], thoughts)
            if found and found[0] not in form.closers:
                scanner.at = found[1]
        if not self._has_content:
            yield from scanner.run(form.gap)

    def _read_unmarked(self, reader: JsonReader) -> Waiting[None]:
        """Any spelling counts at the start and after a call. In prose, only `CALL_HEAD` does."""
        scanner, start = self._scanner, self._scanner.at
        while True:
            yield from scanner.take(LLAMA_TAG)
            if (yield from self._read_calls(reader, start, self._add_content)):
                start = scanner.at
                continue
            while found := (yield from scanner.through(["{", "[", LLAMA_TAG], self._add_content)):
                (marker, start), end = found, scanner.at
                scanner.at = start if marker == "{" else end
                if (yield from reader.is_at_head()):
                    scanner.at = start
                    break
                scanner.at = end
                self._add_content(scanner.since(start))
            else:
                return

    def _read_calls(self, reader: CallReader, start: int, emit: Emit) -> Waiting[bool]:
        """Reads the calls at `start`. If the text is no call, emits it and returns False."""
        scanner = self._scanner
        if (text_from := (yield from reader.read(start))) is not None:
            emit(scanner.since(max(text_from, len(self._layout.open_call))))
            return False
        end = scanner.at
        yield from scanner.skip_space()
        if (self._has_content or emit != self._add_content) and (yield from scanner.peek()):
            scanner.at = end  # it keeps the text before and after the calls apart
        return True

    def _add_content(self, text: str) -> None:
        self._has_content |= bool(text)
        self._content.append(text)


def open_call_in(text: str, layout: Layout) -> str:
    """Returns the unfinished call at the end of `text`, from its marker on, or else ""."""
    parser = ReplyParser(layout)
    parser.push(text, last=True)
    return "" if parser.open_from is None else text[parser.open_from :].lstrip()


def _spelling(call: Call) -> tuple[str, str]:
    return call.name, "".join("".join(call.arguments).split())
