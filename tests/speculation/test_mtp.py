"""Drafting with Qwen3.5's multi-token head. tests/reference checks its arithmetic."""

import logging

import numpy as np
import pytest

from samebit import LLM, SamplingParams
from samebit.speculation import mtp
from samebit.speculation.mtp import MtpDrafter
from tests.support.answers import alone, answer, internals, mixed_requests, run, token_ids
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.drafters import eager_drafting, mtp_tensors, ready


@pytest.fixture(autouse=True)
def eager():
    with eager_drafting():
        yield


def write_with_head(folder, family="qwen3_5_text", without=None):
    config = tiny_config(family)
    head = {name: own for name, own in mtp_tensors(config).items() if name != without}
    return write_checkpoint(folder, config, tiny_tensors(config) | head)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("settings", [{}, {"spec_method": "qwen3_next_mtp", "spec_tokens": 2}])
def test_the_head_changes_no_bit_and_no_fingerprint(
    tmp_path, tiny_models, family, settings, caplog
):
    with (
        LLM(write_with_head(tmp_path, family), **settings) as llm,
        LLM(tiny_models[family]) as bare,
    ):
        drafter = ready(llm)
        assert isinstance(drafter, MtpDrafter)
        assert llm._model.fingerprint == bare._model.fingerprint
        outputs = run(llm, mixed_requests())
        assert internals(llm).scheduler.counts.accepted_tokens and "failed" not in caplog.text
        assert internals(llm).speculator._acceptance[drafter]._overall.trials > 40
        drafter.pool.check_invariants([])
    assert [*map(answer, outputs)] == alone(tiny_models[family], mixed_requests())


def test_it_reads_each_token_with_the_state_that_it_came_from(tmp_path, monkeypatch):
    """In this model, each token decides the next, and the head can tell it from its two inputs."""
    monkeypatch.setattr(mtp, "_CONTEXT_TOKENS", 20)
    config = tiny_config("qwen3_5_text", tie_word_embeddings=False)
    tensors, size = tiny_tensors(config, np.float32) | mtp_tensors(config), config["hidden_size"]
    for name, values in tensors.items():
        if any(part in name for part in ("norm", "o_proj", "out_proj", "down_proj")):
            values[:] = 0
    # Token n has the state e(n), and its successor is n + 1.
    table = np.eye(config["vocab_size"], size, dtype=np.float32)
    tensors["model.embed_tokens.weight"], tensors["lm_head.weight"] = table, np.roll(table, 1, 0)
    # Only if the state is that of the token before do both halves add up to the right one.
    rotated = np.roll(np.eye(size, dtype=np.float32), 1, 0)
    tensors["mtp.fc.weight"] = np.hstack([np.eye(size, dtype=np.float32), 2 * rotated])
    with LLM(write_checkpoint(tmp_path, config, tensors), num_speculative_tokens=3) as llm:
        ready(llm)
        (output,) = llm.generate([9, 8, 5], SamplingParams(temperature=0, max_tokens=60))
        counts = internals(llm).scheduler.counts
    assert output.outputs[0].token_ids == [*range(6, 66)]
    assert counts.accepted_tokens == counts.draft_tokens > 35


def test_a_broken_head_is_left_out(tmp_path, caplog):
    model = write_with_head(tmp_path, without="mtp.fc.weight")
    with caplog.at_level(logging.INFO, "samebit"), LLM(model) as llm:
        assert not isinstance(ready(llm), MtpDrafter) and llm.generate(token_ids(0, 9))
    assert "MTP head is not used: The checkpoint lacks the tensor mtp.fc.weight" in caplog.text
