"""What a tool call under `tool_choice: "auto"` costs beyond plain text.

Each streamed reply under `auto` is paired with one under `none`, which has the same prompt and as
many tokens, and neither masks nor a search for calls. The target is under 5% more time.

Usage: python -m benchmarks.tools [PAIRS]
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.streams import SMALL
from samebit import EngineArgs
from samebit.commands.client.streams import whole_reply
from samebit.entrypoints.server.budgets import MemoryBudget
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.entrypoints.server.options import ApiOptions

TEMPLATE = Path(__file__).parents[1] / "examples" / "tool_chat_template_hermes.jinja"
PARAMETERS = {"properties": {"order": {"type": "integer"}, "reason": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": PARAMETERS}}]


def example(order: int, reason: str) -> list[dict[str, Any]]:
    call = {"name": "refund", "arguments": json.dumps({"order": order, "reason": reason})}
    return [
        {"role": "user", "content": f"Refund order {order}: {reason}."},
        {"role": "assistant", "tool_calls": [{"id": str(order), "function": call}]},
    ]


MESSAGES = [
    *example(12, "the parcel never arrived"),
    *example(345, "it is the wrong size"),
    {"role": "user", "content": "Refund order 007: the lid was cracked."},
]


class Timed(NamedTuple):
    seconds: float
    tokens: int
    has_called: bool


async def timed(api: Api, **fields: Any) -> Timed:
    usual = {"messages": MESSAGES, "tools": TOOLS, "stream": True, "return_token_ids": True}
    start = time.perf_counter()
    reply = await api.reply_to(ChatBody.model_validate(usual | fields))
    with MemoryBudget("replies", sys.maxsize).lease() as lease:
        chunks = [chunk async for group, _ in reply.chunks(lease) for chunk in group]
    seconds, (choice,) = time.perf_counter() - start, whole_reply(chunks)["choices"]
    return Timed(seconds, len(choice["token_ids"]), choice["finish_reason"] == "tool_calls")


async def compare(api: Api, pairs: int) -> None:
    ratios, tokens = [], 0
    for seed in range(pairs):
        auto = {"seed": seed, "max_tokens": 64, "temperature": 0.7}
        if not (first := await timed(api, **auto)).has_called:  # it also fills the caches
            continue
        plain = auto | {"tool_choice": "none", "max_tokens": first.tokens, "ignore_eos": True}
        a, b, c, d = [(await timed(api, **one)).seconds for one in (auto, plain, plain, auto)]
        ratios.append((a + d) / (b + c))
        tokens += first.tokens
    print(f"{len(ratios)} of {pairs} replies call the tool, with {tokens} tokens in all")
    print(
        f"Time beyond plain text: {median(ratios) - 1:+.1%} in the median, "
        f"from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    )


if __name__ == "__main__":
    options = ApiOptions(enable_auto_tool_choice=True, tool_call_parser="hermes")
    with Api(EngineArgs(SMALL, chat_template=str(TEMPLATE), speculation=False), options) as opened:
        asyncio.run(compare(opened, int(sys.argv[1]) if sys.argv[1:] else 20))
