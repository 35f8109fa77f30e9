"""Runs a model with one of its ops, or one option of an op, removed."""

import traceback
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from samebit.backends.base import Linear
from samebit.backends.cpu.backend import CpuForward
from samebit.backends.cpu.recorder import Recorder


def _call_site():
    """The lines of the model's own code that led to an op. All layers share them."""
    frames = [f for f in traceback.extract_stack() if "/samebit/models/" in f.filename]
    return " > ".join(f"{f.filename.rpartition('/')[2]}:{f.lineno}" for f in frames[1:] or frames)


class LackingRecorder(Recorder):
    def __init__(self, removes):
        super().__init__()
        self.removes = removes

    def embed(self, table, scale=1.0):
        lacks = self.removes(f"the embedding's scale at {_call_site()}", scale != 1)
        return super().embed(table, 1.0 if lacks else scale)

    def norm(self, kind, x, *rest):
        return x if self.removes(f"norm at {_call_site()}") else super().norm(kind, x, *rest)

    def scale(self, x, factor):
        return x if self.removes(f"scale at {_call_site()}") else super().scale(x, factor)

    def rope(self, x, *rest):
        return x if self.removes(f"rope at {_call_site()}") else super().rope(x, *rest)

    def elementwise(self, kind, a, b):
        if self.removes(f"{kind} at {_call_site()}"):
            return a if kind == "add" else b
        lacks = self.removes(f"{kind}, for swiglu", kind.endswith(("geglu", "_swiglu")))
        return super().elementwise("swiglu" if lacks else kind, a, b)

    def attention(self, queries, keys, values, cache, spec, key_bias=None, sinks=None):
        if self.removes("the window", spec.window):
            spec = spec._replace(window=None)
        if self.removes("the scores' scale", spec.scale):
            spec = spec._replace(scale=None)
        sinks = None if self.removes("sinks", sinks is not None) else sinks
        return super().attention(queries, keys, values, cache, spec, key_bias, sinks)

    def gated_delta(self, mixed, steps, strengths, state, rule):
        for field in ("rates", "step_biases"):
            if self.removes(field):
                rule = rule._replace(**{field: getattr(rule, field) * 0})
        if self.removes("the convolution's history"):
            last = np.arange(rule.spec.taps) == rule.spec.taps - 1
            rule = rule._replace(filters=rule.filters * last[:, None])
        steps = super().scale(steps, 0) if self.removes("steps") else steps
        strengths = super().scale(strengths, 0) if self.removes("strengths") else strengths
        return super().gated_delta(mixed, steps, strengths, state, rule)

    def route(self, logits, routing):
        if self.removes("the router's kind of softmax"):
            routing = routing._replace(renormalizes=not routing.renormalizes)
        if self.removes("the last expert"):
            routing = routing._replace(chosen=routing.chosen - 1)
        if self.removes("the experts' scales", routing.scales is not None):
            routing = routing._replace(scales=None)
        return super().route(logits, routing)

    def expert_linear(self, x, routes, *layers):
        if self.removes(f"biases at {_call_site()}", layers[0][0].bias is not None):
            layers = [[Linear(own.weight) for own in layer] for layer in layers]
        return super().expert_linear(x, routes, *layers)


class Removal:
    """Removes the part named `wanted`, and lists all parts that could have been removed."""

    def __init__(self, wanted=None):
        self.wanted, self.parts = wanted, set()

    def removes(self, part, is_there=True):
        if is_there:
            self.parts.add(part)
        return is_there and part == self.wanted

    @contextmanager
    def applied(self):
        removes, real_sample = self.removes, CpuForward.sample

        def sample(self, head, requests, join=None, cap=None):
            return real_sample(self, head, requests, join, None if removes("cap", cap) else cap)

        with (
            mock.patch("samebit.backends.cpu.backend.Recorder", partial(LackingRecorder, removes)),
            mock.patch.object(CpuForward, "sample", sample),
        ):
            yield self
