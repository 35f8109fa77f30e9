"""Mixed traffic at a server with a small pool: a tenth malformed, and a tenth disconnecting.

Every completed answer must equal that of its request run alone on another server, nothing may
hang, every block must come back, and memory must stay flat. It borrows from the tests, and needs
their packages.

Usage: python -m benchmarks.soak [REQUESTS [MODEL]]
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.answers import PROSE, SMOL
from tests.support.http import CHAT, COMPLETIONS, events, joined, post
from tests.support.servers import metrics, server_process, wait_until
from tests.support.tools import NAMED, SCHEMA, TEMPLATE, TOOLS

AT_ONCE = 64
SHARED = ("--chat-template", TEMPLATE, "--max-model-len", 768, "--uvicorn-log-level", "error")
SOLO = ("--no-enable-prefix-caching", "--max-num-seqs", 1)
CROWDED = ("--num-gpu-blocks-override", 64, "--swap-space", 0.05, "--speculative-model", "ngram")
EXTRAS = [
    *({}, {"temperature": 0}, {"top_k": 20, "n": 2}, {"top_p": 0.8, "repetition_penalty": 1.2}),
    *({"stop": ["the", "."]}, {"guided_json": SCHEMA}, {"guided_regex": "(ab|cd )+"}),
]
SPOILERS = [
    *({"temprature": 1}, {"top_p": 7}, {"guided_regex": "("}, {"logit_bias": {"9999999": 1}}),
    *({"max_tokens": 10**6}, {"n": 10**6}, {"stop": 5}),
]
# Growth after the first two fifths of the run, by when the pool and the caches have filled.
MOST_GROWTH_MIB = 8


def request(draw: random.Random) -> tuple[str, dict]:
    start = draw.choice([0, 200, 400])
    text = PROSE[start : start + draw.randint(5, 120)]
    body = {"seed": draw.randrange(100), "max_tokens": draw.randint(1, 24), **draw.choice(EXTRAS)}
    if draw.random() < 0.5:
        return COMPLETIONS, body | {"prompt": text, "logprobs": 2, "echo": draw.random() < 0.1}
    if draw.random() < 0.1:
        body |= {"tools": TOOLS, "tool_choice": NAMED}
    return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True}


def comparable(choices: list[dict]) -> str:
    """A stream cannot tell empty content from none."""
    for message in (choice["message"] for choice in choices if "message" in choice):
        message["content"] = message["content"] or ""
    return json.dumps(choices, sort_keys=True)


def client(server, draw: random.Random, known: list[tuple[str, dict, str]]) -> str:
    (path, body, expected), fate = draw.choice(known), draw.random()
    if fate < 0.1:
        content = json.dumps(body | draw.choice(SPOILERS))[: draw.choice([None, None, 20])]
        response = server.http.post(
            path, content=content, headers={"content-type": "application/json"}
        )
        assert response.status_code == 400, response.text
        return "malformed"
    if fate < 0.2:
        long = body | {"max_tokens": 100, "stream": draw.random() < 0.7}
        patience = httpx.Timeout(
            60, read=draw.choice([0.01, 0.3, 2, 10] if long["stream"] else [0.01, 0.3])
        )
        with (
            suppress(httpx.ReadTimeout),
            server.http.stream("POST", path, json=long, timeout=patience) as response,
        ):
            next(response.iter_raw())
        return "disconnected"
    streamed = draw.random() < 0.5
    choices = (
        joined(events(server, path, **body)) if streamed else post(server, path, **body)["choices"]
    )
    assert comparable(choices) == expected, body
    return "equal to solo"


def soak(count: int, model: str | Path) -> float:
    """Returns how many MiB the server grew by."""
    requests = [request(random.Random(f"request {i}")) for i in range(max(30, count // 20))]
    with server_process(model, *SHARED, *SOLO) as solo:
        known = [(p, b, comparable(post(solo, p, **b)["choices"])) for p, b in requests]
    with server_process(model, *SHARED, *CROWDED) as server, ThreadPoolExecutor(AT_ONCE) as pool:
        process, fates, sizes, started = (
            psutil.Process(server.process.pid),
            Counter(),
            [],
            time.monotonic(),
        )
        for fate in pool.map(lambda i: client(server, random.Random(i), known), range(count)):
            fates[fate] += 1
            sizes.append(process.memory_info().rss / 2**20)
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(metrics(server)[f"vllm:{name}"] for name in gauges))
        fired = ("num_preemptions", "prefix_cache_hits", "swap_in_blocks", "spec_decode_num_drafts")
        totals = {name: int(metrics(server)[f"vllm:{name}_total"]) for name in fired}
        assert all(totals.values()) and "Traceback" not in server.log(), (
            totals,
            server.log()[-3000:],
        )
    print(f"{dict(fates)} in {time.monotonic() - started:.0f} s, {totals}")
    print("MiB after each fifth:", *(f"{sizes[count * i // 5 - 1]:.1f}" for i in range(1, 6)))
    return sizes[-1] - sizes[count * 2 // 5]


def main(count: str = "5000", model: str = SMOL) -> None:
    if (growth := soak(int(count), model)) > MOST_GROWTH_MIB:
        sys.exit(f"The server grew by {growth:.1f} MiB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
