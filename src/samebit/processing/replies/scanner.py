"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields for as long as the text so far leaves its result open. A
parser made of them therefore cannot depend on where the pieces were cut.
"""

import io
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Waiting: TypeAlias = Generator[None, None, _Result]
Emit: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_WINDOW = 256  # characters read at a time


class Scanner:
    """A cursor over streamed text, whose methods are generators that wait for more input.

    Each method's time depends only on the text that it moves past.
    """

    def __init__(self) -> None:
        self.at = 0
        self._text = io.StringIO(newline="")
        self._length = 0
        self._ended = False

    def add(self, text: str, *, last: bool) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(text)
        self._ended = last

    def since(self, start: int) -> str:
        self._text.seek(start)
        return self._text.read(max(0, self.at - start))

    def peek(self) -> Waiting[str]:
        """Returns the next character, or "" at the end."""
        while self.at == self._length and not self._ended:
            yield
        return self._ahead(1)

    def match(self, pattern: re.Pattern[bytes], longest: int) -> Waiting[re.Match[bytes] | None]:
        """Matches without consuming. No match of `pattern` may be a prefix of a longer one."""
        while not (found := pattern.match((ahead := self._ahead(longest)).encode())):
            if self._ended or len(ahead) == longest:
                break
            yield
        return found

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Consumes and returns all that a pattern of the form `[...]*` matches."""
        start = self.at
        while (yield from self.peek()):
            match = characters.match(ahead := self._ahead(_WINDOW))
            assert match
            self.at += match.end()
            if match.end() < len(ahead):
                break
        return self.since(start)

    def skip_space(self) -> Waiting[None]:
        yield from self.run(_SPACE)

    def take(self, *literals: str) -> Waiting[bool]:
        """Consumes the literals in order, each after any white space, or else consumes nothing."""
        start = self.at
        for literal in literals:
            yield from self.skip_space()
            while (ahead := self._ahead(len(literal))) != literal:
                if self._ended or not literal.startswith(ahead):
                    self.at = start
                    return False
                yield
            self.at += len(literal)
        return True

    def is_next(self, *literals: str) -> Waiting[str | None]:
        """Returns the first of the literals that comes next. Consumes nothing, not even space."""
        for literal in literals:
            while (ahead := self._ahead(len(literal))) != literal:
                if self._ended or not literal.startswith(ahead):
                    break
                yield
            else:
                return literal
        return None

    def expect(self, *literals: str) -> Waiting[str | None]:
        """Consumes and returns the literal that follows any white space.

        If none does, it consumes nothing, unless the text ends inside one. Then it consumes all.
        """
        start = self.at
        yield from self.skip_space()
        if found := (yield from self.is_next(*literals)):
            self.at += len(found)
        elif any(literal.startswith(self._ahead(len(literal))) for literal in literals):
            self.at = self._length
        else:
            self.at = start
        return found

    def until(self, markers: Sequence[str], emit: Emit) -> Waiting[bool]:
        """Emits all the text before the first marker, and takes both. False if there is none."""
        while (yield from self.peek()):
            if found := (yield from self.is_next(*markers)):
                self.at += len(found)
                return True
            text = _before_a_start(self._ahead(_WINDOW), markers)
            self.at += len(text)
            emit(text)
        return False

    def through(self, markers: Sequence[str], emit: Emit) -> Waiting[tuple[str, int] | None]:
        """Emits the text before the first marker, but for white space next to it, and takes both.

        Returns that marker and where the white space begins, or None if the text ended first.
        """
        while True:
            start = self.at
            for marker in markers:
                if (yield from self.take(marker)):
                    return marker, start
            yield from self.skip_space()
            if not (ahead := self._ahead(_WINDOW)):
                emit(self.since(start))
                return None
            self.at += len(_before_a_start(ahead, markers).rstrip())
            emit(self.since(start))

    def rest(self, emit: Emit) -> Waiting[None]:
        while (yield from self.peek()):
            start, self.at = self.at, self._length
            emit(self.since(start))

    def brackets(self, emit: Emit, depth: int = 0) -> Waiting[bool]:
        """Emits JSON up to the bracket that closes it. False if the text ended first."""
        in_string = escaped = False
        while (yield from self.peek()):
            start = self.at
            for char in self._ahead(_WINDOW):
                self.at += 1
                if in_string:
                    in_string, escaped = escaped or char != '"', not escaped and char == "\\"
                    continue
                in_string = char == '"'
                depth += (char in "{[") - (char in "}]")
                if depth == 0:
                    emit(self.since(start))
                    return True
            emit(self.since(start))
        return False

    def _ahead(self, count: int) -> str:
        self._text.seek(self.at)
        return self._text.read(count)


def _before_a_start(text: str, markers: Sequence[str]) -> str:
    """Cuts `text` at the next place after its first character where a marker could begin."""
    ends = (text.find(marker[0], 1) for marker in markers)
    return text[: min((end for end in ends if end > 0), default=None)]


class Paragraphs:
    """An `Emit` that puts a line break between the texts of several parts of a reply."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._has_text = self._is_new = False

    def begin(self) -> None:
        self._is_new = True

    def __call__(self, text: str) -> None:
        if text:
            self._emit("\n" + text if self._is_new and self._has_text else text)
            self._has_text, self._is_new = True, False


def discard(text: str) -> None:
    """An `Emit` that drops its text."""
