"""Compiles and caches grammars with llguidance, each in its own worker process."""

import threading
from collections.abc import Callable, Set
from concurrent.futures import CancelledError, Future, wait
from typing import TypeAlias
from weakref import WeakValueDictionary

from samebit.cancellation import check_cancelled
from samebit.errors import GenerationError, InvalidRequestError, brief
from samebit.processing.grammars.host import CHECK_SECONDS, GrammarHost, OverLimitsError
from samebit.processing.grammars.matchers import Grammar, WorkerPool
from samebit.processing.tokenization.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**20

_Key: TypeAlias = tuple[str, str | None]  # a source and a salt


class GrammarTooCostlyError(InvalidRequestError):
    """A request was refused because its grammar takes too much time or memory to compile."""


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary, and caches them. It is thread-safe.

    Only requests with the same cache salt share a compiled grammar, because a cache hit is visible
    in the response time.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._host = GrammarHost(tokenizer, vocab_size, eos_token_ids)
        self.workers = WorkerPool(self._host)
        self._grammars: WeakValueDictionary[_Key, Grammar] = WeakValueDictionary()
        self._compiling: dict[_Key, Future[Grammar]] = {}
        self._lock = threading.Lock()

    def index_vocabulary(self) -> None:
        """Starts to build llguidance's vocabulary index, which takes a few tenths of a second."""
        self._host.start_indexing()

    def special_id(self, text: str) -> int | None:
        """Returns the id of the token `text` if grammars can match it only by id, or else None."""
        token_id = self._tokenizer.token_id(text)
        return token_id if token_id in self._host.special_ids() else None

    def compile(
        self,
        field: str,
        make_source: Callable[[], str],
        subject: str | None = None,
        *,
        salt: str | None = None,
    ) -> Grammar:
        """Compiles the llguidance source that `make_source` returns, or reuses a cached result.

        `make_source` may raise `ValueError`. Errors name `subject`, which defaults to `field`.
        """
        subject = subject or field
        try:
            source, seconds = self._host.translate(make_source)
            if len(source) > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"it has {len(source)} characters, over {MAX_GRAMMAR_CHARACTERS}")
            grammar = self._get_or_compile((source, salt), seconds)
        except OverLimitsError as error:
            message = f"{subject} does not compile: {error}. Make it smaller or simpler."
            raise GrammarTooCostlyError(message, field) from error
        except ValueError as error:
            message = f"{subject} does not compile: {brief(str(error), 400)}"
            raise InvalidRequestError(message, field) from error
        except OSError as error:
            raise GenerationError(f"No process could be started for {subject}: {error}") from error
        self.workers.cache_if_idle(grammar)
        return grammar

    def adopt(self, source: str, first_mask: bytes, salt: str | None) -> Grammar:
        """Registers a grammar that another process compiled. Its worker starts on first use."""
        self.index_vocabulary()
        with self._lock:
            grammar = Grammar(source, first_mask, self.workers)
            return self._grammars.setdefault((source, salt), grammar)

    def close(self) -> None:
        self.workers.close()

    def _get_or_compile(self, key: _Key, spent_seconds: float) -> Grammar:
        """Returns the cached grammar. If several callers miss at once, only the first compiles."""
        while True:
            with self._lock:
                if grammar := self._grammars.get(key):
                    return grammar
                result = self._compiling.setdefault(key, new_future := Future[Grammar]())
            if result is new_future:
                self._compile_into(new_future, key, spent_seconds)
            check_cancelled()
            while not wait([result], CHECK_SECONDS).done:
                check_cancelled()
            if not isinstance(result.exception(), CancelledError):  # else retry: its owner left
                return result.result()

    def _compile_into(self, result: Future[Grammar], key: _Key, spent_seconds: float) -> None:
        try:
            worker, first_mask, size = self._host.compile(key[0], (), spent_seconds)
            grammar = Grammar(key[0], first_mask, self.workers, worker, size)
            with self._lock:
                result.set_result(self._grammars.setdefault(key, grammar))
        except Exception as error:
            result.set_exception(error)
        finally:
            with self._lock:
                del self._compiling[key]
            if not result.done():  # Ctrl-C
                result.set_exception(CancelledError())
