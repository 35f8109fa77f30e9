"""Real servers on loopback: in this process, where a test must look inside, or in their own."""

import re
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from samebit import EngineArgs
from samebit.entrypoints.server.listener import _DrainingServer
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.options import ApiOptions, HttpOptions
from samebit.entrypoints.server.recording.chain import ChainWriter

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # a default one spends 30 ms loading certificates


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return result


@contextmanager
def clients(url, **extras):
    with (
        httpx.Client(base_url=url, timeout=120, trust_env=False, verify=_TLS) as http,
        openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=_TLS),
        ) as client,
    ):
        yield SimpleNamespace(url=url, http=http, openai=client, **extras)


@contextmanager
def server_thread(model, *, api=None, http=None, record=None, **settings):
    api_options = ApiOptions(model_names=["tiny", "alias"], **api or {})
    with (
        closing(ChainWriter(record)) if record else nullcontext() as chain,
        Api(EngineArgs(model, **settings), api_options) as opened,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server, background = (
            _DrainingServer(opened, HttpOptions(**http or {}), chain),
            opened.engine,
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            port = listener.getsockname()[1]
            inside = {"port": port, "background": background, "api": opened, "chain": chain}
            with clients(f"http://127.0.0.1:{port}", **inside) as handle:
                yield handle
        finally:
            server.should_exit = True
            background.close()
            thread.join()


@contextmanager
def server_process(*arguments, command=(sys.executable, "-m", "samebit"), **options):
    with tempfile.NamedTemporaryFile() as log:
        words = [*command, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(words, stdout=log, stderr=log, **options)
        read_log = Path(log.name).read_text

        def address():
            assert process.poll() is None, read_log()
            return re.search(r"Serving on (\S+)\n", read_log())

        try:
            with clients(wait_until(address, 500)[1], process=process, log=read_log) as handle:
                yield handle
        finally:
            process.kill()
            process.wait()


def metrics(server):
    """Each sample's value by name, summed over its labels."""
    values = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            values[sample.name] = values.get(sample.name, 0) + sample.value
    return values
