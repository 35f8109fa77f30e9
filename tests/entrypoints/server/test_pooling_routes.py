"""The routes for embeddings, scores and rankings, on a server that holds three models."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from samebit import LLM, ConfigError, EngineArgs
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.options import ApiOptions
from tests.support.answers import PROSE, same_bits
from tests.support.http import CHAT, HELLO, post
from tests.support.pooling import LIMIT, QUERY, TEXTS, extra_models, results
from tests.support.servers import server_thread, wait_until

EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
PAIRS = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def server(tiny, pooling_models):
    with server_thread(tiny, api={"extra_models": extra_models(pooling_models)}) as running:
        yield running


@pytest.fixture(scope="module")
def expected(pooling_models):
    with LLM(pooling_models["bert"]) as embedder, LLM(pooling_models["bert reranker"]) as reranker:
        return results(embedder), results(reranker)[:, 0].tolist()


def vectors(reply):
    assert [item["index"] for item in reply["data"]] == [*range(len(reply["data"]))]
    return np.array([item["embedding"] for item in reply["data"]], np.float32)


def test_vectors_are_those_of_the_library_in_every_form(server, expected):
    reply = post(server, EMBEDDINGS, model="embedder", input=TEXTS)
    assert [item["embedding"] for item in reply["data"]] == expected[0].tolist()
    encoded = post(server, EMBEDDINGS, input=TEXTS[0], encoding_format="base64")
    assert base64.b64decode(encoded["data"][0]["embedding"]) == expected[0][0].tobytes()
    by_sdk = server.openai.embeddings.create(model="embedder", input=TEXTS).model_dump()
    assert same_bits(vectors(by_sdk), expected[0])
    ids = [post(server, "/tokenize", model="embedder", prompt=text)["tokens"] for text in TEXTS]
    assert same_bits(vectors(post(server, EMBEDDINGS, input=ids)), expected[0])
    assert same_bits(vectors(post(server, EMBEDDINGS, input=ids[0])), expected[0][:1])
    assert reply["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
    assert vectors(post(server, EMBEDDINGS, input="a", dimensions=7)).shape == (1, 7)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_a_ranking_is_sorted_and_ties_keep_their_order(server, expected, path):
    scores, texts = expected[1] * 2, TEXTS * 2
    order = sorted(range(len(texts)), key=lambda index: (-scores[index], index))
    assert post(server, path, query=QUERY, documents=texts)["results"] == [
        {"index": i, "document": {"text": texts[i]}, "relevance_score": scores[i]} for i in order
    ]
    objects = [{"text": text} for text in texts]
    best = post(server, path, query=QUERY, documents=objects, top_n=1, return_documents=False)
    assert best["results"] == [{"index": order[0], "relevance_score": scores[order[0]]}]
    assert post(server, path, query=QUERY, documents=[])["results"] == []


@pytest.mark.parametrize(
    "body",
    [
        {"queries": QUERY, "documents": TEXTS},
        {"text_1": [QUERY] * len(TEXTS), "text_2": TEXTS},
        {"data_1": [QUERY], "data_2": TEXTS},
    ],
)
def test_scores_in_each_spelling(server, expected, body):
    assert [item["score"] for item in post(server, SCORE, **body)["data"]] == expected[1]


def test_models_that_run_at_once_give_their_own_bits(server, expected):
    def ask(number):
        if number % 3 == 0:
            return post(server, CHAT, messages=HELLO, seed=1, max_tokens=30, logprobs=True)[
                "choices"
            ]
        if number % 3 == 1:
            return vectors(post(server, EMBEDDINGS, input=TEXTS)).tobytes()
        return post(server, RERANK, **PAIRS)["results"]

    alone = [*map(ask, range(3))]
    with ThreadPoolExecutor(12) as pool:
        assert [*pool.map(ask, range(12))] == alone * 4


def test_the_models_share_one_set_of_compute_threads(tiny, pooling_models):
    before, options = (
        psutil.Process().num_threads(),
        ApiOptions(extra_models=extra_models(pooling_models)),
    )
    with Api(EngineArgs(tiny, threads=40), options):
        assert 40 <= psutil.Process().num_threads() - before < 60


def test_the_models_take_turns_and_an_idle_one_holds_none(server):
    first, *others = (model.engine._turns for model in server.api.models)
    assert others == [first] * 2
    post(server, EMBEDDINGS, input=TEXTS)
    wait_until(lambda: not first._seconds)


def test_each_model_is_listed_and_measured_under_its_name(server):
    cards = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
    assert [card["task"] for card in cards.values()] == ["generate", "generate", "embed", "score"]
    assert server.http.get("/v1/models/embedder").json()["max_model_len"] == LIMIT
    reply = post(server, RERANK, **PAIRS)
    assert (reply["model"], reply["system_fingerprint"]) == (
        "reranker",
        cards["reranker"]["system_fingerprint"],
    )
    (line,) = (
        line
        for line in server.http.get("/metrics").text.splitlines()
        if line.startswith('vllm:prompt_tokens_total{model_name="reranker"}')
    )
    assert float(line.split()[-1]) >= reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (EMBEDDINGS, {"input": ["a", PROSE]}, 400, "input[1] comes to"),
        (EMBEDDINGS, {"input": []}, 400, "empty list"),
        (EMBEDDINGS, {"input": ["a"] * 4097}, 400, "limit is 4096"),
        (EMBEDDINGS, {"input": ["a", None]}, 400, "a list of strings"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, 400, "dimensions must be"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "fp8_e4m3"}, 400, "embed_dtype"),
        (EMBEDDINGS, {"input": "a", "dimension": 3}, 400, "Did you mean 'dimensions'"),
        (EMBEDDINGS, {"input": "a", "input_type": "clustering"}, 400, "no prompt 'clustering'"),
        (EMBEDDINGS, {"input": "a", "model": "tiny"}, 400, "This model generates text"),
        (EMBEDDINGS, {"input": "a", "model": "other"}, 404, "'embedder', 'reranker'"),
        (CHAT, {"messages": HELLO, "model": "embedder"}, 400, "cannot generate"),
        (SCORE, {"queries": "a"}, 400, "exactly one of documents"),
        (RERANK, {"query": "a", "documents": [{"image": "a"}]}, 400, "image"),
        (RERANK, PAIRS | {"max_chunks_per_doc": 2}, 400, "max_tokens_per_doc"),
    ],
)
def test_bad_requests_are_refused_by_name(server, path, body, status, message):
    response = server.http.post(path, json=body)
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_an_extra_model_has_its_own_settings_and_not_the_firsts(tiny, pooling_models):
    folder = str(pooling_models["bert"])
    own = json.dumps({"model": folder, "quantization": "int8", "served-model-name": ["a", "b"]})
    with Api(EngineArgs(tiny, quantization="fp8"), ApiOptions(extra_models=[folder, own])) as api:
        served = {card["id"]: card["system_fingerprint"] for card in api.cards()}
    with LLM(folder) as plain, LLM(folder, quantization="int8") as rounded:
        assert served[folder] == plain.system_fingerprint
        assert served["a"] == served["b"] == rounded.system_fingerprint


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("first", "Two models are named 'first'"),
        ("{model}", "not valid JSON"),
        ('{"quantization": "int8"}', "needs a model"),
        ('{"model": "a", "quantisation": "int8"}', "Did you mean 'quantization'"),
        ('{"model": "a", "max_model_len": "many"}', "--max-model-len must be"),
        ('{"model": "a", "threads": 2}', "Only the first model"),
    ],
)
def test_a_bad_extra_model_is_refused_before_any_model_loads(entry, message):
    with pytest.raises(ConfigError, match=message):
        Api(EngineArgs("first"), ApiOptions(extra_models=[entry]))
