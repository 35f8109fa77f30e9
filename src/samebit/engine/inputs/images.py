"""Puts a prompt's images where its placeholders are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, brief
from samebit.processing.images.processor import GivenImage, ProcessedImage
from samebit.step import ImageSpan


class Pieces(NamedTuple):
    """A prompt as texts with something between each two: prompt embeddings, or an image's span."""

    texts: Sequence[str]
    masked: Sequence[str]  # the same texts, with only the template's own markers in them
    between: Sequence[Any]


def images_in(data: object) -> list[GivenImage]:
    """Reads a prompt's `multi_modal_data`."""
    if not isinstance(data, Mapping) or not {key for key in data if data[key] is not None} <= {
        "image"
    }:
        message = f'multi_modal_data can have only "image", and is {brief(data)}.'
        raise InvalidRequestError(message, "multi_modal_data")
    given = data.get("image")
    images = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [GivenImage(f"multi_modal_data.image[{i}]", own) for i, own in enumerate(images)]


def with_images(
    model: ModelInfo, pieces: Pieces, images: Sequence[GivenImage], options: Any, most: int | None
) -> tuple[Pieces, list[ProcessedImage]]:
    """Cuts the texts at the placeholders that are the template's own."""
    processor = model.require_images(images[0].where)
    mark = processor.config.placeholder
    _require_placeholders(mark, sum(own.count(mark) for own in pieces.masked), images)
    processed = processor.process(images, options, most)
    texts, masks, between, left = list[str](), list[str](), list[Any](), iter(processed)
    for index, (text, masked) in enumerate(zip(pieces.texts, pieces.masked, strict=True)):
        between += pieces.between[index - 1 : index]
        first, *rest = zip(_split_like(text, masked, mark), masked.split(mark), strict=True)
        texts.append(first[0])
        masks.append(first[1])
        for following in rest:
            _, spans, (before, *after) = next(left)
            between += spans
            for own, part in zip((texts, masks), following, strict=True):
                own[-1] += before
                own += after
                own[-1] += part
    return Pieces(texts, masks, between), processed


def ids_with_images(
    model: ModelInfo, ids: list[int], images: Sequence[GivenImage], options: Any, most: int | None
) -> tuple[list[int], list[ImageSpan], list[ProcessedImage]]:
    """The same for a prompt of token ids, with one placeholder for each image."""
    processor, tokenizer = model.require_images(images[0].where), model.tokenizer
    mark = tokenizer.token_id(processor.config.placeholder)
    _require_placeholders(processor.config.placeholder, ids.count(mark or 0), images)
    processed = processor.process(images, options, most)
    expanded, spans, left = list[int](), [], iter(processed)
    for token_id in ids:
        if token_id != mark:
            expanded.append(token_id)
            continue
        _, own, texts = next(left)
        for text, span in zip(texts, [*own, None], strict=True):
            expanded += tokenizer.encode(text, add_special_tokens=False)
            spans += [append_span(model, expanded, span)] if span else []
    return expanded, spans, processed


def append_span(model: ModelInfo, ids: list[int], span: ImageSpan) -> ImageSpan:
    """Adds a span's positions to `ids`, and returns it in its place."""
    placed = replace(span, start=len(ids), end=len(ids) + span.end)
    ids += [model.require_images("prompt").token_id] * span.end
    return placed


def _require_placeholders(mark: str, count: int, images: Sequence[GivenImage]) -> None:
    if count != len(images):
        is_chat = not images[0].where.startswith("multi_modal_data")
        remedy = "The chat template may show them only in a user's message." if is_chat else ""
        message = f"The prompt has {len(images)} images, and {count} of their mark {mark}. {remedy}"
        raise InvalidRequestError(message.rstrip(), images[0].where)


def _split_like(text: str, masked: str, mark: str) -> list[str]:
    """Splits `text` where `masked` has the mark. Elsewhere it is a caller's plain text."""
    if text.count(mark) == masked.count(mark):
        return text.split(mark)
    parts, start = [], 0
    for own in masked.split(mark):
        parts.append(text[start : start + len(own)])
        start += len(own) + len(mark)
    if mark.join(parts) != text:
        raise InvalidRequestError(f"The messages hold {mark} as text. Remove it.", "messages")
    return parts
