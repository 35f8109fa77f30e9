import logging

import psutil
import pytest

from samebit import LLM, ConfigError, EngineArgs, SamplingParams
from samebit.backends.base import Memory
from samebit.engine import stats
from samebit.engine.startup.memory import pool_layout, size_pool
from samebit.step import PerKind
from tests.support.answers import answer

GIB = 2**30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_length": 5}, "no setting 'max_model_length'. Did you mean 'max_model_len'"),
        ({"block_size": 0}, "--block-size"),
        ({"threads": 1.5}, "--threads"),
        ({"gpu_memory_utilization": 1.5}, "--gpu-memory-utilization"),
        ({"gpu_memory_utilization": 1e-9}, "leaves no room"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "auto, float16, fp8, fp8_e4m3, not 'fp8_e5m2'"),
        ({"quantization": "bitsandbytes"}, "--quantization must be one of fp8"),
        ({"quantization": "awq"}, "needs a checkpoint of that kind"),
        ({"quantization": "compressed-tensors"}, "needs a checkpoint of that kind"),
        ({"kv_cache_memory_bytes": 1}, "--kv-cache-memory-bytes 1 is less than a block"),
        ({"generation_config": "missing"}, "auto, vllm or a folder"),
        ({"swap_space": -1}, "--swap-space"),
        ({"swap_space": 1e-9}, "less than a block"),
        ({"dtype": "int4"}, "--dtype 'int4' is not supported"),
        ({"enable_prefix_caching": "no"}, "--enable-prefix-caching"),
        ({"hf_overrides": "{}"}, "--hf-overrides"),
        ({"chat_template_date": "soon"}, "--chat-template-date"),
        ({"chat_template": "missing.jinja"}, "no file and no template"),
        ({"revision": "main"}, "is a folder"),
        ({"max_model_len": 513}, "513 is beyond the model's limit of 512"),
        (
            {"max_model_len": 100, "num_gpu_blocks_override": 2},
            "32 tokens, fewer than --max-model-len 100",
        ),
        ({"num_gpu_blocks_override": 2**30}, "does not fit"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)


def test_settings_that_cannot_change_an_answer_say_so(tiny, llm, caplog):
    with LLM(tiny, dtype="float16", enforce_eager=True, trust_remote_code=True) as other:
        params = SamplingParams(seed=0, logprobs=1)
        assert answer(other.generate("a", params)[0]) == answer(llm.generate("a", params)[0])
        assert other.system_fingerprint == llm.system_fingerprint
    assert [m.split(" changes nothing")[0] for m in caplog.messages if "changes nothing" in m] == [
        "--dtype",
        "--trust-remote-code",
        "--enforce-eager",
    ]


def pool_for(available=16 * GIB, **settings):
    memory = Memory(20 * GIB, available)
    layout = pool_layout(args := EngineArgs(**settings), PerKind(GIB), None, 64)
    return size_pool(args, memory, weight_bytes=4 * GIB, layout=layout)


def test_the_pool_is_capped_by_its_share_and_by_what_is_free():
    assert pool_for().blocks == 4
    assert pool_for(gpu_memory_utilization=0.6).blocks == 8
    assert pool_for(gpu_memory_utilization=1.0).blocks == 12
    assert pool_for(kv_cache_memory_bytes=5 * GIB + 1, gpu_memory_utilization=0.6).blocks == 5
    with pytest.raises(ConfigError, match=r"weights take 4\.0 GiB, and 3\.0 GiB"):
        pool_for(available=3 * GIB)


def test_a_small_pool_shortens_the_default_context_and_says_so(caplog):
    assert pool_for(num_gpu_blocks_override=3).max_model_len == 48
    assert "The KV pool holds 48 tokens" in caplog.text


def test_the_pools_size_never_decides_where_a_prompt_is_cut(tiny):
    with LLM(tiny, num_gpu_blocks_override=4) as llm, pytest.raises(ValueError, match="KV pool"):
        llm.generate([5] * 100, SamplingParams(truncate_prompt_tokens=-1))


def test_the_pool_takes_memory_only_as_it_fills(tiny):
    before = psutil.Process().memory_info().rss
    with LLM(tiny, num_gpu_blocks_override=150_000) as llm:  # about 1 GiB
        llm.generate(["a"] * 50)
        assert psutil.Process().memory_info().rss - before < 100 * 2**20


@pytest.mark.parametrize("enabled", [True, False])
def test_logs_count_tokens_and_never_show_text(tiny, caplog, monkeypatch, enabled):
    monkeypatch.setattr(stats, "LOG_INTERVAL_SECONDS", 0)
    with LLM(tiny, disable_log_stats=not enabled, disable_log_requests=not enabled) as llm:
        caplog.set_level(logging.INFO, "samebit")
        llm.generate("secret", SamplingParams(max_tokens=3, ignore_eos=True))
    assert ("5 prompt tokens (0 cached), 3 generated, length" in caplog.text) == enabled
    assert ("tokens/s" in caplog.text) == enabled
    assert "secret" not in caplog.text
