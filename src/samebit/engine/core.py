"""The step loop: the scheduler plans a step, the runner executes it, the scheduler commits it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from samebit.backends.base import Backend, Floats
from samebit.cache.keys import BlockKey, root_key
from samebit.engine.images import ImageFeatures
from samebit.engine.inputs.processor import Request, ResumeState
from samebit.engine.model_info import ModelInfo
from samebit.engine.outputs.stop_checker import TextStopChecker
from samebit.errors import GenerationError, InvalidRequestError, SamebitError
from samebit.processing.grammars.matchers import Masks
from samebit.runner.runner import Executor
from samebit.sampling import SamplerInputBuilder, SamplerOutput
from samebit.scheduler.fair_queue import FairQueue
from samebit.scheduler.scheduler import Progress, Scheduler, SchedulerCounts
from samebit.scheduler.sequence import Finish, Sequence
from samebit.speculation.speculator import Speculator


class Delta(NamedTuple):
    """The new output of one choice of a request. An error ends the whole request."""

    request: Request
    choice: int
    text: str = ""
    samples: tuple[SamplerOutput, ...] = ()
    prompt_samples: tuple[SamplerOutput, ...] = ()
    cached_tokens: int = 0
    finish: Finish | None = None
    error: SamebitError | None = None
    pooled: Floats | None = None


class EngineLoad(NamedTuple):
    """A snapshot of the engine's queues, KV usage and counters, for logs and metrics."""

    running: int
    waiting: int
    kv_usage: float
    counts: SchedulerCounts
    replicas: int = 1  # how many are up
    resumed_requests: int = 0


class EngineCore(Protocol):
    """The interface that `BackgroundEngine` drives: one `Engine`, or a pool of replicas."""

    blocks: int  # of its KV pool, or of the smallest

    @property
    def has_work(self) -> bool: ...

    def start(self, wake: Callable[[], None]) -> None:
        """Registers `wake`, which any thread calls when work arrives other than by `add`."""

    def step(self) -> list[Delta]: ...

    def add(self, *requests: Request, fair: bool = False) -> None: ...

    def abort(self, request: Request) -> list[Delta]: ...

    def reset_prefix_cache(self) -> None: ...

    def is_live(self, request: Request) -> bool: ...

    def load(self) -> EngineLoad:
        """Returns the current load. It is thread-safe."""

    def check_health(self) -> None:
        """Raises `EngineDeadError` if no request can be taken now. It is thread-safe."""

    def close(self) -> None: ...


class _SharedState(NamedTuple):
    """What is computed once for all the choices of a request."""

    sampler_builder: SamplerInputBuilder
    root_key: BlockKey
    prompt_keys: list[BlockKey]


@dataclass
class _LiveRequest:
    """A request's unfinished choices, by number. Each is None until it has a sequence."""

    sequences: dict[int, Sequence | None]
    shared: _SharedState | None = None


class _Choice(NamedTuple):
    request: Request
    number: int
    text: TextStopChecker
    masks: Masks | None


class Engine:
    """Runs requests through the scheduler and the runner, one step at a time.

    It is not thread-safe: `BackgroundEngine` calls it from one thread.
    """

    def __init__(
        self,
        model: ModelInfo,
        scheduler: Scheduler,
        runner: Executor,
        speculator: Speculator | None = None,
        images: ImageFeatures | None = None,
        backend: Backend | None = None,
    ) -> None:
        self.scheduler, self.blocks = scheduler, scheduler.tables.pool.capacity
        self.fair_queue = FairQueue(scheduler, self._create_sequence, pools=bool(model.pooling))
        self.runner = runner
        self.speculator, self.images = speculator, images
        runner.keeps_hidden = bool(speculator and speculator.wants_hidden)
        self._model, self._backend = model, backend
        self._grammars = model.grammars.workers
        self._sequence_ids = itertools.count()
        self._choices: dict[Sequence, _Choice] = {}
        self._pending_finishes: dict[
            Sequence, Progress
        ] = {}  # Finished sequences whose finish reason still waits for their grammar.
        self._live: dict[Request, _LiveRequest] = {}

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self.fair_queue.held > 0 or bool(self._pending_finishes)

    def start(self, wake: Callable[[], None]) -> None:
        """Does nothing: all of this engine's work arrives by `add`."""

    def step(self) -> list[Delta]:
        self.fair_queue.release()
        self._grammars.begin_step()
        plan = self.scheduler.schedule(self.speculator.propose if self.speculator else None)
        if not (plan.chunks or self.scheduler.encoding):
            self._grammars.wait()  # every sequence is waiting for a grammar mask
        result = self.runner.execute(plan)
        progress = self.scheduler.commit(plan, result)
        if self.speculator:
            self.speculator.learn(plan, result, progress)
            self.speculator.retain(self.scheduler.running)
        progress += self._encode_image()
        self._save_blocks()
        deltas = [self._delta(step) for step in self._resolve_finishes(progress)]
        for delta in deltas:
            if delta.error:
                self.abort(delta.request)
        return deltas

    def add(self, *requests: Request, fair: bool = False) -> None:
        """Queues requests. With `fair`, they go through the fair queue as one caller's."""
        for request in requests:
            self._live[request] = _LiveRequest(
                dict.fromkeys(request.resumed or range(request.params.n))
            )
            if request.adapter:
                self.runner.adapters[request.adapter.digest] = request.adapter.weights
        choices = [(each, number) for each in requests for number in self._live[each].sequences]
        if fair:
            self.fair_queue.add(choices)
        else:
            for choice in choices:
                self.scheduler.add(self._create_sequence(choice))

    def abort(self, request: Request) -> list[Delta]:
        """Ends a request's unfinished choices. Returns their last deltas."""
        if request not in self._live:
            return []
        deltas, finish = [], Finish("abort")
        for number, sequence in list(self._live[request].sequences.items()):
            if sequence:
                self.scheduler.remove(sequence)
                self._pending_finishes.pop(sequence, None)
                deltas.append(self._delta(Progress(sequence, finish=finish)))
            else:
                self.fair_queue.discard((request, number))
                deltas.append(Delta(request, number, finish=finish))
        self._live.pop(request, None)
        if self.images and not self.scheduler.running:
            self.images.abandon()
        self._save_blocks()
        return deltas

    def reset_prefix_cache(self) -> None:
        self.scheduler.tables.forget()
        self.runner.discard(self.scheduler.tables.vacant())
        if self.speculator:
            self.speculator.reset_prefix_cache()
        if self.images:
            self.images.forget()

    def is_live(self, request: Request) -> bool:
        return request in self._live

    def load(self) -> EngineLoad:
        scheduler = self.scheduler
        waiting = len(scheduler.waiting) + self.fair_queue.held
        return EngineLoad(len(scheduler.running), waiting, scheduler.tables.usage, scheduler.counts)

    def check_health(self) -> None:
        self.runner.check_health()

    def close(self) -> None:
        self._model.grammars.close()
        if self.speculator:
            self.speculator.close()
        if self.images:
            self.images.close()
        self.runner.close()
        if self._backend:
            self._backend.close()

    def _encode_image(self) -> list[Progress]:
        """Gives the vision encoder its part of the step. Returns the failure, if there is one."""
        (encoding, self.scheduler.encoding) = (self.scheduler.encoding, None)
        if not (self.images and encoding):
            return []
        try:
            self.scheduler.counts.encoded_tiles += self.images.advance(encoding)
        except MemoryError:
            self.scheduler.remove(encoding.sequence)
            return [Progress(encoding.sequence, error="Too little memory is left for this image.")]
        return []

    def _save_blocks(self) -> None:
        """Hands newly published blocks to the disk tier now, since no step may follow."""
        if (plan := self.scheduler.transfers()).spills or plan.used_files:
            self.scheduler.commit(plan, self.runner.execute(plan))

    def _create_sequence(self, choice: tuple[Request, int]) -> Sequence:
        request, number = choice
        live, params = self._live[request], request.params
        shared = live.shared = live.shared or _shared_state(self._model, request)
        state = request.resumed[number] if request.resumed else ResumeState()
        text, masks = TextStopChecker(self._model, request), request.constraints.masks(self._model)
        text.replay(state.output_ids)
        sequence = live.sequences[number] = Sequence(
            id=next(self._sequence_ids),
            prompt=request.input,
            root_key=shared.root_key,
            prompt_keys=shared.prompt_keys,
            max_tokens=request.max_tokens,
            sampler_builder=shared.sampler_builder.for_choice(number, masks),
            stop_checker=text,
            num_logprobs=params.logprobs,
            num_prompt_logprobs=params.prompt_logprobs if number == 0 else None,
            expected_ids=request.expected_ids[number] if request.expected_ids else (),
            priority=request.priority,
            pooled_position=request.pooled_position,
            output_ids=list(state.output_ids),
            scored=state.scored,
            cached_tokens=state.cached_tokens,
        )
        if self.images and request.input.images:
            sequence.features = self.images.finder(shared.root_key, sequence.id)
        self._choices[sequence] = _Choice(request, number, text, masks)
        return sequence

    def _resolve_finishes(self, progress: list[Progress]) -> list[Progress]:
        """Holds back a choice's last progress until its stop checker knows the finish reason."""
        pending, settled, self._pending_finishes = (
            [*self._pending_finishes.values(), *progress],
            [],
            {},
        )
        for step in pending:
            if not step.finish:
                settled.append(step)
            elif finish := self._choices[step.sequence].text.final_finish(step.finish):
                settled.append(step._replace(finish=finish))
            else:
                self._pending_finishes[step.sequence] = step
        return settled

    def _delta(self, progress: Progress) -> Delta:
        sequence, ended = progress.sequence, bool(progress.finish or progress.error)
        request, number, text, masks = self._choices[sequence]
        off_grammar = _off_grammar(request, sequence) if progress.error else None
        if ended:
            del self._choices[sequence], self._live[request].sequences[number]
            if not self._live[request].sequences:
                del self._live[request]
            text.close()
            if masks:
                masks.close()
        finish, error = progress.finish, None
        if progress.error:
            error = (masks and masks.error) or off_grammar or GenerationError(progress.error)
        is_full = len(sequence.output_ids) == sequence.max_tokens
        if is_full and finish == Finish("length") and request.error_at_limit:
            finish, error = None, request.error_at_limit
        return Delta(
            request,
            number,
            text.take_text(last=ended),
            progress.samples,
            progress.prompt_samples,
            sequence.cached_tokens or 0,
            finish,
            error,
            progress.pooled,
        )


def _off_grammar(request: Request, sequence: Sequence) -> InvalidRequestError | None:
    """Returns the error for a failed sequence, if its trace goes on with a forbidden token."""
    is_known = request.params.trace_decode_token_ids and sequence.can_sample()
    if not is_known or sequence.sampler_input(()).allowed_bits != b"":
        return None
    name = "trace_decode_token_ids"
    return InvalidRequestError(f"The grammar forbids {name}[{len(sequence.output_ids)}].", name)


def _shared_state(model: ModelInfo, request: Request) -> _SharedState:
    sampler_builder = SamplerInputBuilder(
        *(request.params, request.seed, request.real_ids, request.stop_ids),
        suppressed_ids=model.suppressed_ids,
        bad_words=request.bad_words,
        processed_logprobs=model.processed_logprobs,
    )
    return _SharedState(sampler_builder, root_key(model.fingerprint, request.cache_salt), [])
