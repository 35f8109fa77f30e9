"""Builds the drafter that `--speculative-config` names."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from samebit.backends.base import Backend, KVFormat
from samebit.errors import ConfigError, brief
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.files import read_json
from samebit.loading.generation_config import GenerationOptions
from samebit.loading.hub import DEFAULT_HUB, Hub, ModelSource
from samebit.loading.model_config import validated, without_inert_keys
from samebit.loading.model_loader import open_model
from samebit.loading.sources import Source, find_model, ordinary_tokens, settings_of
from samebit.loading.weights import WeightLoader
from samebit.models.config import ModelConfig
from samebit.models.mlp_speculator import MlpSpeculator, MlpSpeculatorConfig
from samebit.runner.caches import cache_bytes
from samebit.runner.runner import Runner
from samebit.scheduler.caches.recurrent import MAX_DRAFTS
from samebit.speculation.config import SpeculativeConfig
from samebit.speculation.draft_model import DraftModelDrafter
from samebit.speculation.drafter import Drafter
from samebit.speculation.mlp import MlpDrafter
from samebit.speculation.ngram import NgramDrafter
from samebit.step import MemoryPlan, PerKind

DEFAULT_LOOKUP = (2, 6)
DEFAULT_TOKENS = 8
_RECURRENT_SEQUENCES = 4  # how many a recurrent draft model can fully draft for at once


class TargetModel(NamedTuple):
    """What a drafter needs to know about the model that it drafts for."""

    config: ModelConfig
    tokenizer: Source
    weight_bytes: int  # that one token reads
    backend: Backend
    kv_format: KVFormat
    block_size: int
    max_rows: int


class PendingDrafter(NamedTuple):
    """A validated drafter whose memory needs are known, but whose weights are not yet read."""

    description: str
    max_draft_tokens: int
    make: Callable[[MemoryPlan], Drafter]
    weights: WeightLoader | None = None
    block_bytes: int = 0
    watch: AbstractContextManager[object] = nullcontext()  # detects changes to the drafter's files
    state_bytes: int = 0

    @property
    def fixed_bytes(self) -> int:
        """The memory that does not grow with the KV pool."""
        return self.state_bytes + (self.weights.size_bytes if self.weights else 0)

    def finish(self, plan: MemoryPlan, threads: int) -> Drafter:
        """Reads the drafter's weights, once the KV pool has been sized."""
        if self.weights:
            with self.watch:
                self.weights.read(threads)
        return self.make(plan)


def prepare_drafter(
    config: SpeculativeConfig, target: TargetModel, hub: Hub = DEFAULT_HUB
) -> PendingDrafter:
    if config.model in (None, "ngram", "[ngram]") and (config.model or config.method == "ngram"):
        return _ngram(config)
    if config.model is None:
        raise ConfigError(f"The speculation method {config.method} needs a model.")
    source = find_model(config.model, config.revision, hub)
    watch = source.watch()
    is_mlp = (
        isinstance(source, ModelSource)
        and read_json(source.folder / "config.json").get("model_type") == "mlp_speculator"
    )
    _refuse_unused(
        config,
        "mlp_speculator" if is_mlp else "draft_model",
        "prompt_lookup_min",
        "prompt_lookup_max",
    )
    with watch:
        if is_mlp and isinstance(source, ModelSource):
            return _mlp(config, source, target)._replace(watch=watch)
        return _draft_model(config, source, target)._replace(watch=watch)


def _refuse_unused(config: SpeculativeConfig, method: str, *unused: str) -> None:
    if config.method not in (None, method):
        raise ConfigError(
            f"The method is {config.method}, but {brief(config.model)} is for {method}."
        )
    for name in unused:
        if getattr(config, name) is not None:
            raise ConfigError(f"{name} does not apply to the speculation method {method}.")


def _ngram(config: SpeculativeConfig) -> PendingDrafter:
    _refuse_unused(config, "ngram", "revision")
    longest = config.prompt_lookup_max or max(DEFAULT_LOOKUP[1], config.prompt_lookup_min or 0)
    shortest = config.prompt_lookup_min or min(DEFAULT_LOOKUP[0], longest)
    if shortest > longest:
        raise ConfigError(f"prompt_lookup_min is {shortest}, above prompt_lookup_max of {longest}.")
    max_drafts = config.num_speculative_tokens or DEFAULT_TOKENS
    return PendingDrafter("n-gram lookup", max_drafts, lambda _: NgramDrafter(shortest, longest))


def _draft_model(config: SpeculativeConfig, source: Source, target: TargetModel) -> PendingDrafter:
    settings, backend = settings_of(source, {}, GenerationOptions(uses_own=False)), target.backend
    if (tokens := ordinary_tokens(source)) is not None:
        agrees = tokens == ordinary_tokens(target.tokenizer)
    else:
        agrees = settings.config.vocab_size == target.config.vocab_size
    if not agrees:
        raise ConfigError(f"The draft model {brief(config.model)} has another vocabulary.")
    model, weights, _ = open_model(source, settings, backend)
    cost = (weights.size_bytes - weights.unused_bytes) / target.weight_bytes
    max_drafts = config.num_speculative_tokens or DEFAULT_TOKENS
    sizes = cache_bytes(model.cache_specs, backend, target.kv_format, target.block_size)
    slots = _RECURRENT_SEQUENCES * (min(max_drafts, MAX_DRAFTS) + 2) if sizes.state else 0

    def make(plan: MemoryPlan) -> Drafter:
        own = plan._replace(
            window=None, window_blocks=0, state_slots=slots, swap_pages=PerKind(), disk=None
        )
        return DraftModelDrafter(Runner(model, backend, own), settings.config.vocab_size, cost)

    return PendingDrafter(
        f"the draft model {config.model}",
        max_drafts,
        make,
        weights,
        sizes.full + sizes.window,
        state_bytes=slots * sizes.state,
    )


def _mlp(config: SpeculativeConfig, source: ModelSource, target: TargetModel) -> PendingDrafter:
    given = without_inert_keys(read_json(source.folder / "config.json"))
    own = validated(MlpSpeculatorConfig, given, "the speculator's config.json")
    for name, wanted in (
        ("emb_dim", target.config.hidden_size),
        ("vocab_size", target.config.vocab_size),
    ):
        if (found := getattr(own, name)) != wanted:
            raise ConfigError(f"The speculator's {name} is {found}, and the model needs {wanted}.")
    if (max_drafts := config.num_speculative_tokens or own.n_predict) > own.n_predict:
        raise ConfigError(
            f"num_speculative_tokens is {max_drafts}, "
            f"and the speculator's n_predict is {own.n_predict}."
        )
    source.fetch_weights()
    stored = read_checkpoint(source.folder).items()
    tensors = {f"speculator.{name.removeprefix('speculator.')}": tensor for name, tensor in stored}
    weights = WeightLoader(tensors, target.backend)
    model = MlpSpeculator(own, weights, target.backend, target.max_rows)
    weights.refuse_unused_tensors()
    stage_bytes = sum(
        tensors[f"speculator.{part}.0.weight"].size_bytes for part in ("proj", "head")
    )
    drafter = MlpDrafter(model, cost=stage_bytes / target.weight_bytes)
    return PendingDrafter(
        f"the MLP speculator {config.model}", max_drafts, lambda _: drafter, weights
    )
