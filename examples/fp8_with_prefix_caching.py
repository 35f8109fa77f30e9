"""vLLM issue 7845: with FP8 and prefix caching, a chat's later turns changed on a second run.

Here the same chat runs twice, and once more with caching off. Needs `pip install openai`.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from time import sleep

from openai import OpenAI

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = "--kv-cache-dtype fp8 --quantization fp8 --dtype bfloat16 --seed 3407 --port 0"


@contextmanager
def server(caching: str) -> Iterator[OpenAI]:
    command = [sys.executable, "-m", "samebit", "serve", MODEL, *FLAGS.split(), caching]
    with NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (
                ready := re.search(r"Serving on (\S+)\n", text := Path(log.name).read_text())
            ):
                assert process.poll() is None, text
                sleep(0.1)
            yield OpenAI(base_url=f"{ready[1]}/v1", api_key="none")
        finally:
            process.terminate()


def chat(client: OpenAI) -> list[dict[str, str]]:
    messages = []
    for question in ("What is a tide?", "Say that again, briefly.", "Now as a poem."):
        messages.append({"role": "user", "content": question})
        greedy = {"temperature": 0} if len(messages) == 1 else {}
        reply = client.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=24, **greedy
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        cached = reply.usage.prompt_tokens_details.cached_tokens
        print(f"{cached:4} cached: {reply.choices[0].message.content!r}")
    return messages


with server("--enable-prefix-caching") as client:
    cold, warm = chat(client), chat(client)
with server("--no-enable-prefix-caching") as client:
    assert cold == warm == chat(client)
print("All three chats are the same.")
