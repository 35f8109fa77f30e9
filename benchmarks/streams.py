"""An engine that is stepped by hand, so that two of them can take turns and share the noise."""

import random
import time

from samebit import EngineArgs, SamplingParams
from samebit.cluster.rank_group import build_on_ranks
from samebit.commands.bench.rounds import DEFAULT_TOKEN_IDS
from samebit.engine.args import checked
from samebit.engine.startup.build import build_engine

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def random_ids(count: int) -> list[int]:
    return random.choices(DEFAULT_TOKEN_IDS, k=count)


class Stepped:
    def __init__(self, model: str, **settings: object) -> None:
        args = checked(EngineArgs(model, **{"speculation": False} | settings))
        build = build_on_ranks if args.tensor_parallel_size > 1 else build_engine
        self.input_processor, self.engine, *_ = build(args)
        self.tokens: list[int] = []
        self.add([*range(3, 35)], greedy(2))  # touches the weights and the buffers
        while self.busy:
            self.step()

    @property
    def busy(self) -> bool:
        return self.engine.scheduler.has_work

    def add(self, prompt: str | list[int], params: SamplingParams) -> None:
        self.engine.add(self.input_processor.process(0, prompt, params))

    def step(self) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        self.tokens += (sample.token_id for delta in self.engine.step() for sample in delta.samples)
        return time.perf_counter() - start
