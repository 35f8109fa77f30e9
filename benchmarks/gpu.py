"""Speed on a GPU, with random weights in the shape of an 8B Llama, against its memory's bandwidth.

The weights take 16 GB under TMPDIR while it runs. With `tiny`, Triton's interpreter can run it.

Usage: python -m benchmarks.gpu [tiny]
"""

import gc
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
import torch

from benchmarks.streams import Stepped, greedy
from tests.support.checkpoints import tiny_config, tiny_shapes, write_checkpoint

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "rope_scaling": None,
}


def write_model(folder: Path, config: dict) -> int:
    """Returns the bytes that a step reads, which leave out the table of embeddings."""
    shapes = tiny_shapes(config)
    noise = np.random.default_rng(0).standard_normal(max(map(math.prod, shapes.values())), "f")
    noise = (noise / 50).astype(ml_dtypes.bfloat16)
    tensors = {name: noise[: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    write_checkpoint(folder, config, tensors)
    return sum(tensor.nbytes for name, tensor in tensors.items() if "embed_tokens" not in name)


def bandwidth(device: str, size: int) -> float:
    """Bytes a second that PyTorch's sum reads."""
    data, times = torch.ones(size // 4, device=device), []
    for _ in range(9):
        start = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - start)
    return size / min(times)


def step_seconds(engine: Stepped, streams: int, context: int, steps: int) -> tuple[float, float]:
    """Of the whole prefill, and of a step of decode. A first round compiles and captures."""
    for _ in range(2):
        engine.tokens.clear()
        for _ in range(streams):
            engine.add(random.choices(range(3, 300), k=context), greedy(steps))
        prefill = 0.0
        while len(engine.tokens) < streams:
            prefill += engine.step()
        decode = [engine.step() for _ in range(steps - 1)]
    return prefill, median(decode)


def main(size: str = "8B") -> None:
    is_tiny = size == "tiny"
    config = tiny_config(**{"tie_word_embeddings": False} if is_tiny else LLAMA_8B)
    works = [(1, 8, 2)] if is_tiny else [(1, 32, 64), (16, 32, 64), (64, 32, 64), (1, 4096, 64)]
    peak = bandwidth("cpu", 2**20) if is_tiny else bandwidth("cuda", 2**32)
    with tempfile.TemporaryDirectory() as folder:
        read = write_model(Path(folder), config)
        print(f"A step reads {read / 1e9:.3g} GB of weights, and a sum {peak / 1e9:.0f} GB/s.")
        for eager in (False, True):
            settings = {"enforce_eager": eager, "max_num_batched_tokens": 2048}
            engine = Stepped(folder, device="cuda", **settings)
            for streams, context, steps in works:
                prefill, decode = step_seconds(engine, streams, context, steps)
                print(
                    f"{'Eager' if eager else 'Graphs'}, {streams} x {context} tokens in: "
                    f"prefill {streams * context / prefill:.0f} tokens/s, "
                    f"decode {streams / decode:.1f}, at {read / decode / peak:.0%} of bandwidth",
                    flush=True,
                )
            del engine
            gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
