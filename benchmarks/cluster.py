"""Two ranks against one process, and the prefix cache of two replicas against one's.

The ranks and the process take steps in turn. Replicas start Ray, so run this in a network namespace
of its own, as `make test-cluster` does.

Usage: python -m benchmarks.cluster [ranks|replicas]
"""

import asyncio
import random
import sys
from collections import Counter

import psutil

from benchmarks.streams import LARGE, SMALL, Stepped, greedy, random_ids
from samebit import AsyncEngineArgs, AsyncLLM

LOADS = 3
WORKLOADS = {"1 stream": (1, 16, 64), "1 prompt of 1,024": (1, 1024, 1), "16 streams": (16, 32, 16)}
CHATS, TURNS, AT_ONCE = 24, 5, 12


def ranks() -> None:
    for _ in range(LOADS):  # where a load lands in memory moves its speed
        whole = Stepped(LARGE, threads=2)
        split = Stepped(LARGE, threads=1, tensor_parallel_size=2)
        total = whole.admission.model.costs.weight_bytes
        for process in split.engine.runner.ranks.processes:
            resident = psutil.Process(process.pid).memory_info().rss
            print(f"A rank takes {resident / 1e6:.0f} MB, of weights of {total / 1e6:.0f} MB.")
        for name, (streams, prompt_tokens, output_tokens) in WORKLOADS.items():
            for prompt in [random_ids(prompt_tokens) for _ in range(streams)]:
                whole.add(prompt, greedy(output_tokens))
                split.add(prompt, greedy(output_tokens))
            whole.tokens, split.tokens, seconds = [], [], Counter()
            while whole.busy:
                seconds.update(whole=whole.step(), split=split.step())
            assert whole.tokens == split.tokens
            print(f"{name:20}{seconds['whole'] / seconds['split']:.2f}x", dict(seconds), flush=True)
        split.engine.close()
        del whole, split


async def hit_rate(replicas: int) -> float:
    """Chats share a system prompt, and pause for a random time between turns."""
    random.seed(0)
    system, places, counts = random_ids(32), asyncio.Semaphore(AT_ONCE), Counter()
    scripts = [
        [(random_ids(random.randint(16, 96)), random.random()) for _ in range(TURNS)]
        for _ in range(CHATS)
    ]

    async def chat(name: int) -> None:
        async with places:
            ids = system
            for question, pause in scripts[name]:
                await asyncio.sleep(pause)
                ids = ids + question
                *_, last = [output async for output in engine.generate(ids, greedy(24), name)]
                counts.update(cached=last.num_cached_tokens, all=len(ids))
                ids = ids + last.outputs[0].token_ids

    with AsyncLLM(AsyncEngineArgs(SMALL, data_parallel_size=replicas)) as engine:
        await asyncio.gather(*map(chat, range(CHATS)))
        if replicas > 1:
            loads = engine._background.engine._loads[1].values()
            print("Prompt tokens of each replica:", [x.counts.cache_query_tokens for x in loads])
    return counts["cached"] / counts["all"]


def replicas() -> None:
    one, two = (asyncio.run(hit_rate(count)) for count in (1, 2))
    print(f"Prompt tokens from the cache: {one:.1%} with one replica, and {two:.1%} with two.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["ranks", "replicas"]:
        {"ranks": ranks, "replicas": replicas}[part]()
