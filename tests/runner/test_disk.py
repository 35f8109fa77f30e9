"""The prefix cache's disk tier outlasts the engine, and never changes an answer."""

import hashlib
import shutil
from dataclasses import replace

import pytest

from samebit import LLM, ConfigError, SamplingParams
from samebit.cli.main import run as command
from samebit.disk.entry import Entry
from tests.support.answers import alone, answer, internals, token_ids
from tests.support.damage import DAMAGE, entries, fill_the_disk

PARAMS = SamplingParams(seed=1, logprobs=2, max_tokens=5)
PROMPT = token_ids(0, 140)
KINDS = ["qwen2", "mistral", "gemma3_text", "qwen3_5_text"]  # full, windowed, both, and recurrent


@pytest.fixture
def root(tmp_path):
    return tmp_path / "kv"


def restart(model, root, prompt=PROMPT, **settings):
    """Returns how many tokens hit, and the answer."""
    with LLM(model, kv_cache_dir=root, max_num_batched_tokens=48, **settings) as llm:
        (output,) = llm.generate(prompt, PARAMS)
        internals(llm).scheduler.check_invariants()
    return output.num_cached_tokens, [answer(output)]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "fp8", "block_size": 6}], ids=str)
def test_a_prompt_hits_after_a_restart(tiny_models, root, family, settings):
    expected = alone(model := tiny_models[family], [(PROMPT, PARAMS)], **settings)
    assert restart(model, root, **settings) == (0, expected)
    hit, again = restart(model, root, **settings)
    assert hit >= 128 and again == expected


@pytest.mark.parametrize("family", KINDS)
def test_a_copy_of_the_folder_serves_any_cpu(tiny_models, root, family, kernel_set, monkeypatch):
    _, expected = restart(model := tiny_models[family], root)
    copy = shutil.copytree(root, root.with_name("copy"))
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    assert restart(model, copy, threads=1) == (128, expected)


@pytest.mark.parametrize(
    ("family", "digest"),
    [("gemma3_text", "37a25dc84babfc78"), ("qwen3_5_text", "bbce507d9a18a97e")],
)
def test_the_files_keep_their_names_and_contents(
    tiny_models, root, family, digest, kernel_set, monkeypatch
):
    """If this fails, the format needs a new folder, or else older files would be misread."""
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    with LLM(tiny_models[family], kv_cache_dir=root) as llm:
        llm.generate(PROMPT, replace(PARAMS, max_tokens=1))
    files = b"".join(path.name.encode() + Entry(path).read().tobytes() for path in entries(root))
    assert hashlib.sha256(files).hexdigest()[:16] == digest


@pytest.mark.parametrize("family", KINDS)
def test_a_hit_in_memory_writes_missing_files_again(tiny_models, root, family, monkeypatch):
    monkeypatch.setattr("samebit.cache.disk.RETRY_SECONDS", 0)
    with LLM(model := tiny_models[family], kv_cache_dir=root, max_num_batched_tokens=48) as llm:
        (cold,) = llm.generate(PROMPT, PARAMS)
        internals(llm).runner.caches.files.flush()
        assert command(["cache", "clear", "--kv-cache-dir", str(root / "kv-v1")]) == 0
        assert not entries(root)
        llm.generate(PROMPT, PARAMS)
    assert restart(model, root) == (128, [answer(cold)])


def test_a_longer_prompt_does_not_evict_its_own_beginning(tiny, root):
    restart(tiny, root, PROMPT[:70])
    restart(tiny, root, token_ids(1, 140))
    limit = sum(path.stat().st_size for path in entries(root)) / 2**30
    assert [restart(tiny, root, kv_cache_dir_gib=limit)[0] for _ in range(2)] == [64, 128]


def test_files_that_others_could_write_are_neither_read_nor_deleted(tiny, root, caplog):
    _, expected = restart(tiny, root)
    for path in (root / "kv-v1", *(stored := entries(root))):
        path.chmod(0o770)
    assert restart(tiny, root) == (0, expected)
    assert entries(root) == stored and "chmod -R go-w" in caplog.text


