"""A server's peak memory without speculation, after a first load and a 1,024-token prompt.

The peak includes the processes that compile grammars. The model must be cached already, or be a
single GGUF file. Linux only.

Usage: python -m benchmarks.footprint [MODEL] [ROUNDS]
"""

import sys
from pathlib import Path

import psutil

from benchmarks.servers import SAMEBIT, memory_bytes, serving
from samebit.backends.base import KVShape
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.args import DEFAULT_MODEL
from samebit.loading.sources import find_model, settings_of

PROMPT_TOKENS, OUTPUT_TOKENS = 1024, 16


def one_run(model: str) -> int:
    body = {"prompt": [*range(PROMPT_TOKENS)], "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    with serving(*SAMEBIT, model, "--no-speculation", "--weight-cache", "off") as server:
        server.client.post("/v1/completions", json=body).raise_for_status()
        parent = psutil.Process(server.pid)
        family = (parent, *parent.children(recursive=True))
        return sum(memory_bytes(own.pid, "VmHWM") for own in family)


def main(model: str = DEFAULT_MODEL, rounds: str = "5") -> None:
    peaks = [one_run(model) for _ in range(int(rounds))]
    source = find_model(model)
    config = settings_of(source, {}).config
    files = [Path(model)] if Path(model).is_file() else source.folder.glob("*.safetensors")
    weights = sum(file.stat().st_size for file in files)
    slot = open_cpu_backend().kv_slot_bytes(
        KVShape(config.num_key_value_heads, config.head_dim), "float16"
    )
    kv = slot * config.num_hidden_layers * (PROMPT_TOKENS + OUTPUT_TOKENS)
    print(f"{model}, {rounds} starts")
    print(
        f"peak memory {max(peaks) / 1e6:.0f} MB: {weights / 1e6:.0f} MB of weights on disk, "
        f"{kv / 1e6:.0f} MB of KV"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
