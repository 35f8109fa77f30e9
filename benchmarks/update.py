"""The time and memory of loading a model's own folder as new weights, against a first start.

Usage: python -m benchmarks.update [MODEL] [ROUNDS]
"""

import os
import sys
import time
from statistics import median

from benchmarks.servers import SAMEBIT, Server, memory_bytes, serving, wait_until_idle
from benchmarks.streams import LARGE
from samebit.loading.hub import ModelSource


def megabytes(server: Server, field: str) -> float:
    return memory_bytes(server.pid, field) / 1e6


def main(model: str = LARGE, rounds: str = "3") -> None:
    (source := ModelSource(model)).fetch_weights()
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    rows = []
    for _ in range(int(rounds)):
        with serving(*SAMEBIT, str(source.folder), "--weight-cache", "off") as server:
            seconds = []
            wait_until_idle(server)
            before = megabytes(server, "VmRSS")
            for _ in range(2):
                start, body = time.perf_counter(), {"weight_dir": str(source.folder)}
                server.client.post("/update_weights", json=body).raise_for_status()
                seconds.append(time.perf_counter() - start)
                wait_until_idle(server)
            peak = megabytes(server, "VmHWM")
            server.client.post("/sleep?level=2").raise_for_status()
            rows.append(
                (server.start_seconds, median(seconds), before, peak, megabytes(server, "VmRSS"))
            )
    text = (
        "A start {:.1f} s, an update {:.1f} s. Serving {:.0f} MB, peak {:.0f} MB, asleep {:.0f} MB."
    )
    print(text.format(*map(median, zip(*rows, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
