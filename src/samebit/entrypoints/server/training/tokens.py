"""vLLM's /inference/v1/generate, which is a completion of token ids in another envelope."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any, ClassVar

from pydantic import StrictInt

from samebit.engine.outputs.logprobs import PackedLogprobs
from samebit.engine.outputs.request_output import Logprob, RequestOutput
from samebit.entrypoints.server.encoding import LazyList, lazy_list
from samebit.entrypoints.server.openai.completions import CompletionReply
from samebit.entrypoints.server.openai.reply import Json, Outputs, up_to_rank
from samebit.entrypoints.server.openai.schemas import Body, Items
from samebit.errors import InvalidRequestError
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions
from samebit.policy.screening import Screen
from samebit.sampling_params import SamplingParams

_UNUSED = ("output_kind", "detokenize")  # the reply is whole or streamed as asked, and has text


class GenerateBody(Body):
    """The body of /inference/v1/generate."""

    decisions: ClassVar[Decisions] = policy.GENERATE

    token_ids: Items[StrictInt]
    sampling_params: dict[str, Any] | None = None
    model: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    def as_completion(self, context: int) -> Json:
        """Returns the body of the equal completion. By default it may fill the `context`."""
        if not self.token_ids:
            raise InvalidRequestError("token_ids is empty.", "token_ids")
        screen = Screen("sampling parameter", policy.SAMPLING_PARAMS)
        given = screen.check(self.sampling_params or {}, SamplingParams.__dataclass_fields__.keys())
        sampling = {name: x for name, x in given.items() if x is not None and name not in _UNUSED}
        room = max(1, context - len(self.token_ids))
        rest = self.model_dump(exclude={"token_ids", "sampling_params"}, exclude_defaults=True)
        return (
            {"prompt": self.token_ids, "max_tokens": room, "return_token_ids": True}
            | sampling
            | rest
        )


class TokensReply(CompletionReply):
    """Its logprobs have vLLM's fields from before and since 0.32. Its record is a completion."""

    _is_record = False

    def as_record(self, outputs: Outputs) -> Json:
        twin = copy.copy(self)
        twin._is_record = True
        return CompletionReply.as_record(twin, outputs)

    def _envelope(self, kind: str, choices: list[Json] | LazyList) -> Json:
        named = {} if self._is_record else {"request_id": self._body.request_id or self.id}
        return super()._envelope(kind, choices) | named

    def _prompt_fields(self, output: RequestOutput) -> Json:
        return {} if self._is_record else super()._prompt_details(output)

    def _prompt_details(self, output: RequestOutput) -> Json:
        return super()._prompt_details(output) if self._is_record else {}

    def _logprobs(self, ids: list[int], parts: list[PackedLogprobs], offsets: list[int]) -> Json:
        if self._is_record:
            return super()._logprobs(ids, parts, offsets)
        return {"content": lazy_list(map(self._entry, filter(None, chain(*parts))), len(ids))}

    def _entry(self, entry: Mapping[int, Logprob]) -> Json:
        top = [
            {"token": f"token_id:{i}", "token_id": i, "logprob": own.logprob, "rank": own.rank}
            for i, own in up_to_rank(entry, self._body.logprobs or 0)
        ]
        return top[0] | {"top_logprobs": top}
