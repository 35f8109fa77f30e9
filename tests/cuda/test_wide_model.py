"""The promise, at sizes where products and attention run both split and whole."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest

from samebit import LLM, SamplingParams
from tests.support.answers import answer, entry_bits, internals, run, token_ids
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import eager_drafting
from tests.support.wide import LLAMA_8B, NARROW, wide_config, wide_tensors

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("device")]

COLD = {"enable_prefix_caching": False}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


class Model:
    def __init__(self, folder, device):
        config = wide_config(device.sized(LLAMA_8B | {"num_hidden_layers": 2}, NARROW))
        self.folder, self.device = write_checkpoint(folder, config, wide_tensors(config)), device
        # The first reply crosses the edge of a span of attention.
        lengths = device.sized([2540, 2100, 1025, 513, 33, 1], [511, 3])
        common = {"max_tokens": device.sized(40, 3), "logprobs": 5, "ignore_eos": True}
        self.requests = [
            (token_ids(n, length), SamplingParams(seed=n, top_p=1 - n % 2 / 10, **common))
            for n, length in enumerate(lengths)
        ]
        self.alone = cache(self._alone)

    def open(self, **settings):
        sizes = {"max_num_batched_tokens": self.device.sized(4096, 600), "speculation": False}
        memory = {"gpu_memory_utilization": self.device.sized(0.9, None)}
        blocks = {"num_gpu_blocks_override": self.device.sized(1024, 64)}
        return LLM(self.folder, **sizes | memory | blocks | settings)

    def _alone(self, **numeric):
        with self.open(enforce_eager=True, **COLD, **numeric) as llm, paths() as taken:
            outputs = [llm.generate(*request)[0] for request in self.requests]
        # With the interpreter's short prompt, attention is whole only in the test of chunks.
        assert taken >= {("_multiply", True), ("_multiply", False), ("_attend", True)}
        return outputs

    def check(self, llm, **numeric):
        outputs = run(llm, self.requests)
        assert [*map(answer, outputs)] == [*map(answer, self.alone(**numeric))]
        return outputs


@contextmanager
def paths():
    """Notes whether each launch of a kernel splits its sums between programs."""
    from samebit.backends.cuda.kernels import attention, common, linear

    def launch(kernel, grid, *arguments):
        taken.add((kernel.fn.__name__, grid[-1] > 1))
        common.launch(kernel, grid, *arguments)

    taken = set()
    with (
        mock.patch.object(linear, "launch", launch),
        mock.patch.object(attention, "launch", launch),
    ):
        yield taken


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda device: Model(tmp_path_factory.mktemp("wide"), device))


@pytest.fixture
def model(models, device):
    return models(device)


def test_it_is_close_to_the_cpu(model):
    (prompt, params), output = model.requests[0], model.alone()[0].outputs[0]
    trace = SamplingParams(logprobs=0, trace_decode_token_ids=output.token_ids)
    with model.open(device="cpu") as llm:
        reference = llm.generate(prompt, trace)[0].outputs[0]
    ours, theirs = (
        np.array([entry[i].logprob for i, entry in zip(own.token_ids, own.logprobs, strict=True)])
        for own in (output, reference)
    )
    assert len(ours) == params.max_tokens and 0 < np.abs(ours - theirs).mean() < 0.01


def test_in_a_batch_with_graphs_cold_and_warm(model):
    with model.open() as llm:
        model.check(llm)
        assert model.check(llm)[0].num_cached_tokens > len(model.requests[0][0]) - 17
        replay = internals(llm).runner._forward._replay.__self__
        assert replay._launches if model.device.is_interpreted else replay._graphs


@pytest.mark.parametrize("rows", [333, 37])
def test_in_chunks(model, rows, monkeypatch):
    from samebit.backends.cuda.kernels import attention

    model.alone()
    if model.device.is_interpreted:
        if rows == 37:
            pytest.skip("One size is enough for the interpreter.")
        monkeypatch.setattr(attention, "MAX_PARTS", 0)
    with model.open(max_num_batched_tokens=rows, enforce_eager=rows > 37, block_size=32) as llm:
        model.check(llm)


def test_with_drafts(model):
    drafts = {"speculative_model": model.folder, "num_speculative_tokens": 4, "speculation": True}
    with eager_drafting(), model.open(**drafts) as llm:
        model.check(llm)
        assert internals(llm).scheduler.counts.accepted_tokens


def test_scored_as_a_prompt(model):
    output = model.alone()[0]
    ids, entries = output.prompt_token_ids + output.outputs[0].token_ids, output.outputs[0].logprobs
    with model.open() as llm, paths() as taken:
        (scored,) = llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=5))
    assert entry_bits(scored.prompt_logprobs[-len(entries) :]) == entry_bits(entries)
    assert ("_attend", False) in taken


def test_with_fp8_weights_and_cache(model):
    with model.open(max_num_batched_tokens=333, **FP8) as llm:
        model.check(llm, **FP8)
