"""The recurrent layer of Qwen3.5: a gated delta rule (Yang et al., 2024)."""

from decimal import localcontext

import numpy as np

from samebit.backends.base import CacheLayer, DeltaRule, Ops, RecurrentSpec, Tensor
from samebit.errors import ModelError
from samebit.models.base import Weights
from samebit.models.layers.norm import RMSNorm
from samebit.models.rope import PRECISE

_MAX_LOG_RATE = 80  # its exponential still fits a float32


class GatedDeltaNet:
    """Linear attention whose heads each keep a matrix from keys to values, in place of a cache."""

    def __init__(
        self, weights: Weights, name: str, spec: RecurrentSpec, hidden: int, epsilon: float
    ) -> None:
        heads, values = spec.value_heads, spec.value_heads * spec.value_dim
        mixed = 2 * spec.key_heads * spec.key_dim + values
        self.in_proj = (
            weights.linear(f"{name}.in_proj_qkv", mixed, hidden, bias=False),
            weights.linear(f"{name}.in_proj_z", values, hidden, bias=False),
            weights.linear(f"{name}.in_proj_a", heads, hidden, bias=False, is_gate=True),
            weights.linear(f"{name}.in_proj_b", heads, hidden, bias=False, is_gate=True),
        )
        self.conv1d = weights.vector(f"{name}.conv1d.weight", mixed, 1, spec.taps)
        self.log_rates = weights.vector(f"{name}.A_log", heads)
        self.step_biases = weights.vector(f"{name}.dt_bias", heads)
        self.norm = RMSNorm(weights, f"{name}.norm", spec.value_dim, epsilon)
        self.out_proj = weights.linear(f"{name}.out_proj", hidden, values, bias=False)
        self.name, self.spec = name, spec

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        mixed, gate, steps, strengths = ops.linear(x, *self.in_proj)
        recalled = ops.gated_delta(mixed, steps, strengths, cache, self._rule())
        gated = ops.elementwise("swiglu", gate, self.norm(ops, recalled))
        (out,) = ops.linear(gated, self.out_proj)
        return out

    def _rule(self) -> DeltaRule:
        """The rates are computed in decimals, whose exp is the same on every platform."""
        if not (self.log_rates <= _MAX_LOG_RATE).all():
            raise ModelError(f"{self.name}.A_log holds a NaN, or a number above {_MAX_LOG_RATE}.")
        with localcontext(PRECISE) as context:
            rates = [context.create_decimal(own).exp() for own in self.log_rates.tolist()]
        filters = np.ascontiguousarray(self.conv1d[:, 0].T)
        return DeltaRule(
            self.spec, filters, np.array([*map(float, rates)], np.float32), self.step_biases
        )
