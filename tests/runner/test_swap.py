import errno
import os

import pytest

from samebit import LLM, SamplingParams
from samebit.step import CacheKind
from tests.support.answers import alone, answer, internals, run, token_ids

pytestmark = pytest.mark.usefixtures("device")

PARAMS = SamplingParams(seed=1, logprobs=2, max_tokens=5)
FIRST, SECOND = token_ids(0, 100), token_ids(1, 110)


@pytest.fixture
def llm(tiny):
    with LLM(tiny, num_gpu_blocks_override=8, swap_space=16) as opened:
        yield opened


def evict_and_ask_again(llm, meddle=lambda: None):
    llm.generate(FIRST, PARAMS)
    llm.generate(SECOND, PARAMS)
    meddle()
    return llm.generate(FIRST, PARAMS)[0]


def descriptor(llm):
    return internals(llm).runner.caches.swappers[CacheKind.FULL].store.file.fileno()


@pytest.mark.parametrize("kv_cache_dtype", ["float16", "fp8"])
@pytest.mark.parametrize("block_size", [16, 32, 6])
def test_evicted_blocks_come_back_with_their_bits(tiny_models, block_size, kv_cache_dtype):
    folder, settings = tiny_models["qwen2"], {"kv_cache_dtype": kv_cache_dtype}
    with LLM(
        folder,
        block_size=block_size,
        num_gpu_blocks_override=128 // block_size,
        swap_space=1,
        **settings,
    ) as llm:
        output = evict_and_ask_again(llm)
        assert internals(llm).scheduler.counts.swapped_in_blocks >= 2
    assert (output.num_cached_tokens, [answer(output)]) == (
        96,
        alone(folder, [(FIRST, PARAMS)], **settings),
    )


@pytest.mark.cpu_only
def test_the_file_has_no_name_and_grows_on_demand(llm):
    assert (os.fstat(descriptor(llm)).st_nlink, os.fstat(descriptor(llm)).st_size) == (0, 0)
    evict_and_ask_again(llm)
    assert 0 < os.fstat(descriptor(llm)).st_size < 2**20


@pytest.mark.interpreted
def test_a_preempted_request_resumes_from_swap(tiny, llm, device):
    lengths, outputs = device.sized(([20] * 3, 90), ([31, 95], 4))
    requests = [
        (
            token_ids(i, length),
            SamplingParams(seed=i, max_tokens=outputs, ignore_eos=True, logprobs=0),
        )
        for i, length in enumerate(lengths)
    ]
    assert list(map(answer, run(llm, requests))) == alone(tiny, requests)
    counts = internals(llm).scheduler.counts
    assert counts.preemptions and counts.swapped_in_blocks


def test_a_reset_empties_swap_too(llm):
    assert evict_and_ask_again(llm, llm.reset_prefix_cache).num_cached_tokens == 0


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "fault", ["flipped bit", "truncated file", "read error", "full disk", "short write"]
)
def test_a_fault_costs_a_recompute_and_never_an_answer(tiny, llm, monkeypatch, caplog, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def meddle():
        file = descriptor(llm)
        if fault == "flipped bit":
            os.pwrite(file, bytes([os.pread(file, 1, 9000)[0] ^ 1]), 9000)
        elif fault == "truncated file":
            os.ftruncate(file, 9000)
        elif fault == "read error":
            monkeypatch.setattr(os, "pread", fail)

    if fault in ("full disk", "short write"):
        monkeypatch.setattr(os, "pwrite", fail if fault == "full disk" else lambda *_: 100)
    output = evict_and_ask_again(llm, meddle)
    assert [answer(output)] == alone(tiny, [(FIRST, PARAMS)])
    assert output.num_cached_tokens < 96 and internals(llm).scheduler.counts.swap_failures
    assert caplog.text.count("computed again when needed") == 1
    internals(llm).scheduler.check_invariants()
