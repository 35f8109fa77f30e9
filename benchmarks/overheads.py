"""What a step spends outside the kernels, and how the engine behaves under load.

Usage: python -m benchmarks.overheads
"""

import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

from benchmarks.streams import SMALL, Stepped, greedy, random_ids
from samebit import SamplingParams


class Stopwatch:
    """Stands in for an object, and adds up the time spent in its methods."""

    def __init__(self, target: object) -> None:
        self.target, self.seconds = target, 0.0

    def __getattr__(self, name: str) -> Callable[..., object]:
        def timed(*arguments: object) -> object:
            start = time.perf_counter()
            result = getattr(self.target, name)(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def step_times(stepped: Stepped, steps: int) -> tuple[float, float]:
    """The medians of a step's seconds, and of those outside the two native calls."""
    forward, samples = stepped.engine.runner._forward, []
    native = forward._program, forward._device
    for _ in range(steps):
        forward._program, forward._device = watches = [*map(Stopwatch, native)]
        seconds = stepped.step()
        samples.append((seconds, seconds - sum(watch.seconds for watch in watches)))
    forward._program, forward._device = native
    whole, outside = map(median, zip(*samples, strict=True))
    return whole, outside


def outside_the_kernels() -> None:
    stepped = Stepped(SMALL)
    stepped.add(random_ids(16), greedy(200))
    whole, outside = step_times(stepped, 200)
    print(f"Outside the kernels: {1e6 * outside:.0f} us, {outside / whole:.1%} of a decode step")


def sampling() -> None:
    sampled = SamplingParams(
        temperature=0.8, top_p=0.95, logprobs=5, max_tokens=96, ignore_eos=True
    )
    plain, other, ratios = Stepped(SMALL), Stepped(SMALL), []
    for _ in range(6):
        plain, other, prompt = other, plain, random_ids(16)
        plain.add(prompt, greedy(96))
        other.add(prompt, sampled)
        ratios += (other.step() / plain.step() for _ in range(96))
    print(f"Sampling with top_p and 5 logprobs: {median(ratios) - 1:+.1%} a step")


def long_queues() -> None:
    engines = {queued: Stepped(SMALL, max_num_seqs=8) for queued in (50, 500)}
    for queued, stepped in engines.items():
        for _ in range(8 + queued):
            stepped.add(random_ids(32), greedy(200))
    turns = [{n: step_times(stepped, 1)[1] for n, stepped in engines.items()} for _ in range(150)]
    for queued in engines:
        outside = median(turn[queued] for turn in turns)
        print(f"Outside the kernels, 8 running and {queued} queued: {1e6 * outside:.0f} us a step")


def long_prompt() -> None:
    stepped, steps = Stepped(SMALL), []
    for _ in range(4):
        stepped.add(random_ids(16), greedy(1000))
    stepped.step()
    stepped.add(random_ids(8000), greedy(1))
    while not steps or len(stepped.engine.scheduler.running) > 4:
        steps.append(stepped.step())
    print(f"A prompt of 8,000 tokens beside 4 streams: their longest wait is {max(steps):.2f} s")


def busy_neighbour() -> None:
    stepped = Stepped(SMALL)

    def seconds(streams: int) -> float:
        for _ in range(streams):
            stepped.add(random_ids(16), greedy(48))
        return sum(stepped.step() for _ in range(48))

    for streams in (1, 16):
        shares = []
        for _ in range(5):
            alone = seconds(streams)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    shares.append(alone / seconds(streams))
                finally:
                    neighbour.kill()
        print(f"Beside a busy process, {streams} at once: {median(shares):.0%} of the speed alone")


if __name__ == "__main__":
    for measure in (outside_the_kernels, sampling, long_queues, long_prompt, busy_neighbour):
        measure()
