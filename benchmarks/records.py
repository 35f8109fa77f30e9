"""What recording costs a server, and how `verify` and `diff` scale with the number of records.

`cost` alternates rounds with and without recording, on one server. `scale` uses a tiny model, so
that the commands' own work shows, and takes away the time of a run of 20 records. `rescore` times
`diff` with another setting against `run-batch` with it, start-up included.

Usage: python -m benchmarks.records cost [ROUNDS] | scale | rescore
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

from benchmarks.streams import SMALL, random_ids
from samebit.entrypoints.server.recording.recorder import Recorder
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.http import COMPLETIONS
from tests.support.servers import server_process, server_thread

SIZES = (20, 2_000, 20_000)


def send(server, bodies: list[dict], streams: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        for response in pool.map(lambda body: server.http.post(COMPLETIONS, json=body), bodies):
            response.raise_for_status()
    return time.perf_counter() - start


def cost(folder: Path, rounds: str = "101") -> None:
    body = {"max_tokens": 16, "ignore_eos": True, "stream": True}
    with server_thread(SMALL, record=folder, quantization="int8", speculation=False) as server:
        for streams in (1, 16):
            ratios = []
            for turn in range(int(rounds)):
                seconds = {}
                for records in (True, False)[:: -1 if turn % 2 else 1]:
                    bodies = [body | {"prompt": random_ids(16)} for _ in range(streams)]
                    off = mock.patch.object(Recorder, "begin", return_value=None)
                    with nullcontext() if records else off:
                        seconds[records] = send(server, bodies, streams)
                ratios.append(seconds[True] / seconds[False] - 1)
            low, _, high = quantiles(ratios)
            print(
                f"{streams} at once: {median(ratios):+.1%} time, quartiles {low:+.1%} {high:+.1%}"
            )


def measured(*words: object) -> tuple[float, float]:
    """Returns a command's seconds, and its peak memory in MB."""
    start, command = time.perf_counter(), [sys.executable, "-m", "samebit", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == (words[0] == "diff"), words
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def scale(folder: Path) -> None:
    model = write_checkpoint(folder / "model", tiny_config())
    bodies = [{"prompt": f"{n}", "max_tokens": 8, "seed": n} for n in range(SIZES[-1])]
    for name, flags in {"a": (), "b": ("--quantization", "int4")}.items():
        quiet = ("--disable-log-requests", "--disable-uvicorn-access-log")
        with server_process(model, "--record", folder / name, *flags, *quiet) as server:
            for begin, end in zip((0, *SIZES), SIZES, strict=False):
                send(server, bodies[begin:end], 16)
        for size in SIZES:
            with next((folder / name).iterdir()).open("rb") as file:
                (folder / f"{name}{size}.jsonl").write_bytes(b"".join(islice(file, size + 1)))
    for command, sides, flags in (
        ("verify", "a", ()),
        ("diff", "ab", ()),
        ("diff", "a", ("-q", "int4")),
    ):
        runs = [[folder / f"{side}{size}.jsonl" for side in sides] for size in SIZES]
        (base, _), small, large = (
            measured(command, *own, *flags, "--local", model) for own in runs
        )
        print(
            f"{command} {' '.join((*sides, *flags))}: {small[0]:.1f} s and {large[0]:.1f} s, or "
            f"{(large[0] - base) / (small[0] - base):.1f}x. {small[1]:.0f} and {large[1]:.0f} MB."
        )


def rescore(folder: Path) -> None:
    body = {"max_tokens": 256, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    for count in (4, 32):
        entries = (
            {"custom_id": n, "url": COMPLETIONS, "body": body | {"prompt": random_ids(16)}}
            for n in range(count)
        )
        (source := folder / "in").write_text("\n".join(map(json.dumps, entries)))
        batch, ratios = ("run-batch", SMALL, "-i", source, "-o"), []
        measured(*batch, first := folder / f"{count}.jsonl")
        for turn in range(3):
            generating, _ = measured(*batch, folder / f"{count}-{turn}.jsonl", "-q", "int8")
            ratios.append(generating / measured("diff", first, "-q", "int8")[0])
        print(f"{count} requests: {median(ratios):.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"cost": cost, "scale": scale, "rescore": rescore}[sys.argv[1]](
            Path(scratch), *sys.argv[2:]
        )
