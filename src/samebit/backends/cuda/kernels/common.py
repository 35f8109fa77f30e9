"""Launching, and the conversions that several kernels share."""

import math
from typing import Any

import numpy as np
import triton
import triton.language as tl

FLAT = tl.constexpr(2048)  # elements of a program that works on each apart
INFINITY = tl.constexpr(math.inf)
FP8_FACTOR = tl.constexpr(256.0)  # what `widened` leaves out of an FP8 number
_RADIANS = tl.constexpr(math.tau / 2**32)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, warps: int = 4) -> None:
    with np.errstate(all="ignore"):  # for the interpreter: lanes that are masked may hold anything
        kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=False)


def flat_grid(count: int) -> tuple[int]:
    return (triton.cdiv(count, FLAT.value),)


@triton.jit
def flat_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * FLAT + tl.arange(0, FLAT)


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    """Exactly. int16 stands for bfloat16, and uint8 for FP8, which then needs no hardware."""
    if stored.dtype == tl.int16:
        return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.uint8:  # noqa: RET505
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        return half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return stored.to(tl.float32)


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """To the nearest with 11 significant bits. A tensor core would cut the others off."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def cos_sin(position: tl.tensor, turns: tl.tensor, magnitude: float) -> tl.tuple:
    """`turns` counts 2^-64ths, so whole turns overflow and a far position loses nothing."""
    angle = ((position.to(tl.int64) * turns) >> 32).to(tl.float32) * _RADIANS
    return tl.cos(angle) * magnitude, tl.sin(angle) * magnitude
