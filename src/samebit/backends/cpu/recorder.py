"""Records a model's ops as one native program, so that a step releases the GIL only once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from samebit.backends.base import (
    Activation,
    AttentionSpec,
    CacheLayer,
    Collective,
    DeltaRule,
    Elementwise,
    Floats,
    KeyBias,
    Linear,
    LookUp,
    Matrix,
    Norm,
    Reduction,
    Rotary,
    Routing,
)
from samebit.backends.cpu import _native


@dataclass(eq=False)
class Value:
    """A symbolic activation tensor, which gets a buffer when the program is emitted."""

    width: int


class _Op(NamedTuple):
    method: Callable[..., None]  # of _native.Program
    arguments: tuple[object, ...]
    outputs: tuple[Value, ...]
    overwrites: Value | None = None  # an input whose buffer its output may take


def native_matrix(matrix: Matrix) -> _native.Matrix:
    assert isinstance(matrix, _native.Matrix), "the matrix belongs to another back end"
    return matrix


class Recorder:
    """Implements `Ops` by recording the calls, for `emit` to turn into a native program."""

    def __init__(self) -> None:
        self._ops: list[_Op] = []
        self._rotary = cache(lambda rotary: _native.Rotary(*rotary[:3]))  # layers share its table
        self._rotations: dict[Rotary, Value] = {}  # the cosines and sines of the batch's positions

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        return self._record(native_matrix(table).inputs, _native.Program.embed, table, scale)

    def linear(self, x: Value, *layers: Linear) -> Sequence[Value]:
        weights = [native_matrix(layer.weight) for layer in layers]
        biases = [layer.bias for layer in layers]
        outputs = [Value(weight.outputs) for weight in weights]
        self._ops.append(_Op(_native.Program.linear, (x, weights, biases, outputs), (*outputs,)))
        return outputs

    def norm(
        self, kind: Norm, x: Value, weight: Floats, epsilon: float, bias: Floats | None = None
    ) -> Value:
        return self._record(x.width, _native.Program.norm, kind, x, weight, epsilon, bias, over=x)

    def activate(self, kind: Activation, x: Value) -> Value:
        return self._record(x.width, _native.Program.activate, kind, x, over=x)

    def elementwise(self, kind: Elementwise, a: Value, b: Value) -> Value:
        over = a if a.width == b.width else None
        return self._record(b.width, _native.Program.elementwise, kind, a, b, over=over)

    def scale(self, x: Value, factor: float) -> Value:
        return self._record(x.width, _native.Program.scale, x, factor)

    def columns(self, x: Value, taken: range, period: int) -> Value:
        width = x.width // period * len(taken)
        return self._record(width, _native.Program.columns, x, taken.start, len(taken), period)

    def rope(self, x: Value, rotary: Rotary, head_dim: int) -> Value:
        if rotary not in self._rotations:
            width, table = 2 * len(rotary.turns), self._rotary(rotary)
            self._rotations[rotary] = self._record(width, _native.Program.rotations, table)
        arguments = (x, self._rotations[rotary], head_dim, rotary.first)
        return self._record(x.width, _native.Program.rope, *arguments)

    def attention(
        self,
        queries: Value,
        keys: Value | None,
        values: Value | None,
        cache: CacheLayer,
        spec: AttentionSpec,
        key_bias: KeyBias | None = None,
        sinks: Floats | None = None,
    ) -> Value:
        assert isinstance(cache, _native.KVLayer), "the cache belongs to another back end"
        bias = None
        if key_bias and cache.type is _native.CacheType.fp8:
            bias = (key_bias.values, self._rotary(key_bias.rotary))
        arguments = (queries, keys, values, cache, spec.window, spec.scale, bias, sinks)
        return self._record(queries.width, _native.Program.attention, *arguments, spec.is_two_way)

    def gated_delta(
        self, mixed: Value, steps: Value, strengths: Value, state: CacheLayer, rule: DeltaRule
    ) -> Value:
        heads = rule.heads or range(rule.spec.value_heads)
        weights = (rule.filters.reshape(-1), rule.rates, rule.step_biases)
        arguments = (mixed, steps, strengths, state, heads.start, *weights)
        width = len(heads) * rule.spec.value_dim
        return self._record(width, _native.Program.gated_delta, *arguments)

    def route(self, logits: Value, routing: Routing) -> Value:
        arguments = (logits, routing.renormalizes, routing.scales)
        return self._record(2 * routing.chosen, _native.Program.route, *arguments)

    def expert_linear(self, x: Value, routes: Value, *layers: Sequence[Linear]) -> Sequence[Value]:
        experts = [tuple(zip(*layer, strict=True)) for layer in layers]
        outputs = [Value(routes.width // 2 * layer[0].weight.outputs) for layer in layers]
        arguments = (x, routes, experts, outputs)
        self._ops.append(_Op(_native.Program.expert_linear, arguments, (*outputs,)))
        return outputs

    def combine(self, x: Value, routes: Value) -> Value:
        return self._record(x.width // (routes.width // 2), _native.Program.combine, x, routes)

    def look_up(self, table: Floats, by: LookUp, padding_id: int | None = None) -> Value:
        arguments = (table, _native.LookUp[by], padding_id)
        return self._record(table.shape[1], _native.Program.look_up, *arguments)

    def encoder_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        head_dim: int,
        distance_bias: Floats | None = None,
    ) -> Value:
        bias = None if distance_bias is None else distance_bias.reshape(-1)
        arguments = (queries, keys, values, head_dim, bias)
        return self._record(queries.width, _native.Program.encoder_attention, *arguments)

    def pool(self, kind: Reduction, x: Value) -> Value:
        return self._record(x.width, _native.Program.pool, kind, x)

    def collective(self, x: Value, collective: Collective) -> Value:
        return self._record(collective.width, _native.Program.collective, x, collective.function)

    def image_features(self, x: Value, part: int, parts: int) -> Value:
        return self._record(x.width, _native.Program.image_features, x, part, parts, over=x)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self._record(x.width, _native.Program.clamp, x, low, high, over=x)

    def pause(self, x: Value) -> None:
        self._ops.append(_Op(_native.Program.pause, (x,), ()))

    def narrow_after_caches(self, result: Value) -> None:
        """Drops unrequested rows after the last op in which one row depends on another."""
        program = _native.Program
        mixing = (program.attention, program.gated_delta, program.encoder_attention, program.pool)
        whole = (*mixing, program.image_features)  # which needs the batch's own numbers of rows
        cut = 1 + max(index for index, op in enumerate(self._ops) if op.method in whole)
        made = {value for op in self._ops[:cut] for value in op.outputs}
        read = [value for op in self._ops[cut:] for value in _values_in(op.arguments)]
        live = [value for value in dict.fromkeys([*read, result]) if value in made]
        self._ops.insert(cut, _Op(_native.Program.narrow, (live,), ()))

    def emit(self, program: _native.Program, result: Value, max_rows: int) -> list[_native.Buffer]:
        """Adds the ops to `program`. Returns the buffer of each stage's output, with `result` last.

        A buffer is reused after its value's last use, so a few buffers serve all layers and stay in
        the CPU's cache.
        """
        last_use = {value: op for op in self._ops for value in _values_in(op.arguments)}
        free: defaultdict[int, list[_native.Buffer]] = defaultdict(list)
        buffers: dict[Value, _native.Buffer] = {}

        def placed(argument: object) -> object:
            if isinstance(argument, list):
                return [placed(item) for item in argument]
            return buffers[argument] if isinstance(argument, Value) else argument

        for op in self._ops:
            inputs = dict.fromkeys(_values_in(op.arguments))
            spent = [value for value in inputs if last_use[value] is op and value is not result]
            if op.overwrites and op.overwrites in spent:
                spent.remove(op.overwrites)
                free[op.overwrites.width].append(buffers[op.overwrites])
            for value in op.outputs:
                spare = free[value.width]
                buffers[value] = spare.pop() if spare else _native.Buffer(max_rows, value.width)
            op.method(program, *map(placed, op.arguments))
            for value in spent:
                free[value.width].append(buffers[value])
        pauses = (op for op in self._ops if op.method == _native.Program.pause)
        return [
            buffers[x] for x in (*(x for op in pauses for x in _values_in(op.arguments)), result)
        ]

    def _record(
        self, width: int, method: Callable[..., None], *arguments: object, over: Value | None = None
    ) -> Value:
        out = Value(width)
        self._ops.append(_Op(method, (*arguments, out), (out,), over))
        return out


def _values_in(arguments: Sequence[object]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield argument
        elif isinstance(argument, list):
            yield from _values_in(argument)
