"""Asks a model about the tokens of a stored answer. They are computed at once, like a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from samebit.commands.diff.answers import Answer
from samebit.commands.verify.records import Record
from samebit.engine.inputs.constraints import Constraints, compile_constraints
from samebit.engine.inputs.processor import Request, ResumeState
from samebit.engine.outputs.request_output import Logprob, RequestOutput
from samebit.entrypoints.server.openai.api import Api
from samebit.errors import InvalidRequestError
from samebit.sampling_params import RequestOutputKind, SamplingParams

_SCORES = SamplingParams(max_tokens=0, prompt_logprobs=1, output_kind=RequestOutputKind.FINAL_ONLY)
_COMPARED_CHARACTERS = 64


class Scorer:
    """One record's request, as a model would take it. Its methods raise `InvalidRequestError`."""

    def __init__(self, api: Api, requests: Sequence[Request], model: str | None) -> None:
        self._engine, self._requests = api.find(model, "generate")[0].engine, requests
        self._model = self._engine.model

    @classmethod
    async def of(cls, api: Api, record: Record, model: str | None) -> Self:
        body = record.body.model_copy(update={"model": model})
        variables = getattr(body, "chat_template_kwargs", None) or {}
        clock = variables.get(
            "today", api.find(model, "generate")[0].engine.args.chat_template_date
        )
        if clock == "today" and (date := record.claims.chat_template_date):
            body = body.model_copy(update={"chat_template_kwargs": variables | {"today": date}})
        return cls(api, (await api.reply_to(body)).requests, model)

    def text_of(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._model.tokenizer.token_bytes, ids)).decode(errors="replace")

    def check_vocabulary(self, answer: Answer) -> None:
        """Raises unless the answer's ids spell its text in this model's vocabulary too."""
        self._model.check_ids("The answer", [*answer.token_ids])
        special = self._model.tokenizer.special_ids
        spelt = "".join(
            filter(str.isalnum, self.text_of([i for i in answer.token_ids if i not in special]))
        )
        first, is_echo = (
            "".join(filter(str.isalnum, "".join(answer.texts[:1]))),
            self._requests[0].prompt,
        )
        start = first[:_COMPARED_CHARACTERS]
        if start not in spelt and not (is_echo and spelt[:_COMPARED_CHARACTERS] in first):
            raise InvalidRequestError(
                "This model has another vocabulary than the one that answered."
            )

    async def logprobs(
        self, choice: int, ids: Sequence[int], start: int = 0
    ) -> list[dict[int, Logprob]]:
        """Returns, for each of `ids` from `start` on, its logprob and the likeliest token's."""
        request = self._request_of(choice)
        given = request.input
        if given.end + len(ids) > self._model.max_model_len:
            raise InvalidRequestError("The answer does not fit this model's context.")
        scoring = replace(
            request,
            input=given.slice(0, given.end + len(ids), ids),
            params=_SCORES,
            max_tokens=0,
            error_at_limit=None,
            bad_words=(),
            constraints=compile_constraints(self._model, (), _SCORES, Constraints(), None),
            resumed={0: ResumeState(scored=given.end - 1 + start)},
        )
        entries = (await self._run(scoring)).prompt_logprobs or []
        return [entry for entry in entries[len(entries) - len(ids) + start :] if entry]

    async def token_after(
        self, choice: int, ids: Sequence[int], token_id: int | None
    ) -> tuple[str | None, float | None]:
        """Returns a token's text, and its logprob if the answer began with `ids`."""
        if token_id is None:
            return None, None
        (entry,) = await self.logprobs(choice, (*ids, token_id), len(ids))
        return entry[token_id].decoded_token, entry[token_id].logprob

    async def parting(
        self, choice: int, answer: Answer, scores: Sequence[dict[int, Logprob]]
    ) -> tuple[int, int | None] | None:
        """Returns the first place where this model would differ on the answer's seed, if any.

        With it comes the token that it draws there, or None if it ends. `scores` are the answer's
        `logprobs`, which settle it for greedy sampling.
        """
        request, ids = self._request_of(choice), answer.token_ids
        if self._takes_the_likeliest(request) and request.max_tokens >= len(ids):
            likeliest = (min(entry, key=lambda i: (entry[i].rank, i)) for entry in scores)
            for place, (theirs, ours) in enumerate(zip(ids, likeliest, strict=True)):
                if theirs != ours:
                    return place, ours
            if (
                answer.finish == "length"
                and request.max_tokens == len(ids)
                and request.stop_ids.isdisjoint(ids)
            ):
                return None
            if ids[-1] in request.stop_ids and request.stop_ids.isdisjoint(ids[:-1]):
                return None
        number = choice % request.params.n
        replay = replace(
            request,
            params=replace(request.params, n=number + 1, output_kind=RequestOutputKind.FINAL_ONLY),
            seed=request.seed if answer.seed is None else answer.seed,
            # The other choices end at their first token, which cannot be the one expected.
            expected_ids=[*[(-1,)] * number, ids],
        )
        drawn = (await self._run(replay)).outputs[number].token_ids
        pairs = enumerate(zip([*ids, None], [*drawn, None], strict=False))
        return next(((place, ours) for place, (theirs, ours) in pairs if theirs != ours), None)

    def _takes_the_likeliest(self, request: Request) -> bool:
        params = request.params
        changes = (
            *(params.temperature, params.presence_penalty, params.frequency_penalty),
            *(params.repetition_penalty != 1, params.logit_bias, params.allowed_token_ids),
            *(params.min_tokens, params.stop, request.bad_words, request.constraints.grammar),
        )
        return not (any(changes) or self._model.suppressed_ids)

    def _request_of(self, choice: int) -> Request:
        if (index := choice // self._requests[0].params.n) >= len(self._requests):
            raise InvalidRequestError("It has more choices than its request asks for.")
        return self._requests[index]

    async def _run(self, request: Request) -> RequestOutput:
        return [output async for _, output in self._engine.stream([request])][-1]
