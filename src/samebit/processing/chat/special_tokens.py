"""Keeps text in a chat's messages from being tokenized as the special tokens that mark turns.

A chat is rendered twice. In the second copy, the caller's text is masked so that it keeps its
length and spells no marker. A marker counts as the template's only if the copy has it too.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from samebit.errors import InvalidRequestError, brief
from samebit.processing.chat.messages import IMAGE, Message
from samebit.processing.chat.template import Chat
from samebit.processing.tokenization.tokenizer import Tokenizer
from samebit.processing.tokenization.windows import Tokens, tokenize

# Models write these in replies that clients send back, and system prompts describe them.
_REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_OTHER_TAGS = (
    *("<tool_response>", "</tool_response>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
    *("<|tool_call|>", "<|/tool_call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>", "<|channel>", "<channel|>"),
)
# Phi-4-mini's and gpt-oss's, which their templates do not mention, and which may not be special.
_UNDECLARED_TAGS = ("<|tool_call|>", "<|/tool_call|>", "<|tool_response|>", "<|constrain|>")
_SHIELDS = {"<": "\ud800", "[": "\ud801"}  # lone surrogates, which no valid prompt holds

_Found = tuple[int, tuple[int, int]]  # a marker's id, and its span in a text


class Markers:
    """Tokenizes a chat so that only the template can write special tokens.

    The markers are the special tokens, and the added tokens that the templates use as tags. Those
    count because some tokenizers, such as DeepSeek's, do not declare their role tokens special.
    """

    def __init__(self, tokenizer: Tokenizer, templates: Iterable[str]) -> None:
        self._tokenizer, source = tokenizer, "\n".join([*templates, *_UNDECLARED_TAGS])
        self._texts = {
            token_id: text
            for token_id, text in tokenizer.added_tokens.items()
            if (token_id in tokenizer.special_ids and text.strip())
            or (text[0] in "<[" and len(text) > 2 and text in source and text not in _REPLY_TAGS)
        }
        # Its first character alone is masked, so that no template can join or trim its way to one.
        self._starts = sorted({t if t[0].isalnum() else t[0] for t in self._texts.values()})
        self._unknown = tokenizer.token_id(tokenizer.special_tokens.get("unk_token", ""))

    def masked(self, chat: Chat) -> Chat:
        try:
            return chat._replace(
                messages=[*map(self._masked_message, chat.messages)],
                tools=self._mask(chat.tools),
                variables=self._mask(chat.variables),
            )
        except RecursionError as error:
            raise InvalidRequestError("The chat is nested too deeply.", "messages") from error

    def encode(
        self, text: str, masked: str, *, add_special_tokens: bool, most: int | None
    ) -> list[int]:
        """Returns the ids of a rendered chat. `masked` is the rendering of its masked copy."""
        gather = partial(self._tokenizer.gather, add_special_tokens=add_special_tokens, most=most)
        found: list[_Found] = []
        ids = gather(self._noting(text, found))
        if self._mask(text) != self._mask(masked):  # the template acts on what was masked
            expected: list[_Found] = []
            gather(self._noting(masked, expected))
            if [token_id for token_id, _ in found] != [token_id for token_id, _ in expected]:
                raise _refusal("a special token that the chat template acts on")
            return ids
        own = [(i, span) for i, span in found if masked.find(self._texts[i], *span) >= 0]
        return ids if len(own) == len(found) else gather(self._plain_runs(text, own))

    def _noting(self, text: str, found: list[_Found]) -> Iterator[Tokens]:
        for run in self._tokenizer.runs(text):
            found += (token for token in zip(*run, strict=True) if token[0] in self._texts)
            yield run

    def _plain_runs(self, text: str, own: Sequence[_Found]) -> Iterator[Tokens]:
        """Tokenizes with the template's markers under secret names, which no other text spells."""
        names, tokenizer, real_ids = self._renamed
        pieces, done = [], 0
        for token_id, span in own:
            start = text.index(self._texts[token_id], *span)
            pieces += [text[done:start], names[token_id]]
            done = start + len(self._texts[token_id])
        for run in tokenize(tokenizer, "".join([*pieces, text[done:]])):
            for token_id in (self._texts.keys() & run.ids) - real_ids.keys() - {self._unknown}:
                raise _refusal(f"{brief(self._texts[token_id])}, which has no spelling as text")
            yield run._replace(ids=[*map(real_ids.get, run.ids, run.ids)])

    @cached_property
    def _renamed(self) -> tuple[dict[int, str], tokenizers.Tokenizer, dict[int, int]]:
        secret = secrets.token_hex(8)
        names = {token_id: f"<{secret}{token_id}>" for token_id in self._texts}
        return names, *self._tokenizer.renamed(names)

    def _masked_message(self, message: Message) -> Message:
        has_tags = message["role"] in ("system", "assistant")
        return {
            key: self._mask(value, keep_tags=has_tags and key == "content")
            for key, value in message.items()
        }

    def _mask(self, value: Any, keep_tags: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {self._mask(key): self._mask(item, keep_tags) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (tuple if isinstance(value, tuple) else list)(
                self._mask(item, keep_tags) for item in value
            )
        if not isinstance(value, str) or value == IMAGE:
            return value
        for tag in _REPLY_TAGS + _OTHER_TAGS if keep_tags else ():
            value = value.replace(tag, _SHIELDS[tag[0]] + tag[1:])
        for start in self._starts:
            value = value.replace(start, "~" + start[1:])
        for start, shield in _SHIELDS.items() if keep_tags else ():
            value = value.replace(shield, start)
        return value


def _refusal(what: str) -> InvalidRequestError:
    remedy = "Remove it, or start with --trust-special-tokens if every caller is trusted."
    return InvalidRequestError(f"The messages hold {what}. {remedy}", "messages")
