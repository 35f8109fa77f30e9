"""The Triton kernels match the specification where they promise its bits or its tokens."""

import numpy as np
import pytest
from hypothesis import given, settings

from samebit import LLM, SamplingParams, arithmetic
from samebit.arithmetic import fp8
from samebit.arithmetic.layers import quantize_kv
from samebit.backends.arrays import ArrayOps
from samebit.backends.base import AttentionSpec, KVShape
from samebit.sampling import SamplerInput
from samebit.step import Chunk, LogitsRequest, ModelInput
from tests.support.answers import FP8, same_bits, token_ids
from tests.support.checkpoints import numbers
from tests.support.draws import draws

pytestmark = pytest.mark.cuda


@pytest.fixture
def backend(device):
    from samebit.backends.cuda.selection import open_cuda_backend

    return open_cuda_backend(20)


@pytest.mark.parametrize(
    ("family", "numeric"),
    [("llama", {}), ("mistral", {"quantization": "fp8"}), ("qwen2", FP8), ("qwen3", {})],
)
def test_a_model_is_close_to_the_cpus_under_another_fingerprint(
    device, tiny_models, family, numeric
):
    """The CPU picks better scales for FP8 keys, so FP8 gets a tolerance as large as its error."""
    params, tables, names = SamplingParams(max_tokens=0, prompt_logprobs=3), [], []
    for name in ("cpu", "cuda"):
        with LLM(tiny_models[family], device=name, **numeric) as llm:
            (output,) = llm.generate(ids := token_ids(0, 60), params)
        entries = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        tables.append(np.array([entry[token].logprob for token, entry in entries]))
        names.append(output.system_fingerprint)
    assert 0 < np.abs(tables[0] - tables[1]).mean() < (0.1 if numeric == FP8 else 0.003)
    assert names[0].startswith("samebit-f32-v1-") and names[1].startswith("samebit-tf32-v0-")


@pytest.mark.parametrize("kv_format", ["float16", "fp8"])
def test_the_cache_rounds_values_as_the_specification_does(backend, kv_format):
    ties = (fp8.MAGNITUDES[:-1] + fp8.MAGNITUDES[1:]) / 2
    rows = np.stack([np.append(ties, [448, 0]), *numbers("rows", 4, 128) ** 5], dtype=np.float32)
    rows *= np.float32([[1], [1e-30], [1e-3], [1e6], [0]])
    cache, table = backend.kv_layer(KVShape(1, 128), kv_format, 16), ArrayOps(backend).matrix(rows)
    forward = backend.compile(
        lambda ops: ops.attention(*[ops.embed(table)] * 3, cache, AttentionSpec(1, 1, 128, 1)), 5
    )
    assert not forward.run([Chunk(0, ModelInput(0, (0, 1, 2, 3, 4)), (0,), ())], 16, {})
    kept, scales = (tensor[:5, 1, 0].cpu().numpy() for tensor in cache.cache)
    kept = fp8.decode(kept) / fp8.FACTOR if kv_format == "fp8" else kept.astype(np.float32)
    wanted, wanted_scales = quantize_kv(rows, kv_format, is_key=False)
    assert np.array_equal(kept, wanted) and same_bits(scales, wanted_scales)


def test_weights_are_quantized_to_the_cpus_bytes(backend):
    matrix = ArrayOps(backend).quantized(weight := numbers("weight", 9, 300) ** 5, "fp8")
    bits, scales = fp8.quantize(weight)
    assert np.array_equal(matrix.data.cpu(), bits)
    assert same_bits(matrix._scales.cpu().numpy()[:, 0], scales)


def test_a_context_gives_the_same_bits_in_one_program_or_in_several(backend, monkeypatch):
    from samebit.backends.cuda.kernels import attention

    queries, keys, values = (numbers(name, 1100, 1, 20) for name in "qkv")
    ops, cache = ArrayOps(backend), backend.kv_layer(KVShape(1, 20), "float16", 1104)
    tables, blocks = [ops.matrix(x) for x in (4 * queries, keys, values)], tuple(range(69))[::-1]

    def last_row(start, window):
        forward = backend.compile(
            lambda ops: ops.attention(
                *map(ops.embed, tables), cache, AttentionSpec(1, 1, 20, window)
            ),
            1100,
        )
        forward.run([Chunk(0, ModelInput(start, tuple(range(start, 1100))), blocks, ())], 16, {})
        return forward.output([1099 - start])

    last_row(0, window=1)  # which fills the cache
    shared = last_row(1099, None)
    monkeypatch.setattr(attention, "MAX_PARTS", 0)
    assert same_bits(last_row(1099, None), shared) and same_bits(last_row(1070, None), shared)
    weights = np.exp(keys[:, 0] @ queries[-1, 0] * 4 / np.sqrt(20))
    np.testing.assert_allclose(shared[0], weights @ values[:, 0] / weights.sum(), atol=2e-4)


@pytest.mark.filterwarnings("ignore:overflow")
def test_draws_are_those_of_the_specification(device, backend):
    @settings(max_examples=device.sized(200, 20))
    @given(draws())
    def check(case):
        logits, setting = case
        logits = (logits.view(np.uint32) & 0xFFFF0000).view(np.float32)  # which TF32 holds
        (sample,) = ArrayOps(backend).sample(
            logits, [LogitsRequest(0, SamplerInput(position=1, **setting), None)]
        )
        assert sample.token_id == arithmetic.draw(logits, position=1, **setting)

    check()


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_sample(backend, poison):
    logits = np.append(np.zeros(36, np.float32), np.float32(poison))
    assert ArrayOps(backend).sample(
        logits, [LogitsRequest(0, SamplerInput(), None), LogitsRequest(0, 1, 0)]
    ) == [None, None]
