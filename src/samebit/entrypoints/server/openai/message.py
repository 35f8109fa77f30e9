"""Resolves a chat's `tool_choice`, and builds the assistant message of its response."""

from collections.abc import Mapping, Sequence
from typing import Any

from samebit.engine.inputs.processor import Request
from samebit.engine.model_info import ModelInfo
from samebit.engine.outputs.request_output import CompletionOutput
from samebit.entrypoints.server.openai.reply import Json
from samebit.entrypoints.server.openai.schemas import AllowedToolsChoice, ChatBody, NamedToolChoice
from samebit.errors import InvalidRequestError, brief
from samebit.processing.replies.formats import TOOL_FORMATS
from samebit.processing.replies.parser import CallPiece, MessagePiece, ReplyParser
from samebit.processing.replies.selection import forced_call_format
from samebit.processing.replies.tools import Function, ToolUse, functions_of


def tool_use(
    body: ChatBody, tools: Sequence[Mapping[str, Any]], model: ModelInfo, parser: str | None
) -> ToolUse | None:
    """Returns the calls that the reply may or must make, or None if it makes none."""
    choice, functions = body.tool_choice, functions_of(tools)
    if isinstance(choice, AllowedToolsChoice):
        allowed = choice.allowed_tools
        functions = _named(functions, [tool.function.name for tool in allowed.tools])
        choice = allowed.mode if functions or allowed.mode == "required" else "none"
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto" and not parser:
        raise InvalidRequestError(
            'With tools, tool_choice "auto" needs a tool-call parser, and this server has none. '
            f"Start it with --tool-call-parser, which takes {', '.join(TOOL_FORMATS)}.",
            "tool_choice",
        )
    if not functions:
        message = "tool_choice asks for a call, and tools is empty or none is allowed."
        raise InvalidRequestError(message, "tool_choice")
    if body.continue_final_message and choice != "auto":
        message = "tool_choice cannot force a call with continue_final_message."
        raise InvalidRequestError(message, "tool_choice")
    parallel = body.parallel_tool_calls
    if isinstance(choice, NamedToolChoice):
        functions, parallel = _named(functions, [choice.function.name]), False
    if parser:
        form = TOOL_FORMATS[parser]
    else:
        source = model.chat_template(with_tools=True).source
        form = forced_call_format(source, model.reasoning_parser)
    for name in (f.name for f in functions if not form.name_syntax.fullmatch(f.name)):
        raise InvalidRequestError(
            f"This model's calls cannot hold the tool name {brief(name)}. Use one without spaces, "
            "braces and angle brackets.",
            "tools",
        )
    return ToolUse(form, functions, forced=choice != "auto", parallel=parallel)


def _named(functions: Sequence[Function], names: Sequence[str]) -> list[Function]:
    if unknown := {*names} - {function.name for function in functions}:
        message = f"tool_choice names {brief(min(unknown))}, which is not among the tools."
        raise InvalidRequestError(message, "tool_choice")
    return [function for function in functions if function.name in names]


class MessageBuilder:
    """Builds one choice's assistant message as deltas. A whole response is a single delta."""

    def __init__(
        self, request: Request, body: ChatBody, tools: ToolUse | None, *, streamed: bool
    ) -> None:
        self._request = request
        self._tools = tools
        self._streamed = streamed
        self._shows_reasoning = body.include_reasoning
        self._is_named = isinstance(body.tool_choice, NamedToolChoice)
        self._parser: ReplyParser | None = None

    def piece(self, choice: CompletionOutput) -> Json:
        piece: Json = {} if self._parser else {"role": "assistant"}
        new = self.parse(choice.text, choice.token_ids, last=choice.finished())
        piece["content"] = new.content or (None if new.calls or new.reasoning else "")
        if new.reasoning and self._shows_reasoning:
            piece |= {"reasoning": new.reasoning, "reasoning_content": new.reasoning}
        if calls := [self._call(choice.index, *call) for call in new.calls.items()]:
            piece["tool_calls"] = calls
        return piece

    def parse(self, text: str, token_ids: Sequence[int], *, last: bool) -> MessagePiece:
        """Parses more of the reply. In the first call, `token_ids` begins with its first token."""
        self._parser = self._parser or ReplyParser(self._request.constraints.layout_of(token_ids))
        return self._parser.push(text, last=last)

    def call_id(self, choice: int, index: int) -> str:
        assert self._tools
        request = self._request
        return self._tools.format.call_id(request.seed, request.prompt_ids, choice, index)

    def finish_reason(self, choice: CompletionOutput) -> str | None:
        """Returns the choice's `finish_reason`, which is "length" if a call was cut off."""
        parser, tools = self._parser, self._tools
        has_stopped = choice.finish_reason == "stop" or choice.stop_reason is not None
        if not (has_stopped and parser and tools):
            return choice.finish_reason
        if parser.cut_off or (tools.forced and not parser.calls):
            return "length"
        if not parser.calls:
            return choice.finish_reason
        return "stop" if self._is_named else "tool_calls"

    def _call(self, choice: int, index: int, piece: CallPiece) -> Json:
        call: Json = {"index": index} if self._streamed else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        return call | {
            "id": self.call_id(choice, index),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }
