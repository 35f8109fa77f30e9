"""Writes reference/vllm-options.md from the decisions in samebit.policy. `make docs` runs it."""

from collections.abc import Callable, Mapping
from itertools import groupby
from json import dumps
from pathlib import Path

from samebit import import_paths
from samebit.policy import absent, configs, environment, flags, requests
from samebit.policy.decisions import Decision, Decisions, OnlyKeys

PAGE = Path(__file__).parent / "reference" / "vllm-options.md"
_INTRODUCTION = f"""# vLLM's other options

<!-- `make docs` writes this page from src/samebit/policy/. -->

These are the options of vLLM {flags.VLLM_VERSION} and of OpenAI's API that samebit does not
implement. [Coming from vLLM](../guides/vllm.md#the-policy) has the rules behind them. An accepted
option is named once in the log. A refused one is accepted with a value in brackets, and a refused
switch when it is off.
"""


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _values(decision: Decision) -> str:
    shown = [
        f"only the keys {' and '.join(value.names)}"
        if isinstance(value, OnlyKeys)
        else dumps(value)
        for value in decision.accepted or ()
        if value is not False
    ]
    return f" ({', '.join(shown)})" if shown else ""


def _decisions(title: str, decisions: Decisions, spell: Callable[[str], str] = str) -> str:
    def key(item: tuple[str, Decision]) -> tuple[bool, str]:
        return item[1].accepted is None, item[1].note

    lines = [f"## {title}", "", "| Options | Decision | Note |", "|---|---|---|"]
    for (is_accepted, note), group in groupby(sorted(decisions.items(), key=key), key):
        options = ", ".join(f"`{spell(name)}`{_values(decision)}" for name, decision in group)
        lines.append(f"| {options} | {'Accepted' if is_accepted else 'Refused'} | {note} |")
    return "\n".join(lines) + "\n"


def _absent(title: str, remedies: Mapping[str, str]) -> str:
    lines = [f"## {title}", "", "| Absent | Instead |", "|---|---|"]
    for remedy, group in groupby(remedies, remedies.__getitem__):
        lines.append(f"| {_names([*group])} | {remedy} |")
    return "\n".join(lines) + "\n"


def render() -> str:
    fields = {**requests.COMPLETION, **requests.CHAT, **requests.STREAM_OPTIONS}
    python = {**requests.METHODS, **requests.PROMPT, **requests.LORA_REQUEST}
    python |= requests.TOKENIZATION
    sections = [
        _INTRODUCTION,
        _decisions("Engine flags, and keywords of `LLM`", flags.ENGINE, flags.flag),
        _decisions("The same, from older versions of vLLM", flags.RETIRED, flags.flag),
        _decisions("Flags of `serve`", {**flags.API, **flags.SERVE}, flags.flag),
        _decisions(
            "Flags of `run-batch` and `chat`", {**flags.RUN_BATCH, **flags.CHAT}, flags.flag
        ),
        _decisions("Keys of `--speculative-config`", flags.SPECULATIVE_CONFIG),
        _decisions("Environment variables", environment.ENVIRONMENT),
        _decisions("Request fields", fields),
        _decisions("Other fields of `/v1/responses`", requests.RESPONSES),
        _decisions("Other fields of `/v1/messages`", requests.MESSAGES),
        _decisions("Keys of a message", requests.MESSAGE),
        _decisions("Keys of `structured_outputs`", requests.STRUCTURED_OUTPUTS),
        _decisions("Arguments of `SamplingParams`", requests.SAMPLING_PARAMS),
        _decisions("Arguments of methods, prompts and `LoRARequest`", python),
        _decisions("Keys of `config.json`", configs.CONFIG),
        _decisions("Keys of `--override-generation-config`", configs.GENERATION),
        _absent("Modules", absent.MODULES),
        _absent("Routes", absent.ROUTES),
        _absent(
            "Methods, classes and commands", {**absent.METHODS, **absent.CLASSES, **absent.COMMANDS}
        ),
        f"## Import paths\n\nBelow `samebit`: {_names([*import_paths.SOURCES])}.\n",
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
