"""Grades the difference between two vectors of one text. docs/guides/audit.md has the lines."""

import numpy as np
from pydantic import BaseModel

from samebit.commands.audit.grading import Grade, Verdict, corrupt
from samebit.commands.audit.vectors import Vector, VectorExchange

# As shares of a vector's norm. Between unit vectors, these are cosines of 0.9998 and 0.98.
MAX_DRIFT_DISTANCE, MAX_ROUNDING_DISTANCE = 0.02, 0.2
_MUCH_NEARER = 4  # a vector that is this many times nearer than the text's own was misplaced
_VALUES_SHOWN = 6


class Value(BaseModel):
    """One value of a vector, with its float32 bits in hexadecimal."""

    dimension: int
    value: float
    bits: str


class Excerpt(BaseModel):
    """What a report keeps of a vector: its text, its place, and the values that differ most."""

    text: str
    index: int
    batch_size: int
    dimensions: int
    values: list[Value]


def distance(a: Vector, b: Vector) -> float:
    """Returns the Euclidean distance as a share of the larger norm, so at most 2."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    return float(np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y)))


def compare_vectors(expected: Vector, batch: list[Vector], index: int) -> Grade:
    """Grades `batch[index]`, which should have the bits of `expected`."""
    found = batch[index]
    if len(found) != len(expected):
        return corrupt(f"The vector has {len(expected)} values in one and {len(found)} in another.")
    if not (changed := np.count_nonzero(expected.view(np.uint32) != found.view(np.uint32))):
        return Grade(verdict="exact", reason="Every bit is equal.", distance=0)
    distances = [distance(expected, vector) for vector in batch]
    own, nearest = distances[index], int(np.argmin(distances))
    moved = f"by {own:.2g} of its norm"
    if own > _MUCH_NEARER * distances[nearest]:
        reason = (
            f"The order is wrong: the vector that belongs at index {index} came at {nearest}, "
            f"and the one in its place differs from it {moved}."
        )
        return Grade(verdict="corrupt", reason=reason, distance=own)
    reason = (
        f"The vector moved {moved}: {changed} of {len(found)} values differ, "
        f"by up to {_gaps(expected, found).max():.2g}."
    )
    return Grade(verdict=_verdict(own), reason=reason, distance=own)


def excerpts(text: str, first: VectorExchange, second: VectorExchange) -> dict[str, Excerpt]:
    """Returns the text's vector in both replies, by the labels of their requests."""
    a, b = (side.vectors[side.request.texts.index(text)] for side in (first, second))
    shown = np.argsort(-_gaps(a, b), kind="stable")[:_VALUES_SHOWN] if len(a) == len(b) else ()
    return {
        request.label: Excerpt(
            text=text,
            index=request.texts.index(text),
            batch_size=len(request.texts),
            dimensions=len(vector),
            values=[_value(vector, int(dimension)) for dimension in shown],
        )
        for request, vector in ((first.request, a), (second.request, b))
    }


def _verdict(moved: float) -> Verdict:
    if moved > MAX_ROUNDING_DISTANCE:
        return "corrupt"
    return "diverged" if moved > MAX_DRIFT_DISTANCE else "drift"


def _gaps(a: Vector, b: Vector) -> np.ndarray:
    gaps: np.ndarray = np.abs(a.astype(np.float64) - b)
    return gaps


def _value(vector: Vector, dimension: int) -> Value:
    bits = f"{vector.view(np.uint32)[dimension]:08x}"
    return Value(dimension=dimension, value=float(vector[dimension]), bits=bits)
