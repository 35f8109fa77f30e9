"""The settings of the API and of the HTTP server."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samebit.engine.model_info import ModelInfo
from samebit.entrypoints.server.recording.chain import DEFAULT_FILE_MIB
from samebit.errors import ConfigError, brief
from samebit.processing.replies.formats import TOOL_FORMATS
from samebit.processing.replies.selection import AUTO, NONE, are_compatible, choose_parser

# When a key's shell variable is unset, the next flag or the variable's name takes its place.
_NO_SECRET = re.compile(r"--[a-z]+([-_][a-z]+)*(=.*)?|\$\{\w+\}|\$\(\w+\)")


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    """The API's settings, which `serve`, `run-batch` and `verify` share."""

    model_names: Sequence[str] = ()
    lora_modules: Sequence[str] = ()
    extra_models: Sequence[str] = ()  # each a model, or a JSON object of its settings
    enable_auto_tool_choice: bool = False  # only demands that there be a tool-call parser
    tool_call_parser: str | None = None  # None means "auto"
    return_tokens_as_token_ids: bool = False  # the default of that field
    force_include_usage: bool = False

    def __post_init__(self) -> None:
        if self.tool_call_parser not in (None, *(choices := (*TOOL_FORMATS, AUTO, NONE))):
            given = brief(self.tool_call_parser)
            raise ConfigError(
                f"--tool-call-parser must be one of {', '.join(choices)}, not {given}."
            )
        if self.enable_auto_tool_choice and self.tool_call_parser == NONE:
            raise ConfigError("--enable-auto-tool-choice conflicts with --tool-call-parser none.")

    def tool_call_parser_for(self, model: ModelInfo) -> str | None:
        """Returns the parser that the flag names, or else the one that the template implies."""
        if model.pooling:
            return None
        template = model.tool_template or model.template
        implied = template.tool_call_parser if template else None
        implied = implied if are_compatible(model.reasoning_parser, implied) else None
        parser = choose_parser(self.tool_call_parser or AUTO, implied)
        if not are_compatible(model.reasoning_parser, parser):
            raise ConfigError(
                f"--tool-call-parser {parser} cannot be used with --reasoning-parser "
                f"{model.reasoning_parser or NONE}. openai and openai_gptoss read one format, so "
                "they go together."
            )
        if self.enable_auto_tool_choice and not parser:
            raise ConfigError(
                "The chat template shows no known format of tool calls, so "
                "--enable-auto-tool-choice needs --tool-call-parser: "
                f"one of {', '.join(TOOL_FORMATS)}."
            )
        return parser


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    """The HTTP server's settings: its address, API keys, CORS and limits."""

    host: str = "127.0.0.1"
    port: int = 8000
    tls: ssl.SSLContext | None = None
    root_path: str = ""
    docs: bool = True
    log_level: str = "info"
    access_log: bool = True
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_body_mib: int = 32
    max_queued_seqs: int = 16384
    shutdown_timeout: int = 60
    record: Path | None = None
    record_file_mib: int = DEFAULT_FILE_MIB

    def __post_init__(self) -> None:
        refined = (tuple(self.allowed_methods), tuple(self.allowed_headers), self.allow_credentials)
        if not self.allowed_origins and refined != (("*",), ("*",), False):
            flags = "--allowed-methods, --allowed-headers and --allow-credentials"
            raise ConfigError(f"{flags} need --allowed-origins.")
        if not all(key and key == key.strip() and key.isprintable() for key in self.api_keys):
            raise ConfigError("An API key cannot be empty, or begin or end with a space.")
        if any(map(_NO_SECRET.fullmatch, self.api_keys)):
            raise ConfigError("An API key is a flag or a variable's name. Is that variable unset?")
        if not re.fullmatch(r"(/[\w.~%@:+-]+)*", self.root_path, re.ASCII):
            raise ConfigError(f"--root-path must be like /llm, not {brief(self.root_path)}.")
        if not self.host:  # to a socket, that means every address
            raise ConfigError("--host is empty. To listen on every address, give 0.0.0.0.")

    @property
    def parse_bytes(self) -> int:
        """The memory that parsing one body may take."""
        return 3 * max(self.max_body_mib, HttpOptions.max_body_mib) * 2**20

    @property
    def budget_bytes(self) -> int:
        """The memory that all requests' prompts may hold. Their replies may hold as much again."""
        return 4 * self.parse_bytes
