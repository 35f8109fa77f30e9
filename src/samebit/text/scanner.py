"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields for as long as the text so far leaves its result open. A
parser made of them therefore cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Waiting: TypeAlias = Generator[None, None, _Result]
Emit: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Takes all that a pattern of the form `[...]*` matches."""
        start = self.at
        while (yield from self.peek()):
            match = characters.match(self.text, self.at)
            assert match
            self.at = match.end()
            if self.at < len(self.text):
                break
        return self.since(start)

    def skip_space(self) -> Waiting[None]:
        yield from self.run(_SPACE)

    def take(self, *literals: str) -> Waiting[bool]:
        """Takes them in turn, each after any white space. Unless all are there, it takes none."""
        start = self.at
        for literal in literals:
            yield from self.skip_space()
            while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
                if self.ended or not literal.startswith(ahead):
                    self.at = start
                    return False
                yield
            self.at += len(literal)
        return True

    def through(self, marker: str, emit: Emit) -> Waiting[int | None]:
        """Emits the text before a marker, but for the white space next to it, and takes both.

        Returns where that white space begins, or None if the text ended first.
        """
        while True:
            start = self.at
            if (yield from self.take(marker)):
                return start
            yield from self.skip_space()
            if self.at == len(self.text):
                emit(self.since(start))
                return None
            end = self.text.find(marker[0], self.at + 1)
            self.at += len(self.text[self.at : end if end >= 0 else None].rstrip())
            emit(self.since(start))

    def rest(self, emit: Emit) -> Waiting[None]:
        while (yield from self.peek()):
            start, self.at = self.at, len(self.text)
            emit(self.since(start))

    def brackets(self, emit: Emit, depth: int = 0) -> Waiting[bool]:
        """Emits JSON up to the bracket that closes it. False if the text ended first."""
        in_string = escaped = False
        while (yield from self.peek()):
            start = self.at
            for index in range(start, len(self.text)):
                char, self.at = self.text[index], index + 1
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
