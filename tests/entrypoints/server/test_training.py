"""The routes for RL trainers, and the seeds of a group's samples."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from samebit import LLM, SamplingParams
from samebit.cli.main import run
from samebit.entrypoints.server.streaming import ResponseWriter
from tests.support.adapters import write_adapter
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.checkpoints import tiny_config, trained_tensors, write_checkpoint
from tests.support.http import COMPLETIONS, HELLO, events, post
from tests.support.pooling import extra_models
from tests.support.servers import metrics, server_process, server_thread
from tests.support.stepping import Turnstile

GENERATE = "/inference/v1/generate"
BODY = {"prompt": [5, 6], "seed": 1, "logprobs": 1, "max_tokens": 20, "ignore_eos": True}
SPELLINGS = {
    "/update_weights": lambda path: {"weight_dir": path},
    "/update_weights_from_disk": lambda path: {"model_path": path, "weight_version": "7"},
    "/collective_rpc": lambda path: {"method": "reload_weights", "kwargs": {"weights_path": path}},
}


@pytest.fixture
def dev_mode(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")


@pytest.fixture
def server(tiny, dev_mode):
    with server_thread(tiny) as opened:
        yield opened


@pytest.fixture
def trained(tmp_path):
    return str(write_checkpoint(tmp_path / "step-1", tensors=trained_tensors(1)))


def result(server, **more):
    reply = post(server, COMPLETIONS, **BODY, **more)
    return reply["system_fingerprint"], reply["choices"]


def test_the_routes_need_dev_mode_and_the_key(tiny, monkeypatch):
    paths = [*SPELLINGS, GENERATE, "/pause", "/resume", "/sleep", "/wake_up"]
    with server_thread(tiny) as server:
        for response in map(server.http.post, paths):
            assert response.status_code == 404 and "VLLM_SERVER_DEV_MODE=1" in response.text
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    with server_thread(tiny, http={"api_keys": ["secret"]}) as server:
        responses = [*map(server.http.post, paths), server.http.get("/server_info")]
        assert {own.status_code for own in responses} == {401}


@pytest.mark.parametrize("path", SPELLINGS)
def test_each_spelling_gives_a_fresh_servers_answers(server, trained, path):
    with server_thread(trained) as fresh:
        expected = result(fresh)
    before = result(server)
    refused = server.http.post(path, json=SPELLINGS[path](f"{trained}/absent"))
    assert refused.status_code == 400 and result(server) == before
    assert post(server, path, **SPELLINGS[path](trained))["system_fingerprint"] == expected[0]
    assert result(server) == expected != before
    assert server.http.get("/v1/models").json()["data"][0]["system_fingerprint"] == expected[0]
    assert metrics(server)["vllm:generation_tokens_total"] == 60
    assert metrics(server)["vllm:request_success_total"] == 3


def test_reload_weights_reads_the_last_folder_again(server, trained):
    first = post(server, "/update_weights", weight_dir=trained)
    write_checkpoint(Path(trained), tensors=trained_tensors(2))
    again = post(server, "/collective_rpc", method="reload_weights")
    with LLM(trained) as llm:
        assert first["system_fingerprint"] != again["system_fingerprint"] == llm.system_fingerprint


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/collective_rpc", {"method": "apply_model"}, "only method"),
        ("/update_weights", {"update_info": {"names": []}}, "NCCL"),
        ("/pause?mode=later", {}, "abort, wait, keep"),
        ("/sleep?level=3", {}, "1 or 2"),
        (GENERATE, {"token_ids": []}, "empty"),
        (GENERATE, {"token_ids": [1], "sampling_params": {"temprature": 1}}, "temperature"),
        (GENERATE, {"token_ids": [1], "features": {"mm_hashes": {}}}, "features"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, body, words):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and words in response.text


def test_a_pause_holds_every_protocol_and_records_name_their_weights(
    tiny, trained, tmp_path, dev_mode
):
    bodies = {
        COMPLETIONS: BODY,
        MESSAGES: {"messages": HELLO, "max_tokens": 3},
        RESPONSES: {"input": "a", "max_output_tokens": 3},
        GENERATE: {"token_ids": [5], "sampling_params": {"max_tokens": 3, "logprobs": 1}},
    }
    with server_thread(tiny, record=tmp_path / "records") as server, ThreadPoolExecutor(5) as pool:
        with Turnstile(server.background.engine) as turnstile:
            running = pool.submit(result, server)
            turnstile.hold_at(2)
            post(server, "/pause?mode=keep")
            waiting = [pool.submit(post, server, path, **body) for path, body in bodies.items()]
            new = post(server, "/update_weights", weight_dir=trained)["system_fingerprint"]
            assert post(server, "/tokenize", prompt="a") and not any(own.done() for own in waiting)
            assert server.http.get("/is_paused").json() == {"is_paused": True}
            post(server, "/resume")
        assert {own.result()["system_fingerprint"] for own in waiting} == {new}
        assert running.result()[0] != new
    local = ["--local", str(tiny), "--local", trained]
    assert run(["verify", str(tmp_path / "records"), "--json", str(tmp_path / "out"), *local]) == 0
    assert len((tmp_path / "out").read_text().splitlines()) == 5


def test_adapters_and_other_models_outlast_sleep_and_updates(
    tiny, trained, tmp_path, pooling_models, dev_mode
):
    lora = {"lora_modules": [f"tuned={write_adapter(tmp_path / 'lora')}"]}
    with server_thread(trained, enable_lora=True, api=lora) as fresh:
        expected = result(fresh, model="tuned")
    api = lora | {"extra_models": extra_models(pooling_models)}
    with server_thread(tiny, enable_lora=True, api=api) as server:
        shutil.rmtree(tmp_path / "lora")
        before = result(server, model="tuned")
        assert server.http.post("/sleep").is_success and server.http.get("/health").is_success
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert post(server, "/v1/rerank", model="reranker", query="a", documents=["b"])
        assert metrics(server) and post(server, "/reset_prefix_cache")
        assert server.http.post("/wake_up").is_success and result(server, model="tuned") == before
        post(server, "/update_weights", weight_dir=trained)
        assert result(server, model="tuned") == expected
        assert server.http.get("/server_info").json()["vllm_config"]["lora_config"]["max_loras"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, BODY),
        (MESSAGES, {"messages": HELLO, "max_tokens": 3}),
        (RESPONSES, {"input": "a", "max_output_tokens": 3}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_holds_nothing_up(
    server, trained, monkeypatch, path, body, stream
):
    stalled, reading, real = threading.Event(), threading.Event(), ResponseWriter._next_block

    async def next_block(*given):
        if server.api.engine._submitted or stalled.is_set():
            stalled.set()
            await asyncio.to_thread(reading.wait)
        return await real(*given)

    monkeypatch.setattr(ResponseWriter, "_next_block", next_block)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, path, json=body | {"stream": stream})
        try:
            assert stalled.wait(60)
            for route in ("/pause?mode=wait", "/update_weights", "/update_weights", "/sleep"):
                own = {"weight_dir": trained}
                assert server.http.post(route, json=own, timeout=60).is_success
        finally:
            reading.set()
        assert reply.result().is_success and "error" not in reply.result().text.replace(
            '"error":null', ""
        )


@pytest.mark.slow
def test_a_server_process_frees_its_weights_and_stops_while_asleep(tmp_path, dev_mode):
    folder = write_checkpoint(tmp_path, tiny_config(intermediate_size=2**17))
    size = (folder / "model.safetensors").stat().st_size
    with server_process(folder, "--weight-cache", "off") as server, ThreadPoolExecutor() as pool:
        process = psutil.Process(server.process.pid)
        assert result(server)
        before = process.memory_info().rss
        assert server.http.post("/sleep?level=2").is_success
        assert before - process.memory_info().rss > 0.9 * size
        waiting = pool.submit(server.http.post, COMPLETIONS, json=BODY)
        assert not wait([waiting], 1).done
        process.terminate()
        assert waiting.result(30).status_code == 503 and server.process.wait(30) == 0


def test_generate_gives_the_ids_and_logprobs_of_python(server, llm):
    sampling = {"n": 2, "seed": 1, "temperature": 0.7, "logprobs": 2, "prompt_logprobs": 0}
    sampling |= {"max_tokens": 6, "output_kind": 2, "top_k": 0, "stop": None}
    body = {"token_ids": [5, 6], "sampling_params": sampling, "request_id": "r", "features": None}
    reply = post(server, GENERATE, **body)
    (output,) = llm.generate(
        [5, 6], SamplingParams(**sampling | {"output_kind": SamplingParams().output_kind})
    )
    assert reply["request_id"] == "r"
    assert reply["prompt_logprobs"][1]["6"]["logprob"] == output.prompt_logprobs[1][6].logprob
    for choice, own in zip(reply["choices"], output.outputs, strict=True):
        entries = choice["logprobs"]["content"]
        assert choice["token_ids"] == [entry["token_id"] for entry in entries] == own.token_ids
        tops = [{top["token_id"]: top["logprob"] for top in x["top_logprobs"]} for x in entries]
        assert tops == [{i: x.logprob for i, x in entry.items()} for entry in own.logprobs]
    pieces = [own for chunk in events(server, GENERATE, **body) for own in chunk["choices"]]
    assert [i for own in pieces if own["index"] for i in own["token_ids"]] == own.token_ids
    traced = sampling | {"n": 1, "seed": 2, "trace_decode_token_ids": own.token_ids}
    scored = post(server, GENERATE, token_ids=[5, 6], sampling_params=traced)
    assert scored["choices"][0]["logprobs"] == choice["logprobs"]


def samples(server, *counts):
    replies = (post(server, COMPLETIONS, prompt=["a"] * n, return_token_ids=True) for n in counts)
    return [tuple(choice["token_ids"]) for reply in replies for choice in reply["choices"]]


def test_equal_prompts_differ_within_a_request_and_a_repeat_is_logged(tiny, caplog):
    with server_thread(tiny, seed=1) as server:
        group = samples(server, 8)
        assert len({*group}) == 8 and "--vary-repeats" not in caplog.text
        assert samples(server, 1, 1) == group[:1] * 2 and "--vary-repeats" in caplog.text


@pytest.mark.parametrize("by", ["flag", "dev mode"])
def test_repeats_differ_as_in_python_and_a_rerun_repeats(tiny, by, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", str(int(by == "dev mode")))
    with LLM(tiny, seed=1) as llm:
        expected = [tuple(own.outputs[0].token_ids) for own in llm.generate(["a"] * 8)]
    with server_thread(tiny, seed=1, vary_repeats=by == "flag") as server:
        first = samples(server, 1, 2, 1)
        server.api.live.load_weights(tiny)
        assert first + samples(server, 1, 1, 1, 1) == expected
