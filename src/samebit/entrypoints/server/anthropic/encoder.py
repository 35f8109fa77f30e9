"""Encodes a chat's reply as Anthropic's message, whole or as its stream events."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.encoding import encode
from samebit.entrypoints.server.errors import Failure
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.chat_events import Delta
from samebit.entrypoints.server.translation.conversation import pack_reasoning
from samebit.entrypoints.server.translation.encoder import Block, Encoder
from samebit.entrypoints.server.translation.fields import Json
from samebit.errors import GenerationError

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageEncoder(Encoder):
    """Runs the reply to a Messages request."""

    id_prefix = "msg_"

    def __init__(self, reply: ChatReply, body: MessagesBody) -> None:
        super().__init__(reply, returns_token_ids=body.return_token_ids)
        self._omits_thinking = (body.thinking or {}).get("display") == "omitted"

    def whole(self) -> Json:
        content = [*map(self._content, self.blocks)]
        head = {"id": self.id, "type": "message", "role": "assistant", **self.reply.origin}
        return head | {"content": content} | self._ending() | {"usage": self._usage()}

    def _opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def _block_start(self, block: Block) -> Iterator[Json]:
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._omits_thinking):
            yield _delta(block, *_DELTAS[block.kind], delta.text)

    def _block_end(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def _closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _keep_alive(self) -> Json:
        return {"type": "ping"}

    def _failure(self, failure: Failure) -> Iterator[Json]:
        yield failure.anthropic_body()

    def _content(self, block: Block) -> Json:
        if call := block.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(block)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        shown, hidden = ("", block.text) if self._omits_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)}

    def _ending(self) -> Json:
        stop_string = self.finished.stop_string if self.finished else None
        return {
            "stop_reason": self._stop_reason(),
            "stop_sequence": stop_string,
        } | self._token_ids()

    def _stop_reason(self) -> str | None:
        if not (finished := self.finished):
            return None
        if finished.stop_string is not None:
            return "stop_sequence"
        if finished.is_cut_off:
            request = self.request
            is_full = len(finished.token_ids) == request.max_tokens != request.params.max_tokens
            return "model_context_window_exceeded" if is_full else "max_tokens"
        return "tool_use" if any(block.call for block in self.blocks) else "end_turn"

    def _usage(self) -> Json:
        cached = self.finished.cached_tokens if self.finished else 0
        return {
            "input_tokens": len(self.request.prompt_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.finished.token_ids) if self.finished else 0,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def parse_input(arguments: str) -> Json | None:
    """Returns a call's arguments as an object, or None if JSON cannot hold them again.

    Of a call that was cut off, it keeps the finished values, as Anthropic's SDK does in a stream.
    """
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments or "{}", allow_partial=True), dict):
            encode(parsed)  # 1e999 is read as infinity
            return parsed
    return None


def _input(block: Block) -> Json:
    if (parsed := parse_input(block.text)) is None and not block.is_cut_off:
        raise GenerationError("The model's call has arguments that `input` cannot hold as JSON.")
    return parsed or {}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
