"""Builds an engine from its settings."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from samebit.backends.base import Backend, KVFormat
from samebit.backends.cpu.machine import memory, usable_cores
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.adapters import AdapterStore
from samebit.engine.admission import Admission
from samebit.engine.args import EngineArgs, checked, flag, notes_on_inert_settings
from samebit.engine.core import Engine
from samebit.engine.costs import ModelCosts
from samebit.engine.memory import PoolSize, size, size_pool, swap_pages
from samebit.engine.served import ServedModel
from samebit.errors import ConfigError, ModelError
from samebit.loading.hub import ModelSource
from samebit.loading.lora import load_adapter
from samebit.loading.model import open_decoder
from samebit.loading.settings import ModelSettings, read_settings, validated
from samebit.runner.runner import Runner, RunnerShape, kv_block_bytes
from samebit.scheduler.budget import SchedulerLimits
from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.tables import BlockTables
from samebit.speculation.config import SpeculativeConfig
from samebit.speculation.setup import Target, prepare_speculator
from samebit.text.chat_template import ChatTemplate, find_template, find_tool_template
from samebit.text.grammar import GrammarCompiler
from samebit.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_OLDER_SPECULATION_FLAGS = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}


class _Text(NamedTuple):
    folder: Path
    tokenizer: Tokenizer
    template: ChatTemplate | None
    tool_template: ChatTemplate | None


def build_engine(given: EngineArgs) -> tuple[Admission, Engine]:
    """The cheap checks come first, so that a refusal does not wait for the weights."""
    started, args = time.monotonic(), checked(given)
    for note in notes_on_inert_settings(args):
        logger.warning(note)
    speculation, backend = _speculative_config(args), open_cpu_backend(args.threads)
    source = ModelSource(args.model, args.revision)
    settings = read_settings(
        source.folder, args.hf_overrides or {}, own_defaults=args.generation_config == "auto"
    )
    text = _open_text(args, source)
    decoder, weights = open_decoder(source, settings, backend, args.quantization)

    kv_format, block_size, max_rows = _kv_format(args), args.block_size, args.max_num_batched_tokens
    target = Target(
        settings.config, text.folder, weights.size_bytes, backend, kv_format, block_size, max_rows
    )
    drafter = speculation and prepare_speculator(speculation, target)
    block_bytes = kv_block_bytes(decoder, backend, kv_format, block_size)
    sized = partial(size_pool, memory=memory(), model_limit=settings.config.context_limit)
    pool = sized(args, weight_bytes=weights.size_bytes, block_bytes=block_bytes)
    if drafter:  # it may take blocks, but not shorten the context: that could change an answer
        pool = sized(
            replace(args, max_model_len=pool.max_model_len),
            weight_bytes=weights.size_bytes + drafter.weight_bytes,
            block_bytes=block_bytes + drafter.block_bytes,
        )
    pages = swap_pages(args, block_bytes)

    readers, shape = (
        args.threads or usable_cores(),
        RunnerShape(kv_format, pool.blocks, block_size, max_rows),
    )
    digest = weights.read(readers)
    costs = ModelCosts.of(decoder, weights, backend.kv_slot_bytes(decoder.kv_shape, kv_format))
    model = _served(args, settings, text, pool, backend, digest, costs)
    tables = BlockTables(
        blocks=pool.blocks,
        block_size=block_size,
        caching=args.enable_prefix_caching,
        swap_pages=pages,
    )
    engine = Engine(
        model,
        Scheduler(SchedulerLimits(args.max_num_seqs, max_rows, costs.token_time), tables),
        Runner(decoder, backend, shape, swaps=pages > 0),
        drafter.finish(shape, model.vocab_size, readers) if drafter else None,
    )
    logger.info(
        "Loaded %s (%s) in %.1f s: %s, %s KV pool of %d tokens (up to %s), fingerprint %s.",
        *(args.model, size(weights.size_bytes), time.monotonic() - started, backend.description),
        *(kv_format, pool.blocks * block_size, size(pool.blocks * block_bytes), model.fingerprint),
    )
    if drafter:
        logger.info("Drafting up to %d tokens with %s.", drafter.most_tokens, drafter.description)
    read = partial(
        load_adapter, linears=weights.linears, backend=backend, max_rank=args.max_lora_rank
    )
    adapters = AdapterStore(read if args.enable_lora else None, args.max_cpu_loras)
    return Admission(model, adapters, args.seed, args.max_logprobs), engine


def _kv_format(args: EngineArgs) -> KVFormat:
    return "fp8" if args.kv_cache_dtype.startswith("fp8") else "float16"


def _speculative_config(args: EngineArgs) -> SpeculativeConfig | None:
    given = {
        key: value for key, value in (args.speculative_config or {}).items() if value is not None
    }
    for name, key in _OLDER_SPECULATION_FLAGS.items():
        if (value := getattr(args, name)) is not None and given.setdefault(key, value) != value:
            raise ConfigError(f"{flag(name)} disagrees with {key} in --speculative-config.")
    if isinstance(given.get("model"), Path):
        given["model"] = str(given["model"])
    try:
        return validated(SpeculativeConfig, given, "--speculative-config") if given else None
    except ModelError as error:
        raise ConfigError(str(error)) from error


def _open_text(args: EngineArgs, source: ModelSource) -> _Text:
    folder = ModelSource(args.tokenizer).folder if args.tokenizer else source.folder
    tokenizer, today = Tokenizer(folder), args.chat_template_date
    sources = (
        find_template(folder, args.chat_template),
        find_tool_template(folder) if args.chat_template is None else None,
    )
    templates = (
        None if text is None else ChatTemplate(text, tokenizer.special_tokens, today)
        for text in sources
    )
    return _Text(folder, tokenizer, *templates)


def _served(
    args: EngineArgs,
    settings: ModelSettings,
    text: _Text,
    pool: PoolSize,
    backend: Backend,
    weights_digest: str,
    costs: ModelCosts,
) -> ServedModel:
    config, eos = settings.config, settings.eos_token_ids | {text.tokenizer.eos_token_id}
    eos_token_ids = frozenset(i for i in eos if i is not None and 0 <= i < config.vocab_size)
    identity = {
        "architecture": config.architecture,
        "config": config.model_dump(mode="json", exclude_defaults=True),
        "weights": weights_digest,  # which covers their quantization
        "tokenizer": text.tokenizer.digest,
        "template": [text.template and text.template.source, args.chat_template_date],
        "eos_token_ids": sorted(eos_token_ids),
        "sampling_defaults": settings.sampling_defaults,
    }
    if (kv_format := _kv_format(args)) != "float16":
        identity["kv_cache"] = kv_format
    if text.tool_template:
        identity["tool_template"] = text.tool_template.source
    if processed := args.logprobs_mode == "processed_logprobs":
        identity["logprobs_mode"] = args.logprobs_mode
    return ServedModel(
        name=args.model,
        fingerprint=fingerprint(backend.arithmetic, identity),
        tokenizer=text.tokenizer,
        template=text.template,
        tool_template=text.tool_template,
        grammars=GrammarCompiler(text.tokenizer, config.vocab_size, eos_token_ids),
        reasoning_parser=args.reasoning_parser,
        processed_logprobs=processed,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_model_len=pool.max_model_len,
        limit_is_the_pools=pool.max_model_len < (args.max_model_len or config.context_limit),
        eos_token_ids=eos_token_ids,
        sampling_defaults=settings.sampling_defaults,
        costs=costs,
    )


def fingerprint(arithmetic: str, identity: Mapping[str, object]) -> str:
    """Users store this. A new setting joins `identity` only when it is not at its default."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"samebit-{arithmetic}-{digest[:16]}"
