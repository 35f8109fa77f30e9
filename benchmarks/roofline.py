"""Decode against memory bandwidth, and prefill against the FMA peak.

Each round measures the machine and then the engine, so that a noisy neighbour slows both. Only the
work that the model needs is counted: its weights once a decoded token, and two operations for each
weight and each visible key and value of a prompt.

Usage: python benchmarks/roofline.py [MODEL] [ROUNDS]
"""

import math
import random
import sys
import time
from statistics import median

from samebit import LLM, SamplingParams
from samebit.backends.cpu.peaks import Peaks
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.args import DEFAULT_MODEL
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.hub import ModelSource
from samebit.loading.settings import read_settings

DECODED, PREFILLED = 64, 512


def model_costs(model: str) -> tuple[int, int, int]:
    """The bytes that a decode step reads, the operations of a prefill, and the vocabulary."""
    folder = ModelSource(model).folder
    config, tensors = read_settings(folder, {}).config, read_checkpoint(folder)
    layers = [tensor for name, tensor in tensors.items() if name.startswith("model.layers.")]
    head = tensors.get("lm_head.weight") or tensors["model.embed_tokens.weight"]
    products = PREFILLED * sum(math.prod(t.shape) for t in layers) + math.prod(head.shape)
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    products += width * PREFILLED * (PREFILLED + 1)
    return sum(t.size_bytes for t in [*layers, head]), 2 * products, config.vocab_size


def main(model: str = DEFAULT_MODEL, rounds: str = "9") -> None:
    llm, backend = LLM(model), open_cpu_backend()
    peaks, (step_bytes, prefill_flops, vocabulary) = Peaks(backend), model_costs(model)

    def seconds(prompt_tokens: int, output_tokens: int) -> float:
        prompt = random.choices(range(vocabulary), k=prompt_tokens)
        params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompt, params, use_tqdm=False)
        return time.perf_counter() - start

    seconds(PREFILLED, 1)  # touches the buffers
    decode, prefill = [], []
    for _ in range(int(rounds)):
        decode.append((peaks.bytes_per_second(), DECODED / seconds(1, DECODED)))
        prefill.append((peaks.flops_per_second(), PREFILLED / seconds(PREFILLED, 1)))

    print(f"{model}, {backend.description}, median of {rounds} rounds")
    for name, samples, cost, unit in (
        ("decode", decode, step_bytes, "GB/s"),
        ("prefill", prefill, prefill_flops / PREFILLED, "GFLOP/s"),
    ):
        peak, speed = (median(column) for column in zip(*samples, strict=True))
        share = median(tokens * cost / limit for limit, tokens in samples)
        print(
            f"{name:8}{speed:7.1f} tokens/s {speed * cost / 1e9:6.1f} of {peak / 1e9:5.1f} {unit:8}"
            f"{share:5.0%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
