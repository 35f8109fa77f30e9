"""Reads the objects inside a body. Their clients add fields often, so unknown ones are allowed."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import UnionType
from typing import Any, TypeAlias

from samebit.errors import InvalidRequestError, brief
from samebit.policy.screening import MAX_PROBLEMS, log_once
from samebit.processing.chat.messages import refusal

Json: TypeAlias = dict[str, Any]
Kinds: TypeAlias = Mapping[str, type | UnionType]

_NOUNS: Mapping[object, str] = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    str | list: "a string or a list",
}


def read(
    value: object, where: str, required: Kinds, optional: Kinds | None = None, inert: str = ""
) -> Json:
    """Returns an object's fields that are not null, after checking their types.

    `inert` names the fields that cannot change an answer. Any others are logged as unknown.
    """
    if not isinstance(value, dict):
        raise refusal(where, "an object", value)
    kinds = {**required, **(optional or {})}
    given = {name: field for name in kinds if (field := value.get(name)) is not None}
    for name, kind in kinds.items():
        if (name in given or name in required) and not isinstance(given.get(name), kind):
            raise refusal(f"{where}.{name}", _NOUNS[kind], given.get(name))
    if len(value) > len(given):
        known = {*kinds, *inert.split()}
        pass_over(name for name in value if name not in known and value[name] is not None)
    return given


def pass_over(unknown: Iterable[str]) -> None:
    for name in islice(unknown, MAX_PROBLEMS):
        log_once(f"The field {brief(name)} is unknown, and is passed over.")


def pass_over_hosted(tool: Json, where: str, remedy: str) -> None:
    """A tool with a schema is the caller's own, whatever its type says, and so is refused."""
    if any(tool.get(key) is not None for key in ("input_schema", "parameters", "function")):
        raise unsupported(where, tool["type"], remedy)
    log_once(f"Hosted tools are not run, so the model is not shown {brief(tool['type'])}.")


def type_of(value: object, where: str, default: str | None = None) -> str:
    """Returns the `type` of an object."""
    if not isinstance(value, dict):
        raise refusal(where, "an object", value)
    if not isinstance(kind := value.get("type") or default, str):
        raise refusal(f"{where}.type", "a string", kind)
    return kind


def one_of(value: str | None, where: str, *allowed: str) -> str:
    """Returns `value` if it is allowed. The first of `allowed` is its default."""
    if value is not None and value not in allowed:
        raise refusal(where, " or ".join(allowed), value)
    return value or allowed[0]


def each(values: list[Any], where: str) -> Iterator[tuple[Any, str]]:
    """Yields each item of a list with its path."""
    return ((value, f"{where}[{index}]") for index, value in enumerate(values))


def unsupported(where: str, kind: str, remedy: str) -> InvalidRequestError:
    message = f"{where} has the type {brief(kind)}, which is not supported here. {remedy}"
    return InvalidRequestError(message, where)
