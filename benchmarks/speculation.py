"""The speed of decoding one stream with speculation, against --no-speculation.

Two servers take each request in turn, and must give the same tokens and logprobs. They map the
same weights. Decoding is the time after the first token. Each kind of work starts with empty
caches, so the drafter has seen none of its prompts or replies.

Usage: python -m benchmarks.speculation [MODEL] [--work NAME ...] [--rounds N] [FLAGS OF SERVE]
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from benchmarks.chats import WORK, Json
from benchmarks.servers import SAMEBIT, Server, serving, wait_until_idle
from benchmarks.streams import LARGE
from samebit.backends.cpu.machine import cpu_name

TEMPLATE = Path(__file__).parents[1] / "examples" / "tool_chat_template_hermes.jinja"
TOOL_FLAGS = ["--chat-template", str(TEMPLATE)]
USUAL = {"temperature": 0, "max_tokens": 128, "stream": True, "return_token_ids": True}


class Reply(NamedTuple):
    tokens: list[tuple[int, ...]]
    logprobs: list[float]
    seconds: float  # after the first token
    has_called: bool


def reply(client: httpx.Client, body: Json) -> Reply:
    """The prompt is computed first, since a tool call's first tokens are not streamed at once."""
    client.post("/v1/chat/completions", json=body | {"max_tokens": 1}).raise_for_status()
    choices, times = [], []
    with client.stream(
        "POST", "/v1/chat/completions", json=USUAL | body | {"logprobs": True}
    ) as sent:
        for line in sent.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                choices += json.loads(line.removeprefix("data: "))["choices"]
                times += [time.perf_counter()] * bool(choices[-1].get("token_ids"))
    scored = [
        own for choice in choices for own in (choice.get("logprobs") or {}).get("content", ())
    ]
    return Reply(
        [token for choice in choices for token in choice.get("token_ids") or ()],
        [own["logprob"] for own in scored],
        times[-1] - times[0],
        choices[-1]["finish_reason"] == "tool_calls",
    )


def compare(name: str, plain: Server, drafted: Server, rounds: int) -> None:
    ratios = []
    for number in range(rounds):
        pairs = []
        for server in (plain, drafted):
            server.client.post("/reset_prefix_cache").raise_for_status()
        for index, body in enumerate(WORK[name], number):
            order = -1 if index % 2 else 1
            pairs.append([reply(own.client, body) for own in (plain, drafted)[::order]][::order])
        assert all(a[:2] == b[:2] for a, b in pairs), "the answers differ"
        slow, fast = (sum(own.seconds for own in side) for side in zip(*pairs, strict=True))
        ratios.append(slow / fast)
    tokens, calls = sum(len(a.tokens) for a, _ in pairs), sum(a.has_called for a, _ in pairs)
    print(
        f"{name:13}{median(ratios):.2f}x (rounds: {' '.join(f'{own:.2f}' for own in ratios)}). "
        f"The last: {tokens / slow:.1f} to {tokens / fast:.1f} tokens/s, {calls} tool calls, by "
        f"request {' '.join(f'{a.seconds / b.seconds:.2f}' for a, b in pairs)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model", nargs="?", default=LARGE)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    flags, others = parser.parse_known_args()
    print(f"{flags.model} on {cpu_name()}")
    with serving(*SAMEBIT, flags.model) as first:  # so that both of the next two map the weights
        wait_until_idle(first)
    for name in flags.work:
        words = [*SAMEBIT, flags.model, *TOOL_FLAGS * (name == "agent")]
        with serving(*words, "--no-speculation") as plain, serving(*words, *others) as drafted:
            wait_until_idle(drafted)
            compare(name, plain, drafted, flags.rounds)


if __name__ == "__main__":
    main()
