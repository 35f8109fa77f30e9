"""Resolves a model's name to its source: a safetensors folder or repository, or GGUF files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.checkpoint import INDEX_FILE
from samebit.loading.files import read_json
from samebit.loading.generation_config import OWN_DEFAULTS, GenerationOptions
from samebit.loading.gguf.config import config_of, generation_of, modules_of
from samebit.loading.gguf.header import MAGIC
from samebit.loading.gguf.keys import MetadataReader
from samebit.loading.gguf.names import choose, is_gguf_name, models_in, parts_of, split_tag, tagged
from samebit.loading.gguf.source import GgufSource
from samebit.loading.gguf.vocabulary import read_vocabulary
from samebit.loading.hub import DEFAULT_HUB, Hub, ModelSource
from samebit.loading.model_config import ModelSettings, parse_settings, read_config, read_settings
from samebit.loading.pooling import (
    Head,
    PoolingOptions,
    pooling_task,
    read_head,
    with_pooling,
    without_head,
)
from samebit.loading.sentence_transformers import Modules, read_modules
from samebit.models.families import ENCODERS

Source: TypeAlias = ModelSource | GgufSource
_GENERATES = PoolingOptions()


def find_model(name: str, revision: str | None = None, hub: Hub = DEFAULT_HUB) -> Source:
    """Returns a model's source. Without a tag, safetensors files are preferred to GGUF."""
    return _find(name, revision, hub, ("model.safetensors", INDEX_FILE))


def find_tokenizer(name: str, revision: str | None, hub: Hub) -> Source:
    return _find(name, revision, hub, ("tokenizer.json",))


def settings_of(
    source: Source,
    overrides: Mapping[str, Any],
    generation: GenerationOptions = OWN_DEFAULTS,
    options: PoolingOptions = _GENERATES,
) -> ModelSettings:
    if isinstance(source, ModelSource):
        config, where = read_config(source.folder), "config.json"
        modules = Modules() if options.task == "generate" else read_modules(source)
    else:
        config, where = config_of(source.description, overrides), "the GGUF"
        modules = modules_of(config, overrides)
    given = {**config, **overrides}
    head, is_encoder = read_head(given), str(given.get("model_type")) in ENCODERS
    if task := pooling_task(head, modules, options.task, is_encoder=is_encoder):
        rest = {key: value for key, value in overrides.items() if key not in Head.model_fields}
        body = without_head(config | {"architectures": head.architectures})
        settings = parse_settings(body, {}, rest, where=where)
        return with_pooling(settings, task, head, modules, options.pooler)
    if isinstance(source, ModelSource):
        return read_settings(source.folder, overrides, generation)
    own = generation_of(source.description.metadata) if generation.uses_own else {}
    return parse_settings(config, own, overrides, generation, where=where)


def ordinary_tokens(source: Source) -> object:
    """Returns the ids of the non-added tokens, to compare vocabularies. None if there are none."""
    if isinstance(source, GgufSource):
        keys = MetadataReader(source.description.metadata, "tokenizer.ggml.")
        return read_vocabulary(keys).ordinary() or None
    tokenizer = read_json(source.folder / "tokenizer.json", optional=True)
    vocabulary = tokenizer.get("model", {}).get("vocab")
    if isinstance(vocabulary, dict):
        for token in tokenizer.get("added_tokens") or ():
            vocabulary.pop(token["content"], None)
    return vocabulary


def _find(name: str, revision: str | None, hub: Hub, preferred: tuple[str, ...]) -> Source:
    if "\0" in name:
        raise ModelError(f"{brief(name, 200)} is neither a path nor a Hub id.")
    if name.startswith(("http://", "https://")):
        raise ModelError(
            f"{brief(name, 200)} is a URL. Give a Hub id, as ORG/NAME or ORG/NAME:FILE.gguf."
        )
    (place, tag), path = split_tag(name), os.path.expanduser(name)
    if tag is None and _is_gguf(path):
        if revision is not None:
            raise ConfigError(f"--revision applies to a Hub id, and {brief(name)} is a file.")
        return GgufSource([*map(Path, parts_of(path))])
    if tag is None and any(os.path.exists(os.path.join(path, file)) for file in preferred):
        return ModelSource(name, revision, hub=hub)
    repository = ModelSource(place, revision, files=(), hub=hub)
    files, is_complete = repository.known_files()
    models = models_in(files)
    # With only an mmproj file, say so, and do not ask for config.json.
    is_gguf_only = is_complete and "config.json" not in files and any(map(is_gguf_name, files))
    if tag is None and (not (models or is_gguf_only) or any(file in files for file in preferred)):
        return ModelSource(name, revision, hub=hub)
    if not is_complete and not (tag and tagged(models, tag)):
        files = repository.list_remote_files()
        if tag is None and any(file in files for file in preferred):
            return ModelSource(name, revision, hub=hub)
    parts = choose(place, files, tag)
    repository.fetch(parts)
    return GgufSource([repository.folder / part for part in parts], repository)


def _is_gguf(path: str) -> bool:
    """Tells whether a name means a local GGUF file.

    Some programs name such files by their digests, so the magic number counts too. A Hub id may
    also end in .gguf.
    """
    if not os.path.isfile(path):
        is_hub_id = path.count("/") == 1 and not os.path.isdir(os.path.dirname(path))
        return is_gguf_name(path) and not is_hub_id and not os.path.isdir(path)
    try:
        with Path(path).open("rb") as file:
            return is_gguf_name(path) or file.read(len(MAGIC)) == MAGIC
    except OSError:
        return is_gguf_name(path)
