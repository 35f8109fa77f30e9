"""lm-eval and LangChain against a server process with a real model."""

import json
import os
from typing import Literal
from unittest import mock

import pytest
from pydantic import BaseModel

from tests.support.answers import PROSE, SMOL
from tests.support.servers import server_process
from tests.support.tools import TEMPLATE

pytestmark = pytest.mark.clients

QUIET = {"HF_DATASETS_OFFLINE": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


@pytest.fixture(scope="module")
def server():
    flags = ("--enable-auto-tool-choice", "--tool-call-parser=hermes", "--chat-template", TEMPLATE)
    with mock.patch.dict(os.environ, QUIET), server_process(SMOL, *flags) as running:
        yield running


def local_task():
    """Which words come next in some prose?"""
    import datasets

    words = PROSE.split()
    items = [
        {
            "context": " ".join(words[start : start + 5 + start // 10]),
            "endings": [" ".join(words[at : at + 4]) for at in (start + 5 + start // 10, start, 3)],
        }
        for start in range(10, 250, 20)
    ]
    return {
        "task": "next_words",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(items)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def test_lm_eval_gets_the_loglikelihoods_of_transformers_at_any_concurrency(server):
    import lm_eval
    from lm_eval.tasks import TaskManager

    def scores(kind, **settings):
        results = lm_eval.simple_evaluate(
            kind,
            settings,
            tasks=[local_task()],
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            bootstrap_iters=0,
        )
        return [x for sample in results["samples"]["next_words"] for x in sample["filtered_resps"]]

    ours = {"model": SMOL, "base_url": f"{server.url}/v1/completions", "max_retries": 1}
    one, eight = (scores("local-completions", **ours, num_concurrent=count) for count in (1, 8))
    reference = scores("hf", pretrained=SMOL, dtype="float32")
    differences = [abs(a[0] - b[0]) for a, b in zip(one, reference, strict=True)]
    print(f"lm-eval: {len(one)} items, the largest difference is {max(differences):.4f}")
    assert len(one) == 36 and json.dumps(one) == json.dumps(eight)
    assert max(differences) < 0.02 and [x[1] for x in one] == [x[1] for x in reference]


class Capital(BaseModel):
    """The capital of a country."""

    city: Literal["Lyon", "Paris", "Rome"]


def test_langchain_invokes_streams_and_returns_structured_output(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=SMOL, base_url=f"{server.url}/v1", api_key="none", temperature=0, max_tokens=60
    )
    question = "What is the capital of France?"
    reply = model.invoke(question)
    assert "Paris" in reply.content and reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in model.stream(question)) == reply.content
    assert model.with_structured_output(Capital).invoke(question) == Capital(city="Paris")
    by_call = model.with_structured_output(Capital, method="function_calling")
    assert isinstance(by_call.invoke(question), Capital)
