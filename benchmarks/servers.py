"""Starts servers on loopback, for the benchmarks that use them as a client does."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

SAMEBIT = [sys.executable, "-m", "samebit", "serve"]


class Server(NamedTuple):
    client: httpx.Client
    pid: int
    start_seconds: float  # until /health answered


def memory_bytes(pid: int, field: str) -> int:
    """`field` is VmRSS for the resident memory, or VmHWM for its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=600)
    with suppress(ConnectionError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(*words: str) -> Iterator[Server]:
    """Runs a command line, to which it adds a free --port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client:
        start = time.perf_counter()
        with subprocess.Popen([*words, "--port", str(port)], **quiet) as server:
            try:
                while not _is_healthy(port):
                    if server.poll() is not None or time.perf_counter() - start > 600:
                        sys.exit(f"This did not start: {' '.join(words)}")
                    time.sleep(0.01)
                yield Server(client, server.pid, time.perf_counter() - start)
            finally:
                server.terminate()


def wait_until_idle(server: Server) -> None:
    """A first start goes on to write the weight cache, and to make the drafter's weights."""
    while psutil.Process(server.pid).cpu_percent(0.5) > 10:
        pass
