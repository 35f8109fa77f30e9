"""A kernel gives the same bits every time, while other work changes its timing.

Some Triton releases have a race in pipelined products whose left operand is in registers, as ours
is: https://github.com/triton-lang/triton/issues/9433. `DISABLE_MMA_V3=1` avoids that path.
"""

from collections import Counter

import pytest

pytestmark = pytest.mark.cuda


def assert_repeats(device, compute):
    import torch

    first, wrong = compute().view(torch.int32), Counter()
    assert first.view(torch.float32).isfinite().all() and first.any()
    other = None if device.is_interpreted else torch.cuda.Stream()
    ballast = first.new_ones(device.sized(2**28, 1))
    for repeat in range(device.sized(1000, 2)):
        with torch.cuda.stream(other):  # it takes some of the cores and of the bandwidth
            ballast[: len(ballast) >> repeat % 16].neg_()
        wrong[int((compute().view(torch.int32) != first).sum())] += 1
    if other:
        other.synchronize()  # before the ballast's memory is reused
    assert wrong.keys() == {0}, f"Repeats, by their number of wrong values: {wrong}"
    if device.is_interpreted:
        pytest.skip("The interpreter runs one program at a time, so it has no races.")


@pytest.mark.parametrize("rows", [1, 2048], ids=["split", "whole"])
@pytest.mark.parametrize("weights", ["bfloat16", "fp8"])
def test_a_large_product(device, weights, rows):
    from benchmarks.gpu.operands import Operands

    outputs, inputs = device.sized((4096, 14336), (64, 1040))
    product = Operands(device.sized("cuda", "cpu")).product
    assert_repeats(device, product(device.sized(rows, min(rows, 130)), outputs, inputs, weights)[0])


@pytest.mark.parametrize("is_decoding", [True, False], ids=["split", "whole"])
def test_attention(device, is_decoding):
    from benchmarks.gpu.operands import Operands

    context, heads = device.sized((2048, 8), (64, 1))
    attention = Operands(device.sized("cuda", "cpu")).attention
    assert_repeats(device, attention(1, 1 if is_decoding else context, context, heads)[0])
