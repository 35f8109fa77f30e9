"""How soon a later start answers /health, and how long its first reply then takes.

It alternates with the same model loaded without the weight cache, and with a peer if one is given.
The files are in the page cache, as after a restart of the server and not of the machine.

Usage: python -m benchmarks.startup [MODEL] [ROUNDS] [A PEER'S COMMAND LINE, WITHOUT --port]
"""

import sys
import time
from statistics import median

from benchmarks.servers import SAMEBIT, serving, wait_until_idle
from benchmarks.streams import LARGE
from samebit.backends.cpu.machine import cpu_name

BODY = {"prompt": "The lighthouse stood on a rock that the sea covered", "temperature": 0}
BODY |= {"max_tokens": 16, "ignore_eos": True}


def one_start(words: list[str]) -> tuple[float, float]:
    with serving(*words) as server:
        start = time.perf_counter()
        server.client.post("/v1/completions", json=BODY).raise_for_status()
        return server.start_seconds, time.perf_counter() - start


def main(model: str = LARGE, rounds: str = "7", *peer: str) -> None:
    with serving(*SAMEBIT, model) as first:
        wait_until_idle(first)
    plain = [*SAMEBIT, model, "--no-speculation"]
    commands = {
        "the default": [*SAMEBIT, model],
        "--no-speculation": plain,
        "and --weight-cache off": [*plain, "--weight-cache", "off"],
    } | ({"the peer": [*peer]} if peer else {})
    times = [[one_start(words) for words in commands.values()] for _ in range(int(rounds))]
    print(f"{model} on {cpu_name()}, medians of {rounds}")
    for name, own in zip(commands, zip(*times, strict=True), strict=True):
        health, reply = map(median, zip(*own, strict=True))
        print(f"{name:24}/health after {health:.2f} s, and the first reply takes {reply:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
