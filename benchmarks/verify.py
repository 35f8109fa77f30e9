"""`samebit verify` against generating the same records one by one, on one engine.

Each round makes fresh records, and both sides start from a cold cache.

Usage: python -m benchmarks.verify [MODEL]
"""

import asyncio
import sys
import time
from statistics import median

from benchmarks.streams import SMALL, random_ids
from samebit import EngineArgs
from samebit.commands.verify.records import read_record
from samebit.commands.verify.verifier import Verifier
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.schemas import CompletionBody
from samebit.entrypoints.server.options import ApiOptions

ROUNDS, RECORDS = 5, 4
REQUEST = {"max_tokens": 256, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}


async def generate(api: Api) -> list[dict]:
    records = []
    for _ in range(RECORDS):
        request = REQUEST | {"prompt": random_ids(16)}
        reply = await api.reply_to(CompletionBody.model_validate(request))
        records.append({"request": request, "response": await reply.whole()})
    return records


async def main(model: str = SMALL) -> None:
    with Api(
        EngineArgs(model, enable_prefix_caching=False, speculation=False), ApiOptions()
    ) as api:
        verifier, ratios = Verifier(api), []
        for _ in range(ROUNDS):
            start, records = time.perf_counter(), await generate(api)
            middle = time.perf_counter()
            results = await asyncio.gather(*(verifier.judge(read_record(own)) for own in records))
            ratios.append((middle - start) / (time.perf_counter() - middle))
            assert [outcome.verdict for outcome, _ in results] == ["authentic"] * RECORDS
        print(f"{median(ratios):.2f}x ({' '.join(f'{ratio:.2f}' for ratio in ratios)})")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
