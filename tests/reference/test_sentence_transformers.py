"""Vectors and scores agree with sentence-transformers, on tiny checkpoints and on real ones."""

import shutil

import numpy as np
import pytest

from samebit import LLM, PoolingParams
from samebit.processing.pooling_texts import QWEN3_PAIR_TEMPLATE
from tests.support.answers import PROSE
from tests.support.pooling import KINDS, MARCO, MINILM, QUERY, TEXTS, results, write_json

pytestmark = pytest.mark.reference

ODD = [*TEXTS, " Café <pad> [SEP] naïve 東京 😀\n", PROSE * 3]


def reference(model, *, scores, texts=ODD, **options):
    import sentence_transformers

    if scores:
        loaded = sentence_transformers.CrossEncoder(str(model), **options)
        return loaded, loaded.predict([(QUERY, text) for text in texts])[:, None]
    loaded = sentence_transformers.SentenceTransformer(str(model), **options)
    return loaded, loaded.encode(texts)


@pytest.mark.parametrize(
    "model", [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2", MARCO]
)
def test_real_models(model):
    with LLM(model) as llm:
        ours = results(llm, ODD, truncate_prompt_tokens=-1)
    assert np.abs(ours - reference(model, scores=model == MARCO)[1]).max() < 1e-4


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "qwen3" not in kind])
def test_tiny_encoders_as_written_and_as_it_saves_them(pooling_models, tmp_path, kind):
    loaded, theirs = reference(pooling_models[kind], scores="reranker" in kind)
    loaded.save(str(tmp_path), create_model_card=False)
    for folder in (pooling_models[kind], tmp_path):
        with LLM(folder) as llm:
            assert np.abs(results(llm, ODD, truncate_prompt_tokens=-1) - theirs).max() < 2e-5


def test_a_long_pair_is_cut_as_it_cuts_it(pooling_models):
    loaded, _ = reference(folder := pooling_models["bert reranker"], scores=True, texts=["a"])
    pairs = [
        ("a " * i, "b " * j) for i, j in ((400, 9), (9, 400), (200, 201), (201, 200), (170, 170))
    ]
    with LLM(folder) as llm:
        outputs = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)
    expected = [loaded.tokenizer(*pair, truncation=True).input_ids for pair in pairs]
    assert [output.prompt_token_ids for output in outputs] == expected


def test_qwens_embedder(pooling_models, tmp_path):
    """A decoder's keys and values are float16."""
    folder = shutil.copytree(pooling_models["qwen3"], tmp_path / "copy")
    text = (path := folder / "tokenizer_config.json").read_text()
    path.write_text(text.replace('"chat_template"', '"unused"'))  # which it would apply
    theirs = reference(folder, scores=False)[0].encode_query(ODD)
    with LLM(pooling_models["qwen3"]) as llm:
        params = PoolingParams(prompt_name="query", truncate_prompt_tokens=-1)
        assert np.abs(results(llm, ODD, pooling_params=params) - theirs).max() < 5e-4


def test_qwens_reranker_as_it_saves_it(pooling_models, tmp_path):
    folder = shutil.copytree(pooling_models["qwen3 reranker"], tmp_path / "copy")
    (folder / "chat_template.jinja").write_text(QWEN3_PAIR_TEMPLATE)
    prompts = {"prompts": {"query": "Find tides"}, "default_prompt_name": "query"}
    loaded, theirs = reference(folder, scores=True, texts=TEXTS, **prompts)
    loaded.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved") as llm:
        assert np.abs(results(llm) - theirs).max() < 2e-3 < theirs.std()


def test_lowercasing_spares_special_tokens(pooling_models, tmp_path):
    folder = shutil.copytree(pooling_models["bert"], tmp_path / "copy")
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    texts = ["A <PAD> b <pad> ΟΔΟΣ"]
    loaded, _ = reference(folder, scores=False, texts=texts)
    with LLM(folder) as llm:
        assert llm.embed(texts)[0].prompt_token_ids == loaded.tokenizer(*texts).input_ids
