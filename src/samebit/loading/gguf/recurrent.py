"""Undoes what llama.cpp's converter does to the tensors of a gated delta layer.

It fuses projections, stores -exp(A_log), and orders the value heads by their place within a key
head first, where transformers orders them by key head.
"""

from dataclasses import replace
from decimal import localcontext

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import RecurrentSpec
from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.views import DerivedTensor, byte_rows, rows_of
from samebit.models.rope import PRECISE


def restore_layer(tensors: dict[str, StoredTensor], name: str, spec: RecurrentSpec) -> None:
    """Replaces the tensors of the module `name`. The loader refuses any misshapen ones."""
    heads, keys = spec.value_heads, 2 * spec.key_heads * spec.key_dim
    values = heads * spec.value_dim
    for first, second, cut, rest in (("qkv", "z", keys + values, values), ("b", "a", heads, heads)):
        fused = tensors.get(f"{name}.in_proj_{first}_{second}.weight")
        if fused and fused.rows == cut + rest:
            del tensors[fused.name]
            for part, rows in ((first, range(cut)), (second, range(cut, cut + rest))):
                own = rows_of(fused, f"{name}.in_proj_{part}.weight", rows)
                tensors[own.name] = own
    if (filters := tensors.get(f"{name}.conv1d.weight")) and len(filters.shape) == 2:
        tensors[filters.name] = replace(filters, shape=(filters.rows, 1, filters.shape[1]))
    if (rates := tensors.get(f"{name}.A_log")) and rates.dtype == "F32":
        tensors[rates.name] = DerivedTensor.of(rates, lambda: _log_rates(rates))
    if heads == spec.key_heads:
        return
    for part, skipped, size in (
        *((own, keys, spec.value_dim) for own in ("in_proj_qkv.weight", "conv1d.weight")),
        ("in_proj_z.weight", 0, spec.value_dim),
        *((own, 0, 1) for own in ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")),
    ):
        if (stored := tensors.get(f"{name}.{part}")) and stored.rows == skipped + heads * size:
            tensors[stored.name] = _regrouped(stored, spec, skipped, size)
    if (out := tensors.get(f"{name}.out_proj.weight")) and out.shape[1:] == (values,):
        order = tuple(_stored_order(spec, spec.value_dim).tolist())
        tensors[out.name] = replace(out, input_order=order)


def _stored_order(spec: RecurrentSpec, size: int) -> NDArray[np.intp]:
    """Returns transformers' number of each stored channel, for heads of `size` channels."""
    channels = np.arange(spec.value_heads * size).reshape(spec.key_heads, -1, size)
    return channels.swapaxes(0, 1).reshape(-1)


def _regrouped(stored: StoredTensor, spec: RecurrentSpec, skipped: int, size: int) -> StoredTensor:
    def derive() -> NDArray[np.uint8]:
        rows = byte_rows(stored)
        rows[skipped + _stored_order(spec, size)] = rows[skipped:].copy()
        return rows

    return DerivedTensor.of(stored, derive)


def _log_rates(rates: StoredTensor) -> NDArray[np.float32]:
    """It uses decimals, whose ln is the same on every platform."""
    if not ((values := rates.floats()) <= 0).all():
        raise ModelError(f"{rates.spelling} holds a NaN or a positive number.")
    with localcontext(PRECISE) as context:
        logs = [context.create_decimal(-value).ln() for value in values.tolist()]
    return np.array([*map(float, logs)], "<f4")
