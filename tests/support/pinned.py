"""Whole answers that every machine must reproduce. Run as a program, it reports on this one."""

import json
import platform
import sys
import tempfile
from pathlib import Path

from samebit import LLM
from samebit.backends.cpu.selection import open_cpu_backend
from tests.support.answers import answer, digest, mixed_requests, run
from tests.support.checkpoints import tiny_config, write_checkpoint

# A change here is a new arithmetic, and needs a new name beside the old.
PINNED = {
    "llama": "25b8b680bf117849",
    "mistral": "dcd726fd371c95e9",
    "qwen2": "707e853e984dcb40",
    "qwen3": "3a0a51e6d2e8dfa8",
}


def answer_digest(folder):
    with LLM(folder, max_num_batched_tokens=70, threads=2) as llm:
        return digest([answer(output) for output in run(llm, mixed_requests())])


def main(families):
    with tempfile.TemporaryDirectory() as scratch:
        folders = {f: write_checkpoint(Path(scratch, f), tiny_config(f)) for f in families}
        digests = {family: answer_digest(folder) for family, folder in folders.items()}
    kernels = open_cpu_backend().kernel_set  # one that failed its self-check would not be chosen
    print(json.dumps({"machine": platform.machine(), "kernels": kernels, "digests": digests}))


if __name__ == "__main__":
    main(sys.argv[1:])
