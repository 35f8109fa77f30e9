"""New weights in a running engine: each answer is that of a fresh start with its fingerprint."""

import asyncio
import gc
import random
import shutil
import tempfile
import weakref
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebit import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    InvalidRequestError,
    LoRARequest,
    ModelError,
    SamplingParams,
)
from tests.support.adapters import write_adapter
from tests.support.answers import answer, few_requests, internals, mixed_requests, run
from tests.support.checkpoints import tiny_config, trained_tensors, write_checkpoint
from tests.support.drafters import eager_drafting, tiny_models_count
from tests.support.servers import wait_until
from tests.support.stepping import Turnstile
from tests.support.vision import PARAMS, image_chats, vision_tensors, write_vision_checkpoint

LONG = SamplingParams(seed=1, logprobs=1, max_tokens=40, ignore_eos=True)
NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def trained(tmp_path):
    return write_checkpoint(tmp_path / "step-1", tensors=trained_tensors(1))


def state(llm):
    return llm.system_fingerprint, [*map(answer, run(llm, few_requests()))]


def fresh(folder, **settings):
    with LLM(folder, **settings) as llm:
        return state(llm)


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8", "kv_cache_dtype": "fp8"}])
def test_each_way_to_give_weights_equals_a_fresh_start(tiny, trained, tmp_path, settings):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(trained / "model.safetensors", bare)
    without_tokenizer = shutil.copytree(bare, tmp_path / "without tokenizer")
    shutil.copy(trained / "config.json", without_tokenizer)
    tensors, expected = trained_tensors(1), fresh(trained, **settings)
    tied = [*tensors.items(), ("lm_head.weight", tensors["model.embed_tokens.weight"])]
    columns = ((name, np.asfortranarray(own)) for name, own in tensors.items())
    with LLM(tiny, **settings) as llm:
        first = state(llm)
        for weights in (trained, str(bare), without_tokenizer, tensors, tied, columns):
            assert llm.load_weights(weights) == expected[0] != first[0]
            assert state(llm) == expected
            llm.load_weights(tiny)
            assert state(llm) == first


