"""The argparse parser of each subcommand, which also reads vLLM's other spellings of a flag."""

import argparse
import json
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from samebit.engine.flags import json_or_text
from samebit.errors import SamebitError, brief, did_you_mean
from samebit.policy.screening import MAX_PROBLEMS

_TRUTH = {"true": True, "false": False}
_MAX_DOTS = 16


class UsageError(SamebitError):
    """The command line cannot be parsed. The exit status is 2."""


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `UsageError`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("allow_abbrev", False)
        super().__init__(*args, **options)

    def format_help(self) -> str:
        from rich_argparse import RichHelpFormatter  # slow, and only the help needs it

        class Formatter(RichHelpFormatter):
            help_markup = text_markup = False  # help texts have literal brackets, as in [ngram]

        if self.formatter_class is argparse.HelpFormatter:
            self.formatter_class = Formatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@dataclass
class _Line:
    """A command line, sorted out."""

    values: list[tuple[str, str | None]] = field(default_factory=list)  # a flag, and one value
    switches: dict[str, bool] = field(default_factory=dict)  # by flag, without any no-
    keys: dict[str, dict[str, Any]] = field(default_factory=dict)  # from --flag.key value
    positionals: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # a sentence for each such flag


class CommandParser(Parser):
    """The parser of one subcommand.

    Beyond what argparse does, a flag may have underscores or lack its last words, a switch may be
    negated or given true or false, `--flag.key value` sets one key of a JSON object, a value may
    start with a dash (as an API key can), and positional arguments may stand anywhere.

    `--config` supplies the flags that the command line omits. The namespace lists their names in
    `from_config`, and has a sentence for each unknown flag in `unknown`.
    """

    @property
    def flags(self) -> Mapping[str, argparse.Action]:
        """Maps each spelling of a flag to its action."""
        return self._option_string_actions

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        line = self._split(sys.argv[1:] if args is None else args)
        namespace = namespace or argparse.Namespace()
        namespace.from_config, namespace.unknown = set(), line.unknown
        if (path := dict(line.values).get("--config")) is not None:
            self._add_config(Path(path), line, namespace)
        for flag, text in line.values:
            if text == "--":  # argparse would drop it, and store an empty list
                self.error(f"{flag} needs a value.")
        words = [flag if text is None else f"{flag}={text}" for flag, text in line.values]
        words += [flag for flag, is_on in line.switches.items() if is_on]
        words += ["--", *line.positionals] if line.positionals else []
        try:
            namespace, rest = super().parse_known_args(words, namespace)
        except UsageError as error:
            raise UsageError(" ".join([*line.unknown, str(error)])) from None
        for flag in (flag for flag, is_on in line.switches.items() if not is_on):
            setattr(namespace, self.flags[flag].dest, False)
        return namespace, rest

    def _add_config(self, path: Path, line: _Line, namespace: argparse.Namespace) -> None:
        from samebit.cli.config_file import read_config  # YAML is slow to import

        overridden = {self.flags[flag].dest for flag in (*dict(line.values), *line.switches)}
        for name, (flag, value) in read_config(path, self.flags).items():
            if name in overridden:
                continue
            namespace.from_config.add(name)
            if isinstance(value, str):  # argparse converts and checks it
                line.values.append((flag, value))
            else:
                setattr(namespace, name, value)

    def _split(self, args: Iterable[str]) -> _Line:
        line, words = _Line(), deque(args)
        while words:
            if (word := words.popleft()) == "--":
                line.positionals += words
                break
            if _is_flag(word):
                self._take_flag(word, words, line)
            else:
                line.positionals.append(word)
        for flag, keys in line.keys.items():
            whole = json_or_text(dict(line.values).get(flag) or "{}")
            line.values.append(
                (flag, json.dumps(whole | keys if isinstance(whole, dict) else keys))
            )
        return line

    def _take_flag(self, word: str, words: deque[str], line: _Line) -> None:
        """Adds a flag to `line`, with the values that it takes from the front of `words`."""
        name, equals, attached = word.partition("=")
        name, _, path = name.partition(".")
        value = attached if equals else None
        if (flag := self._flag_named(name)) is None and word[:2] in self.flags:
            flag, path, value = word[:2], "", word[2:]  # as in -qHi
        if flag is None:
            if len(line.unknown) < MAX_PROBLEMS:
                hint = did_you_mean(name.replace("_", "-"), self.flags)
                line.unknown.append(f"There is no flag {brief(name)}.{hint}")
            _take_values(words)
        elif (arity := self.flags[flag].nargs) == 0:
            if flag == "--help":  # vLLM's takes a topic
                value = None
            elif value is None and words and words[0].lower() in _TRUTH:
                value = words.popleft()
            if path or (is_on := _TRUTH.get("true" if value is None else value.lower())) is None:
                self.error(f"{flag} takes no value but true or false.")
            line.switches[flag] = is_on != name.replace("_", "-").startswith("--no-")
        else:
            if value is None and words and not (arity == "?" and _is_flag(words[0])):
                self._refuse_flag_as_value(flag, value := words.popleft())
            if path and value is not None:
                self._set_key(line.keys.setdefault(flag, {}), path.split("."), value)
            else:
                more = _take_values(words) if arity == "+" else []
                line.values += [(flag, one) for one in (value, *more)]

    def _flag_named(self, name: str) -> str | None:
        """Returns the flag that `name` spells or shortens. For --no-x, that is the switch --x."""
        name = re.sub("-util$", "-utilization", name.replace("_", "-"))
        positive = self.flags.get(f"--{name.removeprefix('--no-')}")
        if name.startswith("--no-") and positive and positive.nargs == 0:
            return positive.option_strings[0]
        if name in self.flags:
            return name
        longer = [flag for flag in self.flags if flag.startswith(f"{name}-")]
        return self._flag_named(longer[0]) if len(longer) == 1 else None

    def _set_key(self, keys: dict[str, Any], path: list[str], text: str) -> None:
        if len(path) > _MAX_DOTS:
            self.error(f"A flag may have at most {_MAX_DOTS} dots.")
        *parents, last = (key.replace("-", "_") for key in path)
        for key in parents:
            if not isinstance(keys.get(key), dict):
                keys[key] = {}
            keys = keys[key]
        keys[last] = _TRUTH.get(text.lower(), json_or_text(text))

    def _refuse_flag_as_value(self, flag: str, value: str) -> None:
        """An unset shell variable would otherwise swallow the next flag, such as --api-key."""
        name = value.partition("=")[0].partition(".")[0]
        if name.startswith("--") and (following := self._flag_named(name)):
            self.error(
                f"{flag} needs a value, but the flag {following} follows it. Is a variable unset?"
            )


class FlexibleArgumentParser(CommandParser):
    """For scripts: it reads the same spellings, and reports errors as argparse does."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, rest = super().parse_known_args(args, namespace)
        if namespace.unknown:
            self.error(" ".join(namespace.unknown))
        del namespace.unknown, namespace.from_config
        return namespace, rest

    def error(self, message: str) -> NoReturn:
        argparse.ArgumentParser.error(self, message)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _take_values(words: deque[str]) -> list[str]:
    values = []
    while words and not _is_flag(words[0]):
        values.append(words.popleft())
    return values


def integer_in(low: int, high: int | None = None) -> Callable[[str], int]:
    """Returns an argparse `type` for the integers from `low` to `high`, inclusive."""

    def integer(text: str) -> int:
        if (value := int(text)) < low or (high is not None and value > high):
            bounds = f"at least {low}" if high is None else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {brief(value)}.")
        return value

    return integer


def folder_path(text: str) -> Path:
    """An argparse `type`. An unset variable would otherwise mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("must be a folder, and is empty.")
    return Path(os.path.expanduser(text))  # noqa: PTH111
