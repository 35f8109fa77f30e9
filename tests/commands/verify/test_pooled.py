"""Records of embeddings, scores and rankings, from the wire, from the SDK and from run-batch."""

import json

import numpy as np
import pytest

from samebit.cli.main import run
from tests.support.http import post
from tests.support.pooling import QUERY, TEXTS, extra_models
from tests.support.records import AUTHENTIC, changed, entry
from tests.support.servers import server_thread

BODIES = {
    "/v1/embeddings": {"input": TEXTS, "dimensions": 9},
    "/v1/rerank": {"query": QUERY, "documents": TEXTS, "top_n": 3, "model": "reranker"},
    "/v1/score": {"text_1": QUERY, "text_2": TEXTS, "model": "embedder"},
}


@pytest.fixture(scope="module")
def flags(pooling_models):
    return ["--extra-model", *extra_models(pooling_models)]


@pytest.fixture(scope="module")
def records(tiny, flags):
    with server_thread(tiny, api={"extra_models": flags[1:]}) as server:
        found = [
            {"request": body, "response": post(server, path, **body)}
            for path, body in BODIES.items()
        ]
        body = {"model": "embedder", "input": TEXTS}
        return [
            *found,
            {"request": body, "response": server.openai.embeddings.create(**body).model_dump()},
        ]


def test_honest_records_are_authentic_however_their_numbers_are_spelt(records, verify, flags):
    short = changed(
        records[0], "data", 0, "embedding", to=lambda xs: [float(str(np.float32(x))) for x in xs]
    )
    assert short != records[0]
    assert verify([*records, short], *flags) == [AUTHENTIC] * 5, verify.rows


def test_any_change_is_found(records, verify, flags):
    def nudged(value):
        return float(np.nextafter(np.float32(value), np.float32(9)))

    vectors, ranking, scores, _ = records
    altered = [
        changed(vectors, "data", 3, "embedding", 8, to=nudged),
        changed(vectors, "data", 0, "embedding", to="not base64"),
        changed(vectors, "data", to=lambda data: data[:-1]),
        changed(ranking, "results", to=lambda results: results[::-1]),
        changed(ranking, "results", 0, "document", "text", to="other"),
        changed(scores, "data", 1, "score", to=nudged),
        changed(scores, "usage", "prompt_tokens", to=1),
        changed(scores, "data", 0, to=lambda item: item | {"document": {"text": "Forged."}}),
        changed(vectors, "usage", "prompt_tokens", to=9999)
        | {"request": vectors["request"] | {"truncate_prompt_tokens": -1}},
        scores | {"request": scores["request"] | {"text_1": QUERY.replace("a", "b")}},
    ]
    assert verify(altered, *flags) == [("altered", None)] * len(altered)
    assert verify.rows[0]["reason"].startswith("data[3].embedding[8] is")


def test_another_model_is_not_an_alteration(records, verify, pooling_models):
    assert verify(records[:1], model=pooling_models["mpnet"]) == [("other_settings", None)]


def test_a_batch_mixes_models_resumes_and_verifies(tiny, flags, records, verify, tmp_path):
    entries = [{"custom_id": url, "url": url, "body": body} for url, body in BODIES.items()]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    for count in (2, 4):
        source.write_text("\n".join(map(json.dumps, [*entries, entry("text")][:count])))
        assert run(["run-batch", str(tiny), "-i", str(source), "-o", str(target), *flags]) == 0
    rows = [*map(json.loads, target.read_text().splitlines())]
    for row, record, key in zip(rows, records, ("data", "results", "data"), strict=False):
        assert row["response"]["body"][key] == record["response"][key]
    assert verify(rows, *flags) == [AUTHENTIC] * 4, verify.rows
    assert run(["run-batch", str(tiny), "-i", str(source), "-o", str(target), *flags[:2]]) == 1
