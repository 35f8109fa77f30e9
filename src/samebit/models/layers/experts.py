"""Mixtures of experts."""

from samebit.backends.base import Elementwise, Linear, Ops, Routing, Tensor
from samebit.models.base import Weights
from samebit.models.config import ExpertShape


class Experts:
    """Gated MLPs, of which a router's logits choose some for each token."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: ExpertShape,
        *,
        activation: Elementwise = "swiglu",
        bias: bool = False,
    ) -> None:
        router = weights.router(f"{name}.gate", shape.number, shape.hidden)
        self.router = Linear(
            router, weights.vector(f"{name}.gate.bias", shape.number) if bias else None
        )
        self.gate_proj, self.up_proj, self.down_proj = weights.experts(
            f"{name}.experts", shape, bias=bias
        )
        self.activation = activation

    def __call__(self, ops: Ops, x: Tensor, routed_by: Tensor, routing: Routing) -> Tensor:
        (logits,) = ops.linear(routed_by, self.router)
        routes = ops.route(logits, routing)
        gate, up = ops.expert_linear(x, routes, self.gate_proj, self.up_proj)
        inner = ops.elementwise(self.activation, gate, up)
        (results,) = ops.expert_linear(inner, routes, self.down_proj)
        return ops.combine(results, routes)


class SparseMLP:
    """A feed-forward layer of experts, whose router reads the same input."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: ExpertShape,
        *,
        renormalizes: bool = True,
        activation: Elementwise = "swiglu",
        bias: bool = False,
    ) -> None:
        self.experts = Experts(weights, name, shape, activation=activation, bias=bias)
        self.routing = Routing(shape.chosen, renormalizes)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.experts(ops, x, x, self.routing)
