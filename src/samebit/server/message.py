"""The assistant's message in a chat reply: which tools it may call, and its JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from samebit.engine.admission import Request
from samebit.engine.outputs import CompletionOutput
from samebit.engine.served import ServedModel
from samebit.errors import InvalidRequestError, brief
from samebit.server.options import ApiOptions
from samebit.server.reply import Json
from samebit.server.schemas import ChatBody, NamedToolChoice
from samebit.text.reply_parser import CallPiece, ReplyParser
from samebit.text.tools import TOOL_FORMATS, ToolUse, format_shown_in, functions_of


def tool_use(
    body: ChatBody, tools: Sequence[Mapping[str, Any]], model: ServedModel, options: ApiOptions
) -> ToolUse | None:
    choice, functions = body.tool_choice, functions_of(tools)
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto" and not options.enable_auto_tool_choice:
        raise InvalidRequestError(
            'With tools, tool_choice "auto" needs a server with --enable-auto-tool-choice and '
            "--tool-call-parser.",
            "tool_choice",
        )
    if not tools:
        raise InvalidRequestError("tool_choice asks for a call, and tools is empty.", "tool_choice")
    if body.continue_final_message and choice != "auto":
        message = "tool_choice cannot force a call with continue_final_message."
        raise InvalidRequestError(message, "tool_choice")
    parallel = body.parallel_tool_calls
    if isinstance(choice, NamedToolChoice):
        name, parallel = choice.function.name, False
        if not (functions := [function for function in functions if function.name == name]):
            message = f"tool_choice names {brief(name)}, which is not among the tools."
            raise InvalidRequestError(message, "tool_choice")
    if options.tool_call_parser:
        form = TOOL_FORMATS[options.tool_call_parser]
    else:
        form = format_shown_in(model.chat_template(with_tools=True).source)
    return ToolUse(form, functions, forced=choice != "auto", parallel=parallel)


class Message:
    """Follows one choice. A whole reply is a single piece."""

    def __init__(self, request: Request, body: ChatBody, tools: ToolUse | None) -> None:
        self._request = request
        self._tools = tools
        self._streamed = body.stream
        self._is_named = isinstance(body.tool_choice, NamedToolChoice)
        self._parser = ReplyParser(request.form.thinking, tools)
        self._begun = False

    def piece(self, choice: CompletionOutput) -> Json:
        new = self._parser.push(choice.text, last=choice.finished())
        piece: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        piece["content"] = new.content or (None if new.calls or new.reasoning else "")
        if new.reasoning:
            piece |= {"reasoning": new.reasoning, "reasoning_content": new.reasoning}
        most = self._parser.calls if self._tools and self._tools.parallel else 1
        if calls := [self._call(choice.index, i, new.calls[i]) for i in new.calls if i < most]:
            piece["tool_calls"] = calls
        return piece

    def finish_reason(self, choice: CompletionOutput) -> str | None:
        """A call that was cut off, by whatever cause, must not look complete."""
        parser, tools = self._parser, self._tools
        if choice.finish_reason != "stop" or not tools:
            return choice.finish_reason
        is_cut_off = parser.cut_off is not None and (tools.parallel or parser.cut_off == 0)
        if is_cut_off or (tools.forced and not parser.calls):
            return "length"
        return "tool_calls" if parser.calls and not self._is_named else "stop"

    def _call(self, choice: int, index: int, piece: CallPiece) -> Json:
        call: Json = {"index": index} if self._streamed else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        assert self._tools
        request = self._request
        return call | {
            "id": self._tools.format.call_id(request.seed, request.prompt_ids, choice, index),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }
