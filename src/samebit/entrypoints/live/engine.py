"""An engine whose weights can be replaced while it serves.

Each version of the weights gets a whole engine of its own, made as a fresh start does. So it has
that start's fingerprint, and no cache or drafter can carry anything over. New requests go to the
newest engine, and the one before closes when its own have finished.
"""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from samebit.engine.args import EngineArgs, checked
from samebit.engine.background import CLOSED, BackgroundEngine, pending_future
from samebit.engine.inputs.processor import Request
from samebit.entrypoints.launch import SharedCores, open_engine, start_engine
from samebit.entrypoints.live.checkpoints import Checkpoint, FirstModel, NewWeights, updated
from samebit.entrypoints.live.totals import Totals
from samebit.errors import EngineDeadError, InvalidRequestError, ModelError, brief

logger = logging.getLogger(__name__)

Served = TypeVar("Served")

PAUSE_MODES = ("abort", "wait", "keep")
_POLL_SECONDS = 0.01


@dataclass(eq=False)
class _Version(Generic[Served]):
    engine: BackgroundEngine
    served: Served
    checkpoint: Checkpoint
    users: set[object] = field(default_factory=set)  # the calls that may yet submit a request


class Admission(Generic[Served]):
    """Keeps one version of the weights open for a call, until it has submitted its requests.

    Call `leave` at that point, or a client that reads slowly would hold up an update.
    """

    def __init__(self, version: _Version[Served]) -> None:
        self.served, self._users = version.served, version.users
        self._users.add(self)

    def leave(self) -> None:
        self._users.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()


