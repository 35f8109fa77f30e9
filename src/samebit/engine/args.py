"""The engine's settings. The command-line flags are generated from this class."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, TypeAlias

import pydantic

from samebit.engine.flags import add_decided_flags, add_settings, from_flag
from samebit.errors import ConfigError
from samebit.loading.hub import Hub
from samebit.loading.quantization import STORED_KINDS
from samebit.policy import flags as policy
from samebit.policy.flags import flag
from samebit.policy.screening import Screen, config_error, log_once
from samebit.processing.chat.template import CONTENT_FORMATS, DATES, NO_DATE, date_formatter
from samebit.processing.replies.formats import REASONING_FORMATS
from samebit.processing.replies.selection import AUTO, NONE
from samebit.sampling_params import INT32_MAX, SEED_RANGE
from samebit.validation import Rule, validate_fields

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_STEP_TOKENS = 2**17
_SCREEN = Screen("setting", {**policy.ENGINE, **policy.RETIRED}, config_error, flag)


def _integer(low: int, high: int) -> Rule:
    return Rule(f"an integer from {low} to {high}", pydantic.Field(ge=low, le=high))


def _one_of(*names: str) -> Rule:
    return Rule(f"one of {', '.join(names)}", holds=names.__contains__)


def _python_number(value: object) -> object:
    """Even in strict mode, pydantic would take anything that has `__float__`."""
    if not isinstance(value, int | float):
        raise ValueError("not a number")
    return value


_NUMBER = pydantic.BeforeValidator(_python_number)
_SHARE = Rule("above 0 and at most 1", pydantic.Field(gt=0, le=1), _NUMBER)
_GIB = Rule("a number of GiB", pydantic.Field(ge=0, le=2**20), _NUMBER)
_QUANTIZATION = _one_of("fp8", "int4", "int8", "int16", "gguf", *STORED_KINDS)
_FOLDER = Rule("a folder", holds=lambda text: text != "" and text.isprintable())
_DATE = Rule(DATES, holds=lambda text: date_formatter(text) is not None)
_KV_CACHE_DTYPE = Rule(
    "one of auto, float16, fp8, fp8_e4m3",
    holds=("auto", "float16", "bfloat16", "fp8", "fp8_e4m3").__contains__,
)
_Text: TypeAlias = Annotated[str | None, Rule("a string")]
_Switch: TypeAlias = Annotated[bool, Rule("true or false")]
_Object: TypeAlias = Annotated[dict[str, Any] | None, Rule("a JSON object")]
_Count: TypeAlias = Annotated[int | None, _integer(1, 2**30)]


def _setting(default: Any, help: str, *, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": help})


def _inert(default: Any) -> Any:
    """Declares a setting that scripts read and assign, but that has no effect here."""
    return field(default=default, metadata={"help": "Accepted, to no effect.", "inert": True})


@_SCREEN.constructor(lambda args: checked(args))
@dataclass(slots=True)
class EngineArgs:
    """The settings of an engine, under vLLM's names.

    They are checked when an engine is made from them, and a bad value raises `ConfigError` then.
    vLLM's other settings are logged or refused at once, and not kept.
    """

    model: Annotated[str, Rule("a string")] = _setting(
        DEFAULT_MODEL, "A Hub id, a folder, a GGUF file or REPO:TAG."
    )
    revision: _Text = _setting(None, "A branch, tag or commit of the Hub repository.")
    tokenizer: _Text = _setting(
        None, "A Hub id, a folder or a GGUF file. Default: the model's own."
    )
    tokenizer_revision: _Text = _setting(None, "A branch, tag or commit of the tokenizer's.")
    download_dir: _Text = _setting(None, "The cache for downloads. Default: Hugging Face's own.")
    hf_token: str | bool | None = _setting(
        None, "A token for the Hub. Default: HF_TOKEN, or the saved login.", is_secret=True
    )
    weight_cache: Annotated[str, _one_of("auto", "copy", "off")] = _setting(
        "auto", "auto maps packed weights from a cache on disk, copy reads them, off has no cache."
    )
    weight_cache_gib: Annotated[float, _GIB] = _setting(64.0, "That cache's limit, in GiB.")
    rehash_weights: _Switch = _setting(
        False, "Read and hash the model's files, even if the weight cache has them."
    )
    hf_overrides: _Object = _setting(
        None, "A JSON object whose keys replace those of config.json. A null unsets its key."
    )
    rope_scaling: _Object = _setting(None, "A JSON object that replaces the model's RoPE scaling.")
    rope_theta: Annotated[float | None, Rule("a number", _NUMBER)] = _setting(
        None, "Replaces the base of the model's RoPE."
    )
    generation_config: Annotated[str, Rule("auto, vllm or a folder")] = _setting(
        "auto",
        "auto for the model's sampling defaults, vllm for none, or a folder with a "
        "generation_config.json.",
    )
    override_generation_config: _Object = _setting(
        None, "A JSON object whose keys replace those of generation_config.json."
    )
    chat_template: _Text = _setting(None, "A Jinja file or text, in place of the model's.")
    chat_template_content_format: Annotated[str, _one_of(*CONTENT_FORMATS)] = _setting(
        "auto", "string, openai for lists of parts, or auto for the form that the template reads."
    )
    default_chat_template_kwargs: _Object = _setting(
        None, "A JSON object of template variables, which a request may override."
    )
    chat_template_date: Annotated[str, _DATE] = _setting(
        NO_DATE, "The date that templates see: one such as 2026-03-01, or today for the clock's."
    )
    trust_special_tokens: _Switch = _setting(
        False, "Let messages contain special tokens. By default only the template can."
    )
    reasoning_parser: Annotated[str | None, _one_of(*REASONING_FORMATS, AUTO, NONE)] = _setting(
        None,
        f"{', '.join(REASONING_FORMATS)}, none, or auto to follow the chat template. "
        "The API's default is auto.",
    )

    runner: Annotated[str, _one_of("auto", "generate", "pooling")] = _setting(
        "auto", "generate, pooling to embed or score, or auto to follow the checkpoint."
    )
    convert: Annotated[str, _one_of("auto", "none", "embed", "classify")] = _setting(
        "auto", "embed pools a decoder's last token. classify scores by its logits of yes and no."
    )
    pooler_config: _Object = _setting(
        None, "A JSON object with pooling_type, use_activation or dimensions."
    )
    task: Annotated[str, _one_of("auto", "generate", "embed", "embedding", "score", "classify")] = (
        _setting("auto", "The older spelling of --runner and --convert.")
    )
    override_pooler_config: _Object = _setting(None, "The same as --pooler-config.")

    quantization: Annotated[str | None, _QUANTIZATION] = _setting(
        None,
        "int16, int8, fp8 or int4 rounds the weights as they load. Quantized models need no flag.",
    )
    kv_cache_dtype: Annotated[str, _KV_CACHE_DTYPE] = _setting(
        "auto", "float16, fp8 or fp8_e4m3. auto and bfloat16 are float16."
    )

    max_model_len: _Count = _setting(
        None,
        "The most tokens of prompt plus output. Default: the model's limit. A request that "
        "outgrows a smaller KV pool gets an error.",
    )
    max_num_seqs: Annotated[int, _integer(1, 2**16)] = _setting(
        256, "The most sequences that run at once."
    )
    max_num_batched_tokens: Annotated[int, _integer(1, _MAX_STEP_TOKENS)] = _setting(
        512, "The most tokens in a step. Longer prompts are computed in chunks."
    )
    scheduling_policy: Annotated[str, _one_of("fcfs", "priority")] = _setting(
        "fcfs", "fcfs, or priority to run requests of a lower `priority` first."
    )
    block_size: Annotated[int, _integer(1, 2**16)] = _setting(
        16, "Tokens in a KV block. Multiples of 16 are the fastest."
    )
    num_gpu_blocks_override: _Count = _setting(None, "The exact number of blocks in the KV pool.")
    kv_cache_memory_bytes: Annotated[int | None, _integer(1, 2**50)] = _setting(
        None, "The size of each rank's KV pool, such as 4G."
    )
    gpu_memory_utilization: Annotated[float | None, _SHARE] = _setting(
        None,
        "Caps weights plus KV pool at this share of the device's memory. Default: 0.9 on a GPU. "
        "On a CPU the default pool is sized to the model, and uses RAM only as it fills.",
    )
    enable_prefix_caching: _Switch = _setting(True, "Reuse the KV blocks of shared prefixes.")
    swap_space: Annotated[float, _GIB] = _setting(
        0.0, "GiB for blocks that the prefix cache evicts: a file, or pinned memory for a GPU."
    )
    kv_cache_dir: Annotated[str | None, _FOLDER] = _setting(
        None, "A folder that keeps the prefix cache across restarts. It holds users' data."
    )
    kv_cache_dir_gib: Annotated[float, _GIB] = _setting(32.0, "That folder's limit, in GiB.")

    speculation: _Switch = _setting(True, "Draft tokens, to generate several in a step.")
    speculative_config: _Object = _setting(
        None, "A JSON object with method, model, num_speculative_tokens and so on."
    )
    speculative_model: _Text = _setting(None, "A draft model, an MLP speculator, or [ngram].")
    num_speculative_tokens: _Count = _setting(
        None, "The most draft tokens for a sequence in a step."
    )
    spec_method: _Text = _setting(None, "The method of --speculative-config.")
    spec_model: _Text = _setting(None, "The same as --speculative-model.")
    spec_tokens: _Count = _setting(None, "The same as --num-speculative-tokens.")
    ngram_prompt_lookup_min: _Count = _setting(None, "The shortest n-gram to look up.")
    ngram_prompt_lookup_max: _Count = _setting(None, "The longest n-gram to look up.")

    enable_prompt_embeds: _Switch = _setting(
        False, "Accept prompt embeddings over HTTP. The Python API always does."
    )
    mmproj: _Text = _setting(
        None, "A GGUF model's vision encoder. Default: the one in its repository or folder."
    )
    language_model_only: _Switch = _setting(False, "Do not load the vision encoder.")
    limit_mm_per_prompt: _Object = _setting(None, 'The most images, as in {"image": 100}.')
    mm_processor_kwargs: _Object = _setting(
        None, "A JSON object that changes how images are scaled."
    )
    mm_processor_cache_gb: Annotated[float, _GIB] = _setting(0.5, "GiB for encoded images.")
    allowed_media_domains: Annotated[list[str] | None, Rule("a list of host names")] = _setting(
        None, "Hosts that images may be fetched from. Default: none."
    )
    allowed_local_media_path: _Text = _setting(None, "A folder that file: URLs may name.")
    enable_lora: _Switch = _setting(False, "Accept LoRA adapters.")
    max_lora_rank: _Count = _setting(None, "Refuse adapters of a higher rank.")
    max_cpu_loras: Annotated[int, _integer(1, 2**30)] = _setting(
        8, "How many unused adapters stay in memory."
    )

    max_logprobs: Annotated[int, _integer(0, INT32_MAX)] = _setting(
        20, "The most top logprobs that a request may ask for."
    )
    vary_repeats: _Switch = _setting(False, "With --seed, a repeated prompt gets a new sample.")
    logprobs_mode: Annotated[str, _one_of("raw_logprobs", "processed_logprobs")] = _setting(
        "raw_logprobs",
        "processed_logprobs gives an output's logprobs after penalties, temperature and filters.",
    )
    seed: Annotated[int | None, _integer(*SEED_RANGE)] = _setting(
        None, "Derive the seeds of requests that have none from this, so reruns repeat."
    )
    threads: Annotated[int | None, _integer(1, 1024)] = _setting(
        None, "Compute threads of each rank. Default: one for each core that it may use."
    )
    device: Annotated[str, _one_of("auto", "cpu", "cuda")] = _setting(
        "cpu", "cpu or cuda. auto is cpu: a GPU gives other bits."
    )
    enforce_eager: _Switch = _setting(False, "On a GPU, do not replay steps as CUDA graphs.")
    tensor_parallel_size: Annotated[int, _integer(1, 256)] = _setting(
        1, "Processes that each hold a shard of the model."
    )
    data_parallel_size: Annotated[int, _integer(1, 1024)] = _setting(
        1, "Replicas on Ray, which take over from one another."
    )
    distributed_executor_backend: Annotated[str | None, _one_of("mp", "ray")] = _setting(
        None,
        "mp keeps ranks on one machine, and ray spreads them. Default: ray with --ray-address.",
    )
    ray_address: _Text = _setting(
        None, "HOST:PORT of a Ray cluster to join. Default: a local one is started."
    )
    disable_log_stats: _Switch = _setting(False, "Do not log throughput every ten seconds.")
    disable_log_requests: _Switch = _setting(False, "Do not log a line for each finished request.")

    enable_log_requests: _Switch = _setting(False, "Log requests in run-batch and verify too.")

    dtype: str = _inert("auto")
    trust_remote_code: bool = _inert(False)
    use_v2_block_manager: bool = _inert(False)
    enable_chunked_prefill: bool = _inert(True)
    max_loras: int | None = _inert(None)
    enable_prompt_tokens_details: bool = _inert(False)
    guided_decoding_backend: str = _inert("auto")

    @property
    def hub(self) -> Hub:
        return Hub(self.download_dir, self.hf_token)

    @property
    def config_overrides(self) -> Mapping[str, Any]:
        """Merges --hf-overrides with the flags that each replace one key."""
        overrides = dict(self.hf_overrides or {})
        for name in ("rope_scaling", "rope_theta"):
            value = getattr(self, name)
            if value not in (None, {}) and overrides.setdefault(name, value) != value:
                raise ConfigError(f"{flag(name)} disagrees with {name} in --hf-overrides.")
        return overrides

    @property
    def total_num_seqs(self) -> int:
        return self.max_num_seqs * self.data_parallel_size

    @property
    def ranks_on_ray(self) -> bool:
        return (self.distributed_executor_backend or (self.ray_address and "ray")) == "ray"

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Adds a flag for each setting, and for vLLM's others, to `parser`. Returns `parser`."""
        add_settings(parser, fields(EngineArgs))
        add_decided_flags(parser, policy.ENGINE)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """Returns the settings in a namespace from `add_cli_args`. Other attributes are ignored."""
        given = {name: value for name, value in vars(args).items() if name in policy.ENGINE}
        own = (setting for setting in fields(cls) if hasattr(args, setting.name))
        return cls(**given | {one.name: from_flag(one, getattr(args, one.name)) for one in own})


