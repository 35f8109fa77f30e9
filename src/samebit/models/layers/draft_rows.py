"""Passes rows between NumPy and a back end, for drafters, whose arithmetic is not specified."""

import numpy as np

from samebit.backends.base import Floats, Forward
from samebit.step import Chunk, EmbeddingSpan, ModelInput


def as_prompt_embeds(rows: Floats, start: int = 0) -> ModelInput:
    span = EmbeddingSpan(start, start + len(rows), rows.tobytes())
    return ModelInput(start, (0,) * len(rows), (span,))


def run_alone(forward: Forward, given: ModelInput) -> None:
    """Runs a pass that has no cache."""
    forward.run([Chunk(0, given, (0,), ())], block_size=given.end, adapters={})


def rms_normalized(x: Floats, epsilon: float = 1e-6) -> Floats:
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon), np.float32)
