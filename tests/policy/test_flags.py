"""vLLM's flags, variables and keywords: accepted with a note, or refused with a remedy."""

import argparse
import os
import shlex
from dataclasses import asdict, fields
from unittest import mock

import pytest

from samebit import LLM, AsyncEngineArgs, ConfigError, EngineArgs, SamplingParams
from samebit.cli import main
from samebit.entrypoints.server import listener
from samebit.policy import flags
from tests.fuzz.flags import cached_parser
from tests.support.answers import answer


@pytest.fixture
def serve(capsys):
    """Runs `samebit serve` up to the loading. Gives the status, the error and the settings."""

    def up_to_loading(line):
        with (
            mock.patch.object(main, "build_parser", cached_parser),
            mock.patch.object(listener, "serve") as started,
        ):
            status = main.run(["serve", *shlex.split(line)])
        return status, capsys.readouterr().err, started.call_args and started.call_args.args

    return up_to_loading


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--pipeline-parallel-size 1", "--pipeline-parallel-size"),
        ("-pp 2", "--pipeline-parallel-size"),
        ("--enable-reasoning", "--enable-reasoning"),
        ("--attention-backend FLASH_ATTN", "--attention-backend"),
        ("--guided-decoding-backend xgrammar", "--guided-decoding-backend"),
        ("--no-async-scheduling", "--async-scheduling"),
        ("--enable-chunked-prefill=False", "--enable-chunked-prefill"),
        ("-O3", "--optimization-level"),
        ("-cc.cudagraph_mode=FULL", "--compilation-config"),
        ("--cuda-graph-sizes 1 2 4", "--cuda-graph-sizes"),
        ("--mm-encoder-tp-mode data", "--mm-encoder-tp-mode"),
        ("--structured-outputs-config.backend xgrammar", "--structured-outputs-config"),
        ("--load_format safetensors", "--load-format"),
        ("--api-server-count 4", "--api-server-count"),
    ],
)
def test_a_flag_that_cannot_change_an_answer_is_named_once(serve, caplog, words, named):
    (status, _, (args, *_)), _ = serve(f"m {words}"), serve(f"m {words}")
    assert (status, args.model) == (0, "m")
    assert [note.partition(" changes nothing. ")[0] for note in caplog.messages] == [named]


def test_every_flag_with_a_decision_can_be_typed(serve):
    decisions = {**flags.ENGINE, **flags.RETIRED, **flags.API, **flags.SERVE}
    ignored = {name: own for name, own in decisions.items() if own.accepted is None}
    line = (flags.flag(name) + " 1" * (own.arity != "switch") for name, own in ignored.items())
    assert serve(f"m {' '.join(line)}")[0] == 0
    for name in decisions.keys() - ignored.keys():
        value = " other" * (decisions[name].arity != "switch")
        status, error, _ = serve(f"m {flags.flag(name)}{value}")
        assert status == 1 and flags.flag(name) in error and decisions[name].note in error


def test_all_problems_of_a_command_line_come_in_one_error(serve):
    status, error, started = serve(
        "m --max-lora-rnk 4 --api-keys secret --load-format dummy --block-size 0 --device tpu "
        "--tool-call-parser pythonic --root-path llm"
    )
    assert (status, started, error.count("\n")) == (2, None, 1) and "secret" not in error
    named = ("'--max-lora-rank'", "'--api-key'", "'dummy'", "--block-size", "'tpu'", "'pythonic'")
    assert [name for name in (*named, "--root-path") if name not in error] == []


def test_other_spellings_of_our_own_flags(serve):
    _, _, (args, api, http) = serve(
        "m --tensor-parallel 2 -q int8 --no-enforce-eager --enable-lora True --max-model-len 2.5k "
        "--kv-cache-memory-bytes 2G --hf-token --revision None --device-memory-utilization 0.5 "
        """--hf-overrides '{"a": 1}' --hf-overrides.b.c true --enable-force-include-usage """
        "--speculative-config.method ngram --speculative-config.num-speculative-tokens=3 "
        "--enable-prefix-caching=false --root-path /llm/"
    )
    assert args == EngineArgs(
        "m",
        tensor_parallel_size=2,
        quantization="int8",
        enable_lora=True,
        max_model_len=2500,
        kv_cache_memory_bytes=2**31,
        hf_token=True,
        gpu_memory_utilization=0.5,
        hf_overrides={"a": 1, "b": {"c": True}},
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
        enable_prefix_caching=False,
    )
    assert (api.force_include_usage, http.root_path) == (True, "/llm")


