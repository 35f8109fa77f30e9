"""MiniLM's speed on 1,000 texts, against sentence-transformers and ONNX Runtime.

Each engine turns texts into normalized vectors, so tokenizing counts. A peer gets its batches
sorted by length, and runs at the batch size that was fastest for it. Needs `onnxruntime`.

Usage: python -m benchmarks.embeddings [ROUNDS]
"""

import random
import sys
import time
from functools import partial
from statistics import median

import numpy as np
import onnxruntime
import psutil
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from samebit import LLM
from tests.support.answers import PROSE
from tests.support.pooling import MINILM

THREADS = len(psutil.Process().cpu_affinity())
BATCH_SIZES = (1, 4, 8, 16, 32, 64)


def mixed_texts(count: int) -> list[str]:
    """From 4 to 180 words, evenly on a log scale. No two are equal, so none is computed once."""
    generator, words, texts = random.Random(0), PROSE.split(), {}
    while len(texts) < count:
        length = round(4 * 45 ** generator.random())
        start = generator.randrange(len(words) - length)
        texts[" ".join(words[start : start + length])] = None
    return list(texts)


class OnnxRuntime:
    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        self._session = onnxruntime.InferenceSession(path, options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, texts: list[str], batch_size: int) -> np.ndarray:
        ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, ids)]), np.empty((len(texts), 384), np.float32)
        for batch in np.split(order, range(batch_size, len(texts), batch_size)):
            padded = np.zeros((len(batch), len(ids[batch[-1]])), np.int64)
            for row, index in zip(padded, batch, strict=True):
                row[: len(ids[index])] = ids[index]
            mask = np.sign(padded)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            (hidden,) = self._session.run(None, inputs)
            vectors[batch] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def timed(embed, texts: list[str]) -> tuple[float, np.ndarray]:
    time.sleep(0.5)  # until the last engine's threads have stopped spinning
    start, vectors = time.perf_counter(), embed(texts)
    return time.perf_counter() - start, np.asarray(vectors)


def at_its_best(name: str, encode, texts: list[str]):
    sized = {size: partial(encode, batch_size=size) for size in BATCH_SIZES}
    best = min(sized, key=lambda size: min(timed(sized[size], texts[:500])[0] for _ in range(2)))
    print(f"{name} is fastest with batches of {best}.")
    return sized[best]


def samebit(**settings):
    llm = LLM(MINILM, threads=THREADS, **settings)
    return lambda texts: [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)]


def main(rounds: str = "7") -> None:
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(THREADS)
    texts = mixed_texts(1000)
    encoders = {"sentence-transformers": SentenceTransformer(MINILM), "ONNX Runtime": OnnxRuntime()}
    peers = {name: at_its_best(name, own.encode, texts) for name, own in encoders.items()}
    ours = {"float32": samebit(), "int8": samebit(quantization="int8")}
    engines = [*peers.items(), *ours.items()]
    seconds, vectors = {name: [] for name, _ in engines}, {}
    for turn in range(int(rounds)):
        for name, embed in engines[:: -1 if turn % 2 else 1]:
            spent, vectors[name] = timed(embed, texts)
            seconds[name].append(spent)
    for name, own in seconds.items():
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(axis=1).min()
        print(f"{name}: {len(texts) / median(own):.0f} texts/s, lowest cosine {cosine:.6f}")
        for peer in peers if name in ours else ():
            ratios = np.divide(seconds[peer], own)
            print(f"  {median(ratios):.2f}x {peer}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
