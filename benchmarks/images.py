"""The time to the first token for a new picture, and for a second question about it.

    python -m benchmarks.images ROUNDS "samebit serve MODEL" "llama-server -m ... --mmproj ..."

Each round gives a new photo-sized JPEG to each server in turn. Ratios are to the last server.
"""

import base64
import io
import shlex
import sys
import time
from contextlib import ExitStack
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.servers import Server, serving, wait_until_idle

QUESTIONS = ("Describe this picture.", "Which colour is the commonest?")


def photo(seed: int) -> str:
    blocks = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(blocks).resize((2048, 1536)).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(server: Server, url: str, question: str) -> tuple[float, int]:
    """Returns the seconds until a reply of one token, and the length of its prompt."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    reply = server.client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return time.perf_counter() - start, reply["usage"]["prompt_tokens"]


def main(rounds: int, commands: list[str]) -> None:
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*shlex.split(own))) for own in commands]
        for server in servers:
            wait_until_idle(server)
        results = np.array(  # [round, server, question, seconds and tokens]
            [
                [[ask(server, url, question) for question in QUESTIONS] for server in servers]
                for url in map(photo, range(rounds))
            ]
        )
    for command, own in zip(commands, results.swapaxes(0, 1), strict=True):
        (new, again), ratios = np.median(own[..., 0], axis=0), own[:, 0, 0] / results[:, -1, 0, 0]
        print(
            f"{command}\n  {own[0, 0, 1]:.0f} tokens. A new picture: {new:.2f} s, "
            f"{median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f}). "
            f"Again: {again:.2f} s, 1/{new / again:.0f} of that."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
