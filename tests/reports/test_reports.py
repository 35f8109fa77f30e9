"""Four public reports of silently wrong answers, each through its reporter's own interface."""

import asyncio
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

from samebit import LLM, AsyncEngineArgs, AsyncLLM, InputEmbeddings, SamplingParams
from tests.support.answers import PROSE, SMOL, alone, answer, internals, token_ids
from tests.support.drafters import eager_drafting, fit_mlp
from tests.support.http import CHAT, post
from tests.support.quantized import quantize
from tests.support.real import smol, write_like_smol
from tests.support.servers import server_process


@pytest.mark.slow
def test_vllm_7845_fp8_with_prefix_caching_changed_later_turns():
    flags = (
        "--kv-cache-dtype fp8 --quantization fp8 --dtype bfloat16 --seed 3407 "
        "--uvicorn-log-level debug"
    )

    def conversation(server):
        messages, replies = [], []
        for question in ("What is a tide?", "Say that again, briefly.", "Now as a poem."):
            messages.append({"role": "user", "content": question})
            greedy = {} if replies else {"temperature": 0}
            create = server.openai.chat.completions.create
            replies.append(
                create(model=SMOL, messages=messages, max_tokens=32, logprobs=True, **greedy)
            )
            messages.append(
                {"role": "assistant", "content": replies[-1].choices[0].message.content}
            )
        usages = [reply.usage for reply in replies]
        return [r.choices for r in replies], [
            u.prompt_tokens - u.prompt_tokens_details.cached_tokens for u in usages
        ]

    with server_process(SMOL, *flags.split(), "--enable-prefix-caching") as server:
        (first, _), (second, computed) = conversation(server), conversation(server)
    with server_process(SMOL, *flags.split(), "--no-enable-prefix-caching") as server:
        uncached, _ = conversation(server)
    assert first == second == uncached
    assert max(computed) <= 16


@pytest.mark.slow
class TestVllm9441SeededNeighboursChangedSpeculatedAnswers:
    SENTENCE = "The harbour dries out twice a day and the boats lie on the mud."
    PROMPT = f"Repeat this sentence again and again.\n{SENTENCE}\n{SENTENCE}\nThe"

    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls):
        with LLM(SMOL, enable_prefix_caching=False, speculation=False) as llm:
            yield llm

    @pytest.fixture(scope="class")
    @classmethod
    def drafters(cls, plain, tmp_path_factory):
        mlp = fit_mlp(tmp_path_factory.mktemp("mlp"), plain, [cls.PROMPT])
        return {"n-gram": "[ngram]", "draft model": SMOL, "mlp": mlp}

    @pytest.mark.parametrize("temperature", [0, 1])
    @pytest.mark.parametrize("drafter", ["n-gram", "draft model", "mlp"])
    def test_all_equal_their_solo_runs(self, plain, drafters, drafter, temperature):
        def params(seed):
            return SamplingParams(
                temperature=temperature, seed=seed, stop="mud.", max_tokens=16, logprobs=1
            )

        async def last(engine, seed):
            stream = engine.generate(
                prompt=self.PROMPT, sampling_params=params(seed), request_id=uuid4()
            )
            return [output async for output in stream][-1]

        async def all_ten(engine):
            return await asyncio.gather(*(last(engine, seed) for seed in [None] * 5 + [*range(5)]))

        args = AsyncEngineArgs(
            model=SMOL, speculative_model=drafters[drafter], num_speculative_tokens=4, seed=0
        )
        with eager_drafting(), AsyncLLM.from_engine_args(args) as engine:  # ten streams are a load
            outputs = asyncio.run(all_ten(engine))
            assert internals(engine).scheduler.counts.accepted_tokens > 0
        solo = {
            seed: answer(plain.generate(self.PROMPT, params(seed))[0])
            for seed in {o.seed for o in outputs}
        }
        assert [answer(output) for output in outputs] == [solo[output.seed] for output in outputs]
        assert temperature or outputs[0].outputs[0].stop_reason == "mud."


@pytest.mark.cluster
def test_vllm_13133_an_fp8_checkpoint_with_an_fp8_cache_gave_noise(tmp_path):
    config, stored, _ = quantize(*smol(), "compressed, channel")
    flags = (
        "--dtype auto --max-num-seqs 512 --gpu-memory-utilization 0.9 --enable-prefix-caching "
        "--swap-space 16 --disable-log-stats --disable-log-requests --trust-remote-code "
        "--kv-cache-dtype fp8 -tp 2"
    )
    with server_process(write_like_smol(tmp_path, config, stored), *flags.split()) as server:
        body = {
            "messages": [{"role": "user", "content": "hello"}],
            "stream": "False",
            "temperature": 0,
        }
        (choice,) = post(server, CHAT, **body)["choices"]
    assert choice["finish_reason"] == "stop"
    assert (
        choice["message"]["content"].lower().startswith("hello")
        and "help" in choice["message"]["content"]
    )


@pytest.mark.parametrize("family", ["smollm2", "qwen2"])
def test_lmdeploy_4933_the_cache_ignored_supplied_embeddings(tiny_models, family):
    model, params = (
        tiny_models.get(family, SMOL),
        SamplingParams(temperature=0, max_tokens=8, logprobs=3),
    )
    with LLM(model) as llm:
        ids = token_ids(0, 450) if family == "qwen2" else llm._model.tokenizer.encode(PROSE)[:450]
        rows = (
            np.random.default_rng(0).normal(0, 0.1, (64, llm._model.hidden_size)).astype(np.float32)
        )
        plus, minus = (
            {"prompt_token_ids": ids, "input_embeddings": [InputEmbeddings(e, 200, 264)]}
            for e in (rows, -rows)
        )
        outputs = [llm.generate(prompt, params)[0] for prompt in (plus, minus, plus, minus)]
    assert [output.num_cached_tokens for output in outputs] == [0, 192, 448, 448]
    assert answer(outputs[0]) == answer(outputs[2]) != answer(outputs[1])
    assert [answer(outputs[1])] == [answer(outputs[3])] == alone(model, [(minus, params)])


@pytest.mark.examples
@pytest.mark.parametrize(
    "script", sorted((Path(__file__).parents[2] / "examples").glob("*.py")), ids=lambda p: p.stem
)
def test_the_examples_run(script):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
