"""What drafts when no flag says, and the 4-bit copy that is made for it."""

import logging
import threading
from unittest import mock

import numpy as np
import pytest

from samebit import LLM, SamplingParams, StructuredOutputsParams
from samebit.backends.base import Memory
from samebit.backends.cpu.backend import CpuBackend
from samebit.models.layers.draft_rows import run_alone
from samebit.speculation import rounding
from samebit.speculation.own_copy import OwnCopyDrafter
from samebit.speculation.rounding import Rounding
from samebit.speculation.suffix import SuffixDrafter
from samebit.step import ModelInput
from tests.support.answers import alone, answer, internals, mixed_requests, run, token_ids
from tests.support.checkpoints import VOCAB, numbers, tiny_config, tiny_tensors, write_checkpoint
from tests.support.damage import entries
from tests.support.drafters import eager_drafting, ready, tiny_models_count

GREEDY = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logprobs=1)


@pytest.fixture(autouse=True)
def _tiny_models_draft(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBIT_CACHE_DIR", str(tmp_path / "cache"))
    with eager_drafting(), tiny_models_count():
        yield


def chosen(model, caplog, **settings):
    caplog.clear()
    with caplog.at_level(logging.INFO, "samebit"), LLM(model, **settings):
        return caplog.text.partition("Drafting up to ")[2].partition("\n")[0]


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {}, "16 tokens with suffix lookup and a 4-bit copy of the model"),
        (
            "llama",
            {"quantization": "int8", "num_speculative_tokens": 3},
            "3 tokens with suffix lookup and a",
        ),
        ("llama", {"spec_method": "eagle3"}, "16 tokens with suffix lookup and a 4-bit"),
        ("llama", {"spec_method": "eagle3", "spec_tokens": 2}, "2 tokens with suffix lookup and"),
        ("llama", {"spec_method": "suffix"}, "16 tokens with suffix lookup."),
        ("llama", {"spec_method": "ngram"}, "8 tokens with n-gram lookup."),
        (
            "llama",
            {"gpu_memory_utilization": 0.001},
            "16 tokens with suffix lookup alone, since memory",
        ),
        ("mixtral", {}, "16 tokens with suffix lookup alone, since a 4-bit copy would not pay"),
    ],
)
def test_one_line_says_what_was_chosen(tiny_models, caplog, family, settings, words):
    assert chosen(tiny_models[family], caplog, **settings).startswith(words)


def test_a_4_bit_model_gets_no_copy(tmp_path, caplog):
    model = write_checkpoint(tmp_path, tiny_config(hidden_size=256, intermediate_size=256))
    assert "little smaller" in chosen(model, caplog, quantization="int4")


def test_the_switch_turns_all_drafts_off(tiny, caplog):
    with LLM(tiny, speculation=False, speculative_model="ngram") as llm:
        assert internals(llm).speculator is None and "--no-speculation overrides" in caplog.text


def test_the_copy_never_takes_from_the_pool(tiny, monkeypatch):
    kinds = set()
    for available in (450_000, 10**9):
        memory = Memory(10**9, available)
        monkeypatch.setattr("samebit.backends.cpu.machine.memory", lambda _, own=memory: own)
        with LLM(tiny) as llm, LLM(tiny, speculation=False) as plain:
            assert internals(llm).runner.memory_plan == internals(plain).runner.memory_plan
            kinds.add(type(ready(llm)))
    assert kinds == {SuffixDrafter, OwnCopyDrafter}


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    "settings", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str
)
def test_the_copy_writes_in_the_models_cache_and_changes_no_bit(tiny_models, family, settings):
    expected = alone(model := tiny_models[family], mixed_requests(), **settings)
    with LLM(model, num_gpu_blocks_override=24, swap_space=1, max_num_seqs=3, **settings) as llm:
        drafter, speculator = ready(llm), internals(llm).speculator
        assert drafter._runner.caches is internals(llm).runner.caches
        for _ in ("cold", "warm"):
            assert [*map(answer, run(llm, mixed_requests()))] == expected
        assert speculator._acceptance[drafter].overall > 0.3 and not speculator._failures


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_copy_without_rounding_is_always_right_also_after_guesses(tiny_models, family):
    """So it has the right context, whichever of the guide's guesses it has computed before."""

    def unrounded(self):
        self._on_ready({name: own.matrix for name, own in self._originals.items()})

    params = SamplingParams(seed=1, max_tokens=150, allowed_token_ids=[5, 6, 7], temperature=3)
    with mock.patch.object(Rounding, "_run", unrounded), LLM(tiny_models[family]) as llm:
        drafter, speculator = ready(llm), internals(llm).speculator
        speculator._lookups, counts = [], internals(llm).scheduler.counts
        with mock.patch.object(drafter, "_run", wraps=drafter._run) as passes:
            llm.generate(token_ids(0, 40), params)
    assert counts.accepted_tokens == counts.draft_tokens > 100
    assert passes.call_count < 0.9 * counts.draft_tokens


