"""Specifies sampling and logprobs, for one row of finite logits."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebit.arithmetic.numbers import Floats, exp, f32, lane_sum, log, log_ratio
from samebit.arithmetic.rowwise import soft_cap

LARGEST = np.finfo(np.float32).max
WORD = 2**32
PROCESSED_FLOOR = np.float32(-9999)


def logprobs(logits: Floats, cap: float | None = None) -> Floats:
    logits = logits if cap is None else soft_cap(logits, cap)
    shifted = logits - (logits.max() + f32(0))  # adding zero turns -0 into 0
    return f32(np.maximum(shifted - f32(log(float(lane_sum(exp(shifted))))), -LARGEST))


def philox(counter: Sequence[int], key: Sequence[int]) -> tuple[int, int, int, int]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, WORD)
        high1, low1 = divmod(0xCD9E8D57 * c2, WORD)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return c0, c1, c2, c3


def gumbel(bits: int) -> float:
    """-log(-log1p(-u)), for the u strictly inside (0, 1) that 64 bits stand for."""
    u = min((float(bits) + 0.5) / 2.0**64, 1 - 2.0**-53)
    return -log(log_ratio(u / (2 - u)) if u < 0.25 else -log(1 - u))


def noise(seed: int, choice: int, position: int, token_id: int) -> float:
    high, low, _, _ = philox((token_id, position, choice, 0), (seed % WORD, seed // WORD % WORD))
    return gumbel(high * WORD + low)


def draw(
    logits: Floats, *, seed: int = 0, choice: int = 0, position: int = 0, **settings: Any
) -> int:
    """Samples the token at output position `position` of choice `choice`, by Gumbel-max."""
    scores = candidates(logits, **settings)
    if f32(settings.get("temperature", 1)) == 0:
        return next(iter(scores))
    noisy = {token: score + noise(seed, choice, position, token) for token, score in scores.items()}
    return max(noisy, key=lambda token: (noisy[token], -token))


def processed_logprobs(logits: Floats, **settings: Any) -> Floats:
    """Returns the logprobs that `draw` samples from. Excluded tokens get `PROCESSED_FLOOR`."""
    scores = np.full(len(logits), PROCESSED_FLOOR)
    for token, score in candidates(logits, **settings).items():
        scores[token] = np.maximum(f32(score), PROCESSED_FLOOR)
    return f32(np.maximum(logprobs(scores), PROCESSED_FLOOR))


def candidates(
    logits: Floats,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
    prompt_ids: Sequence[int] = (),
    output_ids: Sequence[int] = (),
    biases: Sequence[tuple[int, float]] = (),
    banned_ids: Sequence[int] = (),
    allowed_ids: Sequence[int] | None = None,
    allowed_bits: bytes | None = None,
) -> dict[int, float]:
    """Returns the tokens that pass every mask and filter, best first, with their scores."""
    logits = logits.copy()
    for token, bias in biases:
        logits[token] += f32(bias)
    for token in {*prompt_ids, *output_ids}:
        logit, penalty = logits[token], f32(repetition_penalty)
        logits[token] = np.clip(
            logit / penalty if logit > 0 else logit * penalty, -LARGEST, LARGEST
        )
    for token, count in Counter(output_ids).items():
        logits[token] = logits[token] - f32(frequency_penalty) * f32(count) - f32(presence_penalty)

    unmasked = set(range(len(logits)) if allowed_ids is None else allowed_ids) - set(banned_ids)
    if allowed_bits is not None:
        bits = int.from_bytes(allowed_bits, "little")
        unmasked = {token for token in unmasked if bits >> token & 1}
    ranking = sorted(unmasked, key=lambda token: (-logits[token], token))
    if f32(temperature) == 0:  # greedy sampling ignores the temperature and the filters
        temperature, top_k, top_p, min_p = 1, None, 1, 0

    scores = f32((logits[ranking] - logits[ranking[0]]) / f32(temperature))
    weights = exp(scores)
    kept = np.flatnonzero(weights >= f32(min_p))[:top_k]
    if top_p < 1:
        masses = np.cumsum((weights[kept] * f32(2**40)).astype(np.int64))
        kept = kept[: np.searchsorted(masses, math.ceil(top_p * float(masses[-1]))) + 1]
    return {ranking[i]: float(scores[i]) for i in kept}
