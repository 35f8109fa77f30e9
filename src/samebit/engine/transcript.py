"""Gathers a request's deltas into outputs. It runs on the caller's side, not in the step loop."""

from dataclasses import dataclass, field

from samebit.engine.admission import Request
from samebit.engine.core import Delta
from samebit.engine.outputs import CompletionOutput, Logprob, RequestOutput
from samebit.engine.served import ServedModel
from samebit.sampling.draw import Pick
from samebit.sampling.params import RequestOutputKind
from samebit.scheduler.sequence import Finish


@dataclass
class _Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish: Finish | None = None


class Transcript:
    def __init__(self, model: ServedModel, request: Request) -> None:
        self._model = model
        self._request = request
        self._prompt_ids = list(request.prompt_ids)
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self._choices = [_Choice() for _ in range(request.params.n)]
        self._changed: set[int] = set()
        self._unfinished = request.params.n
        self._cached_tokens: int | None = None

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def add(self, delta: Delta) -> None:
        if delta.error:
            raise delta.error
        choice = self._choices[delta.choice]
        self._prompt_logprobs += map(self._entry, delta.prompt_picks)
        choice.text += delta.text
        for pick in delta.picks:
            choice.token_ids.append(pick.token_id)
            if pick.logprob is not None:
                choice.logprobs.append(self._entry(pick))
                choice.cumulative_logprob += pick.logprob
        if delta.finish:
            choice.finish = delta.finish
            self._unfinished -= 1
        if delta.picks or delta.finish:
            self._changed.add(delta.choice)
            if delta.choice == 0:
                self._cached_tokens = delta.cached_tokens

    def take_output(self) -> RequestOutput | None:
        """An output of the request's kind, if there is anything to tell."""
        params = self._request.params
        # Choice 0 scores the prompt, and the first output must have all of those scores.
        if not self._changed or self._cached_tokens is None:
            return None
        if params.output_kind is RequestOutputKind.FINAL_ONLY and not self.finished:
            return None
        as_delta = params.output_kind is RequestOutputKind.DELTA
        indices = sorted(self._changed) if as_delta else range(params.n)
        outputs = [self._completion(index, clear=as_delta) for index in indices]
        self._changed.clear()
        return RequestOutput(
            request_id=self._request.id,
            prompt=self._request.prompt,
            prompt_token_ids=self._prompt_ids,
            prompt_logprobs=None if params.prompt_logprobs is None else self._prompt_logprobs,
            outputs=outputs,
            finished=self.finished,
            num_cached_tokens=self._cached_tokens,
            seed=self._request.seed,
            system_fingerprint=self._request.fingerprint,
        )

    def _completion(self, index: int, *, clear: bool) -> CompletionOutput:
        choice, scored = self._choices[index], self._request.params.logprobs is not None
        if clear:
            self._choices[index] = _Choice(cumulative_logprob=choice.cumulative_logprob)
        return CompletionOutput(
            index,
            choice.text,
            list(choice.token_ids),
            choice.cumulative_logprob if scored else None,
            list(choice.logprobs) if scored else None,
            *(choice.finish or (None, None)),
        )

    def _entry(self, pick: Pick) -> dict[int, Logprob]:
        assert pick.logprob is not None and pick.rank is not None
        text_of = self._model.tokenizer.token_text
        entry = {pick.token_id: Logprob(pick.logprob, pick.rank, text_of(pick.token_id))}
        for rank, (token_id, logprob) in enumerate(pick.top, 1):
            entry[token_id] = Logprob(logprob, rank, text_of(token_id))
        return entry
