"""Tests the bounds on requests' time and memory. benchmarks/limits.py runs them at full size."""

import gc
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from samebit.entrypoints.server.budgets import Lease
from samebit.entrypoints.server.openai import tokenization
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.completions import CompletionReply
from samebit.entrypoints.server.options import HttpOptions
from tests.support.http import (
    CHAT,
    COMPLETIONS,
    HELLO,
    events,
    head,
    joined,
    open_request,
    open_socket,
    post,
)
from tests.support.servers import server_thread, wait_until

JSON = {"content-type": "application/json"}
MIB = 2**20
SCORED = {"prompt": "a", "ignore_eos": True, "logprobs": 20, "seed": 1}
SCORED_CHAT = {
    "messages": HELLO,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
    "seed": 1,
}


@contextmanager
def traced():
    """Yields a function that returns Python's current and peak memory, in bytes."""
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "prompt", [1.0] * 20_000),
        (COMPLETIONS, "prompt", [[1.0] * 20_000]),
        (COMPLETIONS, "stop", [1] * 20_000),
        (COMPLETIONS, "stop_token_ids", [1.0] * 20_000),
        (COMPLETIONS, "input_embeddings", [1] * 20_000),
        (COMPLETIONS, "logit_bias", {f"x{i}": 1 for i in range(10_000)}),
        (CHAT, "messages", [1] * 16_000),
        ("/detokenize", "tokens", [1.0] * 20_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_stops_at_the_first_bad_item_of_a_list(server, path, field, value):
    content = json.dumps({field: value})
    server.http.post(path, json={})
    with traced() as memory:
        response = server.http.post(path, content=content, headers=JSON)
        assert memory()[1] < 4 * MIB
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(("item", "count"), [("[]", 10**6), ("{}", 10**6), ("300", 2**21)])
def test_a_body_of_too_many_values_is_refused_unparsed(server, item, count):
    content = f'{{"prompt": "a", "user": [{",".join([item] * count)}]}}'.encode()
    with traced() as memory:
        response = server.http.post(COMPLETIONS, content=content, headers=JSON)
        assert memory()[1] < 3 * len(content)
    assert response.status_code == 413 and "--max-body-mib" in response.text


def test_a_million_ids_are_accepted_and_punctuation_in_strings_is_not_counted(server):
    response = server.http.post(COMPLETIONS, json={"prompt": [[300] * 8192] * 128})
    assert "The prompt has 8192 tokens" in response.json()["error"]["message"]
    assert post(server, COMPLETIONS, prompt="a", user='[{\\",:' * 10**6, max_tokens=1)["choices"]


def test_a_refused_body_is_freed_at_once(server):
    content = json.dumps({"prompt": "a", "user": "x" * 4 * MIB, "top_p": 7}).encode()
    gc.disable()
    try:
        with traced() as memory:
            for body in (content, content[:-1], content.replace(b"top_p", b"top_q")) * 2:
                with open_socket(server, head(len(body)) + body) as connection:
                    assert connection.recv(12) == b"HTTP/1.1 400"
            wait_until(lambda: memory()[0] < 10 * MIB, seconds=10)  # two copies are this test's
    finally:
        gc.enable()


def test_the_prompts_of_one_request_are_counted_before_any_is_tokenized(server, monkeypatch):
    monkeypatch.setattr("samebit.entrypoints.server.limits.MAX_PROMPT_TOKENS", 100)
    assert post(server, COMPLETIONS, prompt=["é" * 25] * 2, max_tokens=1)["choices"]
    for prompts in (["é" * 25, "é" * 25 + "a"], [[5] * 50, [5] * 51]):
        response = server.http.post(COMPLETIONS, json={"prompt": prompts})
        assert response.status_code == 400 and "come to 101" in response.text


def test_detokenize_counts_its_text_before_making_it(server, monkeypatch):
    monkeypatch.setattr("samebit.entrypoints.server.limits.MAX_DETOKENIZED_BYTES", 20)
    assert post(server, "/detokenize", tokens=[1]) == {"prompt": "<|im_start|>"}
    assert "24 bytes" in server.http.post("/detokenize", json={"tokens": [1, 1]}).text


def test_long_replies_are_written_in_blocks_and_lose_nothing(server):
    text = '🌊 the "tide"\n' * 20_000
    reply = post(server, "/tokenize", prompt=text, return_token_strs=True)
    assert len(reply["tokens"]) == len(reply["token_strs"]) == reply["count"]
    assert post(server, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    body = SCORED | {"n": 3, "max_tokens": 200, "echo": True, "prompt": "ab" * 50}
    assert (
        joined(events(server, COMPLETIONS, **body)) == post(server, COMPLETIONS, **body)["choices"]
    )
    chat = post(server, CHAT, **SCORED_CHAT, max_tokens=200, return_token_ids=True)
    body = SCORED | {"prompt": chat["prompt_token_ids"], "max_tokens": 200}
    (plain,) = post(server, COMPLETIONS, **body)["choices"]
    chosen = [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
    assert len(chosen) == 200 and chosen == plain["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(("path", "scored"), [(COMPLETIONS, SCORED), (CHAT, SCORED_CHAT)])
def test_a_whole_reply_is_never_in_memory_as_json(server, path, scored):
    body = scored | {"n": 5, "max_tokens": 400}
    with traced() as memory, server.http.stream("POST", path, json=body) as response:
        size = sum(map(len, response.iter_raw()))
        assert response.status_code == 200 and memory()[1] < 4 * MIB and size > MIB


def test_a_large_reply_is_made_away_from_the_event_loop(server, monkeypatch):
    threads = {}
    for name in ("_choice", "logprob"):
        real = getattr(ChatReply, name)

        def watched(*arguments, real=real, name=name):
            threads.setdefault(name, set()).add(threading.current_thread().name)
            return real(*arguments)

        monkeypatch.setattr(ChatReply, name, watched)
    post(server, CHAT, messages=HELLO, max_tokens=300, ignore_eos=True, logprobs=True)
    assert len(threads) == 2
    assert all(x.startswith("samebit-") for x in set().union(*threads.values()))


def test_a_slow_readers_backlog_is_written_away_from_the_event_loop(server, monkeypatch):
    made, make = [], CompletionReply._by_text

    def watched(*arguments):
        made.append(threading.current_thread().name)
        return make(*arguments)

    monkeypatch.setattr(CompletionReply, "_by_text", watched)
    body = SCORED | {"n": 64, "max_tokens": 250, "stream": True}
    generated = server.background.stats.generation_tokens + 64 * 250
    with open_request(server, body) as connection:
        wait_until(lambda: server.background.stats.generation_tokens == generated)
        before, tail = len(made), b""
        while b"[DONE]" not in tail:
            tail = tail[-10:] + connection.recv(MIB)
    assert made[before:] and all(name.startswith("samebit-") for name in made[before:])


@pytest.fixture
def small_budget(tiny, monkeypatch):
    """A server where large requests may hold 3 MiB in total, and so may their replies."""
    monkeypatch.setattr(HttpOptions, "budget_bytes", 4 * MIB)
    with server_thread(tiny) as running:
        yield running


def test_large_bodies_fill_the_budget_and_leave_room_for_small_ones(small_budget, monkeypatch):
    def send(size):
        return small_budget.http.post(COMPLETIONS, json={"prompt": "a", "user": "x" * size})

    def watched(lease, size):
        add(lease, size)
        held.append(lease.held)

    add, held = Lease.add, [0]
    monkeypatch.setattr(Lease, "add", watched)
    with open_socket(small_budget, head(3 * MIB) + b" " * 2 * MIB):
        wait_until(lambda: max(held) > 2 * MIB)  # or this body could be the one that is refused
        assert send(2 * MIB).status_code == 429
        assert send(2 * MIB).headers["retry-after"] == "1" and send(1000).is_success
    wait_until(lambda: send(2 * MIB).is_success)
    assert "raise --max-body-mib" in send(3 * MIB).json()["error"]["message"]


def test_a_backlog_past_the_budget_ends_its_request_while_nobody_reads(small_budget):
    body = SCORED | {"n": 400, "max_tokens": 500, "stream": True}
    with open_request(small_budget, body) as connection:
        background, tail = small_budget.background, b""
        wait_until(lambda: background.stats.generation_tokens and not background._output_queues)
        assert background.stats.generation_tokens < 100_000
        while b"[DONE]" not in tail:
            tail = tail[-300:] + connection.recv(MIB)
    assert b"3 MiB of unsent replies" in tail
    assert len(events(small_budget, COMPLETIONS, **SCORED, n=30, max_tokens=400)) >= 30


def test_long_texts_never_delay_a_short_one(server, monkeypatch):
    finished, tokenize, begun = threading.Event(), tokenization.tokenize, []

    def slow(model, body, *rest):
        begun.append(body)
        assert len(body.prompt) < 10 or finished.wait(20)
        return tokenize(model, body.model_copy(update={"prompt": "a"}), *rest)

    monkeypatch.setattr(tokenization, "tokenize", slow)
    with ThreadPoolExecutor(40) as pool:
        replies = pool.map(lambda _: post(server, "/tokenize", prompt="a" * 10**5), range(40))
        wait_until(lambda: len(begun) >= 2)
        assert post(server, "/tokenize", prompt="a") and post(server, COMPLETIONS, prompt="a")
        assert len(begun) == 3
        finished.set()
        assert [reply["count"] for reply in replies] == [1] * 40
