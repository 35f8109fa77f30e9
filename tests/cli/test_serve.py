import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebit import EngineArgs, __version__
from samebit.cli.main import run
from samebit.entrypoints.server import listener
from samebit.entrypoints.server.options import ApiOptions, HttpOptions
from tests.support.answers import SMOL
from tests.support.http import CHAT, COMPLETIONS, HELLO, head, open_socket, post
from tests.support.servers import server_process


def test_a_real_model_holds_a_conversation_with_the_official_client():
    with server_process(SMOL) as server:

        def ask(messages, **settings):
            return server.openai.chat.completions.create(
                model=SMOL, messages=messages, max_tokens=30, **settings
            )

        question = [{"role": "user", "content": "What is the capital of France?"}]
        first = ask(question, temperature=0)
        streamed = "".join(
            c.choices[0].delta.content for c in ask(question, temperature=0, stream=True)
        )
        assert first.choices[0].message.content == streamed == "The capital of France is Paris."

        turn = [*question, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
        solo = ask(turn, seed=0, logprobs=True)
        assert (
            solo.usage.prompt_tokens_details.cached_tokens
            == (first.usage.total_tokens - 1) // 16 * 16
        )
        with ThreadPoolExecutor(6) as pool:
            crowd = list(pool.map(lambda i: ask(turn, seed=i % 3, logprobs=True), range(6)))
        assert crowd[0].choices == crowd[3].choices == solo.choices != crowd[1].choices


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_under_a_seed_a_prompt_repeats_and_a_signal_ends_the_server_quietly(tiny, stop):
    with server_process("--model", tiny, "--seed", 3, "--uvicorn-log-level", "warning") as server:
        first, second = (post(server, CHAT, messages=HELLO, max_tokens=9) for _ in range(2))
        assert (first["choices"], first["seed"]) == (second["choices"], second["seed"])
        server.process.send_signal(stop)
        assert server.process.wait(30) == (0 if stop == signal.SIGTERM else 130)
        assert server.log().count("use n or --vary-repeats") == 1
        assert "Traceback" not in server.log() and "POST" not in server.log()


def test_flags_take_vllms_names_with_dashes_or_underscores(monkeypatch):
    calls = []
    monkeypatch.setenv("VLLM_API_KEY", "key")
    monkeypatch.setattr(listener, "serve", lambda *settings: calls.append(settings))
    line = (
        "serve org/my_model --served_model_name a_b c --max_model_len=2K --seed -1 "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.5 --disable-log-stats "
        '--hf_overrides={"a_b":1}'
    )
    assert run(line.split()) == 0
    expected = EngineArgs(
        "org/my_model",
        max_model_len=2048,
        enable_prefix_caching=False,
        seed=-1,
        gpu_memory_utilization=0.5,
        disable_log_stats=True,
        hf_overrides={"a_b": 1},
    )
    assert calls == [
        (expected, ApiOptions(model_names=["a_b", "c"]), HttpOptions(api_keys=["key"]))
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-num-seq 3", "--max-num-seq"),
        ("serve --threads many", "--threads"),
        ("serve --port 0 --block-size 0", "--block-size must be"),
        ("serve --uvicorn-log-level loud", "--uvicorn-log-level"),
        ("serve --hf-overrides {", "--hf-overrides is not valid JSON"),
        ("serve a --model b", "Name the model once"),
        ("chat --temperature -1", "temperature must be"),
        ("serve --served-model-name a org/b", "Put MODEL before the flags"),
        ("serve --port 0 --max-model-len long", "--max-model-len must be"),
        ("chat ~nobody-here/x", "is not a folder"),
        ("serve --enable-auto-tool-choice", "needs --tool-call-parser"),
        ("serve --tool-call-parser pythonic", "one of hermes, mistral, llama3_json"),
        ("serve --port 0 --reasoning-parser glm45", "one of qwen3, deepseek_r1"),
        ("serve --port 0 --logprobs-mode raw_logits", "--logprobs-mode must be"),
        ("serve --allowed-origins *", "JSON list"),
        pytest.param("serve --allowed-origins " + "[" * 1100, "JSON list", id="deep origins"),
        pytest.param('serve --port 0 --lora-modules {"a":' + "[" * 1100, "name=path", id="deep"),
        ("serve --allow-credentials", "need --allowed-origins"),
        ("serve --api-key=", "cannot be empty"),
        ("serve ./missing --api-key --enable-lora", "Is a variable unset?"),
        ("serve ./missing --api-key $(KEY)", "Is that variable unset?"),
        ("serve ./missing --port 0 --host=", "--host is empty"),
        ("serve --config missing.yaml", "Cannot read --config"),
        ("dance", "dance"),
    ],
)
def test_a_mistake_is_one_line(line, message, capsys):
    assert run(line.split()) in (1, 2)
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("samebit: error: ") and message in error


def test_an_empty_key_in_the_environment_refuses_to_start(monkeypatch, capsys):
    calls = []
    monkeypatch.setenv("VLLM_API_KEY", "")
    monkeypatch.setattr(listener, "serve", lambda *settings: calls.append(settings[-1].api_keys))
    assert (run(["serve"]), calls) == (1, [])
    assert "VLLM_API_KEY is empty" in capsys.readouterr().err
    assert (run(["serve", "--api-key", "k"]), calls) == (0, [["k"]])


# A server with two bugs, whose errors quote the request.
FAULTY = """
from samebit.cli.main import main
from samebit.engine.core import Engine
from samebit.entrypoints.server.openai import tokenization

tokenization.tokenize = lambda model, body, *rest: int(body.prompt)
Engine.add = lambda self, request, **options: {}[request.prompt]
main()
"""


def test_no_log_has_a_url_a_key_or_a_prompt(tiny):
    flags = ("--api-key", "hush-key", "--uvicorn-log-level", "trace")
    with server_process(tiny, *flags, command=(sys.executable, "-c", FAULTY)) as server:
        server.http.headers.update({"authorization": "Bearer hush-key", "connection": "close"})
        responses = [
            server.http.get("/version?api_key=hush"),
            server.http.get("/hush"),
            server.http.get("/v1/models/hush"),
            server.http.request("HUSH", "/version"),
            server.http.post("/tokenize", json={"prompt": "hush"}),
            server.http.post(COMPLETIONS, json={"prompt": "hush"}),
            health := server.http.get("/health"),
        ]
        log = server.log()
    assert [response.status_code for response in responses] == [200, 404, 404, 405, 500, 503, 503]
    assert "hush" not in (log + health.text).lower()
    for kept in ('"GET /version HTTP/1.1" 200', "in <lambda>\nValueError", "\nKeyError"):
        assert kept in log


def test_a_signal_ends_a_half_sent_request_with_a_503_and_no_traceback(tiny):
    with (
        server_process(tiny, "--shutdown-timeout", 0) as server,
        open_socket(server, head(100) + b'{"prompt"') as half,
    ):
        assert server.http.get("/health").is_success  # by now it has read the other
        server.process.terminate()
        assert half.makefile("rb").read().startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0 and "Traceback" not in server.log()


def test_a_busy_port_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(["serve", "./missing", "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err


def test_help_and_version(capsys):
    assert run([]) == run(["--version"]) == 0
    out = capsys.readouterr().out
    assert "serve" in out and out.endswith(f"samebit {__version__}\n")
