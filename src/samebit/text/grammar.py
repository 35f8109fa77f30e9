"""Grammars, compiled by llguidance, and the token masks that they give."""

import re
import threading
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from samebit.errors import InvalidRequestError, brief
from samebit.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)
_ADVICE_WE_REFUSE = re.compile(r"Enable 'coerce_one_of'[^\n]*")
_STACK_BYTES, _STACK_BYTES_A_CHARACTER = 2**23, 2**12  # addresses, which cost nothing until used
_stack_size_lock = threading.Lock()


@dataclass(slots=True)
class _State:
    """Where a grammar stands after some tokens."""

    matcher: LLMatcher
    mask: bytes  # empty if the matcher has failed
    drafted: dict[int, "_State"] = field(default_factory=dict)  # by the next token

    @classmethod
    def of(cls, matcher: LLMatcher) -> "_State":
        mask = matcher.compute_bitmask()
        return cls(matcher, b"" if matcher.is_error() else mask)

    def allows(self, token_id: int) -> bool:
        return any(byte >> token_id % 8 & 1 for byte in self.mask[token_id // 8 :][:1])

    def after(self, token_id: int, *, keep: bool) -> "_State":
        """Unless it is kept, this state is used up."""
        if token_id not in self.drafted:
            matcher = self.matcher.deep_copy() if keep else self.matcher
            matcher.consume_token(token_id)
            self.drafted[token_id] = _State.of(matcher)
        return self.drafted[token_id]


@dataclass(frozen=True)
class Grammar:
    """It never changes, so any number of requests can share it."""

    source: str  # from which another process can compile it again
    start: _State
    eos_token_ids: Set[int]


class GrammarMasks:
    """Follows one choice through a grammar. This is the sampler's `Constraint`.

    Drafts are tried on copies. The matcher behind each real token has thus done the same work with
    speculation as without, and even llguidance's limits on that work strike at the same token.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._state = _State(grammar.start.matcher, grammar.start.mask)
        self._consumed = 0

    @property
    def error(self) -> str:
        """Why no token is allowed, if that is so."""
        return _error_of(self._state.matcher)

    def allowed_bits(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        shared = self._grammar.start.matcher
        for token_id in output_ids[self._consumed :]:
            self._state = self._state.after(token_id, keep=self._state.matcher is shared)
        state, self._consumed = self._state, len(output_ids)
        for token_id in drafts:
            if token_id in self._grammar.eos_token_ids or not state.allows(token_id):
                return None  # no token will ever follow this draft
            state = state.after(token_id, keep=True)
        return state.mask


class GrammarCompiler:
    """Safe to share between threads. Compiling holds neither a lock nor the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, tokenizer.size)
        self._eos_token_ids = eos_token_ids
        self._index: LLTokenizer | None = None
        self._index_lock = threading.Lock()
        self._compiled: Callable[[str], _State] = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def index(self) -> LLTokenizer:
        """The first call indexes the vocabulary, and holds the GIL for some tenths of a second."""
        with self._index_lock:
            if self._index is None:
                if not self._eos_token_ids:
                    raise ValueError("the model has no end-of-sequence token")
                source, eos = self._tokenizer.as_json(), sorted(self._eos_token_ids)
                self._index = LLTokenizer(source, n_vocab=self._vocab_size, eos_token=eos)
            return self._index

    def special_id(self, text: str) -> int | None:
        """The id of a token that a grammar can match only by its id, and not by its text."""
        token_id = self._tokenizer.token_id(text)
        return (
            token_id if token_id is not None and self.index().is_special_token(token_id) else None
        )

    def compile(self, field: str, write: Callable[[], str], subject: str | None = None) -> Grammar:
        """`write` gives the grammar in llguidance's format. It may raise `ValueError`."""
        try:
            return Grammar(source := write(), self._compiled(source), self._eos_token_ids)
        except ValueError as error:
            message = f"{subject or field} does not compile: {brief(str(error), 400)}"
            raise InvalidRequestError(message, field) from error

    def _compile(self, source: str) -> _State:
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it has {len(source)} characters, over {MAX_GRAMMAR_CHARACTERS}")
        index = self.index()
        start = _with_stack(
            _STACK_BYTES + _STACK_BYTES_A_CHARACTER * len(source),
            lambda: _State.of(LLMatcher(index, source, log_level=0, limits=_LIMITS)),
        )
        if problem := _error_of(start.matcher) or " ".join(start.matcher.get_grammar_warnings()):
            raise ValueError(problem)  # a warning says that some part would be ignored
        return start


def _with_stack(size: int, work: Callable[[], _State]) -> _State:
    """llguidance recurses along a chain of definitions, and an overflow would end the process."""
    with ThreadPoolExecutor(1, "samebit-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(size - size % 2**20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _error_of(matcher: LLMatcher) -> str:
    message = matcher.get_error().removesuffix("<non-verbose/>").partition("<backtrace>")[0]
    return " ".join(_ADVICE_WE_REFUSE.sub("", message).split())
