"""Prepares the engine's settings for other processes and machines, and checks their version."""

import os
from dataclasses import replace
from typing import Any, TypeAlias

from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError
from samebit.loading.gguf.names import split_tag
from samebit.version import __version__

LOOPBACK = "127.0.0.1"

RendezvousAddress: TypeAlias = str | tuple[str, int]  # a folder, or a host and a port


def portable(args: EngineArgs) -> EngineArgs:
    """Returns `args` with absolute paths, which do not depend on the working directory."""
    config = args.speculative_config
    return replace(
        args,
        model=_absolute(args.model),
        tokenizer=_absolute(args.tokenizer),
        mmproj=_absolute(args.mmproj),
        chat_template=_absolute(args.chat_template),
        kv_cache_dir=args.kv_cache_dir and os.path.abspath(os.path.expanduser(args.kv_cache_dir)),
        speculative_model=_absolute(args.speculative_model),
        speculative_config=config and config | {"model": _absolute(config.get("model"))},
    )


def require_version(version: str) -> None:
    if version != __version__:
        raise ConfigError(
            f"This is samebit {version}, and a node of the cluster has {__version__}."
        )


def _absolute(name: Any) -> Any:
    if isinstance(name, str | os.PathLike):
        place, tag = split_tag(os.fspath(name))
        if os.path.exists(path := os.path.expanduser(place)):
            return os.path.abspath(path) + (f":{tag}" if tag else "")
    return name
