"""Gathers the settings of speculative decoding from its flags, and builds the speculator."""

from pathlib import Path

from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.model_config import validated
from samebit.policy.flags import OTHER_DRAFTERS, SPECULATIVE_CONFIG, flag
from samebit.policy.screening import Screen, config_error, log_once
from samebit.runner.runner import Executor, Runner
from samebit.scheduler.block_tables import BlockTables
from samebit.speculation.config import SpeculativeConfig
from samebit.speculation.defaults import Choice, LocalTarget, choose_drafter
from samebit.speculation.drafter import Drafter
from samebit.speculation.forced import ForcedDrafter
from samebit.speculation.setup import TargetModel, prepare_drafter
from samebit.speculation.speculator import Speculator
from samebit.speculation.suffix import SuffixDrafter
from samebit.step import MemoryPlan

_BUILT_IN_TOKENS = 16
_KEYS = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_SCREEN = Screen(
    "key of --speculative-config",
    SPECULATIVE_CONFIG,
    config_error,
    "--speculative-config.{}".format,
)


def speculative_config(args: EngineArgs) -> SpeculativeConfig | None:
    """Merges `--speculative-config` with the flags for its keys. None means no speculation."""
    given = {
        key: value for key, value in (args.speculative_config or {}).items() if value is not None
    }
    for name, key in _KEYS.items():
        if (value := getattr(args, name)) is not None and given.setdefault(key, value) != value:
            raise ConfigError(f"{flag(name)} disagrees with {key} in --speculative-config.")
    if isinstance(given.get("model"), Path):
        given["model"] = str(given["model"])
    if not args.speculation:
        if given:
            log_once("--no-speculation overrides the other settings of speculation.")
        return None
    method = str(given.get("method"))
    if method in OTHER_DRAFTERS or (method.endswith("mtp") and "model" in given):
        log_once(
            f"samebit lacks that form of the drafting method {brief(method)}. It drafts in its "
            "default way, and gives the same answers."
        )
        given = {key: given[key] for key in given.keys() & {"num_speculative_tokens"}}
        method = ""
    given |= {"method": "mtp"} if method.endswith("mtp") else {}
    with _SCREEN.options(given, SpeculativeConfig.model_fields) as kept:
        try:
            config = validated(SpeculativeConfig, kept, "--speculative-config")
        except ModelError as error:
            raise ConfigError(str(error)) from error
    for name in ("revision", "prompt_lookup_min", "prompt_lookup_max"):
        if config.is_built_in and getattr(config, name) is not None:
            raise ConfigError(f'{name} needs a draft model, or the method "ngram".')
    return config


class Speculation:
    """Builds a speculator in three phases: before the pool is sized, before loading, and after."""

    def __init__(self, args: EngineArgs, config: SpeculativeConfig, target: TargetModel) -> None:
        self._config, self._vocab_size = config, target.config.vocab_size
        self._shares_replies = args.enable_prefix_caching
        # A drafter that the user has named, which may take memory from the KV pool.
        self.named = None if config.is_built_in else prepare_drafter(config, target, args.hub)
        self._choice: Choice | None = None
        limit = config.num_speculative_tokens or _BUILT_IN_TOKENS
        self._max_tokens = self.named.max_draft_tokens if self.named else limit

    @property
    def description(self) -> str:
        means = self.named.description if self.named else "suffix lookup"
        if choice := self._choice:
            means += f" {'and' if choice.make else 'alone, since'} {choice.description}"
        return f"Drafting up to {self._max_tokens} tokens with {means}."

    def choose(self, target: LocalTarget) -> None:
        """Adds a drafter made from the model itself, where one should pay."""
        if not self.named and self._config.method != "suffix":
            self._choice = choose_drafter(target)

    def finish(
        self, plan: MemoryPlan, runner: Executor, tables: BlockTables, threads: int
    ) -> Speculator:
        drafters: list[Drafter] = [ForcedDrafter()]
        if self.named:
            drafters.append(self.named.finish(plan, threads))
        else:
            drafters.append(SuffixDrafter(shares_replies=self._shares_replies))
        if self._choice and self._choice.make:
            assert isinstance(runner, Runner)
            drafters.append(self._choice.make(runner, tables, drafters[-1]))
        return Speculator(drafters, self._max_tokens, self._vocab_size)
