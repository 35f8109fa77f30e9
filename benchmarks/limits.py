"""Tries every limit at its edge, on a server with 3 GiB of address space.

While each case runs, one client polls /health and another reads a stream. It fails if the server
dies or logs a traceback, if a status is wrong, if a refusal takes over a second or 100 MiB, or if
/health or the stream waits for over a second. Cases share a server, which may reuse memory that an
earlier case freed, so run a case alone for its exact growth. It borrows from the tests, and needs
their packages.

Usage: python -m benchmarks.limits [PART OF A NAME ...]
"""

import http.client
import json
import resource
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from tokenizers import Tokenizer, normalizers

from benchmarks.limit_cases import CASES, DROPPED, MIB, Case, Model
from samebit.entrypoints.server.connection import SEND_SECONDS
from tests.support.answers import SMOL
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.http import head, open_request, open_socket
from tests.support.pooling import KINDS, extra_models
from tests.support.servers import metrics, server_process, wait_until
from tests.support.tokenizers import write_byte_level
from tests.support.tools import TEMPLATE

CAP_BYTES = 3 * 2**30
MOST_SECONDS, MOST_MIB = 1.0, 100
PAUSE_SECONDS, HANG_UP_SECONDS = 20, 0.3
BYSTANDER = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


class Result(NamedTuple):
    statuses: Counter
    seconds: float
    mib: float  # the growth of peak memory
    health: float  # the longest wait, in seconds
    gap: float  # the longest between two chunks of the stream


def write_tokenizer(folder: Path) -> None:
    write_byte_level(folder)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(DROPPED, "")
    tokenizer.save(path)


@contextmanager
def capped_server(model: Model) -> Iterator:
    with tempfile.TemporaryDirectory() as folder:
        flags = [SMOL, "--enable-prompt-embeds"]
        if model == "tiny":
            config = tiny_config(max_position_embeddings=2**15)
            extra = {kind: KINDS[kind][0](Path(folder, kind)) for kind in ("bert", "bert reranker")}
            flags = [
                write_checkpoint(Path(folder, "tiny"), config, None, write_tokenizer),
                *("--chat-template", TEMPLATE, "--extra-model", *extra_models(extra)),
            ]
        with server_process(
            *(*flags, "--uvicorn-log-level", "warning", "--disable-log-requests"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES)),
        ) as server:
            yield server


def send(server, case: Case, request: bytes) -> int:
    """Returns the status, or 0 if there is none."""
    ends = {"half a body": -5, "half a head": 30}
    with open_socket(server, memoryview(request)[: ends.get(case.manner)]) as connection:
        connection.settimeout(600)
        if case.manner == "hang up":
            time.sleep(HANG_UP_SECONDS)
            return 0
        with closing(http.client.HTTPResponse(connection)) as response:
            try:
                response.begin()
            except http.client.RemoteDisconnected:
                return 0
            if case.manner == "never read":
                wait_until(lambda: "Dropping a reply" in server.log(), 5 * SEND_SECONDS)
                return response.status
            time.sleep(PAUSE_SECONDS if case.manner == "pause" else 0)
            while response.read(MIB):
                pass
            return response.status


def memory_of(process: psutil.Process) -> int:
    """A child counts for the pages that it shares with no other."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().uss
    return total


@contextmanager
def sampling(measure: Callable[[], float], pause: float) -> Iterator[list[float]]:
    """Measures again and again on a thread: before the block begins, and until after it ends."""
    samples, done = [measure()], threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            samples.append(measure())
        samples.append(measure())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(repeat)
        try:
            yield samples
        finally:
            done.set()
        sampler.result()


def seconds_of(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def gaps(server) -> Iterator[float]:
    """The waits between the chunks of a stream, and then of another, without end."""
    while True:
        with open_request(server, BYSTANDER) as connection:
            data = b""
            while b"data: " not in data and b'"error"' not in data:
                data = receive(connection)
            while b"[DONE]" not in data and b'"error"' not in data:
                start, data = time.monotonic(), receive(connection)
                yield time.monotonic() - start
        yield 0


def receive(connection: socket.socket) -> bytes:
    if not (data := connection.recv(MIB)):
        raise ConnectionError("the stream was cut off")
    return data


def measure(server, case: Case) -> Result:
    body = case.body()
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    request, process = head(len(content), case.path) + content, psutil.Process(server.process.pid)
    with (
        closing(gaps(server)) as stream,
        sampling(lambda: next(stream), 0.01) as waits,
        sampling(lambda: seconds_of(lambda: server.http.get("/health")), 0.05) as health,
        sampling(lambda: memory_of(process), 0.02) as sizes,
        ThreadPoolExecutor(case.copies) as clients,
    ):
        start = time.monotonic()
        statuses = Counter(clients.map(lambda _: send(server, case, request), range(case.copies)))
        seconds = time.monotonic() - start
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    wait_until(lambda: not any(map(metrics(server).get, gauges)))
    return Result(statuses, seconds, (max(sizes) - sizes[0]) / MIB, max(health), max(waits))


def faults(case: Case, result: Result) -> list[str]:
    checks = {
        f"the status should be in {sorted(case.statuses)}": result.statuses.keys() <= case.statuses,
        "slow refusal": not case.must_be_refused or result.seconds <= MOST_SECONDS,
        "costly refusal": not case.must_be_refused or result.mib <= MOST_MIB,
        "/health waited": result.health <= MOST_SECONDS,
        "the stream waited": result.gap <= MOST_SECONDS,
    }
    return [fault for fault, is_met in checks.items() if not is_met]


def run(model: Model, cases: list[Case]) -> int:
    """Returns how many cases failed."""
    failed = 0
    with capped_server(model) as server:
        for case in cases:
            logged = len(server.log())
            try:
                result = measure(server, case)
            except Exception as error:
                sys.exit(f"{case.name}: {error!r}\n{server.log()[-3000:]}")
            found = faults(case, result) + ["traceback"] * ("Traceback" in server.log()[logged:])
            statuses = "/".join(str(status or "none") for status in sorted(result.statuses))
            print(
                f"{case.name:40}{statuses:>8}{result.seconds:9.2f}{result.mib:7.0f}"
                f"{result.health:9.2f}{result.gap:8.2f}  {', '.join(found)}".rstrip(),
                flush=True,
            )
            failed += bool(found)
    return failed


def main(*names: str) -> None:
    if not (cases := [c for c in CASES if not names or any(name in c.name for name in names)]):
        sys.exit("No case has such a name.")
    print(f"{'case':40}{'status':>8}{'seconds':>9}{'MiB':>7}{'/health':>9}{'stream':>8}")
    models = dict.fromkeys(case.model for case in cases)
    if failed := sum(run(m, [case for case in cases if case.model == m]) for m in models):
        sys.exit(f"{failed} of {len(cases)} cases failed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
