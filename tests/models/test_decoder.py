"""A whole forward pass on the kernels against the same model on the specification."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from samebit import LLM, SamplingParams, spec
from samebit.backends.base import Linear
from samebit.loading.settings import parse_config
from samebit.models.decoder import Decoder
from tests.support.answers import FP8, token_ids
from tests.support.checkpoints import FAMILIES


class ArrayWeights:
    def __init__(self, folder):
        self.tensors = load_file(folder / "model.safetensors")

    def matrix(self, name, *shape):
        return self.tensors[name].astype(np.float32)

    vector = matrix

    def linear(self, name, *shape, bias):
        return Linear(self.matrix(f"{name}.weight"), self.vector(f"{name}.bias") if bias else None)

    def head(self, name, *shape):
        return self.matrix(f"{name}.weight")

    def tie(self, name, original):
        assert name not in self.tensors


class SpecOps:
    add, rms_norm, swiglu = map(staticmethod, (spec.add, spec.rms_norm, spec.swiglu))

    def __init__(self, ids, head_dim, fp8):
        self.ids, self.head_dim, self.fp8 = ids, head_dim, fp8

    def embed(self, table):
        return table[self.ids]

    def linear(self, x, *layers):
        if not self.fp8:
            return [spec.linear(x, *layer) for layer in layers]
        return [spec.linear_quantized(x, w) + (0 if b is None else b) for w, b in layers]

    def rotations(self, rotary):
        return rotary

    def rope(self, x, rotary):
        return spec.rope(self.heads(x), 0, *rotary).reshape(x.shape)

    def attention(self, queries, keys, values, cache, window, key_bias):
        bias = key_bias and (key_bias.values.reshape(-1, self.head_dim), *key_bias.rotary)
        qkv, kv_format = map(self.heads, (queries, keys, values)), "fp8" if self.fp8 else "float16"
        return spec.attention(*qkv, window, kv_format, bias).reshape(queries.shape)

    def heads(self, x):
        return x.reshape(len(x), -1, self.head_dim)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_gives_the_tokens_and_logprobs_of_the_specification(tiny_models, family, fp8):
    folder, prompt = tiny_models[family], token_ids(family, 120)
    params = SamplingParams(seed=9, top_p=0.9, max_tokens=20, logprobs=0, ignore_eos=True)
    with LLM(folder, **FP8 if fp8 else {}) as llm:
        (choice,) = llm.generate(prompt, params)[0].outputs

    config = parse_config(json.loads((folder / "config.json").read_text()))
    model = Decoder(config, ArrayWeights(folder))
    hidden = model(
        SpecOps(prompt + choice.token_ids[:-1], config.head_dim, fp8), [None] * len(model.layers)
    )
    for position, logits in enumerate(spec.linear(hidden[len(prompt) - 1 :], model.lm_head)):
        token = spec.draw(logits, seed=9, position=position, top_p=0.9)
        assert choice.token_ids[position] == token
        assert choice.logprobs[position][token].logprob == float(spec.logprobs(logits)[token])
