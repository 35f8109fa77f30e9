"""Downloading models, tested against a small fake Hub on loopback."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from samebit import LLM
from samebit.loading.hub import SMALL_FILES
from tests.support.adapters import write_adapter
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.ggufs import plain_config, write_gguf

pytestmark = pytest.mark.slow  # each case starts Python afresh

COMMIT = "c" * 40
CUT_OFF = "[Cut off by --max-tokens or by the end of the context.]\n"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := self.path.partition("?")[0])
        self.server.keys.add(self.headers["authorization"])
        files = {
            str(file.relative_to(self.server.folder)): file.read_bytes()
            for file in self.server.folder.rglob("*.*")
        }
        status, headers = 200, {"X-Repo-Commit": COMMIT if COMMIT in path else self.server.head}
        if "/org/tiny" not in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/resolve/" in path:
            body = files[path.partition("/resolve/")[2].partition("/")[2]]
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "org/tiny", "sha": headers["X-Repo-Commit"]}).encode()
        self.send_response(status)
        for name, value in (
            headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and path.endswith(self.server.stalling):
            self.server.stalled.set()
            self.rfile.read()  # until the client hangs up
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.paths = write_checkpoint(tmp_path / "repository"), []
        (server.folder / "pytorch_model.bin").write_bytes(b"a pickle")
        server.head, server.stalling, server.stalled = COMMIT, (), threading.Event()
        server.keys = set()
        server.cache = tmp_path / "home/hub/models--org--tiny"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
        }

        def python(*words, **variables):
            words, env = [sys.executable, *words], environment | variables
            return subprocess.run(words, env=env, capture_output=True, text=True)

        def chat(model, *flags, **variables):
            words = ["chat", model, *flags, "-q", "hi", "--max-tokens", "5", "--seed", "0"]
            return python("-m", "samebit", *words, **variables)

        server.environment, server.python, server.chat = environment, python, chat
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_with_a_progress_bar_and_then_needs_no_network(hub):
    first = hub.chat("org/tiny")
    assert first.returncode == 0, first.stderr
    assert "100%" in first.stderr
    assert not any("pytorch_model.bin" in path for path in hub.paths)
    hub.paths.clear()
    second = hub.chat("org/tiny")
    assert (second.stdout, second.stderr, hub.paths) == (first.stdout, CUT_OFF, [])


def test_a_download_folder_and_a_token(hub, tmp_path):
    flags = ("--download-dir", str(tmp_path / "models"), "--hf-token", "hf_secret")
    assert hub.chat("org/tiny", *flags).returncode == 0 and hub.keys == {"Bearer hf_secret"}
    assert hub.chat("org/tiny", *flags, HF_HUB_OFFLINE="1").returncode == 0
    assert not hub.cache.exists()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_truncated_file_in_the_cache_has_a_remedy_that_works(hub, name):
    first = hub.chat("org/tiny")
    path = (hub.cache / "snapshots" / COMMIT / name).resolve()
    path.write_bytes(path.read_bytes()[:-100])
    assert f"Delete {path} from" in hub.chat("org/tiny").stderr
    path.unlink()
    assert hub.chat("org/tiny").stdout == first.stdout


def fill_as_another_program(hub):
    """Fills the cache as another program would, without the repository's file list."""
    (hub.cache / "refs").mkdir(parents=True)
    (hub.cache / "refs/main").write_text(COMMIT)
    return write_checkpoint(hub.cache / "snapshots" / COMMIT)


def test_a_cache_that_another_program_half_filled_is_completed(hub):
    (hub.folder / "generation_config.json").write_text('{"temperature": 0.0}')
    fill_as_another_program(hub)
    assert hub.chat("org/tiny").stdout == hub.chat(str(hub.folder)).stdout


@pytest.mark.parametrize("cause", ["offline", "unreachable"])
def test_a_cache_that_may_lack_a_file_is_refused_without_the_hub(hub, cause):
    folder = fill_as_another_program(hub)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unreachable = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        variables = {"HF_HUB_OFFLINE": "1"} if cause == "offline" else unreachable
        result = hub.chat("org/tiny", **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"give the folder {folder}" in result.stderr


@pytest.mark.parametrize("cache", ["empty", "of an earlier release"])
def test_a_template_for_tools_is_downloaded_from_the_models_own_commit(hub, cache):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools, messages }}")
    if cache != "empty":
        fetch = "snapshot_download('org/tiny', ignore_patterns='*/*')"
        hub.python("-c", f"from huggingface_hub import snapshot_download; {fetch}")
        hub.head = "d" * 40
    show = "import samebit, sys; print(*(samebit.LLM(m).system_fingerprint for m in sys.argv[1:]))"
    from_the_hub, from_a_folder = hub.python("-c", show, "org/tiny", hub.folder).stdout.split()
    assert from_the_hub == from_a_folder
    assert [folder.name for folder in (hub.cache / "snapshots").iterdir()] == [COMMIT]


