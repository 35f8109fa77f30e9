"""Starting, joining and leaving Ray, which is faked."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from samebit import ConfigError
from tests.support.processes import assert_all_end, descendants
from tests.support.servers import wait_until

pytestmark = pytest.mark.cluster


def enter(address=None):
    from samebit.cluster.session import ray_session

    with ray_session(address) as is_private:
        return is_private


def test_ctrl_c_lets_a_starting_ray_stay_local_and_then_ends_its_agents(tmp_path):
    (raylet := tmp_path / "raylet").symlink_to(shutil.which("sh"))
    agents, seen = [], []

    def init(*_, **__):
        with subprocess.Popen([raylet, "-c", "sleep 100 & wait"]) as process:
            agents.extend(wait_until(lambda: descendants(process.pid)))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(1.5)
            seen.append(os.environ.get("RAY_USAGE_STATS_ENABLED"))
            process.kill()

    with (
        mock.patch.multiple("ray", init=init, shutdown=lambda: seen.append("shutdown")),
        pytest.raises(KeyboardInterrupt),
    ):
        enter()
    assert seen == ["0", "shutdown"]
    assert_all_end(agents)


def test_what_a_script_leaves_open_closes_before_ray_does():
    script = """
import atexit, threading, weakref, ray
from samebit.cluster.session import ray_session
threads = []
def init(*_, **__):
    threads.append(threading.current_thread())
    atexit.register(print, "Ray's hook")
ray.init = init
weakref.finalize(ray, int)
(session := ray_session(None)).__enter__()
weakref.finalize(ray, lambda: print("engine", threads[0].is_alive()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "engine True\nRay's hook\n"


def test_an_address_without_a_head_is_refused_at_once_and_local_is_a_private_ray():
    with socket.socket() as closed, mock.patch("ray.init") as init:
        closed.bind(("127.0.0.2", 0))
        for address, cause in {
            f"127.0.0.2:{closed.getsockname()[1]}": "Connection refused",
            "127.0.0.2:99999": "no port 99999",
            "nonsense": "Invalid address",
        }.items():
            with pytest.raises(ConfigError, match=f"Cannot join Ray at '{address}'.*{cause}"):
                enter(address)
        assert not init.called and enter("local")
