"""The CPU's start-up self-check: small cases whose pinned digests a kernel set must reproduce.

The digests come from `samebit.arithmetic`, and the tests verify that. The shapes reach each
kernel's tiles, tails and segment boundaries in about 40 ms.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samebit.backends.arrays import ArrayOps, numbers
from samebit.backends.base import Backend
from samebit.backends.integers import IntegerFormat, Integers


class Case(NamedTuple):
    """One self-check: a kernel's name, a computation, and the digest of the right result."""

    kernel: str
    digest: str
    compute: Callable[[Any], object]  # given `samebit.arithmetic` or an `ArrayOps`


def _linear(ops: Any, weight_type: str) -> object:
    weight = numbers(67, 137)
    stored = {
        "bfloat16": (weight.view(np.uint32) >> 16).astype(np.uint16),
        "float16": weight.astype(np.float16),
        "float32": weight,
    }[weight_type]
    row_counts = (1, 2, 13, 49) if weight_type == "bfloat16" else (1, 7)
    return np.vstack([ops.linear(numbers(rows, 137), stored, numbers(67)) for rows in row_counts])


def _compressed(ops: Any) -> object:
    """Uses few exponents, so that all segments compress except one output's last segment."""
    weight = (numbers(163, 192).view(np.uint32) >> 16).astype(np.uint16) & 0x87FF | 0x3800
    weight[40, 128:] = np.arange(64) * 200
    return np.vstack([ops.linear(numbers(rows, 192), weight) for rows in (1, 2, 5, 13)])


def _compressed_fp8(ops: Any) -> object:
    weight = (numbers(163, 192).view(np.uint32) >> 8).astype(np.uint8) & 0xB7
    weight[40, 128:] = np.arange(64) * 4
    scales = numbers(163, 2)
    return np.vstack([ops.linear_fp8(numbers(n, 192), weight, scales, 128) for n in (1, 2, 13)])


def _int8(ops: Any) -> object:
    """Includes inputs of only 1 and -1, which give the largest products and must not saturate."""
    x, weight = numbers(11, 549), numbers(67, 549)
    cases = [(x[:1], weight), (x, weight), (np.sign(x[:3]), np.sign(weight))]
    return np.vstack([*(ops.linear_int8(*case) for case in cases), ops.embed_int8(weight).T[:70]])


def _integers(ops: Any, *formats: IntegerFormat) -> object:
    """Includes inputs of all ones, which give the largest products and must not saturate."""
    x, results = numbers(11, 512), []
    raw = numbers(3, 35, 512).view(np.uint32) >> 8
    for form in formats:
        kinds, small_bits = 1 + form.has_offsets, form.multiplier_bits or 4 * form.has_zero_points
        groups = kinds * 512 // form.group
        factors = numbers(35, 2 * kinds if form.multiplier_bits else groups).astype(np.float16)
        codes, smalls = raw[0] % 2**form.bits, raw[1, :, :groups] % 2**small_bits
        codes[0] = 2**form.bits - 1
        stored = Integers(
            codes.astype(np.uint8), factors, smalls.astype(np.uint8) if small_bits else None
        )
        results += [ops.linear_integers(some, form, stored) for some in (np.abs(np.sign(x[:1])), x)]
        results.append(ops.embed_integers(form, stored).T[::16])
    return np.vstack(results)


def _integer_case(name: str, digest: str, *formats: tuple[int, int, dict[str, Any]]) -> Case:
    forms = [IntegerFormat(bits, group, "float16", **rest) for bits, group, rest in formats]
    return Case(f"linear, {name}", digest, lambda ops: _integers(ops, *forms))


def _rounded(ops: Any) -> object:
    x, weight = numbers(11, 300), numbers(35, 300)
    narrow = (weight.view(np.uint32) & 0xFFFF0000).view(np.float32)
    cases = [(x[:1], narrow), (x, narrow), (x, weight)]
    return np.vstack([*(ops.linear_int16(*case) for case in cases), ops.linear_int4(x, weight)])


def _denormals(ops: Any) -> object:
    tiny = (numbers(3, 20).view(np.uint32) & 0x807FFFFF).view(np.float32)
    return ops.elementwise("add", ops.linear(tiny, numbers(20, 20)), tiny)


def _rope(ops: Any) -> object:
    return ops.rope(numbers(9, 2, 38), 5000, [1 / (6 + 7**i) for i in range(19)], 1.25)