def test_a_cut_head_drafts_only_its_own_tokens(tiny, monkeypatch, caplog):
    monkeypatch.setattr(rounding, "_HEAD_TOKENS", 200)
    beyond = SamplingParams(seed=1, allowed_token_ids=[250, 260], logit_bias={250: 1})
    requests = [*mixed_requests(), (token_ids(0, 9), beyond)]
    with LLM(tiny) as llm:
        assert ready(llm)._runner._head.outputs == 200 < VOCAB
        assert [*map(answer, run(llm, requests))] == alone(tiny, requests)
        assert internals(llm).scheduler.counts.accepted_tokens and "failed" not in caplog.text


def test_requests_do_not_wait_for_the_copy(tiny):
    go_on, real = threading.Event(), Rounding._fill
    with (
        mock.patch.object(Rounding, "_fill", lambda *own: go_on.wait(60) and real(*own)),
        LLM(tiny) as llm,
    ):
        (output,) = llm.generate(token_ids(0, 9), GREEDY)
        assert not internals(llm).speculator.drafters[-1].is_ready
        go_on.set()
        assert ready(llm) and answer(llm.generate(token_ids(0, 9), GREEDY)[0]) == answer(output)


def test_a_later_start_maps_the_copy(tiny, tmp_path):
    with LLM(tiny) as llm:
        ready(llm)
    with mock.patch.object(Rounding, "_fill", side_effect=AssertionError), LLM(tiny) as llm:
        assert ready(llm) and len(entries(tmp_path / "cache")) == 2


def test_weights_that_cannot_be_rounded_leave_the_lookup(tmp_path, caplog):
    tensors = tiny_tensors(tiny_config())
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = np.inf
    with LLM(write_checkpoint(tmp_path, tensors=tensors)) as llm:
        (drafter := internals(llm).speculator.drafters[-1]).rounding.thread.join()
        assert not drafter.is_ready and "could not be made" in caplog.text


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "fp8", "int8"])
def test_a_copy_is_the_rounding_of_its_originals_values(kernel_set, kind):
    backend, values = CpuBackend(kernel_set, 1), numbers("copied", 70, 320)
    values = (np.copysign(0.25 + np.abs(values), values).view(np.uint32) & 0xFFFF0000).view("f4")
    original, flat = backend.matrix(kind, 70, 320), values.reshape(-1)
    if kind in ("fp8", "int8"):
        original.fill_quantized(0, flat)
    else:
        stored = flat if kind == "float32" else (flat.view(np.uint32) >> 16).astype(np.uint16)
        original.fill(0, stored.view(np.uint8))
    original.finalize()
    copies = {}
    Rounding({"m": rounding.Original(original, 45)}, backend, 2, None, copies.update).thread.join()
    forward = backend.compile(lambda ops: ops.embed(copies["m"]), 45)
    run_alone(forward, ModelInput(0, (*range(45),)))
    assert 0.02 < np.abs(forward.output(range(45)) - values[:45]).mean() < 0.06


def test_tokens_that_a_grammar_forces_are_drafts(tiny):
    form = StructuredOutputsParams(regex="[ab]0123456789 quick brown fox[cd]")
    request = (
        token_ids(0, 9),
        SamplingParams(seed=1, logprobs=1, max_tokens=60, structured_outputs=form),
    )
    with LLM(tiny, spec_method="suffix") as llm:
        (output,) = run(llm, [request])
        assert (
            internals(llm).scheduler.counts.accepted_tokens > len(output.outputs[0].token_ids) / 2
        )
    assert [answer(output)] == alone(tiny, [request])
