"""Turns a prompt's images into tiles, and into the text that goes around them."""

import hashlib
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebit.backends.cpu import _native
from samebit.cancellation import check_cancelled
from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.model_config import validated
from samebit.models.vision.base import Pixels, Size, VisionConfig
from samebit.processing.images.sources import MediaAccess
from samebit.processing.tokenization.tokenizer import TooManyTokensError
from samebit.step import ImageSpan, Tile

MAX_TOTAL_PIXELS, MAX_TOTAL_BYTES = 2**31, 2**28  # of one prompt's images, and of their files
MAX_TILE_BYTES = 2**29  # of one prompt's images after scaling, which can enlarge them
MAX_FETCH_SECONDS = 30.0  # a prompt begins no fetch after this
_decoding = threading.Lock()  # a small file can be a large image
_FILTERS = {1: _native.Filter.lanczos, 2: _native.Filter.bilinear, 3: _native.Filter.bicubic}


class GivenImage(NamedTuple):
    """An image as a caller gave it, with the name of its field."""

    where: str
    source: object  # a URL, a file's bytes, a PIL image or an array

    @property
    def is_inline(self) -> bool:
        return not isinstance(self.source, str) or self.source[:5].lower() == "data:"


class DecodedImage(NamedTuple):
    """What identifies an image's pixels."""

    digest: str  # SHA-256 of the height, the width and the pixels
    is_settled: bool  # by the request alone. A URL's content or a lossy decoder could change them.


class ProcessedImage(NamedTuple):
    """An image's tiles, each in a span from position 0, and the text before, between and after."""

    decoded: DecodedImage
    spans: Sequence[ImageSpan]
    texts: Sequence[str]


@dataclass(frozen=True)
class ImageProcessor:
    """Reads images for one vision encoder. It is thread-safe."""

    config: VisionConfig
    token_id: int  # which stands at an image's positions
    access: MediaAccess
    max_images: int

    def process(
        self, images: Sequence[GivenImage], options: Mapping[str, Any] | None, most: int | None
    ) -> list[ProcessedImage]:
        """Raises `TooManyTokensError` before it decodes any, if they need over `most` positions."""
        from samebit.processing.images.decoding import open_image  # Pillow is slow to import

        if len(images) > self.max_images:
            raise InvalidRequestError(
                f"The prompt has {len(images)} images, and --limit-mm-per-prompt allows "
                f"{self.max_images}.",
                images[-1].where,
            )
        config, opened, tokens, pixels, size = self._with(options), [], 0, 0, 0
        deadline, side = time.monotonic() + MAX_FETCH_SECONDS, config.patch_size * config.merge_size
        for given in images:
            check_cancelled()
            where, source = given
            with _refusing(where):
                if not given.is_inline and time.monotonic() > deadline:
                    raise ValueError(f"the ones before it took over {MAX_FETCH_SECONDS:g} s")
                data = self.access.read(source) if isinstance(source, str) else source
                opened.append((given, image := open_image(data)))
                pixels, size = (
                    pixels + math.prod(image.size),
                    size + len(data if isinstance(data, bytes) else b""),
                )
                if pixels > MAX_TOTAL_PIXELS or size > MAX_TOTAL_BYTES:
                    limits = f"{MAX_TOTAL_PIXELS} pixels or {MAX_TOTAL_BYTES >> 20} MiB"
                    raise ValueError(f"with it, the prompt's images have over {limits}")
                sizes = config.tiling(image.height, image.width).sizes
            if (tokens := tokens + sum(math.prod(config.grid(own)) for own in sizes)) > (
                most or math.inf
            ):
                raise TooManyTokensError(tokens)
            if 3 * tokens * side**2 > MAX_TILE_BYTES:
                message = f"The images up to {where} are scaled to over {MAX_TILE_BYTES >> 20} MiB."
                raise InvalidRequestError(f"{message} Send fewer, or scale them less.", where)
        opened.reverse()  # each is dropped once it has been cut
        processed = []
        while opened:
            with _decoding:
                processed.append(_processed(config, *opened.pop()))
        return processed

    def _with(self, options: Mapping[str, Any] | None) -> VisionConfig:
        try:
            return with_options(self.config, options)
        except ModelError as error:
            raise InvalidRequestError(str(error), "mm_processor_kwargs") from error


def with_options(config: VisionConfig, options: Mapping[str, Any] | None) -> VisionConfig:
    """Applies `mm_processor_kwargs`. They can change only how an image is cut and scaled."""
    if not options:
        return config
    if not isinstance(options, Mapping) or not options.keys() <= {*config.options}:
        raise ModelError(
            f"For this model, mm_processor_kwargs is an object of {' or '.join(config.options)}, "
            f"and not {brief(options)}."
        )
    return validated(type(config), config.model_dump() | dict(options), "mm_processor_kwargs")


def _processed(config: VisionConfig, given: GivenImage, image: Any) -> ProcessedImage:
    from samebit.processing.images.decoding import pixels_of

    check_cancelled()
    with _refusing(given.where):
        pixels = pixels_of(image)
        texts = config.tiling(*pixels.shape[:2]).texts
    hasher, spans = hashlib.sha256(b"%d %d " % pixels.shape[:2]), []
    hasher.update(pixels.data)
    for own in config.cut(pixels, partial(resize, kind=config.resample)):
        rows, columns = config.grid(own.shape[:2])
        tile, grid = Tile.of(hasher.digest(), own), columns if config.has_grid_rope else None
        spans.append(ImageSpan(0, rows * columns, tile, grid, config.is_two_way))
    decoded = DecodedImage(hasher.hexdigest(), given.is_inline and image.format in ("PNG", "GIF"))
    return ProcessedImage(decoded, spans, texts)


def resize(pixels: Pixels, size: Size, kind: int) -> Pixels:
    """`kind` is Pillow's number of the filter."""
    resized = np.empty((*size, 3), np.uint8)
    _native.resize(np.ascontiguousarray(pixels), resized, _FILTERS[kind])
    return resized


@contextmanager
def _refusing(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"The image at {where} is refused: {error}.", where) from None
