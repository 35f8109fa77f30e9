"""The check of embeddings: against our own server, and against relays that spoil its replies."""

import base64
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from samebit.commands.audit.checks import CHECKS
from tests.support.mocks import mock_server
from tests.support.pooling import extra_models, write_encoder, write_modules
from tests.support.servers import server_thread

VECTORS = ["vectors"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_modules(
        write_encoder(tmp_path_factory.mktemp("wordy"), max_position_embeddings=1024)
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 1024}')
    return folder


@pytest.fixture(scope="module")
def embedder(model):
    with server_thread(model) as server:
        yield server


@contextmanager
def spoilt(server, edit, **options):
    """`edit` changes a reply's list of items in place. Like many servers, this one has no chats."""

    def answer(body):
        if "input" not in body:
            return 400, '{"error": {"message": "This model only embeds."}}'
        sent = body | {"model": None, "encoding_format": "float"}
        reply = server.http.post("/v1/embeddings", json=sent).json()
        edit(reply["data"], body)
        return 200, json.dumps(reply)

    with mock_server(answer, **options) as url:
        yield url


def moved_in_batches(share):
    def edit(items, body):
        for item in items if len(items) > 1 else ():
            item["embedding"][3] += share

    return edit


def test_a_server_that_only_embeds_is_exact(audit, embedder, model):
    with server_thread(model, threads=1, max_num_batched_tokens=64) as second:
        verdicts = audit(embedder.url, "--against", second.url, "--fail-on", "drift")
    assert audit.status == 0 and "base64 agree" in audit.checks["vectors"]["reason"]
    assert {name for name, verdict in verdicts.items() if verdict == "exact"} == {
        "vectors",
        "against",
    }
    assert "does not generate" in audit.checks["cache"]["reason"]
    assert verdicts.keys() == CHECKS.keys() - {"reference"}


def test_the_embedder_is_found_among_several_models(audit, roomy, model, pooling_models, healthy):
    extra = extra_models(pooling_models | {"bert": model})[::-1]
    with server_thread(roomy, api={"extra_models": extra}) as server:
        checks = ["seeds", "vectors"]
        assert audit(server.url, checks=checks) == dict.fromkeys(checks, "exact")
    assert audit.report["server"]["embedding_model"] == "embedder"
    assert audit(healthy.url, checks=VECTORS) == {"vectors": "skipped"}


@pytest.mark.parametrize(("share", "verdict"), [(1e-6, "drift"), (0.1, "diverged"), (1, "corrupt")])
def test_a_vector_that_moves_in_a_batch_is_graded_by_how_far(audit, embedder, share, verdict):
    with spoilt(embedder, moved_in_batches(share)) as url:
        assert audit(url, checks=VECTORS) == {"vectors": verdict}
    assert [len(request["texts"]) for request in audit.requests("vectors")] == [1, 2]
    excerpts = audit.checks["vectors"]["finding"]["vectors"].values()
    assert [own["values"][0]["dimension"] for own in excerpts] == [3, 3]


def sort_by_length(items, body):
    order = sorted(range(len(items)), key=lambda index: len(body["input"][index]))
    items[:] = [items[source] | {"index": index} for index, source in enumerate(order)]


def as_float16_in_base64(items, body):
    for item in items if body["encoding_format"] == "base64" else ():
        rounded = np.float16(item["embedding"]).astype("<f4")
        item["embedding"] = base64.b64encode(rounded.tobytes()).decode()


@pytest.mark.parametrize(
    ("edit", "verdict", "words"),
    [
        (lambda items, _: items.reverse(), "exact", "no base64"),  # their indices still hold
        (sort_by_length, "corrupt", "order is wrong"),
        (as_float16_in_base64, "drift", "as base64"),
        (lambda items, _: items[1:] and items.pop(), "corrupt", "number of vectors"),
        (lambda items, _: items[-1].update(index=0), "corrupt", "indices"),
        (lambda items, _: items[-1]["embedding"].append(None), "corrupt", "NaN"),
        (lambda items, _: items[-1].update(embedding=[0] * 72), "corrupt", "all zeros"),
        (lambda items, _: items[-1].update(embedding="%"), "corrupt", "not a list"),
    ],
)
def test_other_faults_are_named(audit, embedder, edit, verdict, words):
    with spoilt(embedder, edit) as url:
        assert audit(url, checks=VECTORS) == {"vectors": verdict}
    assert words in audit.checks["vectors"]["reason"]


def test_a_finding_is_shown_and_replayed(audit, embedder):
    stored, page = audit.path.with_name("stored.json"), audit.path.with_name("page.html")
    with spoilt(embedder, moved_in_batches(0.1)) as url:
        audit(url, "--html", page, checks=VECTORS)
        shutil.copy(audit.path, stored)
        excerpts = audit.checks["vectors"]["finding"]["vectors"].values()
        assert all(own["values"][0]["bits"] in page.read_text() for own in excerpts)
        assert audit(url, "--replay", stored) == {"vectors": "diverged"}
    assert audit(embedder.url, "--replay", stored) == {"vectors": "exact"}


def test_a_misspelt_model_does_not_audit_another(audit, embedder):
    assert audit(embedder.url, "--model", "typo", checks=VECTORS) == {"vectors": "skipped"}
    assert audit.status == 2 and "typo" in audit.report["error"]