def test_every_file_that_is_looked_for_in_a_folder_is_one_that_is_downloaded(tiny, monkeypatch):
    sought, stat = set(), Path.stat

    def noting(path, **options):
        if path.is_relative_to(tiny) and path.suffix:
            sought.add(str(path.relative_to(tiny)))
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", noting)
    # What watches a folder for changes looks for files that it does not read.
    monkeypatch.setattr("samebit.entrypoints.live.checkpoints._files_of", lambda _: [])
    with LLM(tiny):
        assert sought == {*SMALL_FILES, "model.safetensors"}


def test_an_adapter_needs_no_file_but_its_own_two(hub, tiny, tmp_path):
    hub.folder = write_adapter(tmp_path / "adapter")
    show = (
        "import samebit, sys; llm = samebit.LLM(sys.argv[1], enable_lora=True)\n"
        "for path in sys.argv[2:]:\n"
        "    print(llm.generate('a', lora_request=samebit.LoRARequest('a', 1, path))[0]"
        ".system_fingerprint)"
    )
    from_the_hub, from_a_folder = hub.python(
        "-c", show, tiny, "org/tiny", hub.folder
    ).stdout.split()
    assert from_the_hub == from_a_folder


@pytest.mark.parametrize(
    ("command", "file"), [("chat", "model.safetensors"), ("serve --port 0", "config.json")]
)
def test_the_first_ctrl_c_ends_a_download(hub, command, file):
    hub.stalling = file
    words = [sys.executable, "-m", "samebit", *command.split(), "org/tiny"]
    environment = hub.environment | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert hub.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 130


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text(json.dumps(tiny_config(model_type="mamba")))
    assert "mamba" in hub.chat("org/tiny").stderr
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(
    ("model", "variables", "message"),
    [
        ("org/other", {}, "neither a path nor a model on the Hub"),
        ("not a name", {}, "neither a path nor a model on the Hub"),
        ("./missing", {}, "is not a folder"),
        ("org/tiny", {"HF_HUB_OFFLINE": "1"}, "downloading it failed"),
    ],
)
def test_an_unavailable_model_gives_a_one_line_error(hub, model, variables, message):
    result = hub.chat(model, **variables)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert message in result.stderr


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """A GGUF repository that also has a config.json, as some publishers' do."""
    hub.folder = tmp_path / "ggufs"
    write_gguf(hub.folder / "tiny-Q4_K_M.gguf")
    write_gguf(hub.folder / "Q8_0/tiny-Q8_0.gguf", plain_config("qwen2"), split_max_tensors=20)
    (hub.folder / "config.json").write_text("{}")
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":q8_0", [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]),
    ],
)
def test_only_the_chosen_gguf_is_downloaded_and_then_needs_no_network(gguf_hub, tag, files):
    first = gguf_hub.chat(f"org/tiny{tag}")
    assert first.returncode == 0 and "100%" in first.stderr, first.stderr
    assert {p.partition(f"{COMMIT}/")[2] for p in gguf_hub.paths if "/resolve/" in p} == {*files}
    gguf_hub.paths.clear()
    second = gguf_hub.chat(f"org/tiny{tag}")
    assert (second.stdout, second.stderr, gguf_hub.paths) == (first.stdout, CUT_OFF, [])
    assert gguf_hub.chat(str(gguf_hub.folder / files[0])).stdout == first.stdout


def test_a_gguf_that_another_program_cached_starts_offline_and_keeps_its_commit(gguf_hub):
    (gguf_hub.cache / "refs").mkdir(parents=True)
    (gguf_hub.cache / "refs/main").write_text(COMMIT)
    write_gguf(gguf_hub.cache / "snapshots" / COMMIT / "tiny-Q4_K_M.gguf")
    gguf_hub.head = "d" * 40
    assert gguf_hub.chat("org/tiny:Q4_K_M", HF_HUB_OFFLINE="1").returncode == 0
    assert gguf_hub.chat("org/tiny:Q8_0").returncode == 0
    assert [folder.name for folder in (gguf_hub.cache / "snapshots").iterdir()] == [COMMIT]


def test_a_gguf_comes_from_the_revision_that_is_named(gguf_hub):
    gguf_hub.head = "d" * 40
    code = f"import samebit; samebit.LLM('org/tiny:Q4_K_M', revision='{COMMIT}')"
    assert gguf_hub.python("-c", code).returncode == 0
    assert [file.parent.name for file in gguf_hub.cache.glob("snapshots/*/*")] == [COMMIT]


def test_an_unknown_tag_is_one_line_that_lists_the_files(gguf_hub):
    result = gguf_hub.chat("org/tiny:Q5_K_M")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "tiny-Q4_K_M.gguf" in result.stderr
