"""How much one request may bring, and how many may wait. docs/operations.md lists every limit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from starlette.exceptions import HTTPException

from samebit.errors import InvalidRequestError

MAX_DEPTH = 64
MAX_MESSAGES, MAX_TOOLS = 16384, 1024
MAX_SEQUENCES = 4096  # prompts times n
MAX_REPEATED_ITEMS = 2**22


def parse_json(text: str | bytes) -> Any:
    too_deep = f"The JSON is nested more than {MAX_DEPTH} deep."
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise InvalidRequestError(too_deep) from error
    except json.JSONDecodeError as error:
        message = f"The JSON is not valid: {error.msg} (character {error.pos})."
        raise InvalidRequestError(message) from error
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else "a number is too long"
        raise InvalidRequestError(f"The JSON is not valid: {cause}.") from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if type(item) in (dict, list)]):
            return value
        level = [*chain.from_iterable(x.values() if type(x) is dict else x for x in nested)]
    raise InvalidRequestError(too_deep)


def check_repeats(field: str, items: int) -> None:
    """Of what a small body can have the server hold once for each of many choices."""
    if items > MAX_REPEATED_ITEMS:
        raise InvalidRequestError(
            f"{field} comes to {items} entries over all choices, and the limit is "
            f"{MAX_REPEATED_ITEMS}. Split the request.",
            field,
        )


def check_whole_reply(logprobs: int) -> None:
    if logprobs > MAX_REPEATED_ITEMS:
        raise InvalidRequestError(
            f"The reply could hold {logprobs} logprobs, and the limit is {MAX_REPEATED_ITEMS}. "
            "Lower max_tokens or n, or stream it.",
            "logprobs",
        )


class Capacity:
    """Counts the sequences that the server has taken on. For the event loop's thread."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._taken = 0

    @contextmanager
    def take(self, sequences: int) -> Iterator[None]:
        """An idle server takes any request, or one over the limit could never run."""
        if self._taken and self._taken + sequences > self._most:
            message = f"The server is full: {self._taken} sequences are running or queued."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._taken += sequences
        try:
            yield
        finally:
            self._taken -= sequences
