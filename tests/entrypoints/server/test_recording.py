"""`serve --record`: what is written, when, and what happens if it cannot be."""

import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import fields
from types import SimpleNamespace

import httpx
import pytest

from samebit import ConfigError, EngineArgs
from samebit.cli.main import run
from samebit.engine.manifest import SETTINGS, SOURCES
from samebit.entrypoints.server.recording import recorder
from samebit.entrypoints.server.recording.chain import ChainWriter
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.http import CHAT, COMPLETIONS, HELLO, events, post
from tests.support.records import recorded
from tests.support.servers import server_process, server_thread, wait_until

LONG = {"max_tokens": 12, "ignore_eos": True, "seed": 1}
BODIES = {
    CHAT: {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2} | LONG,
    COMPLETIONS: {"prompt": ["a", "é"], "n": 2, "echo": True, "logprobs": 1} | LONG,
    RESPONSES: {"input": "a", "max_output_tokens": 12, "top_logprobs": 1, "seed": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 12, "seed": 1},
}
ENDINGS = ('"finish_reason":"length"', "response.incomplete", "message_delta")


@pytest.fixture
def server(tiny, tmp_path):
    with server_thread(tiny, record=tmp_path / "records", enable_prefix_caching=False) as running:
        running.folder = tmp_path / "records"
        yield running


def without(value, *names):
    if isinstance(value, dict):
        return {key: without(own, *names) for key, own in value.items() if key not in names}
    return [without(own, *names) for own in value] if isinstance(value, list) else value


@pytest.mark.parametrize("path", BODIES)
def test_a_record_is_the_whole_reply_with_its_ids_whatever_the_client_asked_for(server, path):
    plain = post(server, path, **BODIES[path])
    server.http.post(path, json=BODIES[path] | {"stream": True}).raise_for_status()
    with_ids = post(server, path, **BODIES[path], return_token_ids=True)
    first, streamed, _ = recorded(server.folder)
    assert (first["url"], first["request"]) == (path, BODIES[path])
    assert without(first["response"], "token_ids") == plain != first["response"]
    labels = ("id", "created", "created_at", "prompt_token_ids")
    for own in (first, streamed):
        assert without(own["response"], *labels) == without(with_ids, *labels)


def test_a_body_is_kept_as_it_was_sent_on_one_line(server):
    body = b'\xef\xbb\xbf{\r\n "prompt": "\xc3\xa9\xe2\x80\xa8",\n "user": "\xed\xa0\x80"}\n'
    sent = server.http.post(COMPLETIONS, content=body, headers={"content-type": "application/json"})
    sent.raise_for_status()
    (record,) = recorded(server.folder)
    assert record["request"] == {"prompt": "é\u2028", "user": "\ud800"}


def test_nothing_is_recorded_by_default_and_records_are_private(tiny, server):
    with server_thread(tiny) as plain:
        assert plain.http.get("/last_record").status_code == 404
    (file,) = server.folder.iterdir()
    assert (server.folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)


def test_files_rotate_and_a_restart_continues_the_chain(tiny, tmp_path):
    for _ in range(2):
        with server_thread(tiny, record=tmp_path) as server:
            for _ in range(3):
                post(server, COMPLETIONS, prompt="a", user="x" * 600_000)
                server.chain._file_bytes = 2**20
            last = server.http.get("/last_record").json()
            with pytest.raises(ConfigError, match="Another process is recording"):
                ChainWriter(tmp_path)
        with max(tmp_path.iterdir()).open("ab") as file:
            file.write(b'{"samebit_record":1,"chain":"ab')  # as a crash leaves it
    assert [int(path.stem[8:]) for path in sorted(tmp_path.iterdir())] == [1, 4, 6, 9]
    words = ["verify", str(tmp_path), "--local", str(tiny), "--last-hash", last["hash"]]
    assert run(words) == 3  # for the torn line
    ChainWriter(tmp_path).close()
    assert run(words) == 0


