"""Normalization layers."""

import numpy as np

from samebit.backends.base import Ops, Tensor
from samebit.models.base import Weights


class RMSNorm:
    """RMSNorm over each run of `size` channels: a whole row, or one head."""

    def __init__(self, weights: Weights, name: str, size: int, epsilon: float) -> None:
        self.weight = weights.vector(f"{name}.weight", size)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm("rms_norm", x, self.weight, self.epsilon)


class ZeroCenteredRMSNorm(RMSNorm):
    """The same, with a weight that is stored less one."""

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm("rms_norm", x, self.weight + np.float32(1), self.epsilon)


class LayerNorm:
    """LayerNorm over a whole row, with a bias."""

    def __init__(self, weights: Weights, name: str, size: int, epsilon: float) -> None:
        self.weight = weights.vector(f"{name}.weight", size)
        self.bias = weights.vector(f"{name}.bias", size)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm("layer_norm", x, self.weight, self.epsilon, self.bias)
