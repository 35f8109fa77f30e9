"""Generates argparse flags from the fields of `EngineArgs` and from the policy's decisions."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import Field
from decimal import Decimal
from functools import partial
from typing import Any, get_args, get_origin

from samebit.errors import ConfigError
from samebit.policy.decisions import Decisions
from samebit.policy.flags import SPELLINGS, flag

_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")  # may be 8k or 2G
_SIZE = re.compile(r"(-?\d{1,15})|(\d{1,12}(?:\.\d{1,12})?)([kKmMgGtT])")
_COUNTS = re.compile(r"(\w+)=(\d{1,9})(?:,|$)")
_ARITIES: dict[str, dict[str, Any]] = {
    "switch": {"action": BooleanOptionalAction},
    "value": {},
    "list": {"nargs": "+", "action": "extend"},
}


def add_settings(parser: ArgumentParser, settings: Iterable[Field[Any]]) -> None:
    group = parser.add_argument_group("engine flags")
    for own in settings:
        group.add_argument(*_spellings(parser, own.name), default=own.default, **_options(own))


def add_decided_flags(parser: ArgumentParser, decisions: Decisions) -> None:
    """Adds those of vLLM's flags that the parser lacks.

    The help leaves them out, and so does the namespace unless they are given.
    """
    group = parser.add_argument_group()
    for name, decision in decisions.items():
        if flag(name) in (spellings := _spellings(parser, name)):
            options = _ARITIES[decision.arity]
            if decision.arity != "switch":
                options = options | {"type": json_or_text}
            group.add_argument(*spellings, dest=name, default=SUPPRESS, help=SUPPRESS, **options)


def json_or_text(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return None if text == "None" else json.loads(text)
    return text


def from_flag(setting: Field[Any], value: Any) -> Any:
    """Converts a flag's text if it is a JSON object, a size or vLLM's None."""
    if not isinstance(value, str):
        return value
    if value == "None" and setting.default is None:
        return None
    if setting.name in _SIZES:
        return _parse_size(value)
    if setting.name == "limit_mm_per_prompt" and (pairs := _COUNTS.findall(value)):
        return {kind: int(count) for kind, count in pairs}  # vLLM's older form, as in image=4
    try:
        return json.loads(value) if _base_type(setting.type) is dict else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag(setting.name)} is not valid JSON: {error}.") from error


def _spellings(parser: ArgumentParser, name: str) -> list[str]:
    """Returns the spellings that the parser does not use for something else."""
    spellings = filter(None, (flag(name), SPELLINGS.get(name)))
    return [spelling for spelling in spellings if spelling not in parser._option_string_actions]


def _base_type(annotation: Any) -> Any:
    """Returns `int` for `int | None`, `dict` for `dict[str, Any] | None`, and so on."""
    if get_origin(annotation) in (None, dict, list):
        return get_origin(annotation) or annotation
    return _base_type(get_args(annotation)[0])


def _options(setting: Field[Any]) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for a setting."""
    kind, help = _base_type(setting.type), setting.metadata["help"]
    if setting.default is not None and setting.default is not False and setting.name != "model":
        help += f" Default: {'on' if kind is bool else setting.default}."
    if kind is bool:
        return {"help": help, "action": BooleanOptionalAction if setting.default else "store_true"}
    if kind is list:
        return {"help": help, "metavar": "TEXT", **_ARITIES["list"]}
    if setting.name == "hf_token":
        return {"help": help, "nargs": "?", "const": True, "metavar": "TOKEN"}
    is_number = kind in (int, float) and setting.name not in _SIZES
    metavar = {int: "N", float: "X", dict: "JSON"}.get(kind, "TEXT")
    return {
        "help": help,
        "type": kind if is_number else partial(_converted, setting),
        "metavar": metavar,
    }


def _converted(setting: Field[Any], text: str) -> Any:
    """Scripts pass the namespace on as it is. Bad text is left for the engine to refuse."""
    with suppress(ConfigError):
        return from_flag(setting, text)
    return text


def _parse_size(text: str) -> object:
    """As in vLLM, 8k is 8,000, 8K is 8,192, and auto is the default."""
    if not (match := _SIZE.fullmatch(text)):
        return None if text == "auto" else text
    if match[1]:
        return int(match[1])
    base = 1024 if match[3].isupper() else 1000
    return int(Decimal(match[2]) * base ** (1 + "kmgt".index(match[3].lower())))
