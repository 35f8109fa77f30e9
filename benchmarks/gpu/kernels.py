"""Times each CUDA kernel beside the nearest op of PyTorch."""

import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from triton.testing import do_bench

from benchmarks.gpu.operands import Operands
from samebit.backends.cuda.graphs import Graphs


class Ceilings(NamedTuple):
    """What the card does in a second."""

    bytes: float
    operations: float


def seconds(operands: Operands, call: Callable[[], object], *, as_graph: bool = True) -> float:
    """The median, with a cold L2 cache. A graph leaves out Python's time, as in a decode step."""
    if not operands.is_real:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    timed = partial(Graphs().run, None, call) if as_graph else call
    return do_bench(timed, warmup=5, rep=40, return_mode="median") / 1e3


def ceilings(operands: Operands) -> Ceilings:
    side = 8192 if operands.is_real else 64
    x, data = operands.random(side, side).bfloat16(), operands.random(side, side, 8)
    copy, product = (seconds(operands, call) for call in (data.clone, lambda: x @ x))
    return Ceilings(2 * data.nbytes / copy, 2 * side**3 / product)


def cases(operands: Operands, config: dict) -> Iterator[tuple[str, str, tuple]]:
    hidden, inner, vocabulary = (config[f"{x}_size"] for x in ("hidden", "intermediate", "vocab"))
    heads, kv_heads = (config[f"num_{x}_heads"] for x in ("attention", "key_value"))
    few, many, context = (64, 2048, 1024) if operands.is_real else (2, 16, 16)
    shapes = [(hidden, hidden), (kv_heads * config["head_dim"], hidden), (inner, hidden)]
    for outputs, inputs in [*shapes, (hidden, inner), (vocabulary, hidden)]:
        for rows in (1, few) if outputs == vocabulary else (1, few, many):
            size = f"{rows} x {outputs} x {inputs}"
            yield "product", size, operands.product(rows, outputs, inputs)
    for rows in (1, many):
        yield (
            "product, FP8",
            f"{rows} x {inner} x {hidden}",
            operands.product(rows, inner, hidden, "fp8"),
        )
    for streams, rows, length in ((1, 1, 4 * context), (few, 1, context), (1, many, many)):
        size = f"{streams} x {rows} of {length}"
        yield "attention", size, operands.attention(streams, rows, length, kv_heads)
    widths = {"embed": hidden, "rms_norm": hidden, "add": hidden, "swiglu": inner}
    for name, width in (widths | {"rope": heads, "cache_write": kv_heads}).items():
        for rows in (1, many):
            yield name, f"{rows} x {width}", getattr(operands, name)(rows, width)
    for rows in (1, few):
        for name, value in (("temperature", 0.0), ("temperature", 1.0), ("top_p", 0.9)):
            calls = operands.sampler(rows, vocabulary, **{name: value})
            yield f"sampler, {name} {value:g}", f"{rows} x {vocabulary}", calls


def report(operands: Operands, config: dict) -> int:
    """Returns the number of cases that failed."""
    print("\n| Kernel | Size | samebit, us | PyTorch, us | Ratio |\n|---|---|---|---|---|")
    failures = 0
    for name, size, calls in cases(operands, config):
        as_graph = not name.startswith("sampler")  # which reads its results on the host
        print(f"| {name} | {size} ", end="")
        try:
            ours, theirs = (seconds(operands, call, as_graph=as_graph) * 1e6 for call in calls)
            print(f"| {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x |", flush=True)
        except Exception:
            traceback.print_exc()
            failures += 1
    return failures
