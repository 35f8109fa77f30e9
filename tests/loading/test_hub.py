"""Downloading, against a small stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import tiny_config, write_checkpoint

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := self.path.partition("?")[0])
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "/org/tiny" not in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps(
                {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        self.send_response(status)
        for name, value in (
            headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.paths = write_checkpoint(tmp_path / "repository"), []
        (server.folder / "pytorch_model.bin").write_bytes(b"a pickle")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def chat(model, **variables):
            variables |= {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path / "home"),
            }
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
            words = [
                sys.executable,
                "-m",
                "samebit",
                "chat",
                model,
                "-q",
                "hi",
                "--max-tokens",
                "5",
                "--seed",
                "0",
            ]
            return subprocess.run(words, env=inherited | variables, capture_output=True, text=True)

        server.chat = chat
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_with_a_progress_bar_and_then_needs_no_network(hub):
    first = hub.chat("org/tiny")
    assert first.returncode == 0, first.stderr
    assert "100%" in first.stderr
    assert not any("pytorch_model.bin" in path for path in hub.paths)
    hub.paths.clear()
    second = hub.chat("org/tiny")
    assert (second.stdout, second.stderr, hub.paths) == (first.stdout, "", [])


def test_a_cache_that_another_program_half_filled_is_completed(hub, tmp_path):
    (hub.folder / "generation_config.json").write_text('{"temperature": 0.0}')
    repository = tmp_path / "home/hub/models--org--tiny"
    write_checkpoint(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    assert hub.chat("org/tiny").stdout == hub.chat(str(hub.folder)).stdout


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text(json.dumps(tiny_config(model_type="mamba")))
    assert "mamba" in hub.chat("org/tiny").stderr
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(
    ("model", "variables", "message"),
    [
        ("org/other", {}, "neither a folder nor a model on the Hub"),
        ("not a name", {}, "neither a folder nor a model on the Hub"),
        ("./missing", {}, "is not a folder"),
        ("org/tiny", {"HF_HUB_OFFLINE": "1"}, "downloading it failed"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line(hub, model, variables, message):
    result = hub.chat(model, **variables)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert message in result.stderr
