"""The one loop: the scheduler plans a step, the runner executes it, the scheduler commits it."""

import itertools
from typing import NamedTuple

from samebit.cache.keys import root_key
from samebit.engine.admission import Request
from samebit.engine.served import ServedModel
from samebit.engine.stopping import TextStopChecker
from samebit.runner.runner import Runner
from samebit.sampling.draw import DrawRule, Pick
from samebit.scheduler.scheduler import Progress, Scheduler
from samebit.scheduler.sequence import Finish, Sequence
from samebit.speculation.speculator import Speculator


class Delta(NamedTuple):
    """What is new in one choice. An error ends the whole request."""

    request: Request
    choice: int
    text: str = ""
    picks: tuple[Pick, ...] = ()
    prompt_picks: tuple[Pick, ...] = ()
    cached_tokens: int = 0
    finish: Finish | None = None
    error: str | None = None


class _Choice(NamedTuple):
    request: Request
    number: int
    text: TextStopChecker


class Engine:
    """For one thread only: `BackgroundEngine` runs it."""

    def __init__(
        self,
        model: ServedModel,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator
        runner.keeps_hidden = bool(speculator and speculator.drafter.wants_hidden)
        self._model = model
        self._sequence_ids = itertools.count()
        self._choices: dict[Sequence, _Choice] = {}
        self._unfinished: dict[Request, dict[Sequence, None]] = {}

    def step(self) -> list[Delta]:
        plan = self.scheduler.schedule(self.speculator.propose if self.speculator else None)
        result = self.runner.execute(plan)
        progress = self.scheduler.commit(plan, result)
        if self.speculator:
            self.speculator.learn(plan, result, progress)
            self.speculator.retain(self.scheduler.running)
        deltas = [self._delta(step) for step in progress]
        for delta in deltas:
            if delta.error:
                self.abort(delta.request)
        return deltas

    def add(self, request: Request) -> None:
        params = request.params
        self._unfinished[request] = {}
        if request.adapter:
            self.runner.adapters[request.adapter.digest] = request.adapter.weights
        for number in range(params.n):
            text = TextStopChecker(self._model, request)
            sequence = Sequence(
                id=next(self._sequence_ids),
                prompt=request.input,
                root_key=root_key(self._model.fingerprint, request.cache_salt),
                max_tokens=request.max_tokens,
                draws=DrawRule(params, request.seed, number, request.real_ids, request.stop_ids),
                stop_checker=text,
                top_count=params.logprobs,
                prompt_top_count=params.prompt_logprobs if number == 0 else None,
            )
            self.scheduler.add(sequence)
            self._choices[sequence] = _Choice(request, number, text)
            self._unfinished[request][sequence] = None

    def abort(self, request: Request) -> list[Delta]:
        """Ends whatever is left of a request."""
        sequences = list(self._unfinished.get(request, ()))
        for sequence in sequences:
            self.scheduler.remove(sequence)
        return [self._delta(Progress(sequence, finish=Finish("abort"))) for sequence in sequences]

    def reset_prefix_cache(self) -> None:
        self.scheduler.tables.forget()
        if self.speculator:
            self.speculator.drafter.reset_prefix_cache()

    def is_live(self, request: Request) -> bool:
        return request in self._unfinished

    def _delta(self, progress: Progress) -> Delta:
        sequence, ended = progress.sequence, bool(progress.finish or progress.error)
        request, number, text = self._choices[sequence]
        if ended:
            del self._choices[sequence], self._unfinished[request][sequence]
            if not self._unfinished[request]:
                del self._unfinished[request]
        return Delta(
            request,
            number,
            text.take_text(last=ended),
            progress.picks,
            progress.prompt_picks,
            sequence.cached_tokens or 0,
            progress.finish,
            progress.error,
        )