def _attention(ops: Any, length: int, head_dim: int, window: int | None) -> object:
    keys, values = numbers(length, 1, head_dim, scale=4), numbers(length, 1, head_dim, scale=2)
    return ops.attention(numbers(length, 2, head_dim, scale=8), keys, values, window)


def _fp8_linear(ops: Any) -> object:
    weight = (numbers(67, 137).view(np.uint32) >> 8).astype(np.uint8)
    weight[weight & 0x7F == 0x7F] = 0  # NaN
    cases = [(1, 1, None), (13, 2, 128), (49, 5, 32)]
    return np.vstack(
        [
            ops.linear_fp8(numbers(rows, 137), weight, numbers(67, groups), group)
            for rows, groups, group in cases
        ]
    )


def _fp8_attention(ops: Any, length: int, window: int | None, *, biased: bool) -> object:
    keys, values = numbers(length, 2, 18, scale=4), numbers(length, 2, 18, scale=2)
    bias = (numbers(2, 18), [1 / (6 + 7**i) for i in range(9)], 1.25) if biased else None
    return ops.attention(numbers(length, 4, 18, scale=8), keys, values, window, "fp8", bias)


def _activations(ops: Any) -> object:
    gate, up = numbers(3, 99, scale=16), numbers(3, 99, scale=8)
    kinds = ("multiply", "sigmoid_gate", "geglu", "clamped_swiglu")
    return np.vstack([*(ops.elementwise(kind, gate, up) for kind in kinds), ops.scale(up, 0.3)])


def _sinks(ops: Any) -> object:
    keys, values = numbers(20, 2, 18, scale=4), numbers(20, 2, 18, scale=2)
    queries = ops.rope(numbers(20, 4, 18), 0, [0.1, 0.01], 1.0)
    return ops.attention(queries, keys, values, 9, scale=0.3, sinks=numbers(4, scale=4))


def _mixture(ops: Any) -> object:
    """The logits are rounded, so that some tie."""
    x, logits = numbers(9, 137), np.round(numbers(9, 5, scale=4))
    matrices = [*numbers(5, 35, 137)]
    every = ops.mixture(x, logits, matrices, 3, renormalizes=False)
    return np.vstack([every, ops.mixture(x[:1], logits[:1], matrices, 2, scales=numbers(5))])


def _gated_delta(ops: Any) -> object:
    mixed, gates = numbers(21, 2 * 19 + 2 * 70, scale=2), numbers(2, 21, 2, scale=4)
    weights = (numbers(4, mixed.shape[1]), np.abs(numbers(2)), numbers(2, scale=2))
    return ops.gated_delta(mixed, *gates, *weights, 1, 19)


def _encoder_rows(ops: Any) -> object:
    x = numbers(3, 150, scale=8)
    normed = ops.norm("layer_norm", x, numbers(150), 1e-12, numbers(150, scale=2))
    pooled = [ops.pool(kind, x) for kind in ("mean", "max")]
    return np.vstack([normed, ops.activate("gelu", x), ops.activate("tanh", x), *pooled])


def _encoder_attention(ops: Any) -> object:
    short, long = numbers(3, 20, 1, 72, scale=4), numbers(3, 135, 2, 6, scale=4)
    results = (ops.encoder_attention(*short), ops.encoder_attention(*long, numbers(2, 31)))
    return np.hstack([result.reshape(-1) for result in results])


def _adapted(ops: Any) -> object:
    return ops.linear_adapted(
        numbers(3, 137), numbers(35, 137), numbers(5, 137), numbers(35, 5), 0.3
    )


def _draws(ops: Any) -> object:
    logits = numbers(300, scale=4)
    settings: list[dict[str, Any]] = [
        {"temperature": 0.0, "repetition_penalty": 9.0, "prompt_ids": range(150)},
        {"temperature": 1.5},
        {"temperature": 0.8, "top_p": 0.9},
        {"top_k": 40, "min_p": 0.5, "biases": [(7, 2.5)]},
    ]
    return [ops.draw(logits, seed=-i, position=i, **settings[i % 4]) for i in range(8)]


def _processed(ops: Any) -> object:
    logits, mask = numbers(300, scale=4), numbers(9).tobytes()
    return [
        ops.processed_logprobs(logits, temperature=t, top_p=0.9, allowed_bits=mask)
        for t in (0, 0.7)
    ]


