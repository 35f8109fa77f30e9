"""Replays a record under other parsers, which the fingerprint does not cover."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, cast

from samebit.commands.verify.records import Record
from samebit.engine.background import BackgroundEngine
from samebit.entrypoints.server.openai.api import Api, ServedModel
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.selection import AUTO, NONE, are_compatible, forced_call_format


class Parsers(NamedTuple):
    """The names of a server's reasoning and tool-call parsers, as a batch row stores them.

    None means no parser.
    """

    reasoning_parser: str | None
    tool_call_parser: str | None

    @classmethod
    def of(cls, api: Api) -> "Parsers":
        return cls(api.engine.model.reasoning_parser, api.tool_call_parser)

    def applied_to(self, api: Api) -> Api:
        """Returns a view of `api` with these parsers. It shares the engine, so do not close it."""
        engine = cast(BackgroundEngine, _EngineView(api.engine, self.reasoning_parser))
        return api.only(ServedModel(engine, api.registry, self.tool_call_parser))

    def flags_unlike(self, other: "Parsers") -> str:
        """Such as "--reasoning-parser qwen3 and --tool-call-parser none"."""
        flags = zip(("--reasoning-parser", "--tool-call-parser"), self, other, strict=True)
        return " and ".join(f"{flag} {own or NONE}" for flag, own, theirs in flags if own != theirs)


class _EngineView:
    """An engine whose requests are prepared for another reasoning parser."""

    def __init__(self, engine: BackgroundEngine, reasoning_parser: str | None) -> None:
        self._engine = engine
        self.model = replace(engine.model, reasoning_parser=reasoning_parser)
        self.input_processor = replace(engine.input_processor, model=self.model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def accepted_parsers(api: Api, record: Record) -> list[Parsers]:
    """Returns the parsers under which the record counts as authentic.

    They are this run's. But where no flag named a parser, the record may have been made without it.
    """
    ours, settings = Parsers.of(api), record.settings
    may_be_unsplit = api.engine.args.reasoning_parser == AUTO
    may_lack_calls = api.options.tool_call_parser in (None, AUTO)
    if settings:
        if may_be_unsplit and not settings.get("reasoning_parser"):
            ours = ours._replace(reasoning_parser=None)
        if may_lack_calls and not settings.get("tool_call_parser"):
            ours = ours._replace(tool_call_parser=None)
        return [_workable(ours)]
    accepted = [ours]
    if may_be_unsplit and ours.reasoning_parser and not record.has_reasoning:
        accepted.append(_workable(ours._replace(reasoning_parser=None)))
    if may_lack_calls and record.has_tools:
        accepted += [x._replace(tool_call_parser=None) for x in accepted if _forces_its_own(api, x)]
    return accepted


def _workable(parsers: Parsers) -> Parsers:
    return parsers if are_compatible(*parsers) else parsers._replace(tool_call_parser=None)


def _forces_its_own(api: Api, parsers: Parsers) -> bool:
    """Whether a forced call has another format under these parsers than without one for calls."""
    model = api.engine.model
    if not (parsers.tool_call_parser and (template := model.tool_template or model.template)):
        return False
    without = forced_call_format(template.source, parsers.reasoning_parser)
    return TOOL_FORMATS[parsers.tool_call_parser] is not without


def other_parsers(ours: Parsers, *, with_tools: bool) -> Iterator[Parsers]:
    """Yields every other pair of parsers, starting with those that change only one."""
    names = {form: name for name, form in reversed(TOOL_FORMATS.items())}  # one for each format
    distinct = [name for name in TOOL_FORMATS if name in names.values()]
    tool_parsers = (*distinct, None) if with_tools else (ours.tool_call_parser,)
    pairs = (Parsers(*pair) for pair in product((None, *REASONING_FORMATS), tool_parsers))
    for pair in sorted(pairs, key=lambda pair: pair[0] != ours[0] and pair[1] != ours[1]):
        if pair != ours and (are_compatible(*pair) or not with_tools):
            yield pair
