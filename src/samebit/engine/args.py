"""The engine's settings. The command-line flags are generated from this class."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Self

from samebit.errors import ConfigError, brief, did_you_mean
from samebit.sampling.params import INT32_MAX, SEED_RANGE
from samebit.text.chat_template import DEFAULT_TODAY

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")


def _setting(default: Any, help: str, within: tuple[int, int] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "within": within})


@dataclass(slots=True)
class EngineArgs:
    """The names are vLLM's. A bad value raises `ConfigError` when an engine is made from it."""

    model: str = _setting(DEFAULT_MODEL, "A Hub id or a folder.")
    revision: str | None = _setting(None, "A branch, tag or commit of the Hub repository.")
    tokenizer: str | None = _setting(None, "A Hub id or a folder. Default: the model's own.")
    hf_overrides: dict[str, Any] | None = _setting(
        None, "A JSON object whose keys replace those of config.json. A null unsets its key."
    )
    chat_template: str | None = _setting(None, "A Jinja file or text, in place of the model's.")
    chat_template_date: str = _setting(DEFAULT_TODAY, "The date that templates see as today.")
    max_model_len: int | None = _setting(
        None,
        "Most tokens of prompt plus output. Default: the model's limit, or what the KV pool holds.",
        (1, 2**30),
    )
    max_num_seqs: int = _setting(256, "Most sequences that run at once.", (1, 2**16))
    max_num_batched_tokens: int = _setting(
        512, "Most tokens in a step. Longer prompts are computed in chunks.", (1, 2**17)
    )
    block_size: int = _setting(
        16, "Tokens in a KV block. Multiples of 16 are the fastest.", (1, 2**16)
    )
    num_gpu_blocks_override: int | None = _setting(
        None, "The exact number of blocks in the KV pool.", (1, 2**30)
    )
    gpu_memory_utilization: float | None = _setting(
        None,
        "Caps weights plus KV pool at this share of RAM. Default: the pool may take half of what "
        "is free after loading. It is touched only as it fills.",
    )
    enable_prefix_caching: bool = _setting(True, "Reuse the KV blocks of shared prefixes.")
    max_logprobs: int = _setting(20, "Most alternatives a request may ask for.", (0, INT32_MAX))
    seed: int | None = _setting(
        None, "Derive the seeds of requests that have none from this, so reruns repeat.", SEED_RANGE
    )
    threads: int | None = _setting(
        None, "Compute threads. Default: one for each core that the process may use.", (1, 1024)
    )
    disable_log_stats: bool = _setting(False, "Do not log throughput every ten seconds.")
    disable_log_requests: bool = _setting(False, "Do not log a line for each finished request.")
    dtype: str = _setting("auto", "Accepted. Weights keep their type, and activations are float32.")
    enforce_eager: bool = _setting(False, "Accepted. A CPU has no graphs to turn off.")
    trust_remote_code: bool = _setting(False, "Accepted. A model's own code is never run.")
    use_v2_block_manager: bool = _setting(False, "Accepted. There is one block manager.")
    enable_chunked_prefill: bool = _setting(True, "Accepted. Prefill is always chunked.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [setting.name for setting in fields(cls)]
        for name in keywords.keys() - set(names):
            raise ConfigError(f"samebit has no setting {brief(name)}.{did_you_mean(name, names)}")
        return cls(**keywords)


class AsyncEngineArgs(EngineArgs):
    """`EngineArgs`, under the name that vLLM gives to the settings of `AsyncLLM`."""

    __slots__ = ()


def checked(given: EngineArgs) -> EngineArgs:
    """A copy with paths as strings, or a `ConfigError` that names the flag at fault."""
    values: dict[str, Any] = {}
    for setting in fields(given):
        value = getattr(given, setting.name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        values[setting.name] = value = setting.default if value is None else value
        if value is not None and (
            expected := _unmet(setting.name, setting.type, value, setting.metadata["within"])
        ):
            raise ConfigError(f"{flag(setting.name)} must be {expected}, not {brief(value)}.")
    return EngineArgs(**values)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _unmet(name: str, kind: object, value: Any, within: tuple[int, int] | None) -> str | None:
    """What the value should have been, if it is not that."""
    if within:
        met = type(value) is int and within[0] <= value <= within[1]
        expected = f"an integer from {within[0]} to {within[1]}"
    elif name == "gpu_memory_utilization":
        met = type(value) is not bool and isinstance(value, int | float) and 0 < value <= 1
        expected = "above 0 and at most 1"
    elif name == "dtype":
        met, expected = str(value).removeprefix("torch.") in DTYPES, f"one of {', '.join(DTYPES)}"
    elif name == "chat_template_date":
        met, expected = _is_date(value), f"a date such as {DEFAULT_TODAY}"
    elif kind is bool:
        met, expected = isinstance(value, bool), "true or false"
    elif kind == dict[str, Any] | None:
        met = isinstance(value, dict) and all(isinstance(key, str) for key in value)
        expected = "a JSON object"
    else:
        met, expected = isinstance(value, str), "a string"
    return None if met else expected


def _is_date(value: Any) -> bool:
    try:
        datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return False
    return True


def notes_on_inert_settings(args: EngineArgs) -> list[str]:
    """One line for each setting that was given but cannot change an answer here."""
    notes = [
        (
            args.dtype != "auto",
            f"--dtype {args.dtype}",
            "weights keep their stored type, and activations are float32",
        ),
        (args.enforce_eager, "--enforce-eager", "a CPU has no graphs to turn off"),
        (args.trust_remote_code, "--trust-remote-code", "a model's own code is never run"),
        (args.use_v2_block_manager, "--use-v2-block-manager", "there is one block manager"),
        (
            not args.enable_chunked_prefill,
            "--no-enable-chunked-prefill",
            "chunks give the same bits as a whole prompt",
        ),
    ]
    return [f"{given} changes nothing: {why}." for is_set, given, why in notes if is_set]
