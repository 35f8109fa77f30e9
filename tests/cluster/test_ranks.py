"""Tensor parallelism on local processes."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from samebit import LLM, ConfigError, EngineDeadError, GenerationError, ModelError, SamplingParams
from samebit.cluster.processes import RankProcesses
from tests.support.answers import (
    FP8,
    SMOL,
    alone,
    answer,
    digest,
    few_requests,
    internals,
    mixed_requests,
    run,
    token_ids,
)
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.combinations import FIRED, check_many
from tests.support.http import COMPLETIONS, post
from tests.support.memory import WIDE_TOKEN_BYTES, fill_pool, write_wide_checkpoint
from tests.support.pinned import WITH_IMAGES
from tests.support.pooling import KINDS, results
from tests.support.processes import assert_all_end, descendants
from tests.support.quantized import LAYOUTS, quantize
from tests.support.servers import server_process, wait_until
from tests.support.vision import PARAMS as IMAGE_PARAMS
from tests.support.vision import image_chats

pytestmark = pytest.mark.cluster

CASES = int(os.environ.get("SAMEBIT_RANK_COMBINATIONS", 22))
PARAMS = SamplingParams(seed=1, logprobs=3, prompt_logprobs=1, max_tokens=8)


@pytest.fixture(scope="module")
def processes():
    started = {}
    yield started
    for ranks in started.values():
        ranks.close()


@pytest.fixture
def reused_ranks(processes):
    """Importing PyTorch takes seconds, so one engine after another gets the same processes."""

    def lend(count, sharers):
        if count not in processes:
            processes[count] = RankProcesses(count, sharers)
        return mock.Mock(wraps=processes[count], close=lambda: None)

    with mock.patch("samebit.cluster.rank_group.RankProcesses", lend):
        yield


@pytest.mark.timeout(600 + 10 * CASES)
@pytest.mark.parametrize("ranks", [2, 3])  # the tiny models have two KV heads
def test_every_combination_equals_one_process(reused_ranks, tmp_path, tiny_models, ranks):
    seeds = range(ranks * CASES, (ranks + 1) * CASES)
    seen = check_many(tmp_path, tiny_models, seeds, tensor_parallel_size=ranks, threads=1)
    assert all(seen[name] for name in FIRED if name != "aborts"), seen


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_scales_are_split_with_their_rows(reused_ranks, tmp_path, layout):
    config = tiny_config("qwen2")
    folder = write_checkpoint(tmp_path, *quantize(config, tiny_tensors(config), layout)[:2])
    requests = [(token_ids(0, 40), PARAMS)]
    for ranks in (2, 3):
        with LLM(folder, tensor_parallel_size=ranks, kv_cache_dtype="fp8") as llm:
            assert [*map(answer, run(llm, requests))] == alone(
                folder, requests, kv_cache_dtype="fp8"
            )


@pytest.mark.parametrize("kind", ["qwen3", "qwen3 reranker"])
def test_a_decoder_pools_on_ranks_as_in_one_process(reused_ranks, pooling_models, kind):
    folder, settings = pooling_models[kind], KINDS[kind][1]
    with LLM(folder, **settings) as whole, LLM(folder, tensor_parallel_size=2, **settings) as split:
        assert results(split).tobytes() == results(whole).tobytes()


def test_an_encoder_refuses_ranks(reused_ranks, pooling_models):
    with pytest.raises(ConfigError, match="this model allows 1"):
        LLM(pooling_models["bert"], tensor_parallel_size=2)


def test_each_rank_has_a_pool_of_the_given_size_and_gives_it_back(
    reused_ranks, processes, tmp_path, monkeypatch
):
    def resident_bytes():
        return np.array([psutil.Process(p.pid).memory_info().rss for p in processes[2].processes])

    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    with LLM(write_wide_checkpoint(tmp_path), tensor_parallel_size=2) as llm:
        assert internals(llm).scheduler.pool.capacity == 2**30 // (WIDE_TOKEN_BYTES // 2 * 16)
        filled = fill_pool(llm)
        before = resident_bytes()
        llm.reset_prefix_cache()
        assert min(before - resident_bytes()) > 0.9 * filled / 2


def test_three_kv_heads_on_two_ranks_that_each_hold_their_share(reused_ranks):
    with LLM(SMOL) as llm:
        (whole,) = llm.generate("The tide", PARAMS)
    with LLM(SMOL, tensor_parallel_size=2) as llm:
        (split,) = llm.generate("The tide", PARAMS)
        small, large = internals(llm).runner.requirements
    assert (answer(split), split.system_fingerprint) == (answer(whole), whole.system_fingerprint)
    assert large.block_bytes.full == 2 * small.block_bytes.full
    assert 0.45 < small.weight_bytes / large.weight_bytes / 2 < 0.5


@pytest.mark.cuda
def test_two_ranks_of_the_cuda_back_end_equal_one(device, tiny_models):
    """The interpreter has gloo stand in for NCCL."""
    import torch

    if torch.cuda.device_count() < 2 and not device.is_interpreted:
        pytest.skip("This needs two GPUs.")
    folder, requests = tiny_models["qwen2"], device.sized(mixed_requests(), few_requests()[2:])
    with LLM(folder, tensor_parallel_size=2, **FP8) as llm:
        assert [*map(answer, run(llm, requests))] == alone(folder, requests, **FP8)


def test_a_nan_in_one_ranks_keys_fails_its_request_alone(reused_ranks, tmp_path):
    config = tiny_config("mistral", num_hidden_layers=1)
    tensors, cursed = tiny_tensors(config, np.float32), 1
    tensors["model.embed_tokens.weight"][:, 5] = 0
    tensors["model.embed_tokens.weight"][cursed, 5] = 100
    tensors["model.layers.0.self_attn.k_proj.weight"][-1, 5] = 3e38  # the last rank's
    folder = write_checkpoint(tmp_path, config, tensors)
    params = SamplingParams(seed=1, max_tokens=1)
    with LLM(folder, tensor_parallel_size=2) as llm:
        with pytest.raises(GenerationError, match="NaN"):  # which the window hides from the logits
            llm.generate([cursed, *token_ids(1, 100)], params)
        good = [(token_ids(2, 30), params)]
        assert [*map(answer, run(llm, good))] == alone(folder, good)


def test_a_page_that_one_rank_loses_is_computed_again_by_all(reused_ranks, processes, tiny):
    settings = {"num_gpu_blocks_override": 12, "swap_space": 1, "tensor_parallel_size": 2}
    first, second = ((token_ids(seed, 150), SamplingParams(seed=1, logprobs=1)) for seed in (0, 1))
    with LLM(tiny, **settings) as llm:
        run(llm, [first])
        run(llm, [second])
        for path in Path(f"/proc/{processes[2].processes[1].pid}/fd").iterdir():
            if int(path.name) > 2 and path.is_file() and path.stat().st_nlink == 0:
                os.truncate(path, 0)
        assert [*map(answer, run(llm, [first]))] == alone(tiny, [first])
        assert internals(llm).scheduler.counts.swap_failures


def test_what_a_rank_refuses_comes_back_by_name_and_ends_all(tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = np.nan  # which only the last one reads
    before = descendants(os.getpid())
    with pytest.raises(ModelError, match=r"up_proj\.weight holds a NaN"):
        LLM(write_checkpoint(tmp_path, None, tensors), tensor_parallel_size=2, quantization="fp8")
    assert descendants(os.getpid()) == before
    with pytest.raises(ConfigError, match="is 7, and this model allows 6"):
        LLM(tmp_path, tensor_parallel_size=7)


def test_a_rank_that_dies_in_a_step_fails_everyone(tiny):
    before = descendants(os.getpid())
    with LLM(tiny, tensor_parallel_size=2) as llm:
        runner, ranks = internals(llm).runner, set(descendants(os.getpid())) - set(before)
        execute = runner.execute
        runner.execute = lambda plan: runner.ranks.processes[1].kill() or execute(plan)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match="Rank 1 has died: Killed"):
                run(llm, mixed_requests())
        assert_all_end(ranks)


def test_a_server_keeps_ranks_apart_and_is_unhealthy_without_one(tiny):
    with server_process(tiny, "-tp", 2) as server:
        post(server, COMPLETIONS, prompt="a")
        children = descendants(server.process.pid)
        first, second = (child for child in children if "grammar" not in str(child.cmdline()))
        if len(os.sched_getaffinity(0)) > 1:
            assert not set(first.cpu_affinity()) & set(second.cpu_affinity())
        maps = psutil.Process(server.process.pid).memory_maps()
        assert not any("torch" in region.path for region in maps)
        first.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        response = server.http.post(COMPLETIONS, json={"prompt": "a"})
        assert response.status_code == 503 and "Rank 0 has died" in response.text
        server.process.send_signal(signal.SIGKILL)
        assert_all_end(children)


def test_a_script_needs_no_main_guard(tiny, tmp_path):
    script = f"from samebit import LLM\nLLM({str(tiny)!r}, tensor_parallel_size=2).generate('a')\n"
    (tmp_path / "script.py").write_text(script)
    process = psutil.Popen([sys.executable, tmp_path / "script.py"])
    wait_until(lambda: len(descendants(process.pid)) == 2)
    ranks = descendants(process.pid)
    assert process.wait(120) == 0
    assert_all_end(ranks)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4, two-way"])
def test_images_give_the_bits_of_one_process(reused_ranks, vision_models, name):
    with LLM(vision_models[name], tensor_parallel_size=2, max_num_batched_tokens=50) as llm:
        assert digest([*map(answer, llm.chat(image_chats(), IMAGE_PARAMS))]) == WITH_IMAGES[name]
