"""Builds `RequestOutput`s from deltas. It runs on the caller's side, not in the step loop."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from samebit.backends.base import Floats
from samebit.engine.core import Delta
from samebit.engine.inputs.processor import Request
from samebit.engine.model_info import ModelInfo
from samebit.engine.outputs.logprobs import PackedLogprobs, logprobs_entry
from samebit.engine.outputs.pooling import PooledOutput
from samebit.engine.outputs.request_output import CompletionOutput, RequestOutput
from samebit.sampling import SamplerOutput
from samebit.sampling_params import RequestOutputKind
from samebit.scheduler.sequence import Finish


@dataclass
class _Choice:
    logprobs: Any  # a list of entries, or `PackedLogprobs`
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish: Finish | None = None


class OutputProcessor:
    """Accumulates one request's deltas into cumulative, delta or final `RequestOutput`s."""

    def __init__(self, model: ModelInfo, request: Request, *, packed: bool = False) -> None:
        """With `packed`, logprobs are `PackedLogprobs`, and outputs cannot be cumulative."""
        assert not (packed and request.params.output_kind is RequestOutputKind.CUMULATIVE)
        self._tokenizer = model.tokenizer
        self._packed = packed
        self._request = request
        self._prompt_ids = list(request.prompt_ids)
        self._prompt_logprobs: Any = (
            PackedLogprobs(self._tokenizer, of_prompt=True) if packed else [None]
        )
        self._choices = [self._new_choice() for _ in range(request.params.n)]
        self._changed: set[int] = set()
        self._unfinished = request.params.n
        self._cached_tokens: int | None = None
        self._pooled: Floats | None = None

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def add(self, delta: Delta) -> None:
        if delta.error:
            raise delta.error
        choice = self._choices[delta.choice]
        for sample in delta.prompt_samples:
            self._prompt_logprobs.append(self._entry(sample))
        if self._request.params.detokenize:
            choice.text += delta.text
        for sample in delta.samples:
            choice.token_ids.append(sample.token_id)
            if sample.logprob is not None:
                choice.logprobs.append(self._entry(sample))
                choice.cumulative_logprob += sample.logprob
        if delta.finish:
            choice.finish, self._pooled = delta.finish, delta.pooled
            self._unfinished -= 1
        if delta.samples or delta.finish:
            self._changed.add(delta.choice)
            if delta.choice == 0:
                self._cached_tokens = delta.cached_tokens

    def take_output(self) -> RequestOutput | None:
        """Returns an output of the request's `output_kind`, or None if none is due."""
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
        make = RequestOutput if self._pooled is None else partial(PooledOutput, row=self._pooled)
        return make(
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
            self._choices[index] = self._new_choice(choice.cumulative_logprob)
        return CompletionOutput(
            index,
            choice.text,
            list(choice.token_ids),
            choice.cumulative_logprob if scored else None,
            (choice.logprobs if self._packed else list(choice.logprobs)) if scored else None,
            *(choice.finish or (None, None)),
        )

    def _new_choice(self, cumulative_logprob: float = 0.0) -> _Choice:
        logprobs = PackedLogprobs(self._tokenizer) if self._packed else []
        return _Choice(logprobs, cumulative_logprob=cumulative_logprob)

    def _entry(self, sample: SamplerOutput) -> object:
        return sample if self._packed else logprobs_entry(sample, self._tokenizer)
