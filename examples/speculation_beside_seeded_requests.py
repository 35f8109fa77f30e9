"""vLLM issue 9441: with speculation on, seeded neighbours ruined greedy answers.

Here two greedy requests run beside two seeded ones, and then each runs alone without drafts. A
larger batch would keep the CPU busy, and so would not be drafted for.
"""

import asyncio
from uuid import uuid4

from samebit import LLM, AsyncEngineArgs, AsyncLLM, RequestOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The harbour dries out twice a day and the boats lie on the mud."
PROMPT = f"Repeat this sentence again and again.\n{SENTENCE}\n{SENTENCE}\nThe"
ALL_PARAMS = [SamplingParams(temperature=0, stop="mud.")] * 2
ALL_PARAMS += [SamplingParams(seed=seed, stop="mud.") for seed in range(2)]


async def together() -> list[RequestOutput]:
    args = AsyncEngineArgs(MODEL, speculative_model="[ngram]", num_speculative_tokens=4)
    with AsyncLLM.from_engine_args(args) as engine:

        async def last(params: SamplingParams) -> RequestOutput:
            return [output async for output in engine.generate(PROMPT, params, uuid4())][-1]

        return await asyncio.gather(*map(last, ALL_PARAMS))


llm = LLM(MODEL, speculation=False)
for params, output in zip(ALL_PARAMS, asyncio.run(together()), strict=True):
    assert output.outputs == llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    print(f"seed {params.seed}: {output.outputs[0].text!r}")
print("Each equals its solo run.")
