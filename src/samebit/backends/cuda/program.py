"""Records a model's ops as a list of kernel launches, with their constants already on the GPU."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch

from samebit.backends.base import (
    Activation,
    AttentionSpec,
    CacheLayer,
    Collective,
    Elementwise,
    Floats,
    KeyBias,
    Linear,
    Matrix,
    Norm,
    Rotary,
)
from samebit.backends.cuda.batch import Bounds, View
from samebit.backends.cuda.kernels import attention, kv_cache, linear, rowwise
from samebit.backends.cuda.tensors import CudaKVLayer, cuda_matrix
from samebit.errors import ConfigError

_UNBOUNDED = 2**31


class _Step(NamedTuple):
    run: Callable[..., torch.Tensor]  # given a `View`, and then its inputs
    inputs: tuple[int, ...]


class Program:
    """Implements `Ops` by recording kernel launches, which `run` then executes on a batch.

    While recording, a tensor is represented by the index of the step that produces it.
    """

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.bounds = Bounds(max_rows, _UNBOUNDED, _UNBOUNDED, 0)
        self._device = device
        self._steps: list[_Step] = []
        self._last_reader: dict[int, int] = {}
        self._turns = cache(partial(_fixed_point, device))
        self._rotations: dict[Rotary, int] = {}

    def run(self, view: View, result: int) -> torch.Tensor:
        values: dict[int, torch.Tensor] = {}
        for number, (run, inputs) in enumerate(self._steps):
            values[number] = run(view, *(values[each] for each in inputs))
            for each in set(inputs) - {result}:
                if self._last_reader[each] == number:
                    del values[each]
        return values[result]

    def embed(self, table: Matrix, scale: float = 1.0) -> int:
        if scale != 1:
            raise lacking("scale")
        own, vocabulary = cuda_matrix(table), min(self.bounds.vocabulary, table.outputs)
        self.bounds = self.bounds._replace(vocabulary=vocabulary, width=table.inputs)
        return self._record(
            lambda view: rowwise.embed(
                own.data, view.token_ids, view.has_prompt_embeds, view.batch.prompt_embeds
            )
        )

    def linear(self, x: int, *layers: Linear) -> Sequence[int]:
        operand = self._record(lambda _, x: linear.operand(x), x)
        return [self._product(operand, layer) for layer in layers]

    def norm(
        self, kind: Norm, x: int, weight: Floats, epsilon: float, bias: Floats | None = None
    ) -> int:
        if bias is not None:
            raise lacking("norm with a bias")
        kernel, gain = _kernel(kind), self._to_device(weight)
        return self._record(lambda _, x: kernel(x, gain, float(epsilon)), x)

    def elementwise(self, kind: Elementwise, a: int, b: int) -> int:
        kernel = _kernel(kind)
        return self._record(lambda _, a, b: kernel(a, b), a, b)

    def rope(self, x: int, rotary: Rotary, head_dim: int) -> int:
        if head_dim != 2 * len(rotary.turns):
            raise lacking("rope on a part of each head")
        if rotary not in self._rotations:
            turns, magnitude = self._turns(rotary), float(rotary.magnitude)
            self._rotations[rotary] = self._record(
                lambda view: rowwise.rotations(view.places[0], turns, magnitude)
            )
        return self._record(
            lambda _, x, angles: rowwise.rope(x, angles), x, self._rotations[rotary]
        )

    def attention(
        self,
        queries: int,
        keys: int | None,
        values: int | None,
        cache: CacheLayer,
        spec: AttentionSpec,
        key_bias: KeyBias | None = None,
        sinks: Floats | None = None,
    ) -> int:
        if keys is None or values is None or spec.scale is not None or sinks is not None:
            raise lacking("attention with sinks, its own scale or a shared cache")
        assert isinstance(cache, CudaKVLayer), "the cache belongs to another back end"
        self.bounds = self.bounds._replace(slots=min(self.bounds.slots, cache.slots))
        bias = kv_cache.RotatedBias()
        if key_bias and cache.is_fp8:
            given, rotary = key_bias
            bias = kv_cache.RotatedBias(
                self._to_device(given), self._turns(rotary), float(rotary.magnitude)
            )

        def run(
            view: View, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
        ) -> torch.Tensor:
            kv_cache.write(keys, values, cache.cache, bias, view.places, view.batch.non_finite)
            return attention.attend(queries, cache.cache, bias, view.chunks, spec.window)

        return self._record(run, queries, keys, values)

    def scale(self, *_: object) -> NoReturn:
        raise lacking("scale")

    def columns(self, *_: object) -> NoReturn:
        raise lacking("columns")

    def activate(self, kind: Activation, x: int) -> NoReturn:
        raise lacking(kind)

    def look_up(self, *_: object) -> NoReturn:
        raise lacking("look_up, for an encoder")

    encoder_attention = pool = look_up

    def gated_delta(self, *_: object) -> NoReturn:
        raise lacking("gated_delta")

    def image_features(self, *_: object) -> NoReturn:
        raise lacking("image_features")

    def route(self, *_: object) -> NoReturn:
        raise lacking("route, for a mixture of experts")

    expert_linear = combine = route

    def collective(self, x: int, collective: Collective) -> int:
        return self._record(lambda _, x: run_collective(x, collective), x)

    def _product(self, operand: int, layer: Linear) -> int:
        weight = cuda_matrix(layer.weight)
        bias = None if layer.bias is None else self._to_device(layer.bias)

        def run(view: View, x: torch.Tensor) -> torch.Tensor:
            out = linear.total(weight.times(x), bias)
            for rows, adapter in view.batch.adapted:
                adapter.apply(weight, x, rows, out)
            return out

        return self._record(run, operand)

    def _record(self, run: Callable[..., torch.Tensor], *inputs: int) -> int:
        self._last_reader |= dict.fromkeys(inputs, number := len(self._steps))
        self._steps.append(_Step(run, inputs))
        return number

    def _to_device(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(values)).to(self._device)


def _fixed_point(device: torch.device, rotary: Rotary) -> torch.Tensor:
    turns = [int(Fraction(rate) * 2**64) % 2**64 for rate in rotary.turns]
    return torch.from_numpy(np.array(turns, np.uint64).view(np.int64)).to(device)


def lacking(op: str) -> ConfigError:
    return ConfigError(f"--device cuda lacks the op {op}, which this model needs.")


def _kernel(kind: Elementwise | Norm) -> Callable[..., torch.Tensor]:
    if not hasattr(rowwise, kind):
        raise lacking(kind)
    return cast(Callable[..., torch.Tensor], getattr(rowwise, kind))


def run_collective(x: torch.Tensor, collective: Collective) -> torch.Tensor:
    collective.function(x, out := x.new_empty(len(x), collective.width))
    return out
