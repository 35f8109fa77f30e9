"""The time to a long prompt's first token: cold, and after a restart with --kv-cache-dir.

The second restart follows the eviction of the cache's files from the page cache.

Usage: python -m benchmarks.restart [MODEL] [TOKENS]
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.servers import SAMEBIT, serving, wait_until_idle
from benchmarks.streams import LARGE, random_ids
from samebit.backends.cpu.machine import cpu_name


def evict(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: str = LARGE, tokens: str = "8000") -> None:
    body = {"prompt": random_ids(int(tokens)), "max_tokens": 1, "temperature": 0, "logprobs": 5}
    print(f"{model} on {cpu_name()}")
    with TemporaryDirectory() as folder:
        results = []
        for name in ("cold", "from the page cache", "from the disk"):
            if name == "from the disk":
                evict(Path(folder))
            with serving(*SAMEBIT, model, "--kv-cache-dir", folder) as server:
                if not results:
                    wait_until_idle(server)
                start = time.perf_counter()
                reply = server.client.post("/v1/completions", json=body).raise_for_status().json()
                results.append((time.perf_counter() - start, reply["choices"]))
            (cold, expected), (seconds, choices) = results[0], results[-1]
            assert choices == expected, "the answers differ"
            print(f"{name:20}{seconds:7.2f} s, or 1/{cold / seconds:.0f} of the cold time")
        print(f"{sum(path.stat().st_size for path in Path(folder).glob('*/*')) / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
