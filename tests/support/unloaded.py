"""A family's model without its weights."""

from samebit.backends.base import Linear
from samebit.loading.model_config import parse_config
from samebit.models.families import FAMILIES

MOST_LAYERS = 64


class ShapeList:
    """Implements `Weights` by noting each tensor's shape. A subclass may return a value for it."""

    def __init__(self):
        self.shapes = {}

    def vector(self, name, *shape, is_head=False):
        self.shapes[name] = shape

    def matrix(self, name, *shape, is_head=False):
        return self.vector(name, *shape)

    def head(self, name, *shape):
        return self.matrix(f"{name}.weight", *shape)

    router = head

    def linear(self, name, outputs, inputs, *, bias, heads=None, is_gate=False):
        weight = self.matrix(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.vector(f"{name}.bias", outputs) if bias else None)

    def experts(self, name, shape, *, bias):
        up = (shape.inner, shape.hidden)
        return [
            [self.linear(f"{name}.{n}.{part}_proj", *size, bias=bias) for n in range(shape.number)]
            for part, size in {"gate": up, "up": up, "down": up[::-1]}.items()
        ]

    def tie(self, name, original):
        pass

    def skip(self, *prefixes):
        pass


def tensor_shapes(config):
    FAMILIES[config["model_type"]](parse_config(config), weights := ShapeList())
    return weights.shapes


def cache_specs(config):
    """Of its first layers. A checkpoint's tensors are what limits their number."""
    few = config.model_copy(
        update={"num_hidden_layers": min(config.num_hidden_layers, MOST_LAYERS)}
    )
    return FAMILIES[config.model_type](few, ShapeList()).cache_specs
