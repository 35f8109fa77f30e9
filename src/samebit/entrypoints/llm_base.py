"""The base class of `LLM` and `AsyncLLM`."""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, cast

from samebit.engine.args import EngineArgs
from samebit.engine.background import CLOSED, BackgroundEngine
from samebit.engine.inputs.prompts import Prompt
from samebit.engine.model_info import ModelInfo
from samebit.entrypoints.live.engine import LiveEngine
from samebit.entrypoints.tokenizer import TransformersTokenizer
from samebit.errors import EngineDeadError, InvalidRequestError, brief
from samebit.policy import absent
from samebit.policy.requests import METHODS, TOKENIZATION
from samebit.policy.screening import Screen
from samebit.sampling_params import SamplingParams

_Method = TypeVar("_Method", bound=Callable[..., Any])
_TOKENIZATION = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class LLMBase:
    """Owns an engine, and stops it when this object is closed or garbage-collected."""

    def __init__(self, args: EngineArgs) -> None:
        self._open_engine: LiveEngine[BackgroundEngine] | None = LiveEngine(
            args, lambda new, _: new
        )
        self._last_model = self._open_engine.current.model
        self._pid, self._call = os.getpid(), threading.local()
        self._finalizer = weakref.finalize(self, _close, self._open_engine, self._pid)

    @property
    def system_fingerprint(self) -> str:
        """Identifies the model and arithmetic. Equal fingerprints give a request the same bits."""
        return self._model.fingerprint

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the sampling defaults from the model's generation_config.json."""
        defaults = self._model.sampling_defaults
        max_tokens = max(SamplingParams().max_tokens or 0, defaults.get("min_tokens", 0))
        return SamplingParams(**{"max_tokens": max_tokens, **defaults})

    def get_tokenizer(self) -> TransformersTokenizer:
        """Returns the model's tokenizer, with the methods of transformers' that scripts use."""
        return TransformersTokenizer(self._model)

    def shutdown(self, timeout: float | None = None) -> None:
        """`close`, under vLLM's name. It never waits for requests."""
        self.close()

    if not TYPE_CHECKING:  # or a type checker would accept every name

        def __getattr__(self, name: str) -> NoReturn:
            remedy = absent.METHODS.get(name, "")
            raise AttributeError(f"samebit's {type(self).__name__} has no {name}. {remedy}".strip())

    def close(self) -> None:
        """Stops the engine and frees its memory. Unfinished requests raise `EngineDeadError`."""
        self._last_model = self._model
        self._finalizer()
        self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _one_version(self) -> Iterator[None]:
        """Keeps `_background` the same within a call, while another thread loads new weights."""
        with self._live.admit() as admission:
            self._call.engine = admission.served
            try:
                yield
            finally:
                del self._call.engine

    @property
    def _model(self) -> ModelInfo:
        live = self._open_engine
        return self._engine_of(live).model if live else self._last_model

    @property
    def _background(self) -> BackgroundEngine:
        return self._engine_of(self._live)

    def _engine_of(self, live: LiveEngine[BackgroundEngine]) -> BackgroundEngine:
        return getattr(self._call, "engine", live.current)

    @property
    def _live(self) -> LiveEngine[BackgroundEngine]:
        if self._open_engine is None:
            raise EngineDeadError(CLOSED)
        if os.getpid() != self._pid:
            raise EngineDeadError(
                "This engine was made before a fork, and its threads did not come along. Make it "
                "in the child, or start processes with multiprocessing's spawn method."
            )
        return self._open_engine


def on_one_version(method: _Method) -> _Method:
    """Decorates a method of `LLM`, so that all its requests run on the same weights."""

    @wraps(method)
    def admitted(self: LLMBase, /, *values: object, **named: object) -> object:
        with self._one_version():
            return method(self, *values, **named)

    return cast(_Method, admitted)


def check_arguments(method: Callable[..., object], others: Mapping[str, Any]) -> None:
    """Screens the keywords that `method` takes as `**others`."""
    if others:
        Screen("argument", METHODS).check(
            others, inspect.signature(method).parameters.keys() - {"others"}
        )


def with_tokenization(
    params: object, options: Mapping[str, Any] | None, *, add_special_tokens: bool, **changes: Any
) -> tuple[SamplingParams, bool]:
    """Applies vLLM's `tokenization_kwargs`. Returns the parameters and `add_special_tokens`."""
    if not isinstance(params, SamplingParams):
        message = f"Expected SamplingParams, not {brief(params)}."
        raise InvalidRequestError(message, "sampling_params")
    changes |= tokenization_changes(options)
    add_special_tokens = bool(changes.pop("add_special_tokens", add_special_tokens))
    return replace(params, **changes) if changes else params, add_special_tokens


def tokenization_changes(options: Mapping[str, Any] | None) -> dict[str, Any]:
    return Screen("key of tokenization_kwargs", TOKENIZATION).check(options or {}, _TOKENIZATION)


def as_batch(prompts: Any) -> Sequence[Prompt]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping):
        return [prompts]  # type: ignore[list-item]
    if not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise InvalidRequestError(f"Expected a prompt or a list, not {brief(prompts)}.", "prompts")
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def per_prompt(name: str, given: object, count: int) -> Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise InvalidRequestError(f"Got {count} prompts and {len(each)} {name}.", name)
    return each


def _close(engine: LiveEngine[BackgroundEngine], pid: int) -> None:
    if os.getpid() == pid:  # a forked child must leave the parent's processes and files alone
        engine.close()
