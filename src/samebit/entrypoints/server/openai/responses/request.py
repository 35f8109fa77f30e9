"""Translates a Responses request to a chat."""

from collections.abc import Sequence
from typing import Any, get_args

from samebit.entrypoints.server.limits import check_whole_reply
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.responses.encoder import ResponseEncoder
from samebit.entrypoints.server.openai.responses.items import ItemReader
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.openai.responses.tools import Tools, tool_choice
from samebit.entrypoints.server.openai.schemas import Effort
from samebit.entrypoints.server.translation.body import TranslatedChat
from samebit.entrypoints.server.translation.fields import Json, one_of, read, type_of
from samebit.entrypoints.server.translation.translation import Translation
from samebit.errors import InvalidRequestError

_LOGPROB_REMEDY = "Lower max_output_tokens or top_logprobs."


class ResponsesTranslation(Translation[ResponsesBody, ResponseEncoder]):
    """A request to /v1/responses, and its chat."""

    route = "/v1/responses"

    def __init__(self, body: ResponsesBody, history: Sequence[Any] | None = None) -> None:
        """`history` has the items that `previous_response_id` stands for, if there is a store."""
        if history is None and body.previous_response_id:
            message = (
                "previous_response_id needs a server's store. Give the whole history as input."
            )
            raise InvalidRequestError(message, "previous_response_id")
        self._history = [*(history or ())]
        self._tools = Tools(body.tools)
        super().__init__(body)

    def _to_chat(self) -> TranslatedChat:
        body, reader = self.body, ItemReader(self.body.instructions)
        reader.read(self._history, "history")
        reader.read(body.items, "input")
        body.check_repeatable()
        if not (messages := reader.chat.messages()):
            raise InvalidRequestError("input is empty. Give a string or some items.", "input")
        return body.as_chat(
            messages=messages,
            max_completion_tokens=body.max_output_tokens,
            tools=self._tools.functions,
            tool_choice=tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=_effort(body.reasoning),
            response_format=_response_format(body.text),
            logprobs=body.wants_logprobs,
            top_logprobs=body.top_logprobs,
        )

    def _encoder(self, reply: ChatReply) -> ResponseEncoder:
        if self.body.wants_logprobs:  # even a stream ends with all of them
            most = reply.requests[0].max_tokens * (1 + self.body.top_logprobs)
            check_whole_reply(most, _LOGPROB_REMEDY)
        return ResponseEncoder(reply, self.body, self._tools.callees)


def _effort(given: Json) -> str | None:
    optional = {"effort": str, "context": str, "mode": str}
    reasoning = read(given, "reasoning", {}, optional, "summary generate_summary")
    one_of(reasoning.get("context"), "reasoning.context", "auto")
    one_of(reasoning.get("mode"), "reasoning.mode", "standard")
    one_of(effort := reasoning.get("effort"), "reasoning.effort", *get_args(Effort))
    return effort


def _response_format(text: Json) -> Json | None:
    if (given := read(text, "text", {}, {"format": dict}, "verbosity").get("format")) is None:
        return None
    where = "text.format"
    kind = one_of(type_of(given, where), f"{where}.type", "text", "json_object", "json_schema")
    if kind != "json_schema":
        return read(given, where, {"type": str})
    schema = read(given, where, {"schema": dict}, inert="type name description strict")
    return {"type": kind, "json_schema": schema}
