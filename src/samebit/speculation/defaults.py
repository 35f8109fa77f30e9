"""Chooses the drafter that works beside suffix lookup when no flag names one."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from samebit.backends.base import Backend
from samebit.cache.pool import blocks_for
from samebit.errors import ModelError
from samebit.loading.model_loader import OpenModel
from samebit.loading.quantization import Layout
from samebit.loading.weights import WeightLoader
from samebit.models.layers.decoder import Decoder
from samebit.models.mtp import MtpHead
from samebit.runner.caches import cache_bytes
from samebit.runner.runner import Runner
from samebit.scheduler.block_tables import BlockTables
from samebit.speculation.drafter import Drafter
from samebit.speculation.mtp import POOL_TOKENS, MtpDrafter
from samebit.speculation.own_copy import HEAD, OwnCopyDrafter
from samebit.speculation.rounding import Original, Rounding, cut_head
from samebit.step import MemoryPlan

logger = logging.getLogger(__name__)

MIN_COPIED_WEIGHTS = 2**28  # in a smaller model, a draft costs nearly as much as a token
_MIN_BITS = 7.5  # a copy of fewer bits per weight is not much quicker
_MIN_OUTPUTS = 64  # smaller matrices are gates, which are cheap and sensitive


class LocalTarget(NamedTuple):
    """A model on this process's CPU, whose weights have not been read yet."""

    opened: OpenModel
    layout: Layout | None
    backend: Backend
    plan: MemoryPlan
    threads: int
    spare_bytes: int  # of memory, beside the weights and a full KV pool


class Choice(NamedTuple):
    """A drafter to make once the target has been loaded, or else the reason that there is none."""

    description: str
    make: Callable[[Runner, BlockTables, Drafter], Drafter] | None = None  # given the lookup too


def choose_drafter(target: LocalTarget) -> Choice:
    """It reads an MTP head's weights at once, while the checkpoint is open."""
    model, _, tensors = target.opened
    if tensors and isinstance(model, Decoder):
        try:
            return _mtp_head(target, model)
        except ModelError as error:
            logger.info("The checkpoint's MTP head is not used: %s", error)
    return _own_copy(target)


def _mtp_head(target: LocalTarget, model: Decoder[Any]) -> Choice:
    backend, (_, target_weights, tensors) = target.backend, target.opened
    kv_format, _, block_size, max_rows, *_ = target.plan
    plan = MemoryPlan(
        kv_format, blocks_for(POOL_TOKENS, block_size), block_size, max_rows, POOL_TOKENS
    )
    weights = WeightLoader(tensors, backend, target.layout)
    head = MtpHead(model, weights, backend, max_rows)
    originals = {HEAD: cut_head(model.lm_head, _layer_weights(target_weights))}
    pool_bytes = plan.blocks * cache_bytes(head.cache_specs, backend, kv_format, block_size).full
    own_bytes = weights.size_bytes + originals[HEAD].copy_bytes
    if own_bytes + pool_bytes > target.spare_bytes:
        return Choice("memory is too short for the MTP head")
    if cached := target_weights.cached:
        weights.use_cache(
            cached.cache, f"the MTP head of {cached.title}", cached.name, target.threads
        )
    weights.read(target.threads, closes_files=False)
    cost = (own_bytes - weights.unused_bytes) / _read_bytes(target_weights)
    start = _rounding(target, "the draft head", originals)
    return Choice(
        "the checkpoint's MTP head", lambda *_: MtpDrafter(head, backend, plan, cost, start)
    )


def _own_copy(target: LocalTarget) -> Choice:
    model, weights, _ = target.opened
    layer_weights = _layer_weights(weights)
    large = {name: own for name, (own, _) in weights.linears.items() if own.outputs >= _MIN_OUTPUTS}
    if weights.unused_bytes:
        return Choice("a 4-bit copy would not pay in a mixture of experts")
    if layer_weights < MIN_COPIED_WEIGHTS:
        return Choice("a 4-bit copy would not pay in so small a model")
    if 8 * sum(own.size_bytes for own in large.values()) < _MIN_BITS * layer_weights:
        return Choice("a 4-bit copy would be little smaller than the model")
    assert model.lm_head
    originals = {name: Original(own, own.outputs) for name, own in large.items()}
    originals[HEAD] = cut_head(model.lm_head, layer_weights)
    if (size := sum(own.copy_bytes for own in originals.values())) > target.spare_bytes:
        return Choice(f"memory is too short for a 4-bit copy of {size / 2**30:.1f} GiB")
    start, backend = _rounding(target, "the 4-bit copy", originals), target.backend
    cost = size / _read_bytes(weights)
    return Choice(
        f"a 4-bit copy of the model ({size / 2**30:.1f} GiB)",
        lambda runner, tables, guide: OwnCopyDrafter(
            model, originals, backend, runner, tables, cost, guide, start
        ),
    )


def _rounding(
    target: LocalTarget, what: str, originals: Mapping[str, Original]
) -> Callable[..., Rounding]:
    shapes = {name: own.outputs for name, own in originals.items()}
    cached = target.opened.weights.cached
    derived = cached.derived(what, shapes) if cached else None
    return partial(Rounding, originals, target.backend, target.threads, derived)


def _layer_weights(weights: WeightLoader) -> int:
    return round(sum(own.outputs * own.inputs * share for own, share in weights.usage()))


def _read_bytes(weights: WeightLoader) -> int:
    return weights.size_bytes - weights.unused_bytes
