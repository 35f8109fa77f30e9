import asyncio
import gc
from dataclasses import replace

import numpy as np
import pytest

from samebit import LLM, AsyncEngineArgs, AsyncLLM, InvalidRequestError, LoRARequest, SamplingParams
from samebit.engine.inputs import adapters
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import answer, internals, token_ids
from tests.support.checkpoints import numbers
from tests.support.stepping import Turnstile

pytestmark = pytest.mark.usefixtures("device")

PROMPT = token_ids(0, 40)
PARAMS = SamplingParams(seed=1, logprobs=2, ignore_eos=True)
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def llm(tiny):
    with LLM(tiny, enable_lora=True, max_lora_rank=8, max_cpu_loras=1) as opened:
        yield opened


def adapted(llm, folder, name="adapter", params=PARAMS):
    return llm.generate(PROMPT, params, lora_request=folder and LoRARequest(name, 1, folder))[0]


@pytest.mark.interpreted
def test_several_adapters_share_a_batch_and_each_equals_its_solo_run(llm, device, tmp_path):
    params = replace(PARAMS, max_tokens=device.sized(16, 2))
    a, b = (write_adapter(tmp_path / label, label) for label in "ab")
    folders = [a, None, b, a, None]
    with Turnstile(internals(llm)) as turnstile:
        pass
    together = llm.generate(
        [PROMPT] * 5, params, lora_request=[f and LoRARequest("x", 1, f) for f in folders]
    )
    assert len({chunk.input.adapter for chunk in turnstile.plans[0].chunks}) == 3
    for folder, output in zip(folders, together, strict=True):
        llm.reset_prefix_cache()
        assert answer(adapted(llm, folder, params=params)) == answer(output)
    assert (
        len({str(answer(o)) for o in together})
        == len({o.system_fingerprint for o in together})
        == 3
    )


@pytest.mark.parametrize("settled", [0, 10**12], ids=["old files", "young files"])
def test_an_adapter_is_known_by_its_contents_and_not_its_name(llm, tmp_path, monkeypatch, settled):
    monkeypatch.setattr(adapters, "_SETTLED_NANOSECONDS", settled)
    first = adapted(llm, write_adapter(tmp_path / "one", "a"))
    twin = adapted(llm, write_adapter(tmp_path / "two", "a"), name="other")
    replaced = adapted(llm, write_adapter(tmp_path / "one", "b"))
    rescaled = adapted(llm, write_adapter(tmp_path / "two", "a", lora_alpha=13))
    assert [output.num_cached_tokens for output in (first, twin, replaced, rescaled)] == [
        0,
        32,
        0,
        0,
    ]
    assert answer(rescaled) != answer(first) == answer(twin) != answer(replaced)


@pytest.mark.interpreted
def test_a_running_request_keeps_its_adapter_and_an_unused_one_is_freed(
    tiny, llm, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "_SETTLED_NANOSECONDS", 10**12)  # so that none is cached
    expected = answer(adapted(llm, write_adapter(tmp_path, "a")))

    async def last(engine, request_id):
        stream = engine.generate(
            PROMPT, PARAMS, request_id, lora_request=LoRARequest("x", 1, tmp_path)
        )
        return answer([output async for output in stream][-1])

    async def scenario(engine):
        with Turnstile(internals(engine)) as turnstile:
            first = asyncio.create_task(last(engine, 1))
            await asyncio.to_thread(turnstile.hold_at, 3)
            write_adapter(tmp_path, "b")
            second = asyncio.create_task(last(engine, 2))
            await asyncio.sleep(0)
        assert await first == expected != await second

    with AsyncLLM(AsyncEngineArgs(tiny, enable_lora=True)) as engine:
        asyncio.run(scenario(engine))
        asyncio.run(engine.reset_prefix_cache())
        gc.collect()
        assert len(internals(engine).runner.adapters) == 0


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save.*merge_and_unload"),
        ({"bias": "all"}, {}, "bias: 'all'"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 4}, {}, r"\[5, 72\], but the config implies \[4, 72\]"),
        ({"r": 10**400}, {}, "r: an integer of 1329 bits"),
        ({"lora_alpha": 1e300}, {}, "lora_alpha"),
        ({"lora_alpha": None}, {}, "lora_alpha"),
        ({"target_modules": "a{99999999999999999999}"}, {}, "no regular expression"),
        (
            {},
            {f"{Q_PROJ}.lora_A.weight": np.full((5, 72), np.nan, np.float32)},
            "lora_A.weight holds a NaN",
        ),
        ({"r": 16}, {}, "--max-lora-rank 8"),
        ({"target_modules": ["c_attn"]}, {}, "matches no linear layer"),
        ({"target_modules": "("}, {}, "target_modules"),
        ({}, {f"{Q_PROJ}.lora_B.weight": None}, "lacks the tensor .*q_proj.lora_B"),
        (
            {},
            {"base_model.model.lm_head.lora_A.weight": np.ones((5, 72), np.float32)},
            "trains the head .*lm_head.*merge_and_unload",
        ),
    ],
)
def test_an_adapter_is_never_half_read(llm, tmp_path, settings, changes, message):
    tensors = {name: t for name, t in (adapter_tensors("a") | changes).items() if t is not None}
    with pytest.raises(InvalidRequestError, match=message):
        adapted(llm, write_adapter(tmp_path, tensors=tensors, **settings))


def test_an_abort_reaches_a_request_whose_adapter_is_still_loading(tiny, tmp_path):
    async def last(engine):
        stream = engine.generate(
            PROMPT, PARAMS, 0, lora_request=LoRARequest("x", 1, write_adapter(tmp_path))
        )
        return [output async for output in stream][-1]

    async def scenario(engine):
        with Turnstile(internals(engine)):
            task = asyncio.create_task(last(engine))
            await asyncio.sleep(0)
            assert not engine._running[0].done()
            await engine.abort(0)
        return await task

    with AsyncLLM(AsyncEngineArgs(tiny, enable_lora=True)) as engine:
        assert asyncio.run(scenario(engine)).outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("path", ["~\0", "~\ud800", "./missing"])
def test_a_path_that_leads_nowhere_is_refused(llm, path):
    with pytest.raises(InvalidRequestError, match="folder"):
        adapted(llm, path)


def test_an_adapters_tensors_for_an_mtp_head_change_nothing(llm, tmp_path):
    extra = {"base_model.model.mtp.layers.0.mlp.down_proj.lora_A.weight": numbers("mtp", 5, 139)}
    folders = [
        write_adapter(tmp_path / "plain"),
        write_adapter(tmp_path / "mtp", tensors=adapter_tensors("a") | extra),
    ]
    outputs = (llm.generate("a", lora_request=LoRARequest("a", 1, own))[0] for own in folders)
    assert len({output.system_fingerprint for output in outputs}) == 1


def test_a_target_that_matches_no_layer_is_named(llm, tmp_path, caplog):
    adapted(llm, write_adapter(tmp_path, target_modules=["q_proj", "v_proj", "down_proj", "fc1"]))
    assert "Skipping 'fc1'" in caplog.text


def test_a_pickle_is_not_opened_and_adapters_must_be_enabled(tiny, llm, tmp_path):
    (write_adapter(tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InvalidRequestError, match="safetensors only"):
        adapted(llm, tmp_path)
    with LLM(tiny) as plain, pytest.raises(InvalidRequestError, match="enable_lora"):
        adapted(plain, tmp_path)
