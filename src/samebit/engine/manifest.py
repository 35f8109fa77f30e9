"""The manifest: what made a fingerprint. docs/reference/records.md describes the format."""

import json
import os
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from samebit.engine.args import EngineArgs
from samebit.errors import brief
from samebit.policy.flags import flag
from samebit.version import REVISION, __version__

# The settings that decide an answer or whether a request is accepted. None holds a path.
SETTINGS = (
    *("quantization", "kv_cache_dtype", "device", "hf_overrides", "rope_scaling", "rope_theta"),
    *("generation_config", "override_generation_config", "logprobs_mode", "max_logprobs"),
    *("chat_template_content_format", "default_chat_template_kwargs", "chat_template_date"),
    *("trust_special_tokens", "max_model_len", "enable_prompt_embeds"),
    *("language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("runner", "convert", "task", "pooler_config", "override_pooler_config"),
)
# The others that decide an answer. A manifest has them in fields of their own.
SOURCES = (
    *("model", "revision", "tokenizer", "tokenizer_revision", "chat_template", "reasoning_parser"),
    "mmproj",
)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Origin(_Frozen):
    """A Hub id with its commit, or else only the last part of a local path."""

    name: str = Field(max_length=512)
    commit: str | None = Field(None, pattern=r"^[0-9a-f]{1,64}$")

    @classmethod
    def of(cls, given: str, commit: str | None) -> Self:
        local = os.path.basename(os.path.abspath(os.path.expanduser(given)))  # noqa: PTH100, PTH111, PTH119
        printable = (given if commit else local).encode(errors="backslashreplace").decode()
        return cls(name=printable, commit=commit)

    def __str__(self) -> str:
        return brief(self.name, 200) + (f" at {self.commit[:12]}" if self.commit else "")


class AdapterManifest(_Frozen):
    """A LoRA adapter, under the name that requests give."""

    name: str
    origin: Origin
    system_fingerprint: str


class ModelManifest(_Frozen):
    """One model of a manifest. An engine fills in the first fields, and a server the rest."""

    system_fingerprint: str
    model: Origin
    tokenizer: Origin | None = None  # if it is not the model's own
    mmproj: Origin | None = None  # if --mmproj gave it
    digests: dict[str, str]  # SHA-256 of its parts, as they were read
    settings: dict[str, Any] = {}  # those of `SETTINGS` that are not at their defaults
    has_own_template: bool = False  # --chat-template gave it
    chat_template: str | None = None  # the text of that template
    chat_template_file: Origin | None = None  # and the file that held it, if one did
    max_model_len: int
    reasoning_parser: str | None = None

    tool_call_parser: str | None = None
    names: list[str] = []
    adapters: list[AdapterManifest] = []

    def has(self, fingerprint: str) -> bool:
        return fingerprint.partition("-lora-")[0] == self.system_fingerprint

    def __str__(self) -> str:
        """Such as `'org/model' at 12fd25f77366 with --quantization 'int8'`."""
        known = [name for name in SETTINGS if name in self.settings]
        flags = [f"{flag(name)} {brief(self.settings[name])}" for name in known]
        flags += [f"--tokenizer {self.tokenizer}"] * bool(self.tokenizer)
        flags += ["its own --chat-template"] * self.has_own_template
        return f"{self.model}{' with ' * bool(flags)}{', '.join(flags)}"


class Manifest(_Frozen):
    """Everything that decides the answers of a server or of a batch."""

    format: Literal["samebit-manifest"] = "samebit-manifest"
    version: Literal[1] = 1
    samebit_version: str = __version__
    samebit_revision: int = REVISION
    models: list[ModelManifest] = Field(min_length=1, max_length=64)

    def model_of(self, fingerprint: str) -> ModelManifest | None:
        return next((model for model in self.models if model.has(fingerprint)), None)

    def as_json(self, *, with_templates: bool = True) -> dict[str, Any]:
        left_out = None if with_templates else {"models": {"__all__": {"chat_template"}}}
        data: dict[str, Any] = json.loads(json.dumps(self.model_dump(exclude=left_out)))
        return data


def changed_settings(args: EngineArgs, names: tuple[str, ...] = SETTINGS) -> Mapping[str, Any]:
    default = EngineArgs()
    return {name: x for name in names if (x := getattr(args, name)) != getattr(default, name)}
