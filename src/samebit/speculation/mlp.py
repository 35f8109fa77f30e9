"""Drafts with an MLP speculator."""

from collections.abc import Container, Mapping

import numpy as np

from samebit.backends.base import Floats
from samebit.models.mlp_speculator import MlpSpeculator
from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken, graded
from samebit.step import LogitsRequest


class MlpDrafter(Drafter):
    """Proposes tokens with MLP heads, from the target's last hidden state and last token."""

    wants_hidden = True

    def __init__(self, model: MlpSpeculator, cost: float) -> None:
        self.cost = cost
        self._model = model
        self._states: dict[int, list[Floats]] = {}  # the target's, and then each stage's

    def observe(self, sequence: Sequence, hidden: Floats) -> None:
        self._states[sequence.id] = [hidden[-1]]

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        (stage,) = {len(so_far) for so_far in drafts.values()}
        # It cannot go on after a token that was drafted without it.
        if not (ready := [own for own in drafts if len(self._states.get(own.id, ())) > stage]):
            return {}
        states, samples = self._model.stage(
            stage,
            np.stack([self._states[sequence.id][stage] for sequence in ready]),
            [(drafts[sequence] or sequence.output_ids)[-1] for sequence in ready],
            [LogitsRequest(row, s.sampler_input(drafts[s]), 0) for row, s in enumerate(ready)],
        )
        for sequence, state in zip(ready, states, strict=True):
            self._states[sequence.id][stage + 1 :] = [state]
        return {sequence: graded(p) for sequence, p in zip(ready, samples, strict=True) if p}

    def retain(self, running: Container[int]) -> None:
        self._states = {key: states for key, states in self._states.items() if key in running}
