"""Feed-forward layers."""

from samebit.backends.base import Elementwise, Ops, Tensor
from samebit.models.base import Weights
from samebit.models.config import DecoderConfig


class GatedMLP:
    """A gated feed-forward layer, by default SwiGLU: down(silu(gate(x)) * up(x))."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        name: str,
        *,
        bias: bool = False,
        inner: int | None = None,
        activation: Elementwise = "swiglu",
    ) -> None:
        hidden, inner = config.hidden_size, inner or config.intermediate_size
        self.activation = activation
        self.gate_proj = weights.linear(f"{name}.gate_proj", inner, hidden, bias=bias)
        self.up_proj = weights.linear(f"{name}.up_proj", inner, hidden, bias=bias)
        self.down_proj = weights.linear(f"{name}.down_proj", hidden, inner, bias=bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gate, up = ops.linear(x, self.gate_proj, self.up_proj)
        (out,) = ops.linear(ops.elementwise(self.activation, gate, up), self.down_proj)
        return out