def test_running_engines_share_the_folder(tiny, root):
    with LLM(tiny, kv_cache_dir=root) as first, LLM(tiny, kv_cache_dir=root) as second:
        (cold,) = first.generate(PROMPT, PARAMS)
        internals(first).runner.caches.files.flush()
        (warm,) = second.generate(PROMPT, PARAMS)
        assert internals(second).scheduler.counts.disk_read_blocks == 8
    assert (warm.num_cached_tokens, answer(warm)) == (128, answer(cold))


def test_only_the_same_model_settings_and_salt_hit(tiny_models, root):
    restart(model := tiny_models["gemma3_text"], root)
    salted = {"prompt_token_ids": PROMPT, "cache_salt": "s"}
    assert restart(model, root, salted)[0] == restart(tiny_models["llama"], root)[0] == 0
    for settings in ({"kv_cache_dtype": "fp8"}, {"quantization": "int8"}, {"block_size": 32}):
        assert restart(model, root, **settings)[0] == 0


def test_a_context_that_frees_no_window_has_files_of_its_own(tiny_models, root, caplog):
    restart(model := tiny_models["gemma3_text"], root)
    assert restart(model, root, PROMPT[:40], max_model_len=48)[0] == 0
    assert "costs only time" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_files_cost_one_prefill(tiny_models, root, family, damage, caplog):
    _, expected = restart(model := tiny_models[family], root)
    DAMAGE[damage](entries(root))
    assert restart(model, root) == (0, expected)
    assert "That costs only time" in caplog.text
    assert restart(model, root) == (128, expected)


def test_a_bad_file_that_cannot_be_deleted_is_not_tried_forever(tiny, root, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(30, "Read-only file system")

    _, expected = restart(tiny, root)
    DAMAGE["a flipped bit"](entries(root))
    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    assert restart(tiny, root) == (0, expected)


@pytest.mark.parametrize("fault", ["not a folder", "full disk"])
def test_a_folder_that_cannot_be_written_costs_only_time(tiny, root, fault, monkeypatch, caplog):
    root.write_text("") if fault == "not a folder" else fill_the_disk(monkeypatch)
    assert restart(tiny, root) == restart(tiny, root) == (0, alone(tiny, [(PROMPT, PARAMS)]))
    assert "That costs only time" in caplog.text and not entries(root)


def test_eviction_takes_the_end_of_the_oldest_prompt(tiny, root):
    restart(tiny, root)
    limit = 14.5 * entries(root)[0].stat().st_size
    restart(tiny, root, other := token_ids(1, 140), kv_cache_dir_gib=limit / 2**30)
    assert sum(path.stat().st_size for path in entries(root)) <= limit
    assert restart(tiny, root, other)[0] == 128 and 48 <= restart(tiny, root)[0] <= 96


def test_nothing_is_written_unless_it_is_asked_for(tiny, root, caplog):
    restart(tiny, root, enable_prefix_caching=False)
    assert not root.exists() and "--kv-cache-dir changes nothing" in caplog.text
    with pytest.raises(ConfigError, match="--kv-cache-dir must be a folder"):
        LLM(tiny, kv_cache_dir="")


def test_a_reset_keeps_the_files_and_the_command_clears_them(tiny, root, capsys):
    with LLM(tiny, kv_cache_dir=root) as llm:
        (cold,) = llm.generate(PROMPT, PARAMS)
        for words, hit, printed in (([], 128, "holds 9 entries"), (["clear"], 0, "Deleted 9")):
            internals(llm).runner.caches.files.flush()
            assert command(["cache", *words, "--kv-cache-dir", str(root)]) == 0
            assert printed in capsys.readouterr().out and llm.reset_prefix_cache()
            (output,) = llm.generate(PROMPT, PARAMS)
            assert (output.num_cached_tokens, answer(output)) == (hit, answer(cold))
    assert command(["cache", "--kv-cache-dir", str(root / "typo")]) == 1
