"""Size limits on a single request. docs/guides/operations.md lists every limit."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from samebit.errors import InvalidRequestError

MAX_DEPTH = 64
MAX_MESSAGES, MAX_TOOLS = 16384, 1024
MAX_SEQUENCES = 4096  # prompts times n
MAX_REPEATED_ITEMS = 2**22
MAX_PROMPT_TOKENS = 2**22  # of all the prompts of one request
MAX_REPEATED_GRAMMAR_CHARACTERS = 2**25
MAX_DETOKENIZED_BYTES = 2**24


def parse_json(text: str | bytes, **hooks: Callable[[str], Any]) -> Any:
    """Parses JSON nested at most `MAX_DEPTH` deep. `hooks` are passed to `json.loads`."""
    too_deep = f"The JSON is nested more than {MAX_DEPTH} deep."
    try:
        value = json.loads(text, **hooks)  # type: ignore[arg-type]
    except RecursionError as error:
        raise InvalidRequestError(too_deep) from error
    except json.JSONDecodeError as error:
        message = f"The JSON is not valid: {error.msg} (character {error.pos})."
        raise InvalidRequestError(message) from error
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else "a number is too long"
        raise InvalidRequestError(f"The JSON is not valid: {cause}.") from error
    level: list[Iterable[Any]] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item.values() if type(item) is dict else item
            for items in level
            for item in items
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return value
    raise InvalidRequestError(too_deep)


def check_repeats(field: str, items: int) -> None:
    """Limits data that a request gives once but the server holds once for each choice."""
    if items > MAX_REPEATED_ITEMS:
        raise InvalidRequestError(
            f"{field} comes to {items} entries over all choices, and the limit is "
            f"{MAX_REPEATED_ITEMS}. Split the request.",
            field,
        )


def check_repeated_grammar(field: str, characters: int) -> None:
    """Limits a grammar's size summed over all prompts, since each prompt translates it again."""
    if characters > MAX_REPEATED_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(
            f"{field} comes to {characters} characters over all prompts, and the limit is "
            f"{MAX_REPEATED_GRAMMAR_CHARACTERS}. Split the request.",
            field,
        )


def check_whole_reply(logprobs: int, remedy: str = "Lower max_tokens or n, or stream it.") -> None:
    """Limits the logprobs in a reply that is not streamed."""
    if logprobs > MAX_REPEATED_ITEMS:
        raise InvalidRequestError(
            f"The reply could hold {logprobs} logprobs, and the limit is {MAX_REPEATED_ITEMS}. "
            f"{remedy}",
            "logprobs",
        )


def check_prompts(prompts: Sequence[str | list[int]], context: int) -> None:
    """Limits the total size of a list of prompts, without tokenizing them.

    A text counts as its UTF-8 length, which is an upper bound on its number of tokens.
    """
    sizes = (
        len(prompt[:context].encode(errors="replace") if isinstance(prompt, str) else prompt)
        for prompt in prompts
    )
    if len(prompts) > 1 and (total := sum(min(n, context) for n in sizes)) > MAX_PROMPT_TOKENS:
        raise InvalidRequestError(
            f"The prompts come to {total} token ids or bytes of text, and the limit is "
            f"{MAX_PROMPT_TOKENS}. Split the request.",
            "prompt",
        )


def check_pooled_tokens(field: str, tokens: int) -> None:
    if tokens > MAX_PROMPT_TOKENS:
        message = (
            f"The texts come to over {MAX_PROMPT_TOKENS} tokens, the limit. Split the request."
        )
        raise InvalidRequestError(message, field)


def check_detokenized(size: int) -> None:
    if size > MAX_DETOKENIZED_BYTES:
        raise InvalidRequestError(
            f"tokens comes to {size} bytes of text, and the limit is {MAX_DETOKENIZED_BYTES}. "
            "Split the request.",
            "tokens",
        )
