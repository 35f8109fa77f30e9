"""The audit against our own engine: healthy, and with each of four reported faults put back.

A tiny model takes ten seeds. SmolLM2 takes one, and only where a test needs a model that makes
sense. With SAMEBIT_AUDIT_SEEDS=10, SmolLM2 takes ten in every test.
"""

import os
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest

from samebit.commands.audit.checks import CHECKS
from samebit.commands.audit.connection import Connection
from tests.support import planted
from tests.support.answers import SMOL
from tests.support.real import smol_as_qwen2, write_like_smol
from tests.support.servers import server_thread, wait_until

GIVEN_SEEDS = int(os.environ.get("SAMEBIT_AUDIT_SEEDS", 0))
SEEDS, REAL_SEEDS = range(GIVEN_SEEDS or 10), range(GIVEN_SEEDS or 1)
NEED_REAL_TEXT = ("scoring", "sanity", "reference")

pytestmark = pytest.mark.timeout(600 * max(1, GIVEN_SEEDS))


@pytest.fixture
def model(roomy):
    return SMOL if GIVEN_SEEDS else roomy


def crowds_in_one_batch(server):
    """Holds the engine until a crowd is in: a tiny model can end one before the next is read."""
    commands, fetch_all = server.background._commands, Connection.fetch_all

    def held(connection, calls):
        if len(calls) > 1:
            commands.put(lambda: wait_until(lambda: commands.qsize() >= len(calls)))
        return fetch_all(connection, calls)

    return mock.patch.object(Connection, "fetch_all", held)


@pytest.mark.slow
def test_the_healthy_engine_is_exact(audit, model):
    checks = [name for name in CHECKS if name not in (*NEED_REAL_TEXT, "vectors", "images")]
    other = {"speculative_model": "[ngram]", "threads": 1, "max_num_batched_tokens": 100}
    with (
        server_thread(model, enable_prompt_embeds=True) as server,
        server_thread(model, **other) as second,
    ):
        for seed in SEEDS:
            flags = ("--against", second.url, "--fail-on", "drift")
            verdicts = audit(server.url, *flags, checks=checks, seed=seed)
            assert (verdicts, audit.status) == (dict.fromkeys(checks, "exact"), 0)


@pytest.mark.slow
def test_the_healthy_engine_is_exact_where_that_takes_real_text(audit):
    with server_thread(SMOL) as server:
        for seed in REAL_SEEDS:
            verdicts = audit(server.url, "--reference", SMOL, checks=NEED_REAL_TEXT, seed=seed)
            assert verdicts == dict.fromkeys(NEED_REAL_TEXT, "exact")


def test_a_turn_that_fills_no_new_block_does_not_hide_the_hits(audit, roomy):
    with server_thread(roomy, block_size=128) as server:
        assert audit(server.url, checks=["cache"]) == {"cache": "exact"}


@pytest.mark.slow
def test_vllm_7845_is_caught_by_cache(audit, model):
    with planted.vllm_7845(model) as server:
        for seed in SEEDS:
            verdicts = audit(server.url, "--fail-on", "drift", checks=["cache"], seed=seed)
            assert verdicts["cache"] in ("drift", "diverged") and audit.status == 1
            assert 2 <= len(audit.requests("cache")) <= 3  # of eight


@pytest.mark.slow
def test_vllm_9441_is_caught_by_neighbours(audit, model):
    with (
        planted.vllm_9441(model) as server,
        nullcontext() if model == SMOL else crowds_in_one_batch(server),
    ):
        for seed in SEEDS:
            assert audit(server.url, checks=["neighbours"], seed=seed) == {"neighbours": "corrupt"}
            others = [
                request
                for request in audit.requests("neighbours")[1:]
                if request["seed"] is not None
            ]
            assert others and len(audit.requests("neighbours")) < 9
        assert audit(server.url, checks=["seeds", "stream"]) == {
            "seeds": "exact",
            "stream": "exact",
        }


@pytest.mark.slow
def test_vllm_13133_is_caught_by_the_reference(audit, tmp_path):
    qwen2 = write_like_smol(tmp_path / "qwen2", *smol_as_qwen2())
    with planted.vllm_13133(qwen2) as server:
        for seed in REAL_SEEDS:
            verdicts = audit(server.url, "--reference", SMOL, checks=["reference"], seed=seed)
            assert verdicts == {"reference": "corrupt"}


def test_lmdeploy_4933_is_caught_by_embeddings(audit, model):
    with planted.lmdeploy_4933(model) as server:
        for seed in SEEDS:
            assert audit(server.url, checks=["embeddings"], seed=seed) == {"embeddings": "corrupt"}
            assert [request["label"] for request in audit.requests("embeddings")][:2] == [
                "E",
                "-E after E",
            ]


@pytest.mark.parametrize(
    "fault", [planted.blocks_without_images, planted.images_known_by_their_bytes]
)
def test_a_cache_that_confuses_pictures_is_caught_by_images(audit, vision_models, fault):
    with fault(vision_models["idefics3"]) as server:
        for seed in SEEDS[:3]:
            assert audit(server.url, checks=["images"], seed=seed) == {"images": "corrupt"}
    shutil.copy(audit.path, stored := audit.path.with_name("stored.json"))
    with server_thread(vision_models["idefics3"]) as server:
        assert audit(server.url, "--replay", stored) == {"images": "exact"}
        assert audit(server.url, checks=["images"]) == {"images": "exact"}


def test_images_is_skipped_on_a_model_that_reads_only_text(audit, healthy):
    assert (audit(healthy.url, checks=["images", "salts"])["images"], audit.status) == (
        "skipped",
        0,
    )


def test_a_finding_replays_on_the_faulty_server_and_not_on_a_mended_one(audit, roomy, healthy):
    stored = audit.path.with_name("stored.json")
    with planted.vllm_7845(roomy) as server:
        found = audit(server.url, checks=["cache", "salts"])
        shutil.copy(audit.path, stored)
        answers = audit.checks["cache"]["finding"]["answers"]
        assert audit(server.url, "--replay", stored) == {"cache": found["cache"]}
        assert audit.checks["cache"]["finding"]["answers"] == answers
    assert audit(healthy.url, "--replay", stored, "--fail-on", "drift") == {"cache": "exact"}
    assert audit.status == 0
