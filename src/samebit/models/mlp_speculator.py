"""IBM's MLP speculator for speculative decoding, with one small stage per draft token.

It only proposes drafts, so its small sums use NumPy and are outside the specified arithmetic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from samebit.backends.base import Backend, Floats, Forward, Linear, Matrix
from samebit.models.base import Weights
from samebit.models.layers.draft_rows import as_prompt_embeds, rms_normalized, run_alone
from samebit.sampling import SamplerOutput
from samebit.step import LogitsRequest, ModelInput


class MlpSpeculatorConfig(BaseModel):
    """The `config.json` of an MLP speculator."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    vocab_size: PositiveInt
    emb_dim: PositiveInt
    inner_dim: NonNegativeInt = 0  # 0 means emb_dim
    n_predict: PositiveInt = 3
    tie_weights: bool = False
    scale_input: bool = False
    # For drafting trees, which neither samebit nor vLLM does.
    top_k_tokens_per_head: list[int] | None = None
    n_candidates: int | None = None
    base_model_name_or_path: str | None = None


class _Stage(NamedTuple):
    emb: Forward
    proj: Forward
    ln_weight: Floats
    ln_bias: Floats
    head: Matrix


class MlpSpeculator:
    """A small network that drafts tokens from the target model's last hidden state."""

    def __init__(
        self, config: MlpSpeculatorConfig, weights: Weights, backend: Backend, max_rows: int
    ) -> None:
        self.config = config
        self._backend, self._max_rows = backend, max_rows
        inner = config.inner_dim or config.emb_dim
        state_weight = 0.5 ** (0.5 / config.n_predict)
        self._emb_weight = math.sqrt((1 - state_weight**2) * inner / 2) / state_weight
        self._states = self._compile(inner)
        self._stages: list[_Stage] = []
        for index in range(config.n_predict):
            self._stages.append(self._load_stage(weights, index, inner))

    def stage(
        self,
        index: int,
        states: Floats,
        token_ids: Sequence[int],
        requests: Sequence[LogitsRequest],
    ) -> tuple[Floats, Sequence[SamplerOutput | None]]:
        """Runs one stage on [rows, width] states and a token each. Returns states and samples."""
        stage, rows = self._stages[index], range(len(states))
        if index == 0 and self.config.scale_input:
            states = rms_normalized(states) / np.float32(math.sqrt(2))
        run_alone(stage.emb, ModelInput(0, tuple(token_ids)))
        run_alone(stage.proj, as_prompt_embeds(states))
        mixed = stage.proj.output(rows) + np.float32(self._emb_weight) * stage.emb.output(rows)
        states = _gelu(stage.ln_weight * rms_normalized(mixed) + stage.ln_bias)
        run_alone(self._states, as_prompt_embeds(states))
        return states, self._states.sample(stage.head, requests)

    def _load_stage(self, weights: Weights, index: int, inner: int) -> _Stage:
        tied, vocabulary = self.config.tie_weights, self.config.vocab_size

        def name(part: str, stage: int = index, kind: str = "weight") -> str:
            return f"speculator.{part}.{stage}.{kind}"

        if tied and index > 1:
            weights.tie(name("proj"), name("proj", 1))
            proj = self._stages[1].proj
        else:
            width = inner if index else self.config.emb_dim
            proj = self._compile(width, Linear(weights.matrix(name("proj"), inner, width)))
        if tied and index:
            for part, kind in (
                ("emb", "weight"),
                ("head", "weight"),
                ("ln", "weight"),
                ("ln", "bias"),
            ):
                weights.tie(name(part, index, kind), name(part, 0, kind))
            return self._stages[0]._replace(proj=proj)
        table = weights.matrix(name("emb"), vocabulary, inner)
        return _Stage(
            self._backend.compile(lambda ops: ops.embed(table), self._max_rows),
            proj,
            weights.vector(name("ln"), inner),
            weights.vector(name("ln", kind="bias"), inner),
            weights.matrix(name("head"), vocabulary, inner),
        )

    def _compile(self, width: int, layer: Linear | None = None) -> Forward:
        """Compiles a pass that is fed only prompt embeddings, so its table has one dummy row."""
        table = self._backend.matrix("float32", 1, width)
        return self._backend.compile(
            lambda ops: ops.linear(ops.embed(table), layer)[0] if layer else ops.embed(table),
            self._max_rows,
        )


def _gelu(x: Floats) -> Floats:
    """GELU, with erf from formula 7.1.26 of Abramowitz and Stegun (accurate to 1.5e-7)."""
    z = np.abs(x) / math.sqrt(2)
    coefficients = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0]
    erf = 1 - np.polyval(coefficients, 1 / (1 + 0.3275911 * z)) * np.exp(-z * z)
    return np.asarray(x / 2 * (1 + np.copysign(erf, x)), np.float32)
