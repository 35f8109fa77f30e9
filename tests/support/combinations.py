"""Whole configurations and mixed traffic with aborts, all drawn from one seed.

Every answer must equal that of its request run alone, cold and without speculation.
"""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack, aclosing, nullcontext
from functools import cache

from samebit import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    InputEmbeddings,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import answer, internals, token_ids
from tests.support.checkpoints import (
    FAMILIES,
    VOCAB,
    numbers,
    tiny_config,
    tiny_tensors,
    write_checkpoint,
)
from tests.support.drafters import eager_drafting, mlp_config, ready, tiny_models_count, write_mlp
from tests.support.families import LATER_FAMILIES
from tests.support.ggufs import WIDE, write_mixed_gguf
from tests.support.packed import write_packed
from tests.support.quantized import quantize

LONGEST = 200
TARGETS = {
    "a": ["q_proj", "v_proj", "down_proj", "qkv_proj", "in_proj_qkv", "in_proj_a"],
    "b": ["k_proj", "o_proj", "up_proj", "gate_up_proj", "out_proj", "per_layer_projection"],
}
WIDE_HYBRID = {"linear_value_head_dim": 32, "num_experts": 4}
WIDE_HYBRID |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128)
STEMS = [token_ids(stem, 150) for stem in range(2)]
FIRED = ("aborts", "preemptions", "cache_hit_tokens", "accepted_tokens", "swapped_in_blocks")
FIRED += ("disk_read_blocks",)
INTEGERS = ("int4", "int8", "int16")
SAMPLING = [
    *({"temperature": 0}, {"temperature": 0}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.7}),
    *({"min_p": 0.1}, {"n": 2}, {"prompt_logprobs": 1}, {"min_tokens": 1}, {"stop": ["e", "xy"]}),
    *({"repetition_penalty": 1.3}, {"frequency_penalty": -0.5}, {"presence_penalty": 1}),
    *({"logit_bias": {2: 5, 90: 6}}, {"allowed_token_ids": [2, 90, 91, 92]}, {"ignore_eos": True}),
]
FORMS = [StructuredOutputsParams(json_object=True), StructuredOutputsParams(regex="(the [a-c]+ )+")]


class Fittings:
    """What fits the models of one width."""

    def __init__(self, root, config):
        base, hidden = tiny_tensors(config), config["hidden_size"]
        self.adapters = [None, None]
        base = {name: values for name, values in base.items() if ".experts." not in name}
        for name, wanted in TARGETS.items():
            targets = [own for own in wanted if any(f".{own}." in name for name in base)]
            tensors = adapter_tensors(name, targets, base=base)
            folder = write_adapter(root / name, name, tensors, targets)
            self.adapters.append(LoRARequest(name, 1, folder))
        self.mlp = write_mlp(root / "mlp", mlp_config(hidden, VOCAB))
        self.embeddings = numbers("E", 150, hidden)
        self.takes_embeddings = not config.get("hidden_size_per_layer_input")


