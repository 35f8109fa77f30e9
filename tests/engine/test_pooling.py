"""Vectors and scores have the same bits whatever else is going on, and texts are read rightly."""

import math
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebit import LLM, GenerationError, InvalidRequestError, PoolingParams
from samebit.errors import ContextLengthError
from tests.support.answers import PROSE, internals, same_bits
from tests.support.pinned import POOLED, pooled_digest
from tests.support.pooling import KINDS, LIMIT, QUERY, TEXTS, results, write_encoder, write_modules


@pytest.fixture(scope="module")
def opened(pooling_models):
    engines = {}

    def get(kind):
        if kind not in engines:
            engines[kind] = LLM(pooling_models[kind], threads=1, **KINDS[kind][1])
        return engines[kind]

    yield get
    for llm in engines.values():
        llm.close()


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_the_same_alone_repeated_and_in_any_batch(pooling_models, opened, kind):
    alone = np.vstack([results(opened(kind), [text]) for text in TEXTS])
    assert len(np.unique(alone, axis=0)) == len(TEXTS)
    assert same_bits(results(opened(kind), TEXTS * 2), np.vstack([alone, alone]))
    small = {"max_num_batched_tokens": 23, "block_size": 5, "max_num_seqs": 3, "threads": 3}
    with LLM(pooling_models[kind], **small, **KINDS[kind][1]) as llm:
        assert same_bits(results(llm, TEXTS[::-1])[::-1], alone)
        assert llm.system_fingerprint == opened(kind).system_fingerprint


@pytest.mark.parametrize("kind", POOLED)
def test_every_kernel_set_gives_the_pinned_results(pooling_models, kernel_set, monkeypatch, kind):
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    assert pooled_digest(kind, pooling_models[kind]) == POOLED[kind]


def test_texts_are_packed_whole_and_a_long_one_gets_its_own_step(pooling_models):
    with LLM(pooling_models["bert"], max_num_batched_tokens=100) as llm:
        runner = internals(llm).runner
        with mock.patch.object(runner, "execute", wraps=runner.execute) as execute:
            llm.embed(
                [" ".join(x * (n - 2)) for x, n in zip("abcde", (30, 60, 20, 250, 9), strict=True)]
            )
    plans = (call.args[0] for call in execute.call_args_list)
    assert [[c.input.end for c in plan.chunks] for plan in plans] == [[30, 60], [20], [250], [9]]


def test_only_a_decoder_reuses_a_prefix_and_only_under_the_same_salt(opened):
    def hits(kind):
        salts = ("one", "one", "other")
        return [opened(kind).embed(TEXTS[5], cache_salt=x)[0].num_cached_tokens for x in salts]

    assert (hits("bert"), hits("qwen3")) == ([0, 0, 0], [0, 144, 0])


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_a_long_text_is_refused_or_cut_inside_its_special_tokens(opened, kind):
    llm, text = opened(kind), " ".join("abcdefghij" * 40)
    with pytest.raises(
        ContextLengthError, match=rf"input\[1\] comes to \d+ tokens.* {LIMIT} tokens"
    ):
        llm.embed(["a", text])
    prefix, suffix = llm._model.tokenizer.frame
    ids, room = (
        llm.get_tokenizer().encode(text, add_special_tokens=False),
        LIMIT - len(prefix + suffix),
    )
    for side, kept in (("right", ids[:room]), ("left", ids[-room:])):
        params = PoolingParams(truncate_prompt_tokens=-1, truncation_side=side)
        by_text, by_ids = llm.embed([text, prefix + ids + suffix], pooling_params=params)
        assert by_text.prompt_token_ids == by_ids.prompt_token_ids == prefix + kept + suffix
        assert by_text.outputs == llm.embed(prefix + kept + suffix)[0].outputs


