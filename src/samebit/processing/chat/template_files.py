"""Finds a chat template's source in a model's files, in a GGUF header or in --chat-template."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebit.errors import ConfigError, brief
from samebit.loading.files import read_json, read_text
from samebit.loading.gguf.header import Metadata
from samebit.loading.gguf.keys import MetadataReader

_TOOL_FILE = "additional_chat_templates/tool_use.jinja"
TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json", _TOOL_FILE)


def find_template(origin: Path | Metadata, override: str | None) -> str | None:
    """Returns the source of `override`, which is a path or a template, or else the model's own."""
    if override is not None:
        return _given_template(override)
    if not isinstance(origin, Path):
        return MetadataReader(origin, "tokenizer.").take("chat_template", str) or None
    if (origin / "chat_template.jinja").exists():
        return read_text(origin / "chat_template.jinja")
    names = TEMPLATE_FILES[1:3]
    if "vision_config" in read_json(origin / "config.json", optional=True):
        names = names[::-1]  # the processor's template is the one that shows images
    files = (read_json(origin / name, optional=True) for name in names)
    return next(filter(None, map(_template_in, files)), None)


def find_tool_template(origin: Path | Metadata) -> str | None:
    """Returns the separate template that a few models have for chats with tools."""
    if not isinstance(origin, Path):
        return MetadataReader(origin, "tokenizer.").take("chat_template.tool_use", str) or None
    if (path := origin / _TOOL_FILE).exists():
        return read_text(path)
    settings = read_json(origin / "tokenizer_config.json", optional=True)
    return _template_in(settings, "tool_use") or None


def is_path(given: str) -> bool:
    """Whether --chat-template names a file, and is not the template itself."""
    return "{{" not in given and "{%" not in given


def _given_template(text: str) -> str:
    """Reads --chat-template. JSON with a `chat_template` key is accepted under any file name."""
    if is_path(text):
        if not os.path.isfile(name := os.path.expanduser(text)):  # noqa: PTH111, PTH113
            raise ConfigError(f"--chat-template {brief(text, 200)} is no file and no template.")
        if name.lower().endswith(".json"):
            if source := _template_in(read_json(Path(name))):
                return source
            raise ConfigError(f"--chat-template {brief(text, 200)} has no chat_template.")
        text = read_text(Path(name))
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(text), dict) and "chat_template" in settings:
            return _template_in(settings)
    return text


def _template_in(settings: Mapping[str, Any], name: str = "default") -> str:
    match settings.get("chat_template"):
        case str(source) if name == "default":
            return source
        case list(named):
            for entry in named:
                match entry:
                    case {"name": found, "template": str(source)} if found == name:
                        return source
    return ""
