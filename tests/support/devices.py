"""Runs the engine's tests on each back end.

A test that uses the `device` fixture runs on the CPU, and with `--gpu` on a GPU too. One that is
marked `interpreted` also runs without `--gpu`, under Triton's interpreter.
"""

import logging
import os
import traceback
from functools import partialmethod
from typing import NamedTuple
from unittest import mock

import pytest

from samebit import EngineArgs

ON_CUDA = [pytest.mark.cuda, pytest.mark.xdist_group("cuda")]  # one worker, for one self-check


class Device(NamedTuple):
    name: str

    @property
    def is_interpreted(self):
        return self.name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"

    def sized(self, full, small):
        """The interpreter takes half a second for a step of a tiny model."""
        return small if self.is_interpreted else full


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the CUDA back end on a real GPU.")


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    names = [] if "cuda" in marks else ["cpu"]
    if marks & {"cuda", "interpreted"} or (metafunc.config.option.gpu and "cpu_only" not in marks):
        names.append(pytest.param("cuda", marks=ON_CUDA))
    metafunc.parametrize("device", names, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """It becomes the default of every engine that the test opens."""
    chosen = Device(request.param)
    # Some tests have twenty engines open, and a GPU's pool is taken at once.
    share = {"cpu": None, "cuda": 0.025}[chosen.name]
    init = partialmethod(EngineArgs.__init__, device=chosen.name, gpu_memory_utilization=share)
    monkeypatch.setattr(EngineArgs, "__init__", init)
    with mock.patch.object(logging.getLogger("samebit.backends.cuda.graphs"), "error") as error:
        error.side_effect = lambda *_, **__: traceback.print_exc()
        yield chosen
    assert not error.called, "A capture failed, so the test has not tried its graphs."
