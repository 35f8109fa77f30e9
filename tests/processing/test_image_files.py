"""Image files as phones and screenshot tools write them, and as they get damaged."""

import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile

from samebit.processing.images.decoding import open_image, pixels_of
from tests.support.vision import encoded, picture

IMAGE = picture("a")
PIXELS = np.array(IMAGE)
GREY = PIXELS[..., :1].repeat(3, axis=2)
# How a camera stores a picture that is upright under each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def decoded(data):
    return pixels_of(open_image(data))


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values()))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_a_picture_is_turned_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](PIXELS))
    pixels = decoded(encoded(stored, kind, exif=exif, lossless=True, quality=100, subsampling=0))
    assert np.abs(pixels - PIXELS.astype(int)).max() <= 4 * (kind == "JPEG")


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_what_is_transparent_is_white(kind):
    given = np.array([[[9, 8, 7, 0], [9, 8, 7, 255], [0, 0, 0, 128]]], np.uint8)
    pixels = decoded(encoded(Image.fromarray(given), kind, lossless=True))
    assert pixels.tolist() == [[[255] * 3, [9, 8, 7], [127] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    (image := Image.frombytes("P", (2, 1), b"\0\1")).putpalette([1, 2, 3, 4, 5, 6])
    assert decoded(encoded(image, kind, transparency=1)).tolist() == [[[1, 2, 3], [255] * 3]]


def test_grey_of_any_depth():
    grey = PIXELS[..., 0]
    for stored in (grey, grey.astype(np.uint16) * 257, np.stack([grey, grey | 255], axis=2)):
        assert np.array_equal(decoded(encoded(Image.fromarray(stored))), GREY)
    assert np.array_equal(decoded(encoded(Image.fromarray(grey > 99))), (GREY > 99) * 255)


def test_colour_of_16_bits():
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in PIXELS)
    assert np.array_equal(decoded(png(*IMAGE.size, 16, 2, rows)), PIXELS)


@pytest.mark.parametrize(
    "data",
    [
        encoded(IMAGE.convert("CMYK"), "JPEG", quality=100),
        encoded(IMAGE, "JPEG", quality=100, subsampling=0, progressive=True),
        encoded(IMAGE, "JPEG", quality=100, subsampling=0) + b"the video of a motion photo",
        encoded(
            IMAGE, "MPO", quality=100, subsampling=0, save_all=True, append_images=[picture("b")]
        ),
    ],
    ids=["CMYK", "progressive", "trailer", "with a gain map"],
)
def test_other_kinds_of_jpeg(data):
    assert np.abs(decoded(data) - PIXELS.astype(int)).max() <= 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not PNG, JPEG"),
        (b"<svg/>", "not PNG, JPEG"),
        (encoded(IMAGE, "TIFF"), "not PNG, JPEG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (encoded(IMAGE)[:-200], "cannot be decoded"),
        (encoded(IMAGE)[:200] + b"x" + encoded(IMAGE)[201:], "cannot be decoded"),
        (encoded(IMAGE, "JPEG")[:-200], "cut short"),
        (encoded(IMAGE, "WEBP")[:-200], "cannot be decoded"),
        (encoded(IMAGE, "GIF", save_all=True, append_images=[picture("b")]), "animated"),
        (encoded(IMAGE, "JPEG")[:-2] + b"\xff\xda" * 65 + b"\xff\xd9", "over 64 scans"),
        (png(10000, 10000, 8, 2, b""), "10000 by 10000 pixels"),
        (png(2**17, 1, 8, 2, b""), "65536 a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_it_is_decoded(data, message):
    with (
        mock.patch.object(ImageFile.ImageFile, "load") as load,
        pytest.raises(ValueError, match=message),
    ):
        open_image(data)
    assert not load.called


def test_too_few_rows_are_refused_and_not_filled_in():
    with pytest.raises(ValueError, match="cannot be decoded"):
        decoded(png(10, 10, 8, 0, bytes(11 * 5 + 3)))


def test_the_largest_phone_picture_is_within_the_limits():
    data = bytearray(encoded(IMAGE, "JPEG"))
    struct.pack_into(">2H", data, data.index(b"\xff\xc0") + 5, 12240, 16320)
    assert open_image(bytes(data)).size == (16320, 12240)


def test_damaged_exif_does_not_hide_a_picture():
    assert np.array_equal(decoded(encoded(IMAGE, exif=b"Exif\0\0rubbish")), PIXELS)
    entries = struct.pack("<HHHII", 2, 0x0112, 3, 1, 3) + struct.pack(
        "<HHI4sI", 0x011A, 2, 3, b"72", 0
    )
    turned = encoded(Image.fromarray(STORED[3](PIXELS)), exif=b"Exif\0\0II*\0\x08\0\0\0" + entries)
    assert np.array_equal(decoded(turned), PIXELS)  # its resolution is a text
