"""Loads the models that a manifest describes. A manifest is untrusted, so it opens no path."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from samebit.engine.args import EngineArgs
from samebit.engine.manifest import (
    SETTINGS,
    SOURCES,
    Manifest,
    ModelManifest,
    Origin,
    changed_settings,
)
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.options import ApiOptions
from samebit.errors import ConfigError, InvalidRequestError, ModelError, brief
from samebit.processing.chat.template_files import is_path
from samebit.processing.replies.selection import NONE

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)


class ManifestModels:
    """Holds the models of one manifest at a time.

    `args` has the settings that cannot change an answer, such as the threads. `local` has the paths
    that the user allows: a model, tokenizer or adapter, or a folder with some.
    """

    def __init__(self, args: EngineArgs, local: Sequence[Path]) -> None:
        self._args, self._local = args, local
        self._open: dict[str, Api | str] = {}  # a model, or why it could not be loaded
        self._lacking: dict[str, str] = {}  # why an adapter could not be, by its fingerprint

    def load(self, manifest: Manifest) -> None:
        """Keeps the models that are loaded already, and closes those that it does not have."""
        wanted = {_key(model): model for model in manifest.models}
        self.close(keep=[*wanted])
        self._lacking.clear()
        for key, model in wanted.items():
            if key not in self._open:
                self._open[key] = self._opened(model)
            if isinstance(api := self._open[key], Api):
                self._load_adapters(api, model)

    def find(self, manifest: Manifest, fingerprint: str) -> Api | str:
        """Returns the loaded manifest's model with this fingerprint, or why there is none."""
        if not (model := manifest.model_of(fingerprint)):
            return f"Its fingerprint, {brief(fingerprint)}, is not in its manifest."
        return self._lacking.get(fingerprint) or self._open[_key(model)]

    def changed(
        self, manifest: Manifest, args: EngineArgs, options: ApiOptions
    ) -> tuple[EngineArgs, ApiOptions]:
        """Returns the settings of a manifest's first model, with those that the flags give."""
        model, given = manifest.models[0], changed_settings(args, SETTINGS + SOURCES)
        if model.adapters and not options.lora_modules:
            raise ConfigError("The run has adapters. Give MODEL, and any --lora-modules.")
        parser = options.tool_call_parser or model.tool_call_parser or NONE
        names = options.model_names or model.names
        own = replace(self._args_of(model), **given, enable_lora=bool(options.lora_modules))
        return own, replace(options, model_names=names, tool_call_parser=parser)

    def close(self, keep: Sequence[str] = ()) -> None:
        for key in [key for key in self._open if key not in keep]:
            if isinstance(api := self._open.pop(key), Api):
                api.close()

    def _opened(self, model: ModelManifest) -> Api | str:
        logger.info("The manifest names %s.", model)
        try:
            options = ApiOptions(
                model_names=model.names or ["model"],
                tool_call_parser=model.tool_call_parser or NONE,
            )
            api = Api(self._args_of(model), options)
        except (ConfigError, ModelError) as error:
            return f"Its manifest names {model}, which cannot be loaded. {error}"
        if (ours := api.engine.model).respelled(model.system_fingerprint) == ours.fingerprint:
            return api
        api.close()
        parts = [name for name, x in ours.manifest.digests.items() if model.digests.get(name) != x]
        return (
            f"Its manifest names {model}, which has the fingerprint {ours.fingerprint} here. It "
            f"differs in its {' and '.join(parts) or 'settings or sampling defaults'}."
        )

    def _args_of(self, model: ModelManifest) -> EngineArgs:
        settings, template = model.settings, model.chat_template
        for name in settings.keys() - {*SETTINGS}:
            raise ConfigError(f"This samebit takes no {brief(name)} from a manifest.")
        if settings.get("generation_config") not in (None, "auto", "vllm"):
            raise ConfigError("A manifest's generation_config is auto or vllm.")
        if model.has_own_template and is_path(template or ""):
            if not (file := model.chat_template_file) or file.commit:
                raise ConfigError("The manifest lacks that template's text.")
            template = self._place(file)
        args = replace(
            self._args,
            **settings,
            model=self._place(model.model),
            revision=model.model.commit,
            chat_template=template if model.has_own_template else None,
            reasoning_parser=model.reasoning_parser or NONE,
            enable_lora=bool(model.adapters),
        )
        if origin := model.tokenizer:
            args.tokenizer, args.tokenizer_revision = self._place(origin), origin.commit
        if model.mmproj:  # a local file, or else one of the model's repository
            is_remote = model.model.commit and not self._local
            args.mmproj = _repository_file(model.mmproj) if is_remote else self._place(model.mmproj)
        return args

    def _load_adapters(self, api: Api, model: ModelManifest) -> None:
        for name in [name for name in api.registry.names if api.registry.find(name).adapter]:
            api.registry.unload(name)
        for adapter in model.adapters:
            origin, fingerprint = adapter.origin, adapter.system_fingerprint
            try:
                api.registry.load(adapter.name, self._place(origin), origin.commit)
            except (ConfigError, InvalidRequestError) as error:
                self._lacking[fingerprint] = f"Its adapter, {origin}, cannot be loaded. {error}"

    def _place(self, origin: Origin) -> str:
        """Returns a Hub id that is no path here, or else a path that the user has allowed."""
        if origin.commit:
            if not _HUB_ID.fullmatch(origin.name):
                raise ConfigError(f"{brief(origin.name)} is not a Hub id.")
            if any(map(os.path.lexists, (origin.name, origin.name.partition(":")[0]))):
                raise ConfigError("A path here has that Hub id's name. Run this in another folder.")
            return origin.name
        for allowed in (Path(os.path.abspath(own)) for own in self._local):  # noqa: PTH100
            inside = allowed.iterdir() if allowed.is_dir() else ()
            for path in (allowed, *inside):
                if re.fullmatch(rf"{re.escape(path.name)}(:\w[\w.+-]*)?", origin.name):
                    return str(path.parent / origin.name)
        raise ConfigError(f"It was a local path. Say where {origin} is with --local PATH.")


def _repository_file(origin: Origin) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", origin.name, re.ASCII) or os.path.lexists(origin.name):
        raise ConfigError(f"Say where {origin} is with --local PATH.")
    return origin.name


def _key(model: ModelManifest) -> str:
    """Is equal for the models that one engine can stand for."""
    return ascii([model.model_copy(update={"adapters": bool(model.adapters)}).__dict__])
