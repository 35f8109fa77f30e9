"""Times prefill against the card's peak, and decode against its bandwidth."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.gpu.kernels import Ceilings
from benchmarks.streams import Stepped, greedy
from samebit import SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.wide import wide_tensors


def seconds(
    engine: Stepped, streams: int, context: int, params: SamplingParams
) -> tuple[float, float]:
    """Of the whole prefill, and of a step of decode, which finds its prompts in the cache."""
    prompts, times = [random.choices(range(3, 300), k=context) for _ in range(streams)], []
    for own in (greedy(1), params):
        for prompt in prompts:
            engine.add(prompt, own)
        times.append([])
        while engine.busy:
            times[-1].append(engine.step())
    return sum(times[0]), median(times[1][1:])


def report(config: dict, ceilings: Ceilings, *, is_tiny: bool) -> None:
    tensors, plain = wide_tensors(config), greedy(2 if is_tiny else 40)
    layers = sum(own.size for name, own in tensors.items() if ".layers." in name)
    weight_bytes = 2 * (layers + tensors["lm_head.weight"].size)
    depth = config["num_hidden_layers"] * config["head_dim"]
    token_bytes = 4 * depth * config["num_key_value_heads"]
    works = [(1, 32), (16, 32), (64, 32), (1, 4096), (64, 1024)] if not is_tiny else [(2, 8)]
    sampled = replace(plain, temperature=1.0, top_p=0.9)
    cases = {
        "graphs": [*((*work, plain) for work in works), (*works[0], sampled)],
        "eager": [(*works[0], plain)],
    }
    print("\n| Mode | Prompts | Prefill, tokens/s | Of peak | Decode, tokens/s | Of bandwidth |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, tensors)
        for mode, own in cases.items():
            sizes = {"max_num_batched_tokens": 2048, "max_num_seqs": 64}
            engine = Stepped(folder, device="cuda", enforce_eager=mode == "eager", **sizes)
            seconds(engine, *own[0])  # which compiles what the start-up check has not
            for streams, context, params in own:
                prefill, decode = seconds(engine, streams, context, params)
                tokens = streams * context
                operations = 2 * tokens * (layers + context * depth * config["num_attention_heads"])
                read = weight_bytes + tokens * token_bytes
                print(
                    f"| {mode}{', top_p' * (params is sampled)} | {streams} x {context} "
                    f"| {tokens / prefill:.0f} | {operations / prefill / ceilings.operations:.1%} "
                    f"| {streams / decode:.1f} | {read / decode / ceilings.bytes:.1%} |",
                    flush=True,
                )
            engine.engine.close()