def test_tuning_beyond_our_range_and_options_hidden_in_a_value(serve):
    assert serve("m --distributed-executor-backend uni --gpu-memory-util 0.5")[0] == 0
    assert serve("m --max-num-batched-tokens 256K")[0] == 0
    assert serve("m --guided-decoding-backend xgrammar:disable-any-whitespace")[0] == 1


def test_a_config_file_takes_the_same_flags(serve, tmp_path, caplog):
    (path := tmp_path / "c.yaml").write_text("async-scheduling: true\nload-format: auto")
    assert serve(f"m --config {path}")[0] == 0 and len(caplog.messages) == 2
    path.write_text("prot: 1\nhots: a")
    assert all(name in serve(f"m --config {path}")[1] for name in ("'port'", "'host'"))


def test_a_list_needs_no_model_unless_it_may_have_swallowed_one(serve):
    for line in ("--api-key a b", "--enable-lora --lora-modules a=org/a b=org/b"):
        assert serve(line)[2][0].model == EngineArgs().model
    for model in ("org/model", "./model", "model.gguf"):
        assert "Put MODEL before the flags" in serve(f"--api-key a {model}")[1]


def test_keywords_that_cannot_change_an_answer(tiny, llm, caplog):
    params = SamplingParams(seed=0, logprobs=1)
    foreign = {"tokenizer_mode": "auto", "max_seq_len_to_capture": 4096, "cpu_offload_gb": 0}
    draft = {"method": "eagle3", "model": "org/absent"}
    with LLM(tiny, kv_cache_dtype="bfloat16", speculative_config=draft, **foreign) as other:
        assert other.system_fingerprint == llm.system_fingerprint
        assert answer(other.generate("a", params)[0]) == answer(llm.generate("a", params)[0])
    assert len(caplog.messages) == 5 and "gives float16" in caplog.text and "eagle3" in caplog.text


def test_all_problems_of_keywords_come_in_one_error():
    with pytest.raises(ConfigError, match=r"'max_model_len'.*--tokenizer\..*--block-size.*--seed"):
        AsyncEngineArgs(max_model_length=1, tokenizer_mode="mistral", block_size=0, seed="a")


def test_a_scripts_parser_takes_vllms_flags_and_passes_them_on():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert vars(parser.parse_args([])).keys() == {own.name for own in fields(EngineArgs)}
    parsed = parser.parse_args(
        shlex.split("--max-model-len 1k --hf-overrides {} -pp 1 --no-async-scheduling")
    )
    expected = EngineArgs(max_model_len=1000, hf_overrides={})
    assert EngineArgs(**vars(parsed)) == EngineArgs.from_cli_args(parsed) == expected
    with pytest.raises(ConfigError, match="--load-format 'dummy'"):
        EngineArgs.from_cli_args(parser.parse_args(["--load-format", "dummy"]))


def test_a_token_is_not_shown():
    args = EngineArgs(hf_token="hf_secret")
    assert "secret" not in f"{args} {args.hub}" and asdict(args)["hf_token"] == "hf_secret"


def test_variables(tiny, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "secret")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    LLM(tiny).close()
    (note,) = caplog.messages
    assert "'VLLM_ATTENTION_BACKEND', 'VLLM_USE_V1'" in note and "secret" not in note
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    with pytest.raises(ConfigError, match=r"VLLM_USE_MODELSCOPE.*Unset it"):
        LLM(tiny)


def test_threads_are_bound_to_the_listed_cpus(tiny, monkeypatch):
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))  # noqa: PTH208
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", f"{max(allowed)}")
    with LLM(tiny) as llm:
        started = set(os.listdir("/proc/self/task")) - before  # noqa: PTH208
        assert {frozenset(os.sched_getaffinity(int(t))) for t in started} == {
            frozenset([max(allowed)])
        }
        assert llm._background.args.threads == 1 and os.sched_getaffinity(0) == allowed
    for value, cause in (
        ("3-1", "must list CPUs"),
        ("a", "must list CPUs"),
        ("9999", "cannot use"),
    ):
        monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", value)
        with pytest.raises(ConfigError, match=cause):
            LLM(tiny)
