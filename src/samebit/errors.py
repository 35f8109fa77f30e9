"""samebit's exception types, and helpers that quote a user's values in error messages."""

import difflib
from collections.abc import Iterable, Iterator

_MAX_PRINTED_BITS = 2**10  # Python refuses to print an integer that is much longer


class SamebitError(Exception):
    """The base of every error whose message is meant for the user."""


class ConfigError(SamebitError, ValueError):
    """The engine cannot start with these settings on this machine."""


class ModelError(SamebitError, ValueError):
    """The model cannot be found or read, or it holds something that samebit does not implement."""


class InvalidRequestError(SamebitError, ValueError):
    """A request was refused before any work was done. `param` names the field at fault."""

    # Set if the prompt is too long: its tokens, or as many as were counted, and the most that fit.
    overflow: tuple[int, int] | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """A request needs more tokens than the model's context holds."""


class PoolTooSmallError(InvalidRequestError):
    """A request fits the model's context, but not this engine's KV pool."""


class GenerationError(SamebitError, RuntimeError):
    """One request failed while it ran. The engine and the other requests continue."""


class RemoteError(SamebitError, RuntimeError):
    """A server that a command talks to is unreachable, or its reply is an error or malformed."""


class RecordingError(SamebitError, RuntimeError):
    """An answer could not be written to the records, so it is withheld or left unfinished."""


class EngineDeadError(SamebitError, RuntimeError):
    """The engine was closed, or its loop stopped on an error."""


def brief(value: object, limit: int = 80) -> str:
    """Returns the `repr` of a user's value, cut to `limit` characters for an error message."""
    text = ""
    for piece in _repr_pieces(value, limit):
        if len(text := text + piece) > limit:
            return f"{text[: limit - 3]}..."
    return text


def _repr_pieces(value: object, limit: int) -> Iterator[str]:
    """Yields `repr(value)` in pieces, so that a huge value is never formatted in full."""
    if type(value) is dict:
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{brief(key, limit + 3)}: "
            yield from _repr_pieces(item, limit)
        yield "}"
    elif type(value) is list or (type(value) is tuple and len(value) > 1):
        yield "[" if type(value) is list else "("
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _repr_pieces(item, limit)
        yield "]" if type(value) is list else ")"
    elif isinstance(value, str | bytes) and len(value) > limit:
        yield repr(value[:limit])
    elif isinstance(value, int) and value.bit_length() > _MAX_PRINTED_BITS:
        yield f"an integer of {value.bit_length()} bits"
    else:
        yield repr(value)


def did_you_mean(name: str, known: Iterable[str], similarity: float = 0.75) -> str:
    """Suggests the nearest known name in a sentence with a leading space, or returns ''."""
    matches = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=similarity)
    return f" Did you mean {matches[0]!r}?" if matches else ""
