"""Decodes an image to the pixels that a viewer shows. Errors are `ValueError`s with a clause."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from samebit.models.vision.base import Pixels

MAX_SIDE = 2**16
MAX_PIXELS, MAX_JPEG_PIXELS = 2**26, 2**28  # the largest phone cameras give 200 million
MAX_SCANS = 64  # of a progressive JPEG. Each is a pass over all pixels, and encoders write 10.
_ORIENTATION = 0x0112
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE = (255, 255, 255, 255)

# By the bytes that a file starts with. `Image.open` would apply a limit that is lower and global.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
}


def open_image(given: object) -> Image.Image:
    """Takes a file's bytes, a PIL image or an array. It checks what it can without decoding."""
    if isinstance(given, bytes):
        image = _open_file(given)
    elif isinstance(given, Image.Image):
        image = given
    elif isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.ndim in (2, 3):
        if given.ndim == 3 and given.shape[2] not in (3, 4):
            raise ValueError(f"its shape is {given.shape}, and not height, width and channels")
        with _as_damage():
            image = Image.fromarray(given)
    else:
        raise ValueError("it must be a PIL image, a file's bytes, or an array of bytes")
    (width, height), is_jpeg = image.size, image.format in ("JPEG", "MPO", None)
    limit = MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
    if not 0 < width * height <= limit or max(image.size) > MAX_SIDE:
        raise ValueError(
            f"it is {width} by {height} pixels, and the limits are {limit} in all and "
            f"{MAX_SIDE} a side"
        )
    return image


def pixels_of(image: Image.Image) -> Pixels:
    """Returns it upright, in 8-bit RGB, and on white where it is transparent."""
    with _as_damage():
        image.load()
        turn = None
        with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
            turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
        image = image if turn is None else image.transpose(turn)
        if image.mode in ("F", "I"):
            raise ValueError(f"its mode {image.mode} has no fixed range")
        if image.mode.startswith("I;16"):
            image = _narrowed(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, _WHITE), image.convert("RGBA")
            )
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _open_file(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp":
        raise ValueError("it is HEIC or AVIF. Convert it to JPEG or PNG")
    if not (
        reader := next((own for start, own in _READERS.items() if data.startswith(start)), None)
    ):
        raise ValueError("it is not PNG, JPEG, WebP or GIF")
    with _as_damage():
        reader(io.BytesIO(data)).verify()  # of a PNG's checksums
        image = reader(file := io.BytesIO(data))
        is_animated = getattr(image, "is_animated", False)
    if image.format == "JPEG":  # the header has been read, and these markers end it and begin scans
        if (end := data.find(b"\xff\xd9", file.tell())) < 0:
            raise ValueError("it is cut short")
        if data.count(b"\xff\xda", file.tell(), end) > MAX_SCANS:
            raise ValueError(f"it has over {MAX_SCANS} scans")
    if is_animated:
        raise ValueError("it is animated. Send its frames as images")
    return image


def _narrowed(image: Image.Image) -> Image.Image:
    """Keeps the high byte of 16-bit grey, as Pillow does of 16-bit colour. It would clip these."""
    wide = np.asarray(image)
    narrow = (wide >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        narrow[wide == clear] = 255
    return Image.fromarray(narrow)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ValueError("there is too little memory to decode it") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"it cannot be decoded: {str(error)[:100]!r}") from None
