"""Tokenizes the texts and pairs that a pooling model reads, and truncates them on request.

Truncation shortens only the caller's text. Special tokens and a template's ending always stay.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from samebit.errors import InvalidRequestError
from samebit.processing.chat.special_tokens import Markers
from samebit.processing.chat.template import Chat, ChatTemplate
from samebit.processing.tokenization.tokenizer import Tokenizer, TooManyTokensError, checked_text
from samebit.step import ModelInput

# The prompt on which Qwen3-Reranker was trained. Its first revisions have no template for it.
QWEN3_PAIR_TEMPLATE = (
    "{% set given = namespace(system='Given a web search query, retrieve relevant passages that "
    "answer the query', query='', document='') %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{% set given.system = message.content %}"
    "{% elif message.role == 'query' %}{% set given.query = message.content %}"
    "{% elif message.role == 'document' %}{% set given.document = message.content %}"
    "{% endif %}{% endfor %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ given.system }}\n<Query>: {{ given.query }}\n"
    "<Document>: {{ given.document }}<|im_end|>\n<|im_start|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
)


def is_pair_template(source: str | None) -> bool:
    """Whether a chat template has roles for a query and a document."""
    return all(re.search(f"[\"']{role}[\"']", source or "") for role in ("query", "document"))


class TooLongError(Exception):
    """An input has more tokens than its limit, and cannot be truncated to it."""

    def __init__(self, tokens: int | str) -> None:
        self.tokens = tokens


class Limit(NamedTuple):
    """The most tokens of an input, and what happens to a longer one."""

    tokens: int
    side: str | None  # the side to truncate, if any

    def kept(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self.side == "left" else ids[:count]


class TextReader:
    """Turns one call's texts into model inputs, as sentence-transformers does."""

    def __init__(self, tokenizer: Tokenizer, limit: Limit, *, add_special_tokens: bool) -> None:
        self._tokenizer, self._limit, self._wraps = tokenizer, limit, add_special_tokens
        self._ids = cache(lambda text: next(self._each([text])))  # a query has many documents

    def texts(self, texts: Sequence[str]) -> Iterator[ModelInput]:
        prefix, suffix = self._tokenizer.frame if self._wraps else ([], [])
        for ids in self._each(texts):
            yield self._framed(prefix, ids, suffix)

    def token_ids(self, ids: list[int]) -> ModelInput:
        """Takes ids that already have their special tokens."""
        prefix, suffix = self._tokenizer.frame if self._wraps else ([], [])
        end = len(ids) - len(suffix)
        if end < len(prefix) or ids[: len(prefix)] != prefix or ids[end:] != suffix:
            shape = ", ".join(map(str, [*prefix, "...", *suffix]))
            raise InvalidRequestError(
                f"This model's token ids look like [{shape}], so these may come "
                "from another tokenizer. Send text: for LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False. If the ids are right, set add_special_tokens "
                "to false.",
                "input",
            )
        return self._framed(prefix, ids[len(prefix) : end], suffix)

    def pair(self, query: str, document: str) -> ModelInput:
        """Truncation shortens the longer text first."""
        prefix, middle, suffix, typed = self._tokenizer.pair_frame
        if not self._wraps:
            prefix, middle, suffix, typed = [], [], [], None if typed is None else 0
        first, second, limit = self._ids(query), self._ids(document), self._limit
        room = self._room(len(prefix + middle + suffix), len(first) + len(second))
        is_longer = len(first) > len(second)
        count = min(len(first), max(room - len(second), (room + is_longer) // 2))
        ids = [*prefix, *limit.kept(first, count), *middle]
        second_text = None if typed is None else len(ids) + typed
        return ModelInput(
            0, (*ids, *limit.kept(second, room - count), *suffix), second_text=second_text
        )

    def cut(self, text: str, tokens: int, side: str | None = "right") -> str:
        """Returns the part of a text that its first tokens cover, or its last if `side` is left."""
        spans = chain.from_iterable(run.spans for run in self._tokenizer.runs(text))
        if side == "left":
            starts = [start for start, _ in spans]
            return text if len(starts) <= tokens else text[(*starts, len(text))[-tokens - 1] :]
        return next((text[:start] for start, _ in islice(spans, tokens, None)), text)

    def _each(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """A text's ids may end early once they exceed the limit, unless their end is wanted."""
        most = None if self._limit.side == "left" else self._limit.tokens
        for ids, is_whole in self._tokenizer.encode_each(texts, most):
            if not (is_whole or self._limit.side):
                raise TooLongError(f"over {len(ids)}")
            yield ids

    def _framed(self, prefix: list[int], ids: list[int], suffix: list[int]) -> ModelInput:
        room = self._room(len(prefix) + len(suffix), len(ids))
        return ModelInput(0, (*prefix, *self._limit.kept(ids, room), *suffix))

    def _room(self, fixed: int, wanted: int) -> int:
        room = self._limit.tokens - fixed
        if wanted > room and (room < 1 or not self._limit.side):
            raise TooLongError(fixed + wanted)
        return room


class PairTemplate(NamedTuple):
    """Formats a query and a document with a chat template. Truncation shortens the document."""

    template: ChatTemplate
    markers: Markers | None
    tokenizer: Tokenizer
    limit: Limit
    instruction: str
    adds_generation_prompt: bool

    def pair(self, reader: TextReader, query: str, document: str) -> ModelInput:
        if query.startswith("<|im_start|>system"):
            raise InvalidRequestError(
                "The query is already formatted, and samebit applies the model's template itself. "
                "Send the plain query and documents, and any instruction as `instruction`.",
                "query",
            )
        limit = self.limit
        if not limit.side:
            ids = self._encoded(query, document)
        else:
            room = limit.tokens - len(ids := self._encoded(query, ""))
            while room > 0:  # tokens may join across the document's edges
                ids = self._encoded(query, reader.cut(document, room, limit.side))
                room = room - excess if (excess := len(ids) - limit.tokens) > 0 else -1
            if room == 0 and document:
                raise TooLongError(f"over {limit.tokens}")
        if len(ids) > limit.tokens:
            raise TooLongError(len(ids))
        return ModelInput(0, tuple(ids))

    def _encoded(self, query: str, document: str) -> list[int]:
        texts = {"system": self.instruction} if self.instruction else {}
        texts |= {"query": query, "document": document}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        chat = Chat(messages, add_generation_prompt=self.adds_generation_prompt)
        text, most = checked_text(self.template.render_as_given(chat)), self.limit.tokens
        try:
            if not self.markers:
                runs = self.tokenizer.runs(text)
                return self.tokenizer.gather(runs, add_special_tokens=False, most=most + most)
            masked = self.template.render_as_given(self.markers.masked(chat))
            return self.markers.encode(text, masked, add_special_tokens=False, most=most + most)
        except TooManyTokensError as error:
            raise TooLongError(f"over {error.count}") from None