def test_a_deleted_file_swallows_no_record(server):
    next(server.folder.iterdir()).unlink()
    post(server, COMPLETIONS, prompt="a")
    assert len(recorded(server.folder)) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_no_reply_ends_without_its_record(server, monkeypatch, path, stream):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(server.chain, "_write", fail)
    body = {name: x for name, x in BODIES[path].items() if name != "n"} | {"stream": stream}
    response = server.http.post(path, json=body | ({"prompt": "a"} if "prompt" in body else {}))
    assert response.status_code == (200 if stream else 507) and "No space left" in response.text
    assert not any(ending in response.text for ending in ENDINGS)


def test_a_full_disk_refuses_a_stream_before_it_begins(server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    response = server.http.post(CHAT, json=BODIES[CHAT] | {"stream": True})
    assert (response.status_code, response.json()["error"]["code"]) == (507, "not_recorded")
    monkeypatch.undo()
    assert events(server, CHAT, **BODIES[CHAT], stream=True) and recorded(server.folder)


def test_an_exchange_that_is_too_large_to_record_is_refused(server, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_RECORD_BYTES", 1000)
    response = server.http.post(CHAT, json=BODIES[CHAT])
    assert response.status_code == 400 and "Its record would be over" in response.text


def test_a_failed_write_and_a_kill_lose_no_reply_that_a_client_got(tiny, tmp_path):
    received, folder, is_killed = [], tmp_path / "records", threading.Event()

    def ask(number):
        with suppress(httpx.HTTPError):
            while not is_killed.is_set():
                body = {"prompt": "a", "max_tokens": 3, "stream": bool(number % 2)}
                text = server.http.post(COMPLETIONS, json=body).text
                received.append(json.loads(text.removeprefix("data: ").partition("\n")[0])["id"])

    with server_process(tiny, "--record", folder, "--uvicorn-log-level", "error") as server:
        assert "Manifest: " in server.log()
        pid, unlimited = server.process.pid, (resource.RLIM_INFINITY,) * 2
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (50_000, unlimited[1]))
        body = {"prompt": "a", "user": "x" * 60_000}
        assert server.http.post(COMPLETIONS, json=body).status_code == 507
        resource.prlimit(pid, resource.RLIMIT_FSIZE, unlimited)
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(ask, number) for number in range(4)]
            wait_until(lambda: len(received) > 40 or any(own.done() for own in clients))
            server.process.kill()
            is_killed.set()
        server.process.wait()
    with closing(ChainWriter(folder)):
        assert {*received} <= {own["response"]["id"] for own in recorded(folder)}
    assert len(received) > 40 and run(["verify", str(folder), "--local", str(tiny)]) == 0


def test_the_manifest_has_no_secret_and_no_path(tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 7}')
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    settings = {"generation_config": tmp_path, "chat_template": template, "tokenizer": tiny}
    with server_thread(tiny, hf_token="secret", http={"api_keys": ["secret"]}, **settings) as own:
        assert own.http.get("/manifest").status_code == 401
        text = own.http.get("/manifest", headers={"x-api-key": "secret"}).text
    assert "secret" not in text and os.sep not in text
    (model,) = json.loads(text)["models"]
    assert model["settings"]["override_generation_config"] == {"top_k": 7}
    assert model["chat_template"] == template.read_text()


def test_every_setting_is_in_the_manifest_or_cannot_change_an_answer():
    others = """download_dir hf_token max_num_seqs max_num_batched_tokens scheduling_policy seed
        block_size num_gpu_blocks_override kv_cache_memory_bytes gpu_memory_utilization threads
        enable_prefix_caching swap_space speculative_config speculative_model spec_method spec_model
        num_speculative_tokens spec_tokens ngram_prompt_lookup_min ngram_prompt_lookup_max
        enable_lora max_lora_rank max_cpu_loras enforce_eager tensor_parallel_size ray_address
        data_parallel_size distributed_executor_backend disable_log_stats disable_log_requests
        enable_log_requests speculation weight_cache weight_cache_gib rehash_weights kv_cache_dir
        kv_cache_dir_gib vary_repeats allowed_local_media_path
        allowed_media_domains mm_processor_cache_gb"""
    names = {own.name for own in fields(EngineArgs) if "inert" not in own.metadata}
    assert names == {*SETTINGS, *SOURCES, *others.split()}
