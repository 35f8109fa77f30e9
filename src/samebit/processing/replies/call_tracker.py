"""Tracks token by token where tool calls open and close in a reply, for `CallMasks`.

A call opens wherever `ReplyParser` would look for one: after a marker, at a format's
`bare_opener` or at a `CALL_HEAD`. Unlike that parser, a tracker is immutable, so draft tokens can
be tried on it.
"""

import re
from collections.abc import Set
from functools import cache
from typing import NamedTuple

from samebit.processing.replies.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from samebit.processing.replies.tool_format import InlineFormat, Progress, either_bytes
from samebit.processing.replies.tools import CALL_HEAD, LONGEST_HEAD_BYTES, ToolUse, name_in

# What the token that completes a `CALL_HEAD` may bring with it.
_AFTER_HEAD = re.compile(rb'("[ \t\r\n]{0,16}(:[ \t\r\n]{0,16}(\{"?)?)?)?')


class OpenCall(NamedTuple):
    """An unfinished tool call: the token position at which it was detected, and its text then."""

    tokens: int  # the number of output tokens when it opened
    text: bytes  # what it held by then, without its marker


class CallTracker(NamedTuple):
    """Immutable state that says whether a reply is inside a tool call after some tokens."""

    format: InlineFormat
    reasoning: ReasoningFormat
    names: Set[str]
    parallel: bool
    thinking: Thinking
    tokens: int = 0
    # Outside a call:
    tail: bytes = b""  # the text in which the next one may be opening
    follows_call: bool = False  # the tail begins where one ended
    has_called: bool = False  # since the reasoning
    must_end: bool = False  # one has opened that `parallel_tool_calls` does not allow
    # Inside one:
    call: OpenCall | None = None
    progress: Progress | None = None

    @classmethod
    def of(
        cls,
        tools: ToolUse,
        thinking: Thinking,
        open_call: str = "",
        reasoning: ReasoningFormat = THINK_TAGS,
    ) -> "CallTracker":
        """Returns the initial state. `open_call` is an unfinished call at the prompt's end."""
        assert isinstance(tools.format, InlineFormat)
        names = frozenset(function.name for function in tools.functions)
        tracker = cls(tools.format, reasoning, names, tools.parallel, thinking)
        return tracker._read(open_call.encode(), is_given=True)

    def after(self, text: bytes) -> "CallTracker":
        """Returns the state after one more token, which adds `text`."""
        return self._replace(tokens=self.tokens + 1)._read(text, is_given=False)

    def _read(self, text: bytes, *, is_given: bool) -> "CallTracker":
        tracker = self
        while text and not tracker.must_end:
            tracker, text = tracker._inside(text) if tracker.call else tracker._free(text, is_given)
        return tracker

    def _inside(self, text: bytes) -> tuple["CallTracker", bytes]:
        """Reads up to the call's end, and also returns the text after it."""
        assert self.progress is not None
        progress, rest = self.progress.after(text)
        if progress is not None:
            return self._replace(progress=progress), b""
        outside = CallTracker(*self[:6], has_called=self.thinking is Thinking.OVER)
        return outside._replace(follows_call=True), rest

    def _free(self, text: bytes, is_given: bool) -> tuple["CallTracker", bytes]:
        """Reads up to where a call opens or the reasoning ends, and also returns the text after."""
        tail, thinking = self.tail + text, self.thinking
        if thinking is Thinking.MAY_BEGIN:
            start, openers = tail.lstrip(), tuple(map(str.encode, self.reasoning.openers))
            if not any(opener.startswith(start) for opener in openers):
                thinking = Thinking.UNDER_WAY if start.startswith(openers) else Thinking.OVER
        closers = self.reasoning.closers if thinking is Thinking.UNDER_WAY else ()
        moved = self._replace(thinking=thinking, tail=b"", follows_call=False)
        for found in _openings(self.format, closers, self.follows_call).finditer(tail):
            rest = tail[found.end() :]
            if found.lastgroup == "closer":
                return moved._replace(thinking=Thinking.OVER), rest
            if not self._opens(rest, found.lastgroup, is_given=is_given):
                continue
            if self.has_called and not self.parallel:
                return moved._replace(must_end=True), b""
            call = OpenCall(self.tokens, rest)
            return moved._replace(call=call, progress=self.format.progress()), rest
        follows_call = self.follows_call and len(tail) <= LONGEST_HEAD_BYTES
        return moved._replace(tail=tail[-LONGEST_HEAD_BYTES:], follows_call=follows_call), b""

    def _opens(self, text: bytes, way: str | None, *, is_given: bool) -> bool:
        if way == "bare":  # the token that completes the opener often brings some of the name
            heads = (self.format.head(name).encode() for name in self.names)
            return is_given or any(head.startswith(text) for head in heads)
        if way != "head":
            return is_given or bool(self.format.after_marker.fullmatch(text))
        head = CALL_HEAD.match(text)
        assert head
        return name_in(head) in self.names and (
            is_given or bool(_AFTER_HEAD.fullmatch(text, head.end()))
        )


@cache
def _openings(
    form: InlineFormat, closers: tuple[str, ...], follows_call: bool
) -> re.Pattern[bytes]:
    """Each match ends where a call may begin, unless it is one of an open reasoning's `closers`."""
    ways = [b"(?P<closer>%b)" % either_bytes(closers)] if closers else []
    ways += form.openings(is_reasoning=bool(closers), follows_call=follows_call)
    return re.compile(b"|".join(ways))
