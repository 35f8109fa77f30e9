"""The forms that a prompt may take, and how each becomes the model's input."""

import dataclasses
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict

from samebit.engine.served import ServedModel
from samebit.errors import InvalidRequestError, brief, did_you_mean
from samebit.inputs.embeddings import InputEmbeddings, span_at, spans_over
from samebit.sampling.params import token_id_list
from samebit.step import EmbeddingSpan, ModelInput

PLACEHOLDER_ID = 0  # at a position that has an embedding and no token


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    input_embeddings: NotRequired[Sequence[InputEmbeddings] | None]
    prompt: NotRequired[str | None]  # the text that the ids stand for, only to be handed back
    cache_salt: NotRequired[str | None]


class EmbedsPrompt(TypedDict):
    prompt_embeds: Any  # NumPy's or PyTorch's, [tokens, hidden]
    prompt: NotRequired[str | None]  # only to be handed back
    cache_salt: NotRequired[str | None]


Prompt: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt | EmbedsPrompt
_FIELDS = {*TokensPrompt.__annotations__, *EmbedsPrompt.__annotations__}


class _Interleaved(NamedTuple):
    """A chat with embeddings in it: there is one more text than there are arrays."""

    texts: Sequence[str]
    arrays: Sequence[Any]


class ReadPrompt(NamedTuple):
    text: str | None
    input: ModelInput
    cache_salt: str | None
    has_placeholders: bool = False  # every position of a span is one

    @property
    def real_ids(self) -> Sequence[int]:
        """The tokens that penalties and the detokenizer see."""
        ids = list(self.input.token_ids)
        for span in reversed(self.input.embeddings if self.has_placeholders else ()):
            del ids[span.start : span.end]
        return ids

    def tail(self, count: int) -> "ReadPrompt":
        if (cut := self.input.end - count) <= 0:
            return self
        kept = filter(None, (span.within(cut, self.input.end) for span in self.input.embeddings))
        spans = (dataclasses.replace(s, start=s.start - cut, end=s.end - cut) for s in kept)
        return self._replace(text=None, input=ModelInput(0, self.input.token_ids[cut:], (*spans,)))


def chat_prompt(
    model: ServedModel, messages: object, decode: Callable[[str, Any], Any], **options: Any
) -> TextPrompt | EmbedsPrompt:
    """`decode` gives the array of a `prompt_embeds` part, from its place and its data."""
    mark, arrays = uuid.uuid4().hex, []  # no text can imitate the mark, and no token keeps it

    def embed(where: str, data: Any) -> str:
        arrays.append(decode(where, data))
        return f"{mark}{len(arrays) - 1}{mark}"

    text = model.chat_template(with_tools=bool(options.get("tools"))).render(
        messages, embed=embed, **options
    )
    if not arrays:
        return {"prompt": text}
    pieces = re.split(rf"{mark}(\d+){mark}", text)
    if {*map(int, pieces[1::2])} != {*range(len(arrays))}:
        raise InvalidRequestError("The chat template leaves out a prompt_embeds part.", "messages")
    return {"prompt_embeds": _Interleaved(pieces[::2], [arrays[int(i)] for i in pieces[1::2]])}


def read_prompt(model: ServedModel, prompt: Prompt, *, add_special_tokens: bool) -> ReadPrompt:
    given, spans = _fields_of(prompt), tuple[EmbeddingSpan, ...]()
    if "prompt_embeds" in given:
        ids, spans = _interleave(model, given["prompt_embeds"], add_special_tokens)
    elif "prompt_token_ids" in given:
        ids = token_id_list("prompt", given["prompt_token_ids"])
        spans = spans_over(len(ids), given.get("input_embeddings", ()), model.hidden_size)
    elif "prompt" in given:
        ids = model.tokenizer.encode(given["prompt"], add_special_tokens=add_special_tokens)
    else:
        ids = []
    if not ids:
        raise InvalidRequestError("The prompt is empty. It needs at least one token.", "prompt")
    model.check_ids("prompt", ids)
    read = ModelInput(0, tuple(ids), spans)
    return ReadPrompt(given.get("prompt"), read, given.get("cache_salt"), "prompt_embeds" in given)


def _fields_of(prompt: Prompt) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    given = {name: value for name, value in prompt.items() if value is not None}
    for name, value in given.items():
        if name not in _FIELDS:
            hint = did_you_mean(str(name), _FIELDS)
            raise InvalidRequestError(f"A prompt has no field {brief(name)}.{hint}", "prompt")
        if name in ("prompt", "cache_salt") and not isinstance(value, str):
            raise InvalidRequestError(f"{name} must be a string, not {brief(value)}.", name)
    if "prompt_embeds" in given and "prompt_token_ids" in given:
        message = "prompt_embeds is a whole prompt. For spans over token ids, use input_embeddings."
        raise InvalidRequestError(message, "prompt_embeds")
    if "input_embeddings" in given and "prompt_token_ids" not in given:
        raise InvalidRequestError(
            "input_embeddings needs a prompt of token ids.", "input_embeddings"
        )
    return given


def _interleave(
    model: ServedModel, given: Any, add_special_tokens: bool
) -> tuple[list[int], tuple[EmbeddingSpan, ...]]:
    encode, is_chat = model.tokenizer.encode, isinstance(given, _Interleaved)
    texts, arrays = given if is_chat else (["", ""], [given])
    ids, spans = encode(texts[0], add_special_tokens=add_special_tokens and is_chat), []
    for array, text in zip(arrays, texts[1:], strict=True):
        spans.append(span := span_at("prompt_embeds", len(ids), array, model.hidden_size))
        ids += [PLACEHOLDER_ID] * (span.end - span.start) + encode(text, add_special_tokens=False)
    return ids, tuple(spans)
