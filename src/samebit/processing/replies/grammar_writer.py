"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from samebit.processing.grammars.dialects import json_grammar
from samebit.processing.replies.closed_schemas import closed
from samebit.structured_outputs import ANY_OBJECT

ANY = "(?s:.*)"


class GrammarWriter:
    """Collects the rules of one grammar. Each method but `finish` returns an expression."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        """`special_id` gives a marker's id if it is a special token."""
        self.special_id = special_id
        self._rules: list[str] = []
        self._embedded: list[dict[str, Any]] = []
        self._terminals: dict[str, str] = {}

    def finish(self, start: str, *more: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules, *more])}
        return json.dumps({"grammars": [main, *self._embedded]})

    def embed(self, grammar: dict[str, Any]) -> str:
        name = f"part{len(self._embedded)}"
        self._embedded.append(grammar | {"name": name})
        return f"@{name}"

    def arguments(self, schema: str | None) -> str:
        """Matches the JSON arguments that a function's schema allows, or any without one."""
        return self.embed(json_grammar(ANY_OBJECT if schema is None else closed(schema)))

    def marker(self, text: str) -> str:
        if not text:
            return ""
        return json.dumps(text) if (token := self.special_id(text)) is None else f"<[{token}]>"

    def any_marker(self, texts: Iterable[str]) -> str:
        return either(map(self.marker, texts))

    def text_through(self, *markers: str) -> str:
        """Matches any text up to and including the first of the markers."""
        plain = [marker for marker in markers if self.special_id(marker) is None]
        special = [marker for marker in markers if marker not in plain]
        text = self.text_without(*markers) if special else f"/{ANY}/"
        ways = [f"{text} {self.any_marker(special)}"] if special else []
        if plain:
            ways.append(self.rule("through", f"{text} {self.any_marker(plain)}", "[lazy]"))
        return either(ways)

    def text_without(self, *markers: str) -> str:
        """Returns a terminal."""
        return self.terminal(f"/{ANY}/ & ~/{ANY}{pattern_of(*markers)}{ANY}/")

    def terminal(self, body: str) -> str:
        """Makes one lexeme of `body`. The lexer is greedy, so text and its end must share one."""
        if body not in self._terminals:
            self._terminals[body] = self.rule("TEXT", body)
        return self._terminals[body]

    def rule(self, stem: str, body: str | Callable[[str], str], options: str = "") -> str:
        """A `body` that is a function is given the rule's name, to which it may refer."""
        place = len(self._rules)
        self._rules.append(name := f"{stem}{place}")
        self._rules[place] += f"{options}: {body if isinstance(body, str) else body(name)}"
        return name


def either(expressions: Iterable[str]) -> str:
    first, *others = expressions
    return f"({' | '.join([first, *others])})" if others else first


def pattern_of(*texts: str) -> str:
    """Returns a regular expression for any of the texts, to stand between Lark's slashes."""
    patterns = [re.escape(text).replace("/", r"\/").replace("\\\n", r"\n") for text in texts]
    return f"(?:{'|'.join(patterns)})" if patterns[1:] else patterns[0]
