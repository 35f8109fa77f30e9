"""Answers in a form whose equality is equality of bits, and traffic to compare them over."""

import hashlib
import random
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from samebit import LLM, SamplingParams
from tests.support.checkpoints import VOCAB

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
PROSE = (Path(__file__).parent / "prose.txt").read_text()


def same_bits(a, b):
    assert a.dtype == b.dtype == np.float32
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def entry_bits(entries):
    return entries and [
        entry
        and [(i, struct.pack("<d", x.logprob), x.rank, x.decoded_token) for i, x in entry.items()]
        for entry in entries
    ]


def answer(output):
    """All that the promise covers."""
    choices = [
        (c.index, c.token_ids, c.text, c.finish_reason, c.stop_reason, entry_bits(c.logprobs))
        for c in output.outputs
    ]
    return choices, entry_bits(output.prompt_logprobs)


def digest(answers):
    return hashlib.sha256(ascii(answers).encode()).hexdigest()[:16]


def run(llm, requests, **options):
    prompts, params = zip(*requests, strict=True)
    return llm.generate(list(prompts), list(params), **options)


def alone(folder, requests, **settings):
    """Each request by itself, cold, in one chunk, on one thread: what all else must equal."""
    settings = {"speculation": False, "weight_cache": "off"} | settings
    with LLM(folder, enable_prefix_caching=False, threads=1, **settings) as llm:
        return [answer(llm.generate(prompt, params)[0]) for prompt, params in requests]


def token_ids(seed, count):
    generator = random.Random(seed)
    return [3 + int(generator.random() * (VOCAB - 3)) for _ in range(count)]


def mixed_requests():
    """Every sampling feature, on prompts that share prefixes and cross segment and block edges."""
    shared = token_ids("shared", 150)
    settings = [
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "temperature": 0.7, "top_k": 20, "n": 3},
        {"seed": -3, "top_p": 0.8, "min_p": 0.02, "prompt_logprobs": 2},
        {"temperature": 0, "repetition_penalty": 1.4, "frequency_penalty": 0.5},
        {"seed": 5, "presence_penalty": 1.0, "logit_bias": {2: 9.0, 50: 2.5}, "min_tokens": 7},
        {"seed": 6, "stop": ["e", "th"], "stop_token_ids": [77]},
        {"seed": 2**63 - 1, "allowed_token_ids": [2, 40, 41, 42], "ignore_eos": True},
    ]
    lengths = [(0, 1), (150, 3), (48, 0), (130, 17), (0, 33), (150, 0), (16, 111), (128, 1)]
    return [
        (shared[:common] + token_ids(i, own), SamplingParams(max_tokens=24, logprobs=3, **setting))
        for i, (setting, (common, own)) in enumerate(zip(settings, lengths, strict=True))
    ]


def few_requests():
    """Of those, as many as Triton's interpreter can manage."""
    return [(ids[:70], replace(own, max_tokens=4, n=1)) for ids, own in mixed_requests()[1:5]]


def internals(handle):
    """The `Engine` behind an `LLM` or `AsyncLLM`."""
    return handle._background.engine