CASES = (
    Case("linear, bfloat16", "3fd60caebd35b741", lambda ops: _linear(ops, "bfloat16")),
    Case("linear, float16", "7d4df252c5521671", lambda ops: _linear(ops, "float16")),
    Case("linear, float32", "1816af2c2269b790", lambda ops: _linear(ops, "float32")),
    Case("linear and add, denormals", "4f9730727dcc12b3", _denormals),
    Case(
        "rms_norm",
        "91ecd0db843c7353",
        lambda ops: ops.norm("rms_norm", numbers(3, 300), numbers(150), 1e-5),
    ),
    Case(
        "swiglu",
        "8ff28a1b0d6a9385",
        lambda ops: ops.elementwise("swiglu", numbers(5, 99, scale=128), numbers(5, 99)),
    ),
    Case("rope", "4b32a40efc6176f2", _rope),
    Case("attention", "11b24b42cee9ba9e", lambda ops: _attention(ops, 20, 72, None)),
    Case("attention, windowed", "8d0cadc242db12cb", lambda ops: _attention(ops, 150, 6, 37)),
    Case("logprobs", "8e8daafa6e42d6ee", lambda ops: ops.logprobs(numbers(333, scale=16))),
    Case("draw", "884998b6848edeb3", _draws),
    Case("linear, FP8", "994d0484e3ed8ab6", _fp8_linear),
    Case(
        "quantize",
        "be7a5575acab4747",
        lambda ops: ops.linear_quantized(numbers(2, 137), numbers(35, 137)),
    ),
    Case("linear, adapted", "63aa39b6c03d68e5", _adapted),
    Case(
        "attention, FP8",
        "2c2aeb0ce259f781",
        lambda ops: _fp8_attention(ops, 20, None, biased=False),
    ),
    Case(
        "attention, FP8 with a key bias",
        "4aa8bbce0ba2c2a6",
        lambda ops: _fp8_attention(ops, 70, 30, biased=True),
    ),
    Case("linear, compressed bfloat16", "fdb37a6a0759f0f7", _compressed),
    Case("linear, int8", "d44e09e4d7e8ebd3", _int8),
    Case("linear, compressed FP8", "50a4fae8769c0903", _compressed_fp8),
    Case(
        "attention, shared among threads",
        "c98db51be2d2104e",
        lambda ops: _attention(ops, 390, 2, None),
    ),
    Case("processed logprobs under a mask", "bd96839f8f55b97e", _processed),
    Case("linear, int16 and int4", "c345e5ef81e3e296", _rounded),
    Case("activations", "819b3237c05fd6fe", _activations),
    Case("attention with sinks, and rope on a part", "a2551d42f429b896", _sinks),
    Case("experts", "bd7fcf4a51da49a3", _mixture),
    Case("gated delta", "db27495088f5d74d", _gated_delta),
    Case("layer_norm, gelu, tanh and pooling", "67d94d5b9f1e2ad5", _encoder_rows),
    Case(
        "gelu_tanh",
        "841945832fe87cb4",
        lambda ops: ops.activate("gelu_tanh", numbers(3, 99, scale=16)),
    ),
    Case("encoder attention", "0a47c733bc1c51e0", _encoder_attention),
    Case(
        "logprobs under a cap",
        "8566a3cddb804345",
        lambda ops: ops.logprobs(numbers(333, scale=16), 5.0),
    ),
    _integer_case(
        "integers",
        "4ca1232ee89081e4",
        *((bits, 32, {"zero": 2 ** (bits - 1)}) for bits in (4, 5, 8)),
        *((bits, 32, {"has_offsets": True}) for bits in (4, 5)),
        (4, 128, {"has_zero_points": True}),
        *((4, 32, {"table": (*range(-8 * step, 8 * step, step),)}) for step in (1, 16)),
    ),
    _integer_case(
        "integers with multipliers",
        "b06d2e874a029f68",
        (2, 16, {"has_offsets": True, "multiplier_bits": 4}),
        (3, 16, {"zero": 4, "multiplier_bits": 6, "multiplier_zero": 32}),
        (4, 32, {"has_offsets": True, "multiplier_bits": 6}),
        (6, 16, {"zero": 32, "multiplier_bits": 8, "multiplier_zero": 128}),
    ),
)


def digest_of(result: object) -> str:
    return hashlib.sha256(np.asarray(result, "<f4").tobytes()).hexdigest()[:16]


def failing_kernels(backend: Backend) -> list[str]:
    ops = ArrayOps(backend)
    return [case.kernel for case in CASES if digest_of(case.compute(ops)) != case.digest]
