"""How much memory the KV pool takes, and that its size never changes an answer."""

import json
import os
import resource
import subprocess
import sys
from functools import partial

import psutil
import pytest

from samebit import LLM, ConfigError, EngineArgs, InvalidRequestError, SamplingParams
from samebit.backends.base import Memory
from samebit.engine.startup.memory import pool_layout, size_pool
from samebit.step import CacheKind, PerKind
from tests.support.answers import alone, answer, internals, token_ids
from tests.support.http import CHAT, COMPLETIONS, HELLO, post
from tests.support.memory import WIDE_TOKEN_BYTES, fill_pool, write_wide_checkpoint
from tests.support.servers import server_process, server_thread

GIB = 2**30
ENDLESS = {"ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_wide_checkpoint(tmp_path_factory.mktemp("wide"))


def pool_tokens(llm):
    return internals(llm).scheduler.pool.capacity * 16


@pytest.mark.parametrize(
    ("context", "free_tokens", "settings", "tokens"),
    [
        (8192, 10**7, {}, 65536),
        (8192, 10**7, {"max_num_seqs": 4}, 2 * 8192),
        (131072, 10**7, {}, 2 * 131072),
        (131072, 10**7, {"max_model_len": 100}, 256 * 112),
        (8192, 64000, {}, 16000),
        (8192, 20000, {}, 8192),
        (8192, 8000, {}, 4000),
    ],
)
def test_the_default_pool_is_sized_to_the_model(context, free_tokens, settings, tokens):
    memory = Memory(10**8, free_tokens)
    layout = pool_layout(args := EngineArgs(**settings), PerKind(16), None, context)
    pool = size_pool(args, memory, weight_bytes=0, layout=layout)
    assert pool.blocks * 16 == tokens


@pytest.mark.parametrize("sizes", [PerKind(2**18, 2**22, 0), PerKind(2**18, 0, 2**24)])
def test_a_long_context_leaves_windows_and_states_a_quarter_of_the_pool(sizes):
    layout = pool_layout(args := EngineArgs(), sizes, 1024 if sizes.window else None, 2**18)
    plan = size_pool(args, Memory(8 * GIB, 8 * GIB), weight_bytes=0, layout=layout)
    assert 0.99 * GIB < plan.window_blocks * sizes.window + plan.state_slots * sizes.state <= GIB


def test_a_small_model_gets_a_small_pool(llm):
    assert pool_tokens(llm) == 65536


def limited(kind, size_bytes):
    """Options for a child process."""
    return {
        "preexec_fn": partial(resource.setrlimit, kind, (size_bytes, size_bytes)),
        "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    }


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")], ids=["v", "d"]
)
def test_a_server_under_a_ulimit_keeps_room_for_requests(wide, kind, field):
    flags = ["--max-num-seqs", 4096, "--threads", 16]  # which would like 8 GiB, and many arenas
    with server_process(wide, *flags, **limited(kind, 3 * GIB)) as server:
        post(server, COMPLETIONS, prompt="a", max_tokens=1)
        assert getattr(psutil.Process(server.process.pid).memory_info(), field) < 1.5 * GIB


@pytest.mark.parametrize(
    ("limit", "flags", "message"),
    [
        (GIB // 2, [], "Too little of 512.0 MiB"),
        (GIB, ["--num-gpu-blocks-override", "7800"], "do not fit in 1.0 GiB"),
        (GIB, ["--threads", "1024"], "Cannot start 1024 threads"),
    ],
)
def test_too_little_memory_is_one_line(wide, limit, flags, message):
    words = [sys.executable, "-m", "samebit", "chat", wide, "-q", "a", *flags]
    options = limited(resource.RLIMIT_AS, limit)
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("value", "settings", "tokens"),
    [
        ("1", {}, GIB // (16 * WIDE_TOKEN_BYTES) * 16),
        ("0.5", {"gpu_memory_utilization": 0.9}, GIB // (32 * WIDE_TOKEN_BYTES) * 16),
        ("1", {"num_gpu_blocks_override": 40}, 640),
        ("0", {}, 65536),
    ],
)
def test_vllms_variable_sizes_the_pool(wide, monkeypatch, value, settings, tokens):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", value)
    with LLM(wide, **settings) as llm:
        assert pool_tokens(llm) == tokens


@pytest.mark.parametrize("value", ["4G", "-1", "nan", "inf", "1e-9", "1000000"])
def test_a_bad_value_of_vllms_variable_is_refused_by_name(tiny, monkeypatch, value):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", value)
    with pytest.raises(ConfigError, match="VLLM_CPU_KVCACHE_SPACE"):
        LLM(tiny)


def freed_by_a_reset(llm):
    before = psutil.Process().memory_info().rss
    llm.reset_prefix_cache()
    return before - psutil.Process().memory_info().rss


def test_a_reset_gives_the_pool_back(wide):
    with LLM(wide) as llm:
        filled = fill_pool(llm)
        assert freed_by_a_reset(llm) > 0.9 * filled


def test_a_reset_gives_the_draft_models_pool_back(wide):
    with LLM(wide, speculative_model=str(wide)) as llm:
        llm.generate(token_ids(0, 64), SamplingParams(max_tokens=8, **ENDLESS))
        caches = internals(llm).speculator.drafters[-1]._runner.caches.layers
        assert all(cache.view()[: 2**20].any() for cache in caches)
        llm.reset_prefix_cache()
        assert not any(cache.view()[: 2**20].any() for cache in caches)


def test_a_reset_empties_the_swap_file(wide):
    with LLM(wide, num_gpu_blocks_override=32, swap_space=1) as llm:
        fill_pool(llm)
        descriptor = internals(llm).runner.caches.swappers[CacheKind.FULL].store.file.fileno()
        assert os.fstat(descriptor).st_size and os.fstat(descriptor).st_mode & 0o077 == 0
        llm.reset_prefix_cache()
        assert not os.fstat(descriptor).st_size


@pytest.mark.parametrize("block_size", [16, 6, 100])
def test_resets_at_every_step_leave_running_requests_their_bits(wide, block_size):
    requests = [
        (
            token_ids(n, 150 + 37 * n),
            SamplingParams(max_tokens=2 + n % 3 * 5, logprobs=1, **ENDLESS),
        )
        for n in range(8)
    ]
    with LLM(wide, block_size=block_size, speculative_model=str(wide)) as llm:
        engine = internals(llm)
        step = engine.step
        engine.step = lambda: (engine.reset_prefix_cache(), step())[1]
        outputs = llm.generate(*map(list, zip(*requests, strict=True)))
    assert [*map(answer, outputs)] == alone(wide, requests)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("max_tokens", [None, 100])
def test_a_reply_that_outgrows_the_pool_is_an_error(tiny, n, max_tokens):
    with LLM(tiny, num_gpu_blocks_override=3) as llm:
        with pytest.raises(InvalidRequestError, match=r"KV pool.*--num-gpu-blocks-override"):
            llm.generate("a", SamplingParams(n=n, max_tokens=max_tokens, **ENDLESS))
        assert not internals(llm).scheduler.pool.held


def test_a_reply_that_fits_a_small_pool_is_the_same_as_in_a_large_one(tiny):
    prompt = token_ids(0, 8)
    requests = [
        (prompt, SamplingParams(max_tokens=40, **ENDLESS)),  # which fills it
        (prompt, SamplingParams(max_tokens=None, seed=0, logit_bias={7: 100}, stop_token_ids=[7])),
    ]
    with LLM(tiny, num_gpu_blocks_override=3) as llm:
        assert [answer(llm.generate(*request)[0]) for request in requests] == alone(tiny, requests)


def test_the_flag_may_shorten_a_reply(tiny):
    with LLM(tiny, num_gpu_blocks_override=3, max_model_len=48) as llm:
        (output,) = llm.generate([5], SamplingParams(max_tokens=None, **ENDLESS))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (47, "length")


@pytest.fixture(scope="module")
def cramped(tiny):
    with server_thread(tiny, num_gpu_blocks_override=3) as server:
        yield server


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_over_http_a_reply_that_outgrows_the_pool_is_an_error(cramped, stream, n):
    response = cramped.http.post(
        CHAT, json={"messages": HELLO, "n": n, "stream": stream, **ENDLESS}
    )
    last = response.text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2]
    assert response.status_code == (200 if stream else 400)
    assert json.loads(last)["error"]["code"] == "kv_pool_too_small"
    assert '"length"' not in response.text


@pytest.mark.parametrize("body", [{"prompt": [5] * 48}, {"prompt": [5], "max_tokens": 48}])
def test_over_http_a_request_that_cannot_fit_the_pool_is_refused_for_that(cramped, body):
    response = cramped.http.post(COMPLETIONS, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "kv_pool_too_small")
