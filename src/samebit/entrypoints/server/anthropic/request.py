"""Translates a Messages request to a chat."""

from bisect import bisect_right
from typing import get_args

from samebit.entrypoints.server.anthropic.blocks import BlockReader
from samebit.entrypoints.server.anthropic.encoder import MessageEncoder
from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.anthropic.tools import Tools, tool_choice
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.schemas import Effort
from samebit.entrypoints.server.translation.body import TranslatedChat
from samebit.entrypoints.server.translation.fields import Json, each, one_of, read, type_of
from samebit.entrypoints.server.translation.translation import Translation
from samebit.errors import InvalidRequestError
from samebit.policy.screening import log_once

_BUDGET_EFFORTS, _BUDGET_STEPS = ("low", "medium", "high"), (4096, 16384)
_KEEPS_THINKING = ("all", {"type": "all"})


class MessagesTranslation(Translation[MessagesBody, MessageEncoder]):
    """A request to /v1/messages, and its chat."""

    route = "/v1/messages"

    def _to_chat(self) -> TranslatedChat:
        body, tools = self.body, Tools(self.body.tools)
        _refuse_context_edits(body.context_management)
        messages = BlockReader(tools).read(body.system, body.messages)
        output = read(body.output_config, "output_config", {}, {"effort": str, "format": dict})
        if body.output_config.get("task_budget"):
            message = "output_config.task_budget is not supported. Limit a turn with max_tokens."
            raise InvalidRequestError(message, "output_config")
        if messages[-1:] == [{"role": "assistant", "content": [""]}]:
            messages.pop()
        return body.as_chat(
            messages=messages,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            max_tokens=body.max_tokens,
            stop=body.stop_sequences or None,
            tools=tools.listed,
            offered_tools=[*tools.offered.values()],
            reasoning_effort=_effort(body.thinking, output.get("effort")),
            response_format=_response_format(output.get("format")),
            **tool_choice(body.tool_choice),
        )

    def _encoder(self, reply: ChatReply) -> MessageEncoder:
        return MessageEncoder(reply, self.body)

    def _reworded(self, error: InvalidRequestError) -> InvalidRequestError:
        if not error.overflow:
            return super()._reworded(error)
        # Claude Code shortens its history when it sees these words.
        message = "prompt is too long: {} tokens > {} maximum.".format(*error.overflow)
        return type(error)(f"{message} {error}", "messages")


def _effort(given: Json | None, effort: str | None) -> str | None:
    """Returns the chat's `reasoning_effort`. With none, the model's own default holds."""
    one_of(effort, "output_config.effort", *get_args(Effort))
    if given is None:
        return effort
    thinking = read(given, "thinking", {"type": str}, {"budget_tokens": int, "display": str})
    one_of(thinking.get("display"), "thinking.display", "summarized", "omitted")
    if one_of(thinking["type"], "thinking.type", "adaptive", "enabled", "disabled") == "disabled":
        return "none"
    if (budget := thinking.get("budget_tokens")) is None:
        return effort or "medium"
    log_once(
        "thinking.budget_tokens chooses a level of effort. Only max_tokens cuts reasoning off."
    )
    return effort or _BUDGET_EFFORTS[bisect_right(_BUDGET_STEPS, budget)]


def _response_format(given: Json | None) -> Json | None:
    if given is None:
        return None
    output_format = read(given, "output_config.format", {"type": str, "schema": dict})
    one_of(output_format["type"], "output_config.format.type", "json_schema")
    return {"type": "json_schema", "json_schema": {"schema": output_format["schema"]}}


def _refuse_context_edits(given: Json) -> None:
    """Accepts only the edit that changes nothing, which Claude Code always sends."""
    edits = read(given, "context_management", {}, {"edits": list}).get("edits", [])
    for edit, where in each(edits, "context_management.edits"):
        is_about_thinking = type_of(edit, where).startswith("clear_thinking")
        if not (is_about_thinking and edit.get("keep") in _KEEPS_THINKING):
            message = f"{where} is not supported. Send the history as the model should see it."
            raise InvalidRequestError(message, where)