class World:
    def __init__(self, root, models, stack, has_int8):
        self.has_int8 = has_int8  # a CPU, which alone runs the later families too
        self._configs = {models[family]: tiny_config(family) for family in LATER_FAMILIES}
        models = {family: own for family, own in models.items() if has_int8 or family in FAMILIES}
        self._later = cache(
            lambda model: Fittings(root / f"for {model.name}", self._configs[model])
        )
        config, stored, _ = quantize(
            tiny_config("qwen2"), tiny_tensors(tiny_config("qwen2")), "compressed, block"
        )
        self.fp8 = write_checkpoint(root / "fp8", config, stored)
        wide = tiny_config(**WIDE)
        self.prequantized = {}
        if has_int8:
            self.prequantized = {
                write_mixed_gguf(root / "llama.gguf", "llama", 0): "gguf",
                write_mixed_gguf(root / "qwen3.gguf", "qwen3", 5): "gguf",
                write_packed(root / "gptq", "gptq, desc_act", wide): "gptq",
                write_packed(root / "awq", "awq", wide): "awq",
            }
            hybrid = tiny_config("qwen3_5_moe_text", **WIDE, **WIDE_HYBRID)
            for model, kind, own in (
                (
                    write_mixed_gguf(root / "moe.gguf", "mixtral"),
                    "gguf",
                    tiny_config("mixtral", **WIDE),
                ),
                (write_packed(root / "hybrid", "gptq, desc_act", hybrid), "gptq", hybrid),
            ):
                self.prequantized[model], self._configs[model] = kind, own
        self.models = [*models.values(), self.fp8, *self.prequantized]
        self._narrow = Fittings(root / "narrow", tiny_config())
        self._wide = Fittings(root / "wide", wide)
        solo = {"enable_prefix_caching": False, "threads": 1, "enable_lora": True}
        solo |= {"speculation": False, "weight_cache": "off"}
        self.kv_folder = root / "kv"  # all models share it
        self.solo = cache(lambda **numeric: stack.enter_context(LLM(**numeric, **solo)))

    def fittings(self, model):
        if model in self._configs:
            return self._later(model)
        return self._wide if model in self.prequantized else self._narrow

    def quantizations(self, model):
        if model in self.prequantized:
            return [None, self.prequantized[model]]
        return [None, "fp8", *(INTEGERS if self.has_int8 and model != self.fp8 else [None])]

    def settings(self, draw, seed):
        numeric = {
            "model": (model := self.models[seed % len(self.models)]),
            "quantization": draw.choice(self.quantizations(model)),
            "kv_cache_dtype": draw.choice(["auto", "fp8"]),
        }
        named = ["[ngram]", model, draw.choice(self.models), self.fittings(model).mlp]
        drafter = draw.choice([None, None, None, *named])
        block_size = draw.choice([1, 7, 16, 16, 32])
        return numeric, {
            "speculative_model": drafter,
            "num_speculative_tokens": drafter and draw.randint(1, 4),
            "block_size": block_size,
            "num_gpu_blocks_override": -(-draw.choice([LONGEST, LONGEST, 300, 2000]) // block_size),
            "max_model_len": LONGEST,
            "swap_space": draw.choice([0, 0.0001, 1]),
            "kv_cache_dir": draw.choice([None, self.kv_folder]),
            "enable_prefix_caching": draw.random() < 0.85,
            "max_num_batched_tokens": draw.choice([5, 33, 64, 512]),
            "max_num_seqs": draw.randint(1, 9),
            "threads": draw.randint(1, 3),
        }

    def request(self, draw, fittings):
        ids = draw.choice(STEMS)[: draw.randint(1, 150)] + token_ids(
            draw.random(), draw.randint(0, 5)
        )
        settings = {key: value for part in draw.sample(SAMPLING, 3) for key, value in part.items()}
        prompt = {"prompt_token_ids": ids, "cache_salt": draw.choice([None, None, None, "s"])}
        rows, kind = fittings.embeddings * draw.choice([1, -1]), draw.random()
        kind = kind if fittings.takes_embeddings else 0.5
        if kind < 0.25 and len(ids) > 60:
            prompt["input_embeddings"] = [InputEmbeddings(rows[:30], 21, 51)]
        elif kind > 0.9 and "prompt_logprobs" not in settings:
            prompt = {"prompt_embeds": rows[: len(ids)]}
        if draw.random() < 0.15 and not settings.keys() & {
            "min_tokens",
            "ignore_eos",
            "allowed_token_ids",
        }:
            settings["structured_outputs"] = draw.choice(FORMS)
        params = SamplingParams(
            seed=draw.randrange(3), logprobs=2, max_tokens=draw.randint(1, 40), **settings
        )
        return prompt, params, draw.choice(fittings.adapters)


async def traffic(engine, requests, draw):
    """Each request's last output. Some start late, and some are aborted or abandoned."""

    async def client(index, after, patience, politely):
        if after is not None:
            await asyncio.wait([tasks[after]])
        prompt, params, adapter = requests[index]
        async with aclosing(engine.generate(prompt, params, index, lora_request=adapter)) as stream:
            async for output in stream:
                if len(output.outputs[0].token_ids) >= patience and not output.finished:
                    if not politely:
                        return None
                    await engine.abort(index)
        return None if any(c.finish_reason == "abort" for c in output.outputs) else output

    tasks = []
    for index in range(len(requests)):
        after = draw.randrange(index) if index and draw.random() < 0.4 else None
        patience = draw.randint(1, 5) if draw.random() < 0.2 else LONGEST
        tasks.append(asyncio.create_task(client(index, after, patience, draw.random() < 0.5)))
    outputs = await asyncio.gather(*tasks)
    await engine.reset_prefix_cache()  # which waits for the aborts before it
    return outputs


def check(world, seed, **extra):
    draw = random.Random(seed)
    numeric, settings = world.settings(draw, seed)
    fittings = world.fittings(numeric["model"])
    requests = [world.request(draw, fittings) for _ in range(draw.randint(2, 7))]
    requests += draw.sample(requests, 2)
    with (
        eager_drafting() if draw.random() < 0.7 else nullcontext(),
        tiny_models_count(),
        AsyncLLM(AsyncEngineArgs(**numeric, **settings | extra, enable_lora=True)) as engine,
    ):
        ready(engine)
        if (caches := getattr(internals(engine).runner, "caches", None)) and draw.random() < 0.3:
            faults, restore = random.Random(seed), caches.restore
            caches.restore = lambda transfer: faults.random() < 0.8 and restore(transfer)
        if settings["kv_cache_dir"]:  # after its reset, only the files can hit
            asyncio.run(traffic(engine, requests[:2], draw))
        outputs = asyncio.run(traffic(engine, requests, draw))
        scheduler = internals(engine).scheduler
        scheduler.check_invariants()
        assert scheduler.tables.usage == 0
    for (prompt, params, adapter), output in zip(requests, outputs, strict=True):
        if output:
            (solo,) = world.solo(**numeric).generate(prompt, params, lora_request=adapter)
            assert (answer(output), output.system_fingerprint) == (
                answer(solo),
                solo.system_fingerprint,
            )
    weights = world.prequantized.get(numeric["model"], numeric["quantization"])
    return Counter([weights]) + Counter(
        vars(scheduler.counts), aborts=outputs.count(None), answers=sum(map(bool, outputs))
    )


def check_many(root, models, seeds, has_int8=True, **extra):
    """Returns how often each feature fired."""
    seen = Counter()
    with ExitStack() as stack:
        world = World(root, models, stack, has_int8)
        for seed in seeds:
            try:
                seen += check(world, seed, **extra)
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
    print(dict(seen))
    return seen
