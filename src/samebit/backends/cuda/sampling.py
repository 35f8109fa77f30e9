"""Samples on the GPU: packs the requests for the sampler's kernels, and reads the results."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samebit.backends.cuda.kernels import sampler
from samebit.backends.cuda.kernels.common import flat_grid, launch
from samebit.sampling import SamplerInput, SamplerOutput
from samebit.step import LogitsRequest

_WARPS = 16  # one program handles a whole row


def sample(logits: torch.Tensor, requests: Sequence[LogitsRequest]) -> list[SamplerOutput | None]:
    """Answers each request from its row of `logits`, which may be overwritten."""
    rows, size = logits.shape
    if size > 2**sampler.ID_BITS.value:
        raise ValueError("the vocabulary is too large")

    def to_device(values: Any, dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(logits.device)

    draws = {row: q.token for row, q in enumerate(requests) if isinstance(q.token, SamplerInput)}
    given = [request.token if isinstance(request.token, int) else 0 for request in requests]
    _require_ids(given, size)
    integers, floats, masks = _settings(draws, rows, size)
    integers, tokens, failed = (
        to_device(integers, np.int64),
        to_device(given, np.int64),
        to_device([0] * rows, np.int64),
    )
    adjusted = torch.empty_like(logits)
    grid = (*flat_grid(size), rows)
    launch(
        sampler.apply_masks,
        grid,
        logits,
        integers,
        to_device(masks, np.uint8),
        adjusted,
        failed,
        size,
    )
    changes = {
        row * size + token: amounts
        for row, draw in draws.items()
        for token, amounts in _penalties(draw, size).items()
    }
    if changes:
        places, amounts = (
            to_device([*changes], np.int64),
            to_device([*changes.values()], np.float32),
        )
        launch(sampler.penalise, flat_grid(len(changes)), adjusted, places, amounts, len(changes))
    if draws:
        settings = integers, to_device(floats, np.float64)
        launch(
            sampler.draw, (rows,), logits, adjusted, *settings, tokens, failed, size, warps=_WARPS
        )
    if forced := {row: own.forced_id for row, own in draws.items() if own.forced_id is not None}:
        _require_ids([*forced.values()], size)
        tokens[to_device([*forced], np.int64)] = to_device([*forced.values()], np.int64)

    counts = [0 if q.num_logprobs is None else 1 + min(size, q.num_logprobs) for q in requests]
    ids, logprobs = tokens.new_empty(rows, width := max(counts)), logits.new_empty(rows, width)
    if width:
        wanted = (logits, integers, tokens, to_device(counts, np.int64))
        launch(sampler.score, (rows,), *wanted, ids, logprobs, size, width, warps=_WARPS)
    answers = (each.tolist() for each in (failed, tokens, ids, logprobs))
    return list(map(_output, counts, *answers))


def _output(
    count: int, failed: int, token_id: int, ids: list[int], logprobs: list[float]
) -> SamplerOutput | None:
    if failed or not count:
        return None if failed else SamplerOutput(token_id)
    return SamplerOutput(
        token_id, logprobs[0], ids[0], [*zip(ids[1:count], logprobs[1:count], strict=True)]
    )


def _settings(draws: dict[int, SamplerInput], rows: int, size: int) -> tuple[Any, Any, Any]:
    integers = np.zeros((rows, len(sampler.INTEGERS)), np.int64)
    floats, masks = np.zeros((rows, len(sampler.FLOATS))), []
    for row, draw in draws.items():
        if has_mask := bool(draw.banned_ids) or (draw.allowed_ids, draw.allowed_bits) != (
            None,
            None,
        ):
            masks.append(_mask(draw, size))
        own = (draw.seed, draw.choice, draw.position, draw.top_k or 0, draw.processed_logprobs)
        integers[row] = (1, *own, len(masks) if has_mask else 0)
        floats[row] = draw.temperature, draw.top_p, draw.min_p
    return integers, floats, masks or [[0]]


def _mask(draw: SamplerInput, size: int) -> NDArray[np.uint8]:
    allowed = np.full(size, draw.allowed_ids is None)
    allowed[list(draw.allowed_ids or ())] = True
    allowed[list(draw.banned_ids)] = False
    mask = np.packbits(allowed, bitorder="little")
    if draw.allowed_bits is not None:
        mask &= np.frombuffer(draw.allowed_bits.ljust(len(mask), b"\0"), np.uint8)[: len(mask)]
    return mask


def _penalties(draw: SamplerInput, size: int) -> dict[int, tuple[float, float, float, float]]:
    biases, counts = dict(draw.biases), Counter(draw.output_ids)
    seen, frequency = {*draw.prompt_ids, *counts}, np.float32(draw.frequency_penalty)
    _require_ids(tokens := [*(seen | biases.keys())], size)
    return {
        token: (
            biases.get(token, 0),
            draw.repetition_penalty if token in seen else 1,
            float(frequency * np.float32(counts[token])),
            draw.presence_penalty if token in counts else 0,
        )
        for token in tokens
    }


def _require_ids(ids: Sequence[int], size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        raise ValueError("a token id is outside the vocabulary")
