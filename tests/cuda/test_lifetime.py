"""What happens when an engine closes, a capture fails or the GPU does."""

import gc
import subprocess
import sys
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

from samebit import LLM, SamplingParams
from tests.support.answers import internals
from tests.support.http import COMPLETIONS, post
from tests.support.servers import server_process

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("device")]

HARMLESS, FATAL = 8, 9


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("end", [LLM.close, LLM.sleep])
def test_the_memory_is_freed_while_the_engine_is_still_referred_to(
    tiny, device, end, no_collection
):
    import torch

    with LLM(tiny, speculative_model=tiny, num_speculative_tokens=2) as llm:
        llm.generate([5, 6], SamplingParams(max_tokens=3, ignore_eos=True))
        runner, reserved = internals(llm).runner, torch.cuda.memory_reserved()
        runners = runner, internals(llm).speculator.drafters[-1]._runner
        pool = [tensor for own in runners for layer in own.caches.layers for tensor in layer.cache]
        size = sum(tensor.nbytes for tensor in pool)
        held = [*map(weakref.ref, [*pool, runner._head.data, runner._forward._batch.prompt_embeds])]
        del pool
        end(llm)
        assert [own() for own in held] == [None] * len(held)
        assert device.is_interpreted or torch.cuda.memory_reserved() <= reserved - size


@pytest.fixture
def fake_graphs(monkeypatch):
    """Yields `Graphs`, and a list of what each capture raises at its end."""
    from samebit.backends.cuda.graphs import Graphs

    @contextmanager
    def graph(*_, **__):
        yield
        if error := errors.pop(0):
            raise error

    monkeypatch.setattr("samebit.backends.cuda.graphs.logger", mock.Mock())
    monkeypatch.setattr(Graphs, "_end_failed_capture", mock.Mock())
    fakes, errors = {"graph": graph, "CUDAGraph": mock.Mock, "graph_pool_handle": mock.Mock()}, []
    with mock.patch.multiple("torch.cuda", **fakes, stream=nullcontext, current_stream=mock.Mock()):
        yield Graphs(), errors


@pytest.mark.parametrize("error", [None, RuntimeError()])
def test_no_garbage_is_collected_during_a_capture(fake_graphs, error):
    (graphs, errors), seen = fake_graphs, []
    errors.append(error)
    graphs.run("key", lambda: seen.append(gc.isenabled()))
    assert seen == [True, False] and gc.isenabled()


def test_a_capture_that_fails_is_never_replayed(fake_graphs):
    (graphs, errors), launch = fake_graphs, iter(range(9)).__next__
    errors += None, RuntimeError()
    assert [graphs.run(key, launch) for key in "aabbba"] == [0, 1, 2, 4, 5, 1]
    graphs._end_failed_capture.assert_called_once()


AFTER_A_FAILED_CAPTURE = """
import torch
from samebit.backends.cuda.graphs import Graphs

graphs, x = Graphs(), torch.ones(1, device="cuda")
graphs.run("good", lambda: x + 1)
graphs.run("bad", lambda: x + x.item())
x += 1
assert graphs.run("good", None).item() == 3
torch.randn(2**28, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 2**30
"""


def test_older_graphs_the_allocator_and_the_generator_work_after_a_failed_capture(device):
    if device.is_interpreted:
        pytest.skip("It needs a GPU.")
    command = [sys.executable, "-c", AFTER_A_FAILED_CAPTURE]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "could not be captured" in result.stderr, result.stderr


def test_a_server_outlives_a_failed_capture_or_allocation_and_reports_a_fatal_error(tiny, device):
    with LLM(tiny) as llm:
        (output,) = llm.generate([5], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    flags = ("--device", "cuda", "--num-gpu-blocks-override", "64")
    faulty = {
        "command": (sys.executable, "-m", "tests.cuda.faulty"),
        "cwd": Path(__file__).parents[2],
    }
    body = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "return_token_ids": True}
    with server_process(tiny, *flags, **faulty) as server:

        def statuses(token):
            reply = server.http.post(COMPLETIONS, json=body | {"prompt": [token]})
            return reply.status_code, server.http.get("/health").status_code

        assert statuses(HARMLESS) == (500, 200)
        (choice,) = post(server, COMPLETIONS, prompt=[5], **body)["choices"]
        assert choice["token_ids"] == output.outputs[0].token_ids
        assert device.is_interpreted or "could not be captured" in server.log()
        assert statuses(FATAL) == statuses(5) == (503, 503) and "GPU has failed" in server.log()
