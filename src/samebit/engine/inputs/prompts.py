"""The prompt types that the engine accepts, and their conversion to a `ModelInput`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict

from samebit.engine.inputs.chats import RenderedChat
from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, brief
from samebit.policy.requests import PROMPT
from samebit.policy.screening import Screen
from samebit.processing.prompt_embeddings import InputEmbeddings, span_at, spans_over
from samebit.processing.tokenization.tokenizer import TooManyTokensError
from samebit.sampling_params import token_id_list
from samebit.step import EmbeddingSpan, ModelInput

PLACEHOLDER_ID = 0  # the token id at a position that has only a prompt embedding


class TextPrompt(TypedDict):
    """A prompt given as text."""

    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    """A prompt given as token ids, some of which may be replaced by prompt embeddings."""

    prompt_token_ids: Sequence[int]
    input_embeddings: NotRequired[Sequence[InputEmbeddings] | None]
    prompt: NotRequired[str | None]  # only echoed in the output
    cache_salt: NotRequired[str | None]


class EmbedsPrompt(TypedDict):
    """A prompt given entirely as prompt embeddings."""

    prompt_embeds: Any  # a NumPy array or PyTorch tensor, [tokens, hidden]
    prompt: NotRequired[str | None]  # only echoed in the output
    cache_salt: NotRequired[str | None]


class ChatPrompt(TypedDict):
    """A prompt given as a chat that its template has already rendered."""

    prompt: RenderedChat
    cache_salt: NotRequired[str | None]


Prompt: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt | EmbedsPrompt | ChatPrompt
_FIELDS = {*TokensPrompt.__annotations__, *EmbedsPrompt.__annotations__}
_SCREEN = Screen("field of a prompt", PROMPT, lambda text, _: InvalidRequestError(text, "prompt"))


class ParsedPrompt(NamedTuple):
    """A prompt of any type, after tokenization."""

    text: str | None
    input: ModelInput
    cache_salt: str | None
    has_placeholders: bool = False  # whether the ids under the prompt embeddings are placeholders

    @property
    def real_ids(self) -> Sequence[int]:
        """The tokens that penalties and the detokenizer see."""
        ids = list(self.input.token_ids)
        for span in reversed(self.input.embeddings if self.has_placeholders else ()):
            del ids[span.start : span.end]
        return ids

    def truncated(self, count: int, side: str | None) -> "ParsedPrompt":
        """Returns at most `count` positions. The left side is cut unless `side` is right."""
        if (cut := self.input.end - count) <= 0:
            return self
        start = 0 if side == "right" else cut
        return self._replace(text=None, input=self.input.slice(start, start + count).moved_to(0))


def read_prompt(
    model: ModelInfo, prompt: Prompt, *, add_special_tokens: bool, most: int | None = None
) -> ParsedPrompt:
    """Validates and tokenizes a prompt.

    A text of far more than `most` tokens raises `TooManyTokensError`.
    """
    given, spans = fields_of(prompt), tuple[EmbeddingSpan, ...]()
    text, tokenizer = given.get("prompt"), model.tokenizer
    if isinstance(text, RenderedChat):
        ids, spans = read_chat(model, text, add_special_tokens=add_special_tokens, most=most)
        text = None if spans else text.texts[0]
    elif "prompt_embeds" in given:
        spans = (span_at("prompt_embeds", 0, given["prompt_embeds"], model.hidden_size),)
        ids = [PLACEHOLDER_ID] * spans[0].end
    elif "prompt_token_ids" in given:
        ids = token_id_list("prompt", given["prompt_token_ids"])
        spans = spans_over(len(ids), given.get("input_embeddings", ()), model.hidden_size)
    elif text is not None:
        runs = tokenizer.runs(text)
        ids = tokenizer.gather(runs, add_special_tokens=add_special_tokens, most=most)
    else:
        ids = []
    if spans and not model.takes_embeddings:
        raise InvalidRequestError(
            "This model's layers also read each token's id, so it takes no prompt embeddings.",
            "input_embeddings" if "input_embeddings" in given else "prompt_embeds",
        )
    if not ids:
        raise InvalidRequestError("The prompt is empty. It needs at least one token.", "prompt")
    model.check_ids("prompt", ids)
    has_placeholders = bool(spans) and "prompt_token_ids" not in given
    return ParsedPrompt(
        text, ModelInput(0, tuple(ids), spans), given.get("cache_salt"), has_placeholders
    )


def read_chat(
    model: ModelInfo, chat: RenderedChat, *, add_special_tokens: bool, most: int | None = None
) -> tuple[list[int], tuple[EmbeddingSpan, ...]]:
    """Returns a rendered chat's token ids and its spans of prompt embeddings."""
    ids: list[int] = []
    spans, tokenizer = [], model.tokenizer
    for index, (text, masked) in enumerate(zip(chat.texts, chat.masked, strict=True)):
        if index:
            array = chat.arrays[index - 1]
            spans.append(span := span_at("prompt_embeds", len(ids), array, model.hidden_size))
            ids += [PLACEHOLDER_ID] * (span.end - span.start)
        opens = add_special_tokens and not index
        if model.markers:
            ids += model.markers.encode(text, masked, add_special_tokens=opens, most=most)
        else:
            ids += tokenizer.gather(tokenizer.runs(text), add_special_tokens=opens, most=most)
        if most is not None and len(ids) > most and index < len(chat.arrays):
            raise TooManyTokensError(len(ids))
    return ids, tuple(spans)


def fields_of(prompt: Prompt) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    given = _SCREEN.check({k: value for k, value in prompt.items() if value is not None}, _FIELDS)
    for name, value in given.items():
        if name in ("prompt", "cache_salt") and not isinstance(value, str | RenderedChat):
            raise InvalidRequestError(f"{name} must be a string, not {brief(value)}.", name)
    if "prompt_embeds" in given and "prompt_token_ids" in given:
        message = "prompt_embeds is a whole prompt. For spans over token ids, use input_embeddings."
        raise InvalidRequestError(message, "prompt_embeds")
    if "input_embeddings" in given and "prompt_token_ids" not in given:
        raise InvalidRequestError(
            "input_embeddings needs a prompt of token ids.", "input_embeddings"
        )
    return given