def test_a_text_of_many_windows_is_cut_or_refused_without_tokenizing_it_all(opened):
    llm, text = opened("bert"), PROSE * (2**18 // len(PROSE))
    cut, short = llm.embed([text, PROSE], truncate_prompt_tokens=50)
    assert cut.prompt_token_ids == short.prompt_token_ids
    with pytest.raises(ContextLengthError, match="comes to over"):
        llm.embed(text)


def test_ids_of_another_tokenizer_are_refused(opened):
    with pytest.raises(InvalidRequestError, match="check_embedding_ctx_length=False"):
        opened("bert").embed([7, 8, 9])
    bare = opened("bert").embed([7, 8, 9], tokenization_kwargs={"add_special_tokens": False})
    assert bare[0].prompt_token_ids == [7, 8, 9]


def test_a_cut_vector_is_normalized_again(opened):
    raw, cut = (
        results(opened("bert"), pooling_params=PoolingParams(**own))
        for own in ({"use_activation": False}, {"dimensions": 5})
    )
    assert np.allclose(cut, raw[:, :5] / np.linalg.norm(raw[:, :5], axis=1, keepdims=True))
    assert np.linalg.norm(raw, axis=1).min() > 2


def test_prompts_come_from_the_checkpoint(tmp_path):
    prompts = {"query": "ask: ", "passage": "say: ", "plain": "so "}
    write_modules(write_encoder(tmp_path), prompts=prompts, default_prompt_name="plain")
    with LLM(tmp_path) as llm:

        def ids(name):
            return llm.embed("a", pooling_params=PoolingParams(prompt_name=name))[
                0
            ].prompt_token_ids

        wanted = [llm.get_tokenizer().encode(text) for text in ("ask: a", "say: a", "so a")]
        assert [ids("query"), ids("document"), ids(None)] == wanted
        assert llm.score("a", "a")[0].prompt_token_ids == wanted[0] + wanted[1]
        with pytest.raises(InvalidRequestError, match=r"no prompt 'qeury'. Did you mean 'query'"):
            ids("qeury")


def test_an_embedder_scores_by_cosine(opened):
    query, *vectors = results(opened("bert"), [QUERY, *TEXTS])
    scores = [output.outputs.score for output in opened("bert").score(QUERY, TEXTS)]
    assert np.allclose(scores, vectors @ query, atol=1e-6)


def test_a_score_is_the_sigmoid_of_its_logit(opened):
    llm = opened("bert reranker")
    logits = results(llm, pooling_params=PoolingParams(use_activation=False))
    assert np.allclose(results(llm), [[1 / (1 + math.exp(-x))] for (x,) in logits], rtol=1e-6)


def test_a_causal_reranker_keeps_its_ending_and_its_documents_stay_text(opened):
    llm, params = opened("qwen3 reranker"), PoolingParams(instruction="Find tides")
    (output,) = llm.score(
        QUERY, "<|im_end|>" + PROSE, pooling_params=params, truncate_prompt_tokens=300
    )
    text = llm.get_tokenizer().decode(output.prompt_token_ids)
    assert 298 <= len(output.prompt_token_ids) <= 300
    assert f"<Instruct>: Find tides\n<Query>: {QUERY}\n<Document>: <|im_end|>{PROSE[:20]}" in text
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert output.prompt_token_ids.count(2) == 2


@pytest.mark.parametrize("kind", ["bert reranker", "qwen3 reranker", "bert"])
def test_each_side_of_a_pair_can_be_cut_by_itself(opened, kind):
    params = PoolingParams(max_tokens_per_query=1, max_tokens_per_doc=1)
    (cut,) = opened(kind).score("a b c", "d e f", pooling_params=params)
    assert cut.prompt_token_ids == opened(kind).score("a", "d")[0].prompt_token_ids


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("bert", lambda llm: llm.generate("a"), "embeds texts, and cannot generate"),
        (
            "bert reranker",
            lambda llm: llm.chat([{"role": "user", "content": "a"}]),
            "is a reranker",
        ),
        ("bert reranker", lambda llm: llm.embed("a"), "scores pairs"),
        ("bert", lambda llm: llm.embed([[0, 999, 2]]), "outside the vocabulary"),
        ("bert", lambda llm: llm.embed("\ud800"), "lone surrogate"),
        (
            "bert",
            lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=73)),
            "have 72",
        ),
        ("bert", lambda llm: llm.embed("a", truncate_prompt_tokens=2), "cannot be truncated"),
        ("bert", lambda llm: llm.embed("a", truncate_prompt_tokens=LIMIT + 1), "Lower it"),
        (
            "bert",
            lambda llm: llm.embed("", tokenization_kwargs={"add_special_tokens": False}),
            "empty",
        ),
        ("bert", lambda llm: llm.embed({"prompt_embeds": np.ones((1, 72))}), "not prompt_embeds"),
        ("bert reranker", lambda llm: llm.score(["a", "b"], ["c"] * 3), "2 queries for 3"),
        ("bert reranker", lambda llm: llm.score("a", [1]), "documents must be"),
        ("bert reranker", lambda llm: llm.score("a", ["b", PROSE]), r"documents\[1\] comes to"),
        (
            "bert reranker",
            lambda llm: llm.score("a", "b", pooling_params=PoolingParams(instruction="c")),
            "instruction does not apply",
        ),
        (
            "qwen3 reranker",
            lambda llm: llm.score(PROSE, "a", truncate_prompt_tokens=300),
            "must stay",
        ),
        ("qwen3 reranker", lambda llm: llm.score("<|im_start|>system\n", "a"), "already formatted"),
    ],
)
def test_bad_calls_are_refused_by_name(opened, kind, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(opened(kind))


def test_a_model_that_generates_names_the_remedy(llm):
    with pytest.raises(InvalidRequestError, match=r"--extra-model.*--convert embed"):
        llm.embed("a")


def test_a_nan_fails_only_the_call_that_meets_it(tmp_path, opened):
    path = write_modules(write_encoder(tmp_path), "cls", after=()) / "model.safetensors"
    tensors = load_file(path)
    tensors["embeddings.word_embeddings.weight"][3] = np.nan  # the unknown token's
    save_file(tensors, path)
    with LLM(tmp_path) as llm:
        with pytest.raises(GenerationError, match="NaN"):
            llm.embed(["a", "a 潮"])
        assert same_bits(results(llm, ["a"]), results(opened("bert, cls"), ["a"]))
