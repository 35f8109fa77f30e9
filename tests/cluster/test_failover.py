"""Replicas on a Ray that the server starts itself."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest

from samebit import LLM
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import SMOL
from tests.support.http import COMPLETIONS, joined, post
from tests.support.pooling import TEXTS, extra_models, results
from tests.support.processes import assert_all_end, descendants
from tests.support.real import smol
from tests.support.servers import metrics, server_process, server_thread, wait_until

pytestmark = pytest.mark.cluster

NINES = {"logit_bias": {"41": 100}}  # SmolLM2's "9"
KINDS = [
    {},
    {"temperature": 0},
    {"temperature": 1.2, "frequency_penalty": 0.7, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": "([a-z]{2,8} ){80}"}, "ignore_eos": False},
    NINES | {"stop": "9" * 44},  # which is half matched when the replica dies
    {"model": "tuned"},
    {"n": 2, "top_k": 30},
    {"echo": True},
]


def chunks_of(response):
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def replicas_up(server):
    return metrics(server)["vllm:num_replicas"]


def test_sixteen_streams_are_unchanged_when_a_replica_dies(tmp_path):
    tensors = adapter_tensors("a", ["q_proj"], base=smol()[1])
    adapter = write_adapter(tmp_path / "adapter", tensors=tensors, targets=["q_proj"], lora_alpha=1)
    kept = shutil.copytree(adapter, tmp_path / "kept")
    # Nothing is shared, so each pair is parted by load, and both replicas have every kind.
    common = {"max_tokens": 48, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    bodies = [
        common | kind | {"prompt": f"Story {number}:"} for kind in KINDS for number in range(2)
    ]
    environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with server_process(SMOL, "-dp", 2, "--enable-lora", env=environment) as server:
        loading = {"lora_name": "tuned", "lora_path": str(adapter)}
        server.http.post("/v1/load_lora_adapter", json=loading).raise_for_status()
        shutil.rmtree(adapter)
        with ExitStack() as stack:
            streams = []
            for body in bodies:
                opened = server.http.stream("POST", COMPLETIONS, json=body | {"stream": True})
                streams.append(chunks_of(stack.enter_context(opened)))
            firsts = [next(stream) for stream in streams]
            victim, survivor = descendants(server.process.pid, "ray::Replica")
            assert not set(victim.cpu_affinity()) & set(survivor.cpu_affinity())
            victim.send_signal(signal.SIGKILL)
            replies = [[first, *stream] for first, stream in zip(firsts, streams, strict=True)]
        assert metrics(server)["vllm:resumed_requests_total"] == 8

        wait_until(lambda: replicas_up(server) == 2, 120)
        survivor.send_signal(signal.SIGKILL)
        wait_until(lambda: replicas_up(server) == 1)
        after = post(server, COMPLETIONS, **bodies[10], seed=replies[10][0]["seed"])
        assert after["choices"] == joined(replies[10])  # from the replica that came back

        everyone = descendants(server.process.pid)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert_all_end(everyone)

    with server_thread(SMOL, enable_lora=True, api={"lora_modules": [f"tuned={kept}"]}) as calm:
        for body, chunks in zip(bodies, replies, strict=True):
            undisturbed = post(calm, COMPLETIONS, **body, seed=chunks[0]["seed"])
            assert joined(chunks) == undisturbed["choices"]
            assert chunks[-1]["system_fingerprint"] == undisturbed["system_fingerprint"]
    assert joined(replies[8])[0]["stop_reason"] == "9" * 44


def test_replicas_embed_as_one_process_does_beside_an_extra_model(pooling_models):
    embedder, texts = pooling_models["bert"], [f"{n} {text}" for n in range(40) for text in TEXTS]
    with LLM(embedder) as llm:
        expected = results(llm, texts).tolist()
    reranker = extra_models(pooling_models)[1]
    with server_process(embedder, "-dp", 2, "--extra-model", reranker) as server:
        reply = server.http.post("/v1/embeddings", json={"input": texts}).json()
        assert [item["embedding"] for item in reply["data"]] == expected
        ranking = {"model": "reranker", "query": "a", "documents": TEXTS}
        assert len(server.http.post("/v1/rerank", json=ranking).json()["results"]) == len(TEXTS)


def test_replicas_of_ranks_reach_nothing_outside_and_die_with_the_server(tiny, tmp_path):
    calls = "trace=connect,bind,sendto,sendmmsg"
    strace = ("strace", "-fqq", "--seccomp-bpf", "-e", calls, "-o", tmp_path / "calls")
    body = {"prompt": "a", "seed": 1, "logprobs": 1}
    command = (*strace, sys.executable, "-m", "samebit")
    with server_process(tiny, "-dp", 2, "-tp", 2, command=command) as server:
        (front,) = psutil.Process(server.process.pid).children()
        try:
            before = post(server, COMPLETIONS, **body)
            for replica in descendants(front.pid, "ray::Replica"):
                descendants(replica.pid, "rank-1")[0].kill()
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post(COMPLETIONS, json=body).status_code == 503
            wait_until(lambda: replicas_up(server) == 2, 120)
            assert post(server, COMPLETIONS, **body)["choices"] == before["choices"]
            everyone = descendants(front.pid)
            assert len(descendants(front.pid, "rank-")) == 4
        finally:
            front.kill()
        assert_all_end(everyone)
    addresses = re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]*)"', (tmp_path / "calls").read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
