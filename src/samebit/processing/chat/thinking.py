"""Translates `reasoning_effort` and `enable_thinking` into what a chat template understands."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from samebit.errors import InvalidRequestError, brief
from samebit.policy.screening import log_once
from samebit.processing.replies.reasoning import THINK, THINK_END

EFFORT, NO_EFFORT = "reasoning_effort", "none"
SWITCHES = ("enable_thinking", "thinking")


def with_effort(variables: Mapping[str, Any], effort: str | None, read: Set[str]) -> dict[str, Any]:
    """Adds the variables that express `effort`, for a template that reads those in `read`."""
    if effort is None:
        return dict(variables)
    implied: dict[str, Any] = dict.fromkeys(SWITCHES, effort != NO_EFFORT) | {EFFORT: effort}
    for name, value in implied.items():
        if variables.get(name) not in (None, value):
            message = f"{EFFORT} disagrees with {name} in chat_template_kwargs."
            raise InvalidRequestError(message, EFFORT)
    if effort != NO_EFFORT and EFFORT not in read:
        log_once(f"This model's chat template has no levels of {EFFORT}: any but none is on.")
    return {**variables, **{name: value for name, value in implied.items() if name in read}}


def check_effort(variables: Mapping[str, Any], effort: str | None, levels: Sequence[str]) -> None:
    """Refuses any effort but one of the `levels`, for a model that has them."""
    if not levels:
        return
    remedy = f"This model always reasons. Set {EFFORT} to one of {', '.join(levels)}."
    if (level := effort or variables.get(EFFORT, levels[0])) not in levels:
        raise InvalidRequestError(f"{EFFORT} cannot be {brief(level)}. {remedy}", EFFORT)
    for name in (name for name in SWITCHES if variables.get(name) is False):
        raise InvalidRequestError(f"{name} cannot be false. {remedy}", "chat_template_kwargs")


def turns_thinking_off(variables: Mapping[str, Any], effort: str | None) -> bool:
    if effort is not None:
        return effort == NO_EFFORT
    return any(variables.get(name) is False for name in SWITCHES)


def closing_of_reasoning(prompt: str, parser: str | None) -> str:
    """Returns the text that skips the reasoning of a model whose template has no switch for it."""
    if prompt.rstrip().endswith(THINK):
        return f"\n{THINK_END}\n\n"
    always_reasons = parser == "deepseek_r1" and not prompt.rstrip().endswith(THINK_END)
    return f"{THINK}\n\n{THINK_END}\n\n" if always_reasons else ""
