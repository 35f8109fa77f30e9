"""Asks a model about the tokens of a stored answer. They are computed at once, like a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from samebit.commands.diff.answers import Answer, answers_of
from samebit.commands.verify.records import Record
from samebit.engine.background import BackgroundEngine
from samebit.engine.inputs.constraints import Constraints, compile_constraints
from samebit.engine.inputs.processor import Request, ResumeState
from samebit.engine.outputs.request_output import Logprob, RequestOutput
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Reply
from samebit.errors import InvalidRequestError
from samebit.sampling_params import RequestOutputKind, SamplingParams

_SCORES = SamplingParams(max_tokens=0, prompt_logprobs=1, output_kind=RequestOutputKind.FINAL_ONLY)
_LETTERS = 24  # of an answer's text, by which its vocabulary is recognized


class Scorer:
    """One record's request, as a model would take it. Its methods raise `InvalidRequestError`."""

    def __init__(self, engine: BackgroundEngine, record: Record, reply: Reply) -> None:
        self._engine, self._model, self._record = engine, engine.model, record
        self._reply, self._requests = reply, reply.requests

    @classmethod
    async def of(cls, api: Api, record: Record, model: str | None) -> Self:
        engine = api.find(model, "generate")[0].engine
        changes: dict[str, object] = {"model": model}
        if variables := record.dated_variables(engine.args.chat_template_date):
            changes["chat_template_kwargs"] = variables
        body = record.body.model_copy(update=changes)
        return cls(engine, record, await api.reply_to(body))

    def text_of(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._model.tokenizer.token_bytes, ids)).decode(errors="replace")

    def check_vocabulary(self, answer: Answer) -> None:
        """Raises unless the answer's ids spell its text in this model's vocabulary too."""
        self._model.check_ids("The answer", [*answer.token_ids])
        spelt = self._letters(self.text_of(answer.token_ids))
        shown = self._letters("".join(answer.texts[:1]))
        is_echoed = getattr(self._record.body, "echo", False) and spelt[:_LETTERS] in shown
        if shown[:_LETTERS] not in spelt and not is_echoed:
            raise InvalidRequestError(
                "This model has another vocabulary than the one that answered."
            )

    async def answers(self, stored: Sequence[Answer]) -> list[Answer]:
        """Generates the reply again, from the seeds of its `stored` answers."""
        record, reply = self._record, self._reply
        for index, answer in zip(
            range(len(self._requests)), stored[:: record.body.n], strict=False
        ):
            if answer.seed is not None:
                reply.amend(index, seed=answer.seed)
        derived = await record.derive(reply)
        return answers_of(record._replace(reply=derived, may_lack_ids=False))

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

    def _letters(self, text: str) -> str:
        """Leaves out added tokens, which a reply may or may not show, and all punctuation."""
        for token in self._model.tokenizer.added_tokens.values():
            text = text.replace(token, "") if token.strip() else text
        return "".join(filter(str.isalnum, text))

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