class LiveEngine(Generic[Served]):
    """Admits calls to the current engine, and replaces it. Its methods are thread-safe.

    `serve` makes what callers get for an engine, given what they got for the one before.
    """

    def __init__(
        self,
        args: EngineArgs,
        serve: Callable[[BackgroundEngine, Served | None], Served],
        cores: SharedCores | None = None,
    ) -> None:
        self._serve, self._cores, self.totals = serve, cores or SharedCores(), Totals()
        checkpoint = Checkpoint.of(checked(args))
        with ExitStack() as on_failure:
            on_failure.callback((engine := open_engine(args, self._cores)).close)
            self._current = _Version(engine, serve(engine, None), checkpoint)
            on_failure.pop_all()
        self._manifest = engine.model.manifest
        commit, blocks = self._manifest.model.commit, engine.engine.blocks
        self._first = FirstModel(
            replace(engine.args, revision=commit, num_gpu_blocks_override=blocks)
        )
        checkpoint.args = self._first.args
        self.folder = checkpoint.args.model  # the last one given
        self.totals.add(engine.stats)
        self.changing = threading.RLock()  # is held throughout an update, or going to sleep
        self._lock = threading.RLock()  # is held briefly
        self._open = [self._current]
        self._retiring: threading.Thread | None = None
        self._may_open = pending_future()  # is set whenever waiting calls should look again
        self.is_paused = self.is_sleeping = self._is_closed = False

    @property
    def current(self) -> Served:
        return self._current.served

    def admit(self) -> Admission[Served]:
        if isinstance(admission := self._enter(), Future):
            raise InvalidRequestError("The engine is asleep. Call wake_up or load_weights.")
        return admission

    async def admit_later(
        self, is_wanted: Callable[[], bool] = lambda: True
    ) -> Admission[Served] | None:
        """Waits while the engine is paused or asleep. `wake_waiters` has it ask `is_wanted`."""
        while isinstance(admission := self._enter(), Future):
            if not is_wanted():
                return None
            await asyncio.wrap_future(admission)
        return admission

    def wake_waiters(self) -> None:
        with self._lock:
            waited, self._may_open = self._may_open, pending_future()
            waited.set_result(None)

    def pause(self, mode: str) -> None:
        """Holds new requests back. It aborts the running ones, waits for them, or keeps them."""
        if mode not in PAUSE_MODES:
            message = f"mode must be one of {', '.join(PAUSE_MODES)}, not {brief(mode)}."
            raise InvalidRequestError(message, "mode")
        with self._lock:
            self.is_paused, versions = True, [*self._open]
            for version in versions if mode == "abort" else ():
                version.engine.abort_all(True)
        for version in () if mode == "keep" else versions:
            self._drain(version, lambda: self.is_paused)

    def resume(self) -> None:
        with self._lock:
            self.is_paused = False
            self._current.engine.abort_all(False)
            self.wake_waiters()

    def load_weights(self, weights: NewWeights, *, abort: bool = False) -> str:
        """Returns the new fingerprint. It raises, and changes nothing, if `weights` are bad."""
        with self.changing:
            checkpoint = updated(self._first.kept(), weights)
            with ExitStack() as on_failure:
                on_failure.callback(checkpoint.close)
                with self._lock:
                    for version in self._open[:-1] if abort else ():
                        version.engine.abort_all(True)
                self._wait_for_the_older()  # so that there are never three copies
                engine = self._switch(checkpoint, self._require_same_model, abort=abort)
                on_failure.pop_all()
            self.folder = weights if isinstance(weights, str) else self.folder
        logger.info("New requests have the fingerprint %s.", engine.model.fingerprint)
        return engine.model.fingerprint

    def sleep(self, level: object) -> None:
        """Lets running requests finish, and then frees all memory. Level 1 can always wake up."""
        if level not in (1, 2):
            raise InvalidRequestError(f"level must be 1 or 2, not {brief(level)}.", "level")
        with self.changing:
            if self.is_sleeping:
                return
            version = self._current
            self._first.kept()
            try:
                version.checkpoint = version.checkpoint.kept() if level == 1 else version.checkpoint
            except ModelError as error:
                message = "It could not wake up, so it does not sleep. Level 2 drops the weights."
                raise ModelError(f"{message} {error}") from error
            with self._lock:
                self.is_sleeping = True
            self._wait_for_the_older()
            self._close_when_unused(version)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """With only the tag "weights", a trainer is about to give new ones, so it loads nothing."""
        if not {*(tags or ())} <= {"weights", "kv_cache"}:
            raise InvalidRequestError(f"tags has weights or kv_cache, not {brief(tags)}.", "tags")

        def require_same_weights(engine: BackgroundEngine) -> None:
            if engine.model.fingerprint != self._current.engine.model.fingerprint:
                raise ModelError("The model's files changed while it slept. Call load_weights.")

        with self.changing:
            if self.is_sleeping and "kv_cache" in (tags or ["kv_cache"]):
                checkpoint = self._current.checkpoint
                again = checkpoint if checkpoint.private else Checkpoint.of(checkpoint.args)
                self._switch(again, require_same_weights, abort=False)

    def reset_prefix_cache(self) -> None:
        with self._lock:
            done = [own.engine.reset_prefix_cache() for own in self._open]
        for own in done:
            own.result()

    def abort(self, request: Request) -> None:
        with self._lock:
            for version in self._open:
                version.engine.abort([request])

    def check_health(self) -> None:
        if self._is_closed or not self.is_sleeping:
            self._current.engine.check_health()

    def close(self) -> None:
        """Unfinished and waiting requests get `EngineDeadError`."""
        with self._lock:
            self._is_closed, versions = True, [*self._open, self._current]
            self.wake_waiters()
        for version in versions:
            version.engine.close()
            version.checkpoint.close()
        self._first.close()

    def _enter(self) -> Admission[Served] | Future[None]:
        with self._lock:
            if self._is_closed:
                raise EngineDeadError(CLOSED)
            if self.is_paused or self.is_sleeping:
                return self._may_open
            return Admission(self._current)

    def _switch(
        self, checkpoint: Checkpoint, check: Callable[[BackgroundEngine], None], *, abort: bool
    ) -> BackgroundEngine:
        old = self._current
        with ExitStack() as on_failure:
            on_failure.callback(gc.collect)  # for an engine that was only partly built
            with checkpoint.watch:
                on_failure.callback((engine := self._start(checkpoint.args)).release)
            check(engine)
            engine.repeats = old.engine.repeats
            new = _Version(engine, self._serve(engine, old.served), checkpoint)
            with self._lock:
                if self._is_closed:
                    raise EngineDeadError(CLOSED)
                self._current, self.is_sleeping = new, False
                self._open.append(new)
                self.totals.add(engine.stats)
                self.wake_waiters()
            on_failure.pop_all()
        if abort:
            old.engine.abort_all(True)
        self._retiring = threading.Thread(None, self._retire, "samebit-retire", (old,), daemon=True)
        self._retiring.start()
        return engine

    def _start(self, args: EngineArgs) -> BackgroundEngine:
        try:
            return start_engine(args, self._cores)
        except EngineDeadError as error:  # a rank or a replica died while it was loading
            logger.warning("Loading the weights again. %s", error)
            return start_engine(args, self._cores)

    def _require_same_model(self, engine: BackgroundEngine) -> None:
        first, new = self._manifest.digests, engine.model.manifest.digests
        if new["config"] != first["config"] or engine.model.task != self._current.engine.model.task:
            raise ModelError("Its config.json describes another model. Start a new engine for it.")
        if "vision" in first and isinstance(reason := engine.model.images, str):
            raise ModelError(reason)
        for part in ("tokenizer", "chat_template"):
            if new[part] != self._current.engine.model.manifest.digests[part]:
                logger.warning("The new weights come with another %s, which is now used.", part)
        for part in ("eos_token_ids", "sampling_defaults"):
            was, now = (getattr(own.model, part) for own in (self._current.engine, engine))
            if was != now:
                logger.warning("The new weights change the %s from %s to %s.", part, was, now)

    def _wait_for_the_older(self) -> None:
        if self._retiring:
            self._retiring.join()

    def _drain(self, version: _Version[Served], is_wanted: Callable[[], bool]) -> None:
        while (version.users or not version.engine.is_idle) and is_wanted():
            time.sleep(_POLL_SECONDS)

    def _retire(self, version: _Version[Served]) -> None:
        self._close_when_unused(version)
        if version.checkpoint.private is not self._current.checkpoint.private:
            version.checkpoint.close()

    def _close_when_unused(self, version: _Version[Served]) -> None:
        if version not in self._open:
            return
        self._drain(version, lambda: not self._is_closed)
        with self._lock:
            self._open.remove(version)
            self.totals.remove(version.engine.stats)
        version.engine.release()
