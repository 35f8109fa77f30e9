"""Reads the image files that a user attaches to a chat."""

import base64
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebit.errors import InvalidRequestError, brief
from samebit.processing.images.sources import MAX_BYTES


def typed_path(text: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    with suppress(ValueError):
        (unquoted,) = shlex.split(text)
        return text if os.path.lexists(text) else unquoted
    return text


def image_part(path: str) -> dict[str, Any]:
    """Returns a message's part with the file in a data URL, which any server takes."""
    from samebit.processing.images.decoding import open_image  # Pillow is slow to import

    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it has over {MAX_BYTES >> 20} MiB")
        kind = "image/" + str(open_image(data).format).lower().replace("mpo", "jpeg")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequestError(f"{brief(path, 200)} cannot be attached: {cause}.") from error
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
