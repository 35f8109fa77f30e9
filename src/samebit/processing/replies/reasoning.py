"""Describes how a model marks its reasoning, and where the reasoning stands as a reply starts."""

import enum
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from samebit.processing.replies.grammar_writer import GrammarWriter
from samebit.processing.replies.scanner import Emit, Scanner, Waiting

if TYPE_CHECKING:
    from samebit.processing.replies.call_reader import CallReader
    from samebit.processing.replies.tools import ToolUse

THINK, THINK_END = "<think>", "</think>"


class Thinking(enum.Enum):
    """Whether a reply's reasoning may still begin, is open, or is over."""

    MAY_BEGIN = enum.auto()
    UNDER_WAY = enum.auto()
    OVER = enum.auto()


class Channels(Protocol):
    """A syntax in which a reply is a series of messages: reasoning, content or a call."""

    def read(
        self,
        scanner: Scanner,
        calls: "CallReader | None",
        reasoning: Emit,
        content: Emit,
        *,
        is_constrained: bool,
    ) -> Waiting[None]:
        """Reads messages from the start of a reply. The text that it leaves is content."""

    def grammar(self, writer: GrammarWriter, content: str | None, tools: "ToolUse | None") -> str:
        """Matches a whole reply. `content` matches its structured output, if it has one."""


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """How a model sets its reasoning apart from its answer. `formats/` has the formats."""

    syntax: re.Pattern[str] | None = None  # matches the source of a template that implies it
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    label: str = ""  # follows an opener, and is no part of the reasoning
    answer_tags: tuple[str, ...] = ()  # a pair that may enclose the answer after the reasoning
    gap: re.Pattern[str] = re.compile(r"[\r\n]*")  # dropped before an answer in free text
    other_tokens: tuple[str, ...] = ()
    always: bool = False  # the model reasons, even if it leaves out the opener
    on_request: bool = False  # the model reasons only if the prompt names an opener somewhere
    recurs: bool = False  # its markers may also come in an answer, even with reasoning turned off
    efforts: tuple[str, ...] = ()  # if set, the model always reasons, at one of these levels
    channels: Channels | None = None  # set in place of openers and closers

    @property
    def tokens(self) -> tuple[str, ...]:
        """The texts that may be special tokens, and that the parser must see."""
        return (*self.openers, *self.closers, *self.answer_tags, *self.other_tokens)

    def thinking_after(self, prompt: str, continued: str | None, *, structured: bool) -> Thinking:
        """Returns the state in which a reply starts. The template may have opened or closed it.

        `prompt` is the prompt's end, or all of it if the format is `on_request`. `continued` is the
        start of the reply that a chat supplies, if any. It is None for a plain prompt, whose output
        has reasoning only if the prompt leaves it open. Inside a `structured` answer, an opener is
        ordinary text.
        """
        if structured and continued and continued.strip():
            is_closed = any(closer in continued for closer in self.closers)
            is_open = continued.lstrip().startswith(self.openers) and not is_closed
            return Thinking.UNDER_WAY if is_open else Thinking.OVER
        if (tail := prompt.rstrip()).endswith(self.closers):
            return Thinking.OVER
        if tail.removesuffix(self.label).endswith(self.openers):
            return Thinking.UNDER_WAY
        if continued is None:
            return Thinking.OVER
        if continued:
            opened, closed = (max(map(continued.rfind, x)) for x in (self.openers, self.closers))
            return Thinking.UNDER_WAY if opened > closed else Thinking.OVER
        if self.on_request and not any(opener in prompt for opener in self.openers):
            return Thinking.OVER
        return Thinking.UNDER_WAY if self.always else Thinking.MAY_BEGIN

    def answer_in(self, continued: str) -> str:
        """Returns what follows the reasoning, which is over, in the supplied start of a reply."""
        if not continued.lstrip().startswith(self.openers):
            return continued
        _, *rest = re.split("|".join(map(re.escape, self.closers)), continued, maxsplit=1)
        return "".join(rest).lstrip("\r\n")


THINK_TAGS = ReasoningFormat(syntax=re.compile(THINK_END), openers=(THINK,), closers=(THINK_END,))
