"""Reads a reply of /v1/embeddings into float32 vectors, in the order of the request's texts."""

import base64
import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.commands.audit.requests import MAX_WIDTH, VectorRequest
from samebit.commands.client.streams import Json
from samebit.errors import brief

Vector: TypeAlias = NDArray[np.float32]


class VectorExchange(NamedTuple):
    """A request, and either a vector for each of its texts or what is wrong with the reply."""

    request: VectorRequest
    vectors: list[Vector]
    fault: str | None = None
    is_base64: bool = False


class _FaultError(Exception):
    """The reply has the form of a list of embeddings, and contents that cannot be right."""


def read_vectors(request: VectorRequest, reply: Json) -> VectorExchange:
    """Reads a reply. `remote_errors` converts what one that is no list of embeddings raises."""
    try:
        items = _in_order(reply["data"], len(request.texts))
        vectors = [_vector(item["embedding"], index) for index, item in enumerate(items)]
        if len(lengths := sorted({len(vector) for vector in vectors})) > 1:
            raise _FaultError(f"The vectors of one reply have the lengths {lengths}.")
    except _FaultError as fault:
        return VectorExchange(request, [], str(fault))
    return VectorExchange(request, vectors, is_base64=isinstance(items[0]["embedding"], str))


def _in_order(items: list[Json], count: int) -> list[Json]:
    if not isinstance(items, list):
        raise TypeError("data is not a list")
    if len(items) != count:
        raise _FaultError(f"The number of vectors is {len(items)}, and that of texts is {count}.")
    indices = [item.get("index", place) for place, item in enumerate(items)]
    if any(index not in indices for index in range(count)):
        raise _FaultError(f"The indices are {brief(indices)}, and not 0 to {count - 1}.")
    return [items[indices.index(index)] for index in range(count)]


def _vector(given: object, index: int) -> Vector:
    name = f"The vector at index {index}"
    try:
        vector = _decoded(given)
    except (ValueError, OverflowError) as error:
        raise _FaultError(f"{name} is not a list of float32 values, or their base64.") from error
    if not 0 < len(vector) <= MAX_WIDTH:
        raise _FaultError(f"{name} has {len(vector)} values.")
    if count := np.count_nonzero(~np.isfinite(vector)):
        raise _FaultError(f"{name} has NaN or infinity in {count} of its {len(vector)} values.")
    if not vector.any():
        raise _FaultError(f"{name} is all zeros.")
    return vector


def _decoded(given: object) -> Vector:
    if isinstance(given, str):
        return np.frombuffer(base64.b64decode(given, validate=True), "<f4")
    if not isinstance(given, list) or not set(map(type, given)) <= {float, int, type(None)}:
        raise ValueError("not numbers")
    with np.errstate(over="ignore"):  # JSON has no NaN, so many servers write null
        return np.array([math.nan if value is None else value for value in given], np.float32)
