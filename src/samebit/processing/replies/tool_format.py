"""The interface of a format in which models write tool calls. `formats/` has the formats."""

import base64
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from samebit.processing.chat.messages import Message
from samebit.processing.replies.grammar_writer import GrammarWriter
from samebit.processing.replies.reasoning import Channels, Thinking
from samebit.processing.replies.scanner import Scanner

if TYPE_CHECKING:
    from samebit.processing.replies.call_reader import CallReader
    from samebit.processing.replies.tools import ToolUse


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """How a model writes tool calls: how to read them, and how to constrain them."""

    syntax: re.Pattern[str]  # matches a call, or the instruction for one, in a prompt
    markers: tuple[str, ...] = ()  # any of them opens calls, and the first is the usual one
    closer: str = ""  # comes after each call, and then each has its own marker
    other_tokens: tuple[str, ...] = ()  # those inside and after a call
    bare_opener: str = ""  # outside reasoning, it begins a call whose marker the model left out
    stop_tokens: tuple[str, ...] = ()  # each ends a reply, whatever the model's config lists
    name_syntax: re.Pattern[str] = re.compile(".*")  # of the tool names that a call can hold
    channels: Channels | None = None  # set if a call is a message of its own
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def marker(self) -> str:
        return self.markers[0] if self.markers else ""

    @property
    def tokens(self) -> tuple[str, ...]:
        """The texts that may be special tokens, and that the reader must see."""
        return tuple(filter(None, (*self.markers, self.closer, *self.other_tokens)))

    def call_id(self, seed: int, prompt_ids: Sequence[int], choice: int, index: int) -> str:
        digest = hashlib.sha256(json.dumps([seed, choice, index, prompt_ids]).encode()).digest()
        return self.id_prefix + base64.b32encode(digest).decode().lower()[: self.id_length]

    def fitted(self, render: Callable[[Sequence[Message]], str]) -> "ToolFormat":
        """Returns the format whose `arranged` suits one template, given as `render`.

        That takes validated messages, and returns "" if the template refuses them.
        """
        return self

    def arranged(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Returns validated messages in the order and with the keys that its templates need."""
        return messages

    def reopening(self, prompt: str) -> str:
        """Returns the start of the assistant's turn, if the template has left it out."""
        return ""

    def needs_whole_grammar(
        self, tools: "ToolUse", thinking: Thinking, special_id: Callable[[str], int | None]
    ) -> bool:
        """Whether one grammar covers a whole reply under `tool_choice: "auto"`."""
        return False

    @abstractmethod
    def reader(self, scanner: Scanner, tools: "ToolUse") -> "CallReader":
        """Returns a reader for one reply."""

    @abstractmethod
    def calls(self, writer: GrammarWriter, tools: "ToolUse", opening: str) -> str:
        """Matches one or more calls. `opening` ends with the usual marker."""


class Progress(Protocol):
    """An immutable position inside a call, from which its end can be found."""

    def after(self, text: bytes) -> tuple["Progress | None", bytes]:
        """Returns the position after `text`. If the call ends, returns None and what follows."""


@dataclass(frozen=True, kw_only=True)
class InlineFormat(ToolFormat):
    """A format whose calls stand in a reply's text, which is free until one opens."""

    starts: tuple[str, ...]  # inside reasoning, a marker opens a call only before one of these
    # The token that opens a call is drawn freely. If it brings more than this, it opens nothing.
    after_marker: re.Pattern[bytes]

    def openings(self, *, is_reasoning: bool, follows_call: bool) -> list[bytes]:
        """Returns patterns, each of whose matches ends where a call may begin."""
        marker, start = (either_bytes(texts) for texts in (self.markers, self.starts))
        if is_reasoning:
            return [marker + rb"\s*(?=%b)" % start]
        bare = b"(?=%b)(?P<bare>)" % either_bytes([self.bare_opener])
        return [marker, bare] if self.bare_opener else [marker]

    def head(self, name: str) -> str:
        """Returns the usual start of a call to this tool, from the `bare_opener` on."""
        return self.bare_opener + name

    @abstractmethod
    def progress(self) -> Progress:
        """Returns the position just after a marker."""

    @abstractmethod
    def open_call_grammar(self, writer: GrammarWriter, tools: "ToolUse") -> str:
        """Returns the grammar of a call after its marker, up to the token that ends `progress`."""

    @abstractmethod
    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Returns past calls as the model would have written them."""


def either_bytes(texts: Sequence[str]) -> bytes:
    """Returns a pattern that matches any of the texts."""
    return b"(?:%b)" % b"|".join(re.escape(text.encode()) for text in texts)
