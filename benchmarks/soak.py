"""Soak test: sends mixed traffic to a server with a small KV pool, and checks for leaks.

A tenth of the requests are malformed, and another tenth disconnect. Every completed answer must
equal that of the same request run alone on another server. Nothing may hang, every KV block must be
freed, and memory must stay flat. This script imports the tests' helpers, and needs their packages.

Usage: python -m benchmarks.soak [REQUESTS [MODEL]]
"""

import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
import psutil

from benchmarks import heap_probe
from tests.support.answers import PROSE, SMOL
from tests.support.http import CHAT, COMPLETIONS, events, joined, post
from tests.support.servers import metrics, server_process, wait_until
from tests.support.tools import NAMED, SCHEMA, TEMPLATE, TOOLS

CONCURRENCY = 64
SHARED = ("--chat-template", TEMPLATE, "--max-model-len", 768, "--uvicorn-log-level", "error")
SOLO = ("--no-enable-prefix-caching", "--no-speculation", "--max-num-seqs", 1)
CROWDED = ("--num-gpu-blocks-override", 64, "--swap-space", 0.05, "--speculative-model", "ngram")
EXTRAS = [
    *({}, {"temperature": 0}, {"top_k": 20, "n": 2}, {"top_p": 0.8, "repetition_penalty": 1.2}),
    *({"stop": ["the", "."]}, {"guided_json": SCHEMA}, {"guided_regex": "(ab|cd )+"}),
]
INVALID_FIELDS = [
    *({"temprature": 1}, {"top_p": 7}, {"guided_regex": "("}, {"logit_bias": {"9999999": 1}}),
    *({"max_tokens": 10**6}, {"n": 10**6}, {"stop": 5}),
]


class Growth(NamedTuple):
    """The server's growth after two fifths of the run, when the KV pool and caches are full."""

    resident_mib: float
    heap_bytes_per_request: float


MAX_GROWTH = Growth(resident_mib=8, heap_bytes_per_request=1536)


def request(rng: random.Random) -> tuple[str, dict]:
    start = rng.choice([0, 200, 400])
    text = PROSE[start : start + rng.randint(5, 120)]
    body = {"seed": rng.randrange(100), "max_tokens": rng.randint(1, 24), **rng.choice(EXTRAS)}
    if rng.random() < 0.5:
        return COMPLETIONS, body | {"prompt": text, "logprobs": 2, "echo": rng.random() < 0.1}
    if rng.random() < 0.1:
        body |= {"tools": TOOLS, "tool_choice": NAMED}
    return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True}


def comparable(choices: list[dict]) -> str:
    """Returns the choices as text. Null content becomes "", since a stream cannot tell the two."""
    for message in (choice["message"] for choice in choices if "message" in choice):
        message["content"] = message["content"] or ""
    return json.dumps(choices, sort_keys=True)


def client(server, rng: random.Random, known: list[tuple[str, dict, str]]) -> str:
    (path, body, expected), chance = rng.choice(known), rng.random()
    if chance < 0.1:
        content = json.dumps(body | rng.choice(INVALID_FIELDS))[: rng.choice([None, None, 20])]
        response = server.http.post(
            path, content=content, headers={"content-type": "application/json"}
        )
        assert response.status_code == 400, response.text
        return "malformed"
    if chance < 0.2:
        long = body | {"max_tokens": 100, "stream": rng.random() < 0.7}
        timeout = httpx.Timeout(
            60, read=rng.choice([0.01, 0.3, 2, 10] if long["stream"] else [0.01, 0.3])
        )
        with (
            suppress(httpx.ReadTimeout),
            server.http.stream("POST", path, json=long, timeout=timeout) as response,
        ):
            next(response.iter_raw())
        return "disconnected"
    streamed = rng.random() < 0.5
    choices = (
        joined(events(server, path, **body)) if streamed else post(server, path, **body)["choices"]
    )
    assert comparable(choices) == expected, body
    return "equal to solo"


def heap_bytes(server) -> int:
    """Waits until the server is idle, and returns the heap that it then has in use."""

    def reports() -> list[str]:
        return re.findall(r"Heap bytes: (\d+)\n", server.log())

    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(metrics(server)[f"vllm:{name}"] for name in gauges))
    seen = len(reports())
    server.process.send_signal(signal.SIGUSR1)
    return int(wait_until(lambda: reports()[seen:])[0])


def soak(count: int, model: str | Path) -> Growth:
    """Sends `count` requests in five rounds, and measures memory after each round."""
    requests = [request(random.Random(f"request {i}")) for i in range(max(30, count // 20))]
    with server_process(model, *SHARED, *SOLO) as solo:
        known = [(p, b, comparable(post(solo, p, **b)["choices"])) for p, b in requests]
    probed = {
        "command": (sys.executable, "-P", heap_probe.__file__),
        "env": os.environ | heap_probe.ENVIRONMENT,
    }
    with (
        server_process(model, *SHARED, *CROWDED, **probed) as server,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        outcomes, heap, resident, started = Counter(), [], [], time.monotonic()
        for start, end in pairwise(count * i // 5 for i in range(6)):
            rngs = map(random.Random, range(start, end))
            outcomes.update(pool.map(lambda rng: client(server, rng, known), rngs))
            heap.append(heap_bytes(server))
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        fired = ("num_preemptions", "prefix_cache_hits", "swap_in_blocks", "spec_decode_num_drafts")
        totals = {name: int(metrics(server)[f"vllm:{name}_total"]) for name in fired}
        assert all(totals.values()), totals
        assert "Traceback" not in server.log(), server.log()[-3000:]
    print(f"{dict(outcomes)} in {time.monotonic() - started:.0f} s, {totals}")
    print("Resident MiB after each fifth:", *(f"{size:.1f}" for size in resident))
    print("Heap KiB after each fifth:", *(size >> 10 for size in heap))
    # A leak grows the heap in every round. A new thread or a resized table grows it in one.
    typical = median(after - before for before, after in pairwise(heap[1:]))
    return Growth(resident[-1] - resident[1], typical / (count / 5))


def main(count: str = "5000", model: str = SMOL) -> None:
    growth = soak(int(count), model)
    if growth.resident_mib > MAX_GROWTH.resident_mib:
        sys.exit(f"The server grew by {growth.resident_mib:.1f} MiB.")
    if growth.heap_bytes_per_request > MAX_GROWTH.heap_bytes_per_request:
        sys.exit(f"The server leaks {growth.heap_bytes_per_request:.0f} bytes per request.")


if __name__ == "__main__":
    main(*sys.argv[1:])
