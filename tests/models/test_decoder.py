"""A whole forward pass on the kernels matches the same model on the specification."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from samebit import LLM, SamplingParams, arithmetic
from samebit.arithmetic import experts
from samebit.arithmetic.rowwise import soft_cap
from samebit.loading.model_config import parse_config
from samebit.models import families
from tests.support.answers import FP8, token_ids
from tests.support.checkpoints import ALL_FAMILIES, FAMILIES
from tests.support.unloaded import ShapeList


class ArrayWeights(ShapeList):
    def __init__(self, folder):
        self.tensors = load_file(folder / "model.safetensors")
        self.unrounded = []

    def vector(self, name, *shape):
        return self.tensors[name].astype(np.float32)

    def router(self, name, *shape):
        self.unrounded.append(matrix := self.matrix(f"{name}.weight"))
        return matrix

    def linear(self, name, *shape, is_gate=False, **options):
        layer = super().linear(name, *shape, **options)
        self.unrounded += [layer.weight] * is_gate
        return layer


class ArithmeticOps:
    elementwise, norm, scale = map(
        staticmethod, (arithmetic.elementwise, arithmetic.norm, arithmetic.scale)
    )

    def __init__(self, ids, model, weights, quantization):
        self.ids, self.fp8, self.unrounded = ids, quantization == "fp8", weights.unrounded
        self.rounded_table = model.lm_head if quantization == "int8" else None
        self.product = {"fp8": arithmetic.linear_quantized, "int8": arithmetic.linear_int8}.get(
            quantization
        )

    def embed(self, table, scale=1):
        rows = arithmetic.embed_int8(table) if table is self.rounded_table else table
        return arithmetic.scale(rows[self.ids], scale)

    def linear(self, x, *layers):
        return [self._linear(x, *layer) for layer in layers]

    def _linear(self, x, weight, bias):
        if not self.product or any(weight is own for own in self.unrounded):
            return arithmetic.linear(x, weight, bias)
        return self.product(x, weight) + (0 if bias is None else bias)

    def columns(self, x, taken, period):
        return runs(x, period)[..., taken].reshape(len(x), -1)

    def rope(self, x, rotary, head_dim):
        return arithmetic.rope(runs(x, head_dim), 0, *rotary[:2]).reshape(x.shape)

    def attention(self, queries, keys, values, cache, spec, key_bias=None, sinks=None):
        cache += [] if keys is None else [keys, values]
        bias = key_bias and (key_bias.values.reshape(-1, spec.head_dim), *key_bias.rotary[:2])
        qkv = (runs(x, spec.head_dim) for x in (queries, *cache))
        options = (spec.window, "fp8" if self.fp8 else "float16", bias, spec.scale, sinks)
        return arithmetic.attention(*qkv, *options).reshape(queries.shape)

    def gated_delta(self, mixed, steps, strengths, state, rule):
        sizes = (rule.spec.key_heads, rule.spec.key_dim)
        return arithmetic.gated_delta(mixed, steps, strengths, *rule[1:4], *sizes)

    def route(self, logits, routing):
        return experts.route(logits, *routing)

    def expert_linear(self, x, routes, *layers):
        chosen, outputs = routes[0], []
        for layer in layers:
            rows = runs(x, layer[0].weight.shape[1])
            rows = np.broadcast_to(rows, (*chosen.shape, rows.shape[2]))
            out = np.empty((*chosen.shape, len(layer[0].weight)), np.float32)
            for number in np.unique(chosen):
                out[chosen == number] = self._linear(rows[chosen == number], *layer[number])
            outputs.append(out.reshape(len(x), -1))
        return outputs

    def combine(self, x, routes):
        return experts.combine(x.reshape(*routes[0].shape, -1), routes[1])


def runs(x, width):
    return x.reshape(len(x), -1, width)


@pytest.mark.parametrize("settings", [{}, FP8, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_engine_gives_the_tokens_and_logprobs_of_the_specification(
    tiny_models, family, settings
):
    folder, prompt = tiny_models[family], token_ids(family, 120 if family in FAMILIES else 30)
    params = SamplingParams(seed=9, top_p=0.9, max_tokens=20, logprobs=0, ignore_eos=True)
    with LLM(folder, **settings) as llm:
        (choice,) = llm.generate(prompt, params)[0].outputs

    config = parse_config(json.loads((folder / "config.json").read_text()))
    model = families.FAMILIES[family](config, weights := ArrayWeights(folder))
    ops = ArithmeticOps(
        prompt + choice.token_ids[:-1], model, weights, settings.get("quantization")
    )
    hidden = model(ops, [[] for _ in model.cache_specs])
    head = arithmetic.linear_int8 if ops.product is arithmetic.linear_int8 else arithmetic.linear
    for position, row in enumerate(head(hidden[len(prompt) - 1 :], model.lm_head)):
        logits = soft_cap(row, model.logit_cap) if model.logit_cap else row
        token = arithmetic.draw(logits, seed=9, position=position, top_p=0.9)
        assert choice.token_ids[position] == token
        assert choice.logprobs[position][token].logprob == float(arithmetic.logprobs(logits)[token])
