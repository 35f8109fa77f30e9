"""The prompt types that the engine accepts, and their conversion to a `ModelInput`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict

from samebit.engine.inputs.chats import RenderedChat
from samebit.engine.inputs.images import (
    Pieces,
    append_span,
    ids_with_images,
    images_in,
    with_images,
)
from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, brief
from samebit.policy.requests import PROMPT
from samebit.policy.screening import Screen
from samebit.processing.chat.special_tokens import Markers
from samebit.processing.images.processor import DecodedImage, GivenImage, ProcessedImage
from samebit.processing.prompt_embeddings import InputEmbeddings, span_at, spans_over
from samebit.processing.tokenization.tokenizer import TooManyTokensError
from samebit.sampling_params import token_id_list
from samebit.step import EmbeddingSpan, ImageSpan, ModelInput

PLACEHOLDER_ID = 0  # the token id at a position that has only a prompt embedding


class TextPrompt(TypedDict):
    """A prompt given as text."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]  # "image": one, or a list of them
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    """A prompt given as token ids, some of which may be replaced by prompt embeddings."""

    prompt_token_ids: Sequence[int]
    input_embeddings: NotRequired[Sequence[InputEmbeddings] | None]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]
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
    images: Sequence[DecodedImage] = ()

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
        kept = self.input.slice(start, start + count)
        if any(span.start < kept.start or span.end > kept.end for span in self.input.images):
            message = "truncate_prompt_tokens would cut off an image, or a part of one."
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        return self._replace(text=None, input=kept.moved_to(0))


class Tokenized(NamedTuple):
    """A prompt's token ids, and what takes the place of some."""

    ids: list[int]
    embeddings: tuple[EmbeddingSpan, ...] = ()
    images: Sequence[ImageSpan] = ()
    processed: Sequence[ProcessedImage] = ()


def read_prompt(
    model: ModelInfo, prompt: Prompt, *, add_special_tokens: bool, most: int | None = None
) -> ParsedPrompt:
    """Validates and tokenizes a prompt.

    A text of far more than `most` tokens raises `TooManyTokensError`.
    """
    given = fields_of(prompt)
    ids, spans, images, processed = _tokenized(model, given, add_special_tokens, most)
    if isinstance(text := given.get("prompt"), RenderedChat):
        text = None if spans else text.texts[0]
    if spans and not model.takes_embeddings:
        raise InvalidRequestError(
            "This model's layers also read each token's id, so it takes no prompt embeddings.",
            "input_embeddings" if "input_embeddings" in given else "prompt_embeds",
        )
    if not ids:
        raise InvalidRequestError("The prompt is empty. It needs at least one token.", "prompt")
    model.check_ids("prompt", ids)
    has_placeholders = bool(spans) and "prompt_token_ids" not in given
    model_input = ModelInput(0, tuple(ids), spans, images=(*images,))
    decoded = [image.decoded for image in processed]
    return ParsedPrompt(text, model_input, given.get("cache_salt"), has_placeholders, decoded)


def _tokenized(
    model: ModelInfo, given: Mapping[str, Any], add_special_tokens: bool, most: int | None
) -> Tokenized:
    text, options = given.get("prompt"), given.get("mm_processor_kwargs")
    images = images_in(given.get("multi_modal_data", {}))
    if isinstance(text, RenderedChat):
        return read_chat(model, text, add_special_tokens=add_special_tokens, most=most)
    if images and given.keys() & {"prompt_embeds", "input_embeddings"}:
        message = "multi_modal_data needs a prompt of text or token ids, without embeddings."
        raise InvalidRequestError(message, "multi_modal_data")
    if "prompt_embeds" in given:
        span = span_at("prompt_embeds", 0, given["prompt_embeds"], model.hidden_size)
        return Tokenized([PLACEHOLDER_ID] * span.end, (span,))
    if "prompt_token_ids" in given:
        ids = token_id_list("prompt", given["prompt_token_ids"])
        if images:
            ids, spans, processed = ids_with_images(model, ids, images, options, most)
            return Tokenized(ids, (), spans, processed)
        return Tokenized(
            ids, spans_over(len(ids), given.get("input_embeddings", ()), model.hidden_size)
        )
    if text is None:
        return Tokenized([])
    pieces = Pieces([text], [text], [])
    return _read_pieces(model, pieces, images, options, None, add_special_tokens, most)


def read_chat(
    model: ModelInfo, chat: RenderedChat, *, add_special_tokens: bool, most: int | None = None
) -> Tokenized:
    pieces, markers = Pieces(chat.texts, chat.masked, chat.arrays), model.markers
    return _read_pieces(
        model, pieces, chat.images, chat.image_options, markers, add_special_tokens, most
    )


def _read_pieces(
    model: ModelInfo,
    pieces: Pieces,
    given: Sequence[GivenImage],
    options: Any,
    markers: Markers | None,
    add_special_tokens: bool,
    most: int | None,
) -> Tokenized:
    pieces, processed = with_images(model, pieces, given, options, most) if given else (pieces, [])
    ids, spans, images, tokenizer = list[int](), [], [], model.tokenizer
    for index, (text, masked) in enumerate(zip(pieces.texts, pieces.masked, strict=True)):
        for item in pieces.between[index - 1 : index]:
            if isinstance(item, ImageSpan):
                images.append(append_span(model, ids, item))
            else:
                spans.append(span := span_at("prompt_embeds", len(ids), item, model.hidden_size))
                ids += [PLACEHOLDER_ID] * (span.end - span.start)
        opens = add_special_tokens and not index
        if markers:
            ids += markers.encode(text, masked, add_special_tokens=opens, most=most)
        else:
            ids += tokenizer.gather(tokenizer.runs(text), add_special_tokens=opens, most=most)
        if most is not None and len(ids) > most and index < len(pieces.between):
            raise TooManyTokensError(len(ids))
    return Tokenized(ids, tuple(spans), images, processed)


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
