"""How far FP8 and int8 move SmolLM2-135M from transformers in float32."""

import numpy as np
import pytest
from scipy.special import log_softmax

from samebit import LLM, SamplingParams
from samebit.loading.hub import ModelSource
from samebit.models import decoder
from samebit.text.tokenizer import Tokenizer
from tests.support.answers import PROSE, SMOL, internals
from tests.support.quantized import quantize
from tests.support.real import smol, smol_as_qwen2, write_like_smol
from tests.support.transformers import mean_difference, reference_logprobs

pytestmark = pytest.mark.reference

CACHE_BOUND, WEIGHTS_BOUND = 0.012, 0.02


def prose(count):
    """Our own page, and after it the manual that comes with Python."""
    from pydoc_data.topics import topics

    text = PROSE + "".join(
        topics[name] for name in ("objects", "execmodel", "exceptions", "naming")
    )
    ids = Tokenizer(ModelSource(SMOL).folder).encode(text)[:count]
    assert len(ids) == count
    return ids


def mean_kl(model, ids, reference, **settings):
    """From the engine's own hidden states, because the API lists only a few logprobs a token."""
    with LLM(model, **settings) as llm:
        runner, states = internals(llm).runner, []
        execute, runner.keeps_hidden = runner.execute, True
        runner.execute = lambda plan: states.append(execute(plan)) or states[-1]
        llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=0))
    head, total = smol()[1]["model.embed_tokens.weight"].astype(np.float32), 0.0
    for (chunk,) in (result.chunks for result in states):
        expected, reference = np.split(reference, [len(chunk.hidden)])
        # In float64: the rounding of a float32 normaliser would go straight into the sum.
        expected, found = (
            log_softmax(x.astype(np.float64), -1) for x in (expected, chunk.hidden @ head.T)
        )
        total += (np.exp(expected) * (expected - found)).sum()
    print(f"{settings}, {len(ids)} tokens: mean KL {total / (len(ids) - 1):.5f}")
    return total / (len(ids) - 1)


def test_the_cache_and_the_weights_stay_close():
    reference = reference_logprobs(SMOL, ids := prose(512))
    assert mean_kl(SMOL, ids, reference) < 1e-5
    assert 1e-4 < mean_kl(SMOL, ids, reference, kv_cache_dtype="fp8") < CACHE_BOUND
    assert 1e-4 < mean_kl(SMOL, ids, reference, quantization="fp8") < WEIGHTS_BOUND


@pytest.mark.parametrize("layout", ["compressed, channel", "fp8, block"])
def test_a_checkpoint_matches_its_dequantised_twin(tmp_path, layout):
    original, tensors = smol()
    config, stored, twin = quantize(original, tensors, layout)
    reference = reference_logprobs(
        write_like_smol(tmp_path / "twin", original, twin), ids := prose(512)
    )
    difference = mean_difference(write_like_smol(tmp_path / "fp8", config, stored), ids, reference)
    print(f"{layout}: mean |logprob difference| {difference:.5f}")
    assert difference < 0.002


def test_qwen2s_key_bias_does_not_ruin_the_cache(tmp_path, monkeypatch):
    folder, ids = write_like_smol(tmp_path, *smol_as_qwen2()), prose(4096)
    reference = reference_logprobs(folder, ids)
    assert mean_kl(folder, ids, reference, kv_cache_dtype="fp8") < CACHE_BOUND
    assert mean_kl(folder, ids[:512], reference[:511], kv_cache_dtype="fp8") < CACHE_BOUND
    monkeypatch.setattr(decoder, "KeyBias", lambda *_: None)
    assert mean_kl(folder, ids[:512], reference[:511], kv_cache_dtype="fp8") > 10 * CACHE_BOUND