class AsyncEngineArgs(EngineArgs):
    """`EngineArgs`, under the name that vLLM gives to the settings of `AsyncLLM`."""

    __slots__ = ()


def checked(given: EngineArgs) -> EngineArgs:
    """Returns a validated copy, with defaults in place of None.

    Bad values raise one `ConfigError` that names their flags.
    """
    values = {own.name: _normalized(own.name, getattr(given, own.name)) for own in fields(given)}
    args = EngineArgs(**{name: value for name, value in values.items() if value is not None})
    inert = {
        own.name: value
        for own in fields(args)
        if "inert" in own.metadata and (value := getattr(args, own.name)) != own.default
    }
    with _SCREEN.options(inert, ()):
        validate_fields(args, config_error, flag)
        if not isinstance(args.hf_token, str | bool | None):
            raise ConfigError("--hf-token must be a string.")
    return args


def _normalized(name: str, value: Any) -> Any:
    """Replaces a value's other spellings, such as a path object, auto and -1."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    match name, value:
        case "device", "auto":
            return "cpu"
        case ("max_model_len", -1) | ("reasoning_parser" | "hf_token", ""):
            return None
        case "distributed_executor_backend", "uni":
            return "mp"
        case "max_num_batched_tokens", int() if value > _MAX_STEP_TOKENS:
            log_once(f"--max-num-batched-tokens is lowered to {_MAX_STEP_TOKENS}, its limit.")
            return _MAX_STEP_TOKENS
        case "allowed_media_domains", tuple():
            return [*value]
        case "max_logprobs", -1:
            return INT32_MAX
    return value


def notes_on_inert_settings(args: EngineArgs) -> list[str]:
    """Returns a sentence for each setting that the others make pointless, or that is replaced."""
    notes = []
    if args.kv_cache_dtype == "bfloat16":
        notes.append("--kv-cache-dtype bfloat16 gives float16, which has three more bits.")
    if args.enforce_eager and args.device == "cpu":
        notes.append("--enforce-eager changes nothing: a CPU has no graphs to turn off.")
    if args.swap_space and not args.enable_prefix_caching:
        notes.append(
            "--swap-space changes nothing: swap is a tier of the prefix cache, which is off."
        )
    if args.kv_cache_dir and not args.enable_prefix_caching:
        notes.append("--kv-cache-dir changes nothing: the prefix cache is off.")
    if args.distributed_executor_backend and args.tensor_parallel_size == 1:
        notes.append("--distributed-executor-backend changes nothing: there is one rank.")
    if args.max_lora_rank and not args.enable_lora:
        notes.append("--max-lora-rank changes nothing without --enable-lora.")
    return notes
