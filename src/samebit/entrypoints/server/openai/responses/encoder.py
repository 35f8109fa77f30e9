"""Encodes a chat's reply as OpenAI's response object, whole or as its stream events."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from samebit.entrypoints.server.encoding import LazyList, lazy_map
from samebit.entrypoints.server.errors import Failure
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.chat_events import Delta, Token
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.openai.responses.tools import Callee, custom_input
from samebit.entrypoints.server.translation.conversation import pack_reasoning
from samebit.entrypoints.server.translation.encoder import Block, Encoder
from samebit.entrypoints.server.translation.fields import Json

# For each type of item: the prefix of its id, the name of its events, and the key of their text.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "top_logprobs", "store", "metadata"),
)


class ResponseEncoder(Encoder):
    """Runs the reply to a Responses request."""

    id_prefix = "resp_"

    def __init__(
        self, reply: ChatReply, body: ResponsesBody, callees: Mapping[str, Callee]
    ) -> None:
        super().__init__(reply, returns_token_ids=body.return_token_ids)
        self._callees = callees
        self._has_logprobs = body.wants_logprobs
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._numbers = count()
        params = self.request.params
        sampling = {"temperature": params.temperature, "top_p": params.top_p}
        self.head = _head(self.id, body) | reply.origin | sampling  # the response before it runs

    def whole(self) -> Json:
        finished = self.finished
        assert finished
        prompt_tokens, output_tokens = len(self.request.prompt_ids), len(finished.token_ids)
        cache = {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0}
        return self.head | {
            "status": "incomplete" if finished.is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if finished.is_cut_off else None,
            "output": [*map(self._item, self.blocks)],
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": cache,
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt_tokens + output_tokens,
            },
            **self._token_ids(),
        }

    def as_input(self) -> list[Json]:
        """Returns the output as items of a later request, without what no prompt shows."""
        return [self._item(block, is_bare=True) for block in self.blocks]

    def _opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.head)
        yield self._keep_alive()

    def _block_start(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_bare=True) | {"status": "in_progress"}
        empty = item if block.call else item | {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty)
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=item["content"][0])

    def _block_delta(self, block: Block, delta: Delta) -> Iterator[Json]:
        if (kind := self._type(block)) != "custom_tool_call":  # whose text is still inside JSON
            scores = {"logprobs": self._logprobs(delta.tokens)} if kind == "message" else {}
            name = _ITEMS[kind][1]
            yield self._event(f"{name}.delta", **self._place(block), delta=delta.text, **scores)

    def _block_end(self, block: Block) -> Iterator[Json]:
        item, place = self._item(block), self._place(block)
        _, name, key = _ITEMS[kind := item["type"]]
        done = {key: item[key] if block.call else block.text}
        if kind == "custom_tool_call":
            yield self._event(f"{name}.delta", **place, delta=item[key])
        elif kind == "function_call":
            done["name"] = item["name"]
        elif kind == "message":
            done["logprobs"] = self._logprobs(block.tokens)
        yield self._event(f"{name}.done", **place, **done)
        if not block.call:
            yield self._event("content_part.done", **place, part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _closing(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def _keep_alive(self) -> Json:
        return self._event("in_progress", response=self.head)

    def _failure(self, failure: Failure) -> Iterator[Json]:
        return _failure_events(self.head, failure, self._numbers)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _type(self, block: Block) -> str:
        if not block.call:
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._callee(block).is_custom else "function_call"

    def _callee(self, block: Block) -> Callee:
        assert block.call
        return self._callees.get(block.call.name, Callee(block.call.name))

    def _item_id(self, block: Block) -> str:
        return (
            f"{_ITEMS[self._type(block)][0]}_{self.id.removeprefix(self.id_prefix)}_{block.index}"
        )

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, block: Block, *, is_bare: bool = False) -> Json:
        status = "incomplete" if block.is_cut_off else "completed"
        item: Json = {"id": self._item_id(block), "type": self._type(block), "status": status}
        if block.call:
            name, namespace, is_custom = self._callee(block)
            item |= {"call_id": block.call.id, "name": name}
            item |= {"namespace": namespace} if namespace else {}
            text = block.text
            return item | ({"input": custom_input(text)} if is_custom else {"arguments": text})
        item["content"] = [self._part(block, is_bare=is_bare)]
        if block.kind == "text":
            return item | {"role": "assistant"}
        if self._packs_reasoning and not is_bare:
            item["encrypted_content"] = pack_reasoning(block.text)
        return item | {"summary": []}

    def _part(self, block: Block, *, is_bare: bool = False) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = [] if is_bare else self._logprobs(block.tokens)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[Token]) -> list[Json] | LazyList:
        if not self._has_logprobs:
            return []
        return lazy_map(lambda token: self.reply.logprob(token.logprobs()), tokens)


def refusal_events(body: ResponsesBody, failure: Failure) -> Iterator[Json]:
    """Yields the stream of a request that was refused before it ran."""
    head = _head(ResponseEncoder.id_prefix + uuid.uuid4().hex, body)
    yield {"type": "response.created", "sequence_number": 0, "response": head}
    yield from _failure_events(head, failure, count(1))


def _head(response_id: str, body: ResponsesBody) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model or "",
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **{name: getattr(body, name) for name in _ECHOED},
        "text": {"format": {"type": "text"}} | body.text,
        "truncation": "disabled",
    }


def _failure_events(head: Json, failure: Failure, numbers: Iterator[int]) -> Iterator[Json]:
    """The openai SDK raises on the first of these, and Codex reads the second."""
    usual = "invalid_prompt" if failure.status < 500 else "server_error"
    code = failure.code or ("rate_limit_exceeded" if failure.status == 429 else usual)
    error = {"code": code, "message": failure.message}
    event = {"type": "error", "sequence_number": next(numbers), "param": failure.param}
    yield event | error | failure.body()
    response = head | {"status": "failed", "error": error, "store": False}
    yield {"type": "response.failed", "sequence_number": next(numbers), "response": response}
