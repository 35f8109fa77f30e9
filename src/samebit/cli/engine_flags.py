"""The MODEL argument and the engine's flags, for the subcommands that load a model."""

import os
import re
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from samebit.engine.args import DEFAULT_MODEL, EngineArgs, checked
from samebit.engine.flags import add_decided_flags
from samebit.errors import ConfigError
from samebit.policy.flags import RETIRED

_SETTINGS = {setting.name for setting in fields(EngineArgs)}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(:.+)?")


def add_engine_flags(parser: ArgumentParser) -> None:
    """Call it last. It leaves out those of vLLM's flags and spellings that the parser has."""
    parser.add_argument(
        "model_argument",
        nargs="?",
        metavar="MODEL",
        help=f"A Hub id, a folder, a GGUF file or REPO:TAG. Default: {DEFAULT_MODEL}.",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of flags.")
    EngineArgs.add_cli_args(parser)
    add_decided_flags(parser, RETIRED)
    parser.set_defaults(model=None)  # to tell whether --model was given
    parser.epilog = "vLLM's other flags are accepted if they cannot change an answer."


def engine_args(flags: Namespace) -> EngineArgs:
    """Returns the engine's settings, with the model that MODEL or --model names."""
    models = {flags.model_argument, flags.model} - {None}
    if flags.model_argument and "model" in flags.from_config:
        models = {flags.model_argument}  # the command line overrides the file
    if len(models) > 1:
        raise ConfigError("Name the model once: as an argument, or with --model.")
    typed = (value for name, value in vars(flags).items() if name not in flags.from_config)
    lists = (value for value in typed if isinstance(value, list) and len(value) > 1)
    if not models and any(isinstance(own[-1], str) and _is_like_a_model(own[-1]) for own in lists):
        raise ConfigError("Put MODEL before the flags: one of them took it as its own value.")
    args = EngineArgs.from_cli_args(
        Namespace(**{name: value for name, value in vars(flags).items() if name in _SETTINGS})
    )
    args.model = models.pop() if models else DEFAULT_MODEL
    return args


def check_engine_flags(flags: Namespace) -> None:
    checked(engine_args(flags))


def _is_like_a_model(word: str) -> bool:
    is_path = word.startswith(("/", "./", "../", "~")) or os.path.exists(word)  # noqa: PTH110
    return is_path or word.endswith(".gguf") or bool(_HUB_ID.fullmatch(word))
