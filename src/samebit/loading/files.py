"""Reads a model's small text files."""

import json
from pathlib import Path
from typing import Any

from samebit.errors import ModelError
from samebit.loading.bad_downloads import LFS_POINTER, download_hint


def read_text(path: Path) -> str:
    """Reads UTF-8, or the UTF-16 that Windows tools write, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
        if data.startswith(LFS_POINTER):
            raise ModelError(f"Cannot use {path}.{download_hint(path)}")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text (byte {error.start}).") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty one if an optional file is missing."""
    if optional and not path.exists():
        return {}
    if not isinstance(value := parse_json_file(path), dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value


def parse_json_file(path: Path) -> object:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.{download_hint(path)}") from error
