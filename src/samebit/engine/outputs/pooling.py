"""Turns a pooling model's outputs into vectors and scores, with the same bits on any machine."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Generic, TypeVar

import numpy as np

from samebit.backends.base import Floats
from samebit.engine.outputs.request_output import RequestOutput
from samebit.models.pooling import Pooling
from samebit.pooling_params import PoolingParams

_DECIMALS = Context(prec=20)  # its exp is correctly rounded, and the C library's is not
_SATURATED = 200.0  # a logit beyond which a float32 sigmoid no longer changes
_SMALLEST_NORM = 1e-12

Output = TypeVar("Output")


@dataclass(slots=True)
class PooledOutput(RequestOutput):
    """The engine's output for a pooling request."""

    row: Floats


@dataclass(slots=True)
class EmbeddingOutput:
    """A text's vector. Each number is exactly a float32."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    """A pair's score, which is exactly a float32."""

    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Output]):
    """The result for one text or one pair."""

    request_id: Hashable
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    system_fingerprint: str
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result of `LLM.embed` for one text."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result of `LLM.score` for one pair."""


def embedding(row: Floats, pooling: Pooling, params: PoolingParams) -> Floats:
    """Cuts a vector to its dimensions, and then normalizes it."""
    vector = row[: params.dimensions or pooling.dimensions]
    if not (pooling.activates if params.use_activation is None else params.use_activation):
        return vector
    return (vector.astype(np.float64) / _norm(vector)).astype(np.float32)


def score(rows: Sequence[Floats], pooling: Pooling, params: PoolingParams) -> float:
    """Returns a reranker's score from its one row, or the cosine of an embedder's two."""
    if pooling.task == "embed":
        query, document = (row[: params.dimensions or pooling.dimensions] for row in rows)
        return _rounded(_dot(query, document) / (_norm(query) * _norm(document)))
    logit, *against = rows[0].tolist()
    logit = _rounded(logit - sum(against))
    if not pooling.activates or params.use_activation is False:
        return float(logit)
    odds = _DECIMALS.exp(Decimal(max(-_SATURATED, min(logit, _SATURATED))))
    return _rounded(float(_DECIMALS.divide(odds, _DECIMALS.add(odds, 1))))


def _dot(a: Floats, b: Floats) -> float:
    """The products are exact in float64, and `fsum` rounds their sum once."""
    return math.fsum((a.astype(np.float64) * b).tolist())


def _norm(vector: Floats) -> float:
    return max(math.sqrt(_dot(vector, vector)), _SMALLEST_NORM)


def _rounded(value: float) -> float:
    return float(np.float32(value))