def test_a_folders_own_template_is_honoured(llm, trained, caplog):
    (trained / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert llm.load_weights(trained) == fresh(trained)[0]
    assert "another chat_template" in caplog.text


def test_a_change_of_the_stop_ids_is_logged(llm, trained, caplog):
    (trained / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    assert llm.load_weights(trained) == fresh(trained)[0]
    assert "change the eos_token_ids" in caplog.text


def test_updates_outlast_the_first_folder_and_a_change_of_directory(trained, monkeypatch, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    for name in ("model.safetensors", "config.json"):
        shutil.copy(trained / name, bare)
    expected = fresh(trained)
    monkeypatch.chdir(trained.parent)
    with LLM(trained.name) as llm:
        monkeypatch.chdir(bare)
        llm.load_weights(trained_tensors(2))
        shutil.rmtree(trained)
        for weights in (trained_tensors(1), bare):
            assert llm.load_weights(weights) == expected[0] and state(llm) == expected


def test_a_vision_model_takes_new_weights(vision_models, tmp_path):
    tensors = {name: -own for name, own in vision_tensors("idefics3").items()}
    with LLM(write_vision_checkpoint(tmp_path / "new", "idefics3", tensors)) as llm:
        expected = llm.system_fingerprint, [*map(answer, llm.chat(image_chats(), PARAMS))]
    with LLM(vision_models["idefics3"]) as llm:
        llm.chat(image_chats(), PARAMS)
        assert (
            llm.load_weights(tensors),
            [*map(answer, llm.chat(image_chats(), PARAMS))],
        ) == expected
        with pytest.raises(ModelError, match="post_layernorm"):
            llm.load_weights({name: own for name, own in tensors.items() if "post_l" not in name})


def with_value(value, dtype=None):
    tensors = trained_tensors(1)
    tensors[NAME] = tensors[NAME].astype(dtype or tensors[NAME].dtype)
    tensors[NAME][-1, -1] = value
    return tensors


def half_written(folder):
    path = write_checkpoint(folder, tensors=trained_tensors(1)) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-999])
    return folder


def failing(_):
    yield NAME, trained_tensors(1)[NAME]
    raise ModelError("The trainer failed.")


BAD = {
    f"lacks the tensor {NAME}": lambda _: {
        k: v for k, v in trained_tensors(1).items() if k != NAME
    },
    "has the shape": lambda _: trained_tensors(1) | {NAME: np.ones((3, 3), np.float32)},
    "no use for": lambda _: trained_tensors(1) | {"value_head.weight": np.ones(3, np.float32)},
    "holds a NaN": lambda folder: write_checkpoint(folder, tensors=with_value(np.nan)),
    "a NaN or": lambda _: with_value(-np.nan, np.float16),
    "an infinity": lambda _: with_value(-np.inf, np.float32),
    "is float64": lambda _: with_value(0, np.float64),
    "given twice": lambda _: [*trained_tensors(1).items()] * 2,
    "a name and a tensor": lambda _: [*trained_tensors(1)],
    "not a whole safetensors": half_written,
    "another model": lambda folder: write_checkpoint(folder, tiny_config(intermediate_size=9)),
    "not a folder": lambda _: "org/model",
    "x/a' is not a folder": lambda _: "~nobody_x/a",
    "trainer failed": failing,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_update_is_refused_and_the_old_weights_go_on(llm, tmp_path, scratch, message):
    before = state(llm)
    with pytest.raises(ModelError, match=message):
        llm.load_weights(BAD[message](tmp_path / "bad"))
    assert state(llm) == before and not [*scratch.glob("**/*.safetensors")]


def test_a_folder_that_changes_after_its_check_is_refused(llm, trained, monkeypatch):
    from samebit.entrypoints.live import engine

    def start(*given, real=engine.start_engine):
        save_file(with_value(np.nan), trained / "model.safetensors")
        return real(*given)

    before = state(llm)
    monkeypatch.setattr(engine, "start_engine", start)
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        llm.load_weights(trained)
    assert state(llm) == before


def test_the_old_engine_and_its_files_are_let_go(tiny, scratch, tmp_path):
    with LLM(tiny, enable_lora=True) as llm:
        for step in range(3):
            llm.generate("a", lora_request=LoRARequest("a", 1, write_adapter(tmp_path / "lora")))
            old, held = weakref.ref(internals(llm).runner), llm._background
            llm.load_weights(trained_tensors(step))
            wait_until(lambda old=old: old() is None and len([*scratch.glob("*/weights")]) == 1)
            assert held.is_idle
    assert not [*scratch.glob("samebit-w*")]


def test_sleep_frees_the_engine_and_outlasts_the_folder(tiny, trained):
    with LLM(trained) as llm:
        before, runner = state(llm), weakref.ref(internals(llm).runner)
        llm.sleep()
        gc.collect()
        assert llm.is_sleeping() and runner() is None and llm.system_fingerprint == before[0]
        with pytest.raises(InvalidRequestError, match="asleep"):
            llm.generate("a")
        shutil.rmtree(trained)
        for _ in range(2):
            llm.wake_up()
            assert state(llm) == before
            llm.sleep()
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping()
        llm.load_weights(tiny)
        llm.wake_up(tags=["kv_cache"])
        assert state(llm) == fresh(tiny)


def test_sleep_never_swaps_the_weights_unasked(trained):
    with LLM(trained) as llm:
        before = state(llm)
        save_file(trained_tensors(2), trained / "model.safetensors")
        with pytest.raises(ModelError, match="does not sleep"):
            llm.sleep()
        assert state(llm) == before
        llm.sleep(level=2)
        with pytest.raises(ModelError, match="changed while it slept"):
            llm.wake_up()
        assert llm.is_sleeping() and llm.load_weights(trained) == fresh(trained)[0]


async def last(llm, prompt, params, name):
    return [output async for output in llm.generate(prompt, params, name)][-1]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.mark.parametrize("abort", [False, True])
def test_a_running_request_ends_on_its_own_weights(tiny, llm, trained, abort):
    async def scenario(engine):
        with Turnstile(internals(engine)) as turnstile:
            running = asyncio.create_task(last(engine, "a", LONG, 0))
            await asyncio.to_thread(turnstile.hold_at, 5)
            new = await engine.load_weights(trained, abort=abort)
        return await running, await last(engine, "a", LONG, 1), new

    with AsyncLLM(AsyncEngineArgs(tiny, speculation=False)) as engine:
        old, later, new = asyncio.run(scenario(engine))
    (expected,), ids = llm.generate("a", LONG), old.outputs[0].token_ids
    assert (old.system_fingerprint, later.system_fingerprint) == (llm.system_fingerprint, new)
    assert ids == expected.outputs[0].token_ids[: 5 if abort else None]
    assert old.outputs[0].finish_reason == ("abort" if abort else "length")


@pytest.mark.parametrize(
    ("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")]
)
def test_a_request_that_comes_during_a_pause_gets_the_new_weights(tiny, trained, mode, reason):
    async def scenario(engine):
        with Turnstile(internals(engine)) as turnstile:
            running = asyncio.create_task(last(engine, "a", LONG, 0))
            await asyncio.to_thread(turnstile.hold_at, 3)
            pausing = asyncio.create_task(engine.pause_generation(mode=mode))
            await until(lambda: engine._live.is_paused and (pausing.done() or mode != "keep"))
            assert pausing.done() == (mode == "keep")
        await pausing
        waiting = asyncio.create_task(last(engine, "a", LONG, 1))
        new = await engine.load_weights(trained)
        assert await engine.is_paused() and not waiting.done()
        await engine.resume_generation()
        assert (await waiting).system_fingerprint == new
        assert [(await own).outputs[0].finish_reason for own in (running, waiting)] == [
            reason,
            "length",
        ]
        await engine.pause_generation()
        await engine.resume_generation()
        assert (await last(engine, "a", LONG, 2)).outputs[0].finish_reason == "length"

    with AsyncLLM(AsyncEngineArgs(tiny, speculation=False)) as engine:
        asyncio.run(scenario(engine))


def test_an_update_that_aborts_also_ends_the_requests_of_older_weights(tiny, trained):
    async def scenario(engine):
        with Turnstile(oldest := internals(engine)) as turnstile:
            background, running = (
                engine._background,
                asyncio.create_task(last(engine, "a", LONG, 0)),
            )
            await asyncio.to_thread(turnstile.hold_at, 3)
            await engine.load_weights(trained)
            second = asyncio.create_task(engine.load_weights(tiny, abort=True))
            await until(background._commands.qsize)
        await second
        assert (await running).outputs[0].finish_reason == "abort" and not oldest.has_work

    with AsyncLLM(AsyncEngineArgs(tiny, speculation=False)) as engine:
        asyncio.run(scenario(engine))


@pytest.mark.parametrize("hold", ["pause_generation", "sleep"])
def test_a_request_that_waits_can_be_aborted(tiny, hold):
    async def scenario(engine):
        await getattr(engine, hold)()
        params = SamplingParams(n=2)
        aborted, other = (asyncio.create_task(last(engine, "a", params, name)) for name in "ab")
        await asyncio.sleep(0)
        await engine.abort("a")
        assert [own.finish_reason for own in (await aborted).outputs] == ["abort"] * 2
        assert not other.done()
        await engine.resume_generation()
        await engine.wake_up()
        assert (await other).outputs[0].token_ids

    with AsyncLLM(AsyncEngineArgs(tiny)) as engine:
        asyncio.run(scenario(engine))


def test_scoring_changes_no_later_sample(tiny):
    def samples(*between):
        with LLM(tiny, seed=0) as llm:
            outputs = [llm.generate("a", own) for own in (None, *between, None)]
            return answer(outputs[-1][0])

    assert samples(SamplingParams(trace_decode_token_ids=[5, 6])) == samples() != samples(None)


def test_closing_ends_the_requests_that_wait(tiny):
    async def scenario(engine):
        await engine.sleep()
        await engine.check_health()
        waiting = asyncio.create_task(last(engine, "a", LONG, 0))
        await asyncio.sleep(0)
        engine.close()
        with pytest.raises(EngineDeadError):
            await waiting

    asyncio.run(scenario(AsyncLLM(AsyncEngineArgs(tiny))))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_updates_among_traffic_aborts_and_preemption_never_mix_weights(family, tmp_path):
    config, requests, seen = tiny_config(family), mixed_requests(), Counter()
    folders = [
        write_checkpoint(tmp_path / str(n), config, trained_tensors(n, config)) for n in range(3)
    ]
    expected = {}
    for folder in folders:
        with LLM(folder, speculation=False, max_model_len=200) as llm:
            expected[llm.system_fingerprint] = [*map(answer, run(llm, requests))]

    async def client(engine, rng, name):
        for count in range(6):
            number = rng.randrange(len(requests))
            task = asyncio.create_task(last(engine, *requests[number], (name, count)))
            if rng.random() < 0.2:
                await asyncio.sleep(rng.random() / 100)
                await engine.abort((name, count))
            output = await task
            (choices, scores), whole = answer(output), expected[output.system_fingerprint][number]
            if any(own.finish_reason == "abort" for own in output.outputs):
                seen["aborted"] += 1
                for index, ids, *_, entries in choices:
                    right = whole[0][index]
                    assert (ids, entries or []) == (right[1][: len(ids)], right[-1][: len(ids)])
            else:
                assert (choices, scores) == whole
                seen[output.system_fingerprint] += 1

    async def scenario(engine, rng):
        clients = [client(engine, random.Random(rng.random()), name) for name in range(12)]
        traffic, step = asyncio.gather(*clients), 0
        while not traffic.done():
            step, mode = step + 1, rng.choice([None, None, "keep", "wait", "abort"])
            weights = rng.choice([folders[step % 3], trained_tensors(step % 3, config)])
            await (engine.pause_generation(mode=mode) if mode else asyncio.sleep(0.02))
            await (engine.sleep() if rng.random() < 0.1 else asyncio.sleep(0))
            await engine.load_weights(weights, abort=rng.random() < 0.2)
            await engine.resume_generation()
        await traffic
        seen.update(vars(engine._live.totals.read()[2].counts))

    tight = {"num_gpu_blocks_override": 14, "max_model_len": 200, "max_num_batched_tokens": 40}
    args = AsyncEngineArgs(folders[0], swap_space=0.001, kv_cache_dir=tmp_path / "kv", **tight)
    for seed in range(3):
        with eager_drafting(), tiny_models_count(), AsyncLLM(args) as engine:
            asyncio.run(scenario(engine, random.Random(seed)))
    events = [*expected, "aborted", "preemptions", "cache_hit_tokens", "draft_tokens"]
    assert all(seen[event] for event in events), seen
