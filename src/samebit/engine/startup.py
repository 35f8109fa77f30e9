"""Builds an engine from its settings."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping

from samebit.backends.cpu.machine import memory, usable_cores
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.cache.pool import BlockPool
from samebit.engine.admission import Admission, ServedModel
from samebit.engine.args import EngineArgs, checked, notes_on_inert_settings
from samebit.engine.core import Engine
from samebit.engine.memory import size, size_pool
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.hub import ModelSource
from samebit.loading.settings import read_settings
from samebit.loading.weights import WeightLoader
from samebit.models.decoder import Decoder
from samebit.runner.runner import Runner, kv_block_bytes
from samebit.scheduler.scheduler import Scheduler, SchedulerLimits
from samebit.text.chat_template import ChatTemplate, find_template
from samebit.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def build_engine(given: EngineArgs) -> tuple[Admission, Engine]:
    """The cheap checks come first, so that a refusal does not wait for the weights."""
    started, args = time.monotonic(), checked(given)
    for note in notes_on_inert_settings(args):
        logger.warning(note)
    backend = open_cpu_backend(args.threads)
    source = ModelSource(args.model, args.revision)
    settings = read_settings(source.folder, args.hf_overrides or {})
    text_folder = ModelSource(args.tokenizer).folder if args.tokenizer else source.folder
    tokenizer = Tokenizer(text_folder)
    template_source = find_template(text_folder, args.chat_template)
    template = None
    if template_source is not None:
        template = ChatTemplate(template_source, tokenizer.special_tokens, args.chat_template_date)

    source.fetch_weights()
    weights = WeightLoader(read_checkpoint(source.folder), backend)
    decoder = Decoder(settings.config, weights)
    weights.refuse_leftovers()
    block_bytes = kv_block_bytes(decoder, backend, args.block_size)
    pool = size_pool(
        args,
        memory(),
        weight_bytes=weights.size_bytes,
        block_bytes=block_bytes,
        model_limit=settings.config.context_limit,
    )
    weights_digest = weights.read(args.threads or usable_cores())

    eos_ids = settings.eos_token_ids | {tokenizer.eos_token_id}
    eos_token_ids = frozenset(
        i for i in eos_ids if i is not None and 0 <= i < settings.config.vocab_size
    )
    identity = {
        "architecture": settings.config.architecture,
        "config": settings.config.model_dump(mode="json", exclude_defaults=True),
        "weights": weights_digest,
        "tokenizer": tokenizer.digest,
        "template": [template_source, args.chat_template_date],
        "eos_token_ids": sorted(eos_token_ids),
        "sampling_defaults": settings.sampling_defaults,
    }
    model = ServedModel(
        name=args.model,
        fingerprint=fingerprint(backend.arithmetic, identity),
        tokenizer=tokenizer,
        template=template,
        vocab_size=settings.config.vocab_size,
        max_model_len=pool.max_model_len,
        eos_token_ids=eos_token_ids,
        sampling_defaults=settings.sampling_defaults,
    )
    limits = SchedulerLimits(
        args.block_size, args.max_num_seqs, args.max_num_batched_tokens, args.enable_prefix_caching
    )
    runner = Runner(
        decoder,
        backend,
        blocks=pool.blocks,
        block_size=args.block_size,
        max_rows=args.max_num_batched_tokens,
    )
    logger.info(
        "Loaded %s (%s) in %.1f s: %s, KV pool of %d tokens (up to %s), fingerprint %s.",
        args.model,
        size(weights.size_bytes),
        time.monotonic() - started,
        backend.description,
        pool.blocks * args.block_size,
        size(pool.blocks * block_bytes),
        model.fingerprint,
    )
    engine = Engine(model, Scheduler(limits, BlockPool(pool.blocks)), runner)
    return Admission(model, args.seed, args.max_logprobs), engine


def fingerprint(arithmetic: str, identity: Mapping[str, object]) -> str:
    """Users store this. A new setting joins `identity` only when it is not at its default."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"samebit-{arithmetic}-{digest[:16]}"
