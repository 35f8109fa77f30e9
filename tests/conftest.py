import os
import random
import signal
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from hypothesis import HealthCheck, settings

from samebit import LLM
from samebit.backends.cpu import _native, selection, self_check
from samebit.engine.inputs import seeds
from samebit.policy import screening
from tests.support.checkpoints import ALL_FAMILIES, tiny_config, write_checkpoint
from tests.support.pooling import KINDS
from tests.support.vision import DESIGNS, write_vision_checkpoint

pytest_plugins = ["tests.support.devices"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with SIGINT ignored, and tests send it here and to their children.
signal.signal(signal.SIGINT, signal.default_int_handler)

_COMMON = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=20, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=200, **_COMMON)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and psutil.net_if_addrs().keys() != {"lo"}:
        pytest.fail("This needs a network with no way out: make test-cluster.", pytrace=False)
    if item.get_closest_marker("isolated") and psutil.net_if_addrs().keys() != {"lo"}:
        pytest.fail("This needs a network with no way out: make test-agents.", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def one_self_check_for_each_backend():
    """The suite starts about a thousand engines, and the check is most of a tiny one's start."""
    results = {}

    def failing_kernels(backend):
        key = (backend.kernel_set, backend.threads)
        if key not in results:
            results[key] = self_check.failing_kernels(backend)
        return results[key]

    with mock.patch.object(selection, "failing_kernels", failing_kernels):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, SAMEBIT_CACHE_DIR=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(autouse=True)
def repeatable_seeds(request, monkeypatch):
    """Requests without a seed get the same ones in every run, so that no test fails by chance."""
    source = SimpleNamespace(randbits=random.Random(request.node.nodeid).getrandbits)
    monkeypatch.setattr(seeds, "secrets", source)


@pytest.fixture(autouse=True)
def no_note_has_been_logged():
    screening.logged_notes.clear()


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: write_checkpoint(root / family, tiny_config(family)) for family in ALL_FAMILIES}


@pytest.fixture(scope="session")
def pooling_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    return {kind: write(root / str(n)) for n, (kind, (write, _)) in enumerate(KINDS.items())}


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return {name: write_vision_checkpoint(root / str(n), name) for n, name in enumerate(DESIGNS)}


@pytest.fixture(scope="session")
def tiny(tiny_models):
    return tiny_models["llama"]


@pytest.fixture
def llm(tiny):
    with LLM(tiny) as opened:
        yield opened


@pytest.fixture(scope="session", params=_native.supported_kernel_sets())
def kernel_set(request):
    return request.param
