"""Ranks and replicas take new weights together."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebit import LLM
from tests.support.answers import answer, few_requests, run
from tests.support.checkpoints import trained_tensors, write_checkpoint
from tests.support.http import COMPLETIONS, post
from tests.support.processes import assert_all_end, descendants
from tests.support.servers import metrics, server_process, server_thread, wait_until

pytestmark = pytest.mark.cluster

BODY = {"prompt": [[n] for n in range(5, 9)], "seed": 1, "logprobs": 1}


@pytest.mark.parametrize("backend", ["mp", "ray"])
def test_ranks_equal_a_fresh_process(tiny, tmp_path, backend):
    with LLM(write_checkpoint(tmp_path, tensors=trained_tensors(1))) as llm:
        expected = llm.system_fingerprint, [*map(answer, run(llm, few_requests()))]
    with LLM(tiny, tensor_parallel_size=2, distributed_executor_backend=backend) as llm:
        assert (
            llm.load_weights(trained_tensors(1)),
            [*map(answer, run(llm, few_requests()))],
        ) == expected


def test_a_replica_that_dies_during_or_after_an_update_has_the_new_weights(tiny, tmp_path):
    def result(server):
        reply = post(server, COMPLETIONS, **BODY)
        return reply["system_fingerprint"], reply["choices"]

    with server_thread(
        folder := write_checkpoint(tmp_path / "new", tensors=trained_tensors(1))
    ) as fresh:
        expected = result(fresh)
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    with server_process(tiny, "-dp", 2, env=environment) as server, ThreadPoolExecutor() as pool:
        old = descendants(server.process.pid, "ray::Replica")
        updating = pool.submit(post, server, "/update_weights", weight_dir=str(folder))
        loading = wait_until(lambda: {*descendants(server.process.pid, "ray::Replica")} - {*old})
        for victim in (old[0], loading.pop()):
            victim.send_signal(signal.SIGKILL)
        assert updating.result()["system_fingerprint"] == expected[0]
        assert result(server) == expected
        shutil.rmtree(folder)
        assert_all_end(old)
        wait_until(lambda: metrics(server)["vllm:num_replicas"] == 2, 120)
        wait_until(lambda: len(descendants(server.process.pid, "ray::Replica")) == 2, 120)
        for victim in descendants(server.process.pid, "ray::Replica"):
            victim.send_signal(signal.SIGKILL)
        wait_until(lambda: metrics(server)["vllm:num_replicas"] == 0)
        wait_until(lambda: metrics(server)["vllm:num_replicas"] == 2, 120)
        assert result(server) == expected
