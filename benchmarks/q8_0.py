"""The KL divergence from float32 of `--quantization int8`, and of llama.cpp's Q8_0.

It needs llama-cpp-python, the `reference` extra and the tests' packages.

Usage: python -m benchmarks.q8_0 SmolLM2-135M-Instruct-Q8_0.gguf
"""

import sys

from llama_cpp import Llama

from tests.support.answers import SMOL
from tests.support.divergence import kl, mean_kl, prose
from tests.support.transformers import reference_logprobs


def main(gguf: str) -> None:
    reference = reference_logprobs(SMOL, ids := prose(512))
    peer = Llama(gguf, n_ctx=len(ids), logits_all=True, flash_attn=True, verbose=False)
    peer.eval(ids)
    theirs = kl(reference, peer.scores[: len(reference)]).mean()
    ours = mean_kl(SMOL, ids, reference, quantization="int8")
    print(f"Q8_0: mean KL {theirs:.5f}. int8 has {ours / theirs:.2f} times that.")


if __name__ == "__main__":
    main(*sys.argv[1:])
