"""The names that a request may give as `model`: the base model's and its LoRA adapters'."""

import json
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from samebit.engine.inputs.adapters import LoadedAdapter
from samebit.engine.inputs.processor import InputProcessor, fingerprint_with
from samebit.engine.manifest import AdapterManifest, ModelManifest
from samebit.entrypoints.server.errors import UnknownModelError
from samebit.errors import ConfigError, InvalidRequestError, brief


class ModelEntry(NamedTuple):
    """A served model name, and the LoRA adapter that it selects, if any."""

    name: str
    adapter: LoadedAdapter | None = None
    manifest: AdapterManifest | None = None  # of the adapter


class ModelRegistry:
    """Maps served model names to the base model or a LoRA adapter.

    A running request keeps its adapter even if the name is unloaded or replaced.
    """

    def __init__(self, input_processor: InputProcessor, model_names: Sequence[str]) -> None:
        self.default = model_names[0]
        self._input_processor = input_processor
        self._entries = {name: ModelEntry(name) for name in model_names}
        self._created = int(time.time())

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def find(self, name: str | None) -> ModelEntry:
        if (entry := self._entries.get(name or self.default)) is None:
            raise unknown_model(name, self.names)
        return entry

    def load(self, name: str, path: str, revision: str | None = None) -> None:
        """Loads an adapter under `name`. Any adapter of that name is replaced only on success."""
        if not name or (name in self._entries and self._entries[name].adapter is None):
            raise InvalidRequestError(f"An adapter cannot be named {brief(name)}.", "lora_name")
        self._add(name, self._input_processor.adapters.load(path, revision))

    def take_adapters(self, other: "ModelRegistry") -> None:
        """Serves the adapters of the engine that this one replaces, without reading their files."""
        for name, adapter, _ in list(other._entries.values()):
            if adapter:
                self._add(name, self._input_processor.adapters.carry_over(adapter))

    def _add(self, name: str, adapter: LoadedAdapter) -> None:
        assert adapter.origin
        fingerprint = fingerprint_with(self._input_processor.model, adapter)
        manifest = AdapterManifest(name=name, origin=adapter.origin, system_fingerprint=fingerprint)
        self._entries[name] = ModelEntry(name, adapter, manifest)

    def unload(self, name: str) -> None:
        if not name or self.find(name).adapter is None:
            raise InvalidRequestError(f"{brief(name)} is not an adapter.", "lora_name")
        del self._entries[name]

    def manifest(
        self, tool_call_parser: str | None, used: ModelEntry | None = None
    ) -> ModelManifest:
        """`used` is an adapter that a request holds, and that may have left the registry since."""
        own, entries = self._input_processor.model.manifest, dict(self._entries)
        if used and used.manifest and own.has(used.manifest.system_fingerprint):
            entries[used.name] = used
        served = {
            "tool_call_parser": tool_call_parser,
            "names": [name for name, entry in entries.items() if not entry.adapter],
            "adapters": [entry.manifest for entry in entries.values() if entry.manifest],
        }
        return own.model_copy(update=served)

    def cards(self) -> list[dict[str, Any]]:
        return [self.card(entry) for entry in list(self._entries.values())]

    def card(self, entry: ModelEntry) -> dict[str, Any]:
        """Returns the entry's description for /v1/models."""
        model = self._input_processor.model
        return {
            "id": entry.name,
            "object": "model",
            "created": self._created,
            "owned_by": "samebit",
            "parent": self.default if entry.adapter else None,
            "task": model.task,
            "max_model_len": model.max_model_len,
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "costs": model.costs.model_dump(),
            "system_fingerprint": fingerprint_with(model, entry.adapter),
        }


def unknown_model(name: str | None, names: Collection[str]) -> UnknownModelError:
    known = ", ".join(map(brief, list(names)[:20]))
    message = f"The model {brief(name)} does not exist. This server has {known}."
    return UnknownModelError(message, "model")


def parse_lora_modules(entries: Sequence[str]) -> dict[str, str]:
    """Parses --lora-modules, as `name=path` or vLLM's JSON form, into paths by name."""
    modules: dict[str, str] = {}
    for entry in entries:
        try:
            given = json.loads(entry) if entry.startswith("{") else entry.split("=", 1)
        except (ValueError, RecursionError):
            given = None
        match given:
            case [name, path] | {"name": str(name), "path": str(path)} if name not in modules:
                modules[name] = path
            case _:
                raise ConfigError(
                    f"--lora-modules takes name=path, each name once, not {brief(entry)}."
                )
    return modules
