"""A start from the weight cache gives the same fingerprint and bits as one from the files."""

import gc
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from samebit import LLM, EngineDeadError
from samebit.backends.cpu import machine
from samebit.cli.main import run as command
from samebit.loading import file_watch, weight_cache
from samebit.loading.weights import WeightLoader
from tests.support.answers import answer, few_requests, run
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.damage import DAMAGE, entries, fill_the_disk
from tests.support.drafters import ready, tiny_models_count
from tests.support.ggufs import WIDE, write_mixed_gguf
from tests.support.packed import write_packed
from tests.support.quantized import quantize


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBIT_CACHE_DIR", str(tmp_path / "cache"))
    with tiny_models_count():
        yield tmp_path / "cache"


@contextmanager
def packing():
    real = WeightLoader._read_one
    with mock.patch.object(WeightLoader, "_read_one", autospec=True, side_effect=real) as spy:
        yield spy


def start(model, **settings):
    """Returns the fingerprint and the answers, and whether the weights were packed."""
    with packing() as spy, LLM(model, speculation=False, **settings) as llm:
        return (llm._model.fingerprint, [*map(answer, run(llm, few_requests()))]), spy.called


def compressible(folder):
    """Its matrices compress, except for one segment of each."""
    tensors = tiny_tensors(config := tiny_config(**WIDE))
    for values in tensors.values():
        if values.ndim == 2:
            values[:] = np.copysign(0.05 + np.abs(values) / 4, values)
            values[1, :64] = 0.5 ** np.arange(64)
    return write_checkpoint(folder, config, tensors)


MODELS = {
    "compressed": compressible,
    "fp8": lambda folder: write_checkpoint(
        folder, *quantize(own := tiny_config("qwen2"), tiny_tensors(own), "compressed, block")[:2]
    ),
    "gguf": lambda folder: write_mixed_gguf(folder.with_suffix(".gguf")),
    "act-order": lambda folder: write_packed(folder, "gptq, desc_act", tiny_config(**WIDE)),
    "experts": lambda folder: write_checkpoint(folder, tiny_config("qwen3_5_moe_text")),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_later_start_packs_nothing(tmp_path, kind, kernel_set, monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    expected, has_packed = start(model := MODELS[kind](tmp_path / "model"))
    assert has_packed
    assert start(model) == start(model, weight_cache="copy") == (expected, False)


def test_each_setting_that_changes_the_matrices_has_its_own_entry(tiny, root, monkeypatch):
    settings = [{"quantization": kind} for kind in (None, "fp8", "int4", "int8", "int16")]
    first = [start(tiny, **own) for own in settings]
    monkeypatch.setenv("SAMEBIT_ISA", "portable")
    assert start(tiny) == first[0]
    monkeypatch.delenv("SAMEBIT_ISA")
    assert [start(tiny, **own) for own in settings] == [(own, False) for own, _ in first]
    assert len(entries(root)) == len({own[0] for own, _ in first}) + 1 == 6


def test_an_encoder_keeps_its_vectors(pooling_models):
    def embed():
        with packing() as spy, LLM(next(iter(pooling_models.values()))) as llm:
            return llm.embed("The tide")[0].outputs.embedding, spy.called

    vector, _ = embed()
    assert embed() == (vector, False)


def test_the_pages_are_those_of_the_file_unless_they_are_copied(tiny, root):
    start(tiny)
    for mode in ("copy", "auto"):
        with LLM(tiny, speculation=False, weight_cache=mode):
            assert (str(root) in Path("/proc/self/maps").read_text()) == (mode == "auto")


def change_a_weight(model):
    """It keeps the file's inode, size and time of modification."""
    path = model / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_file_is_read_again_and_replaces_its_entry(tiny, tmp_path, root):
    old, _ = start(model := shutil.copytree(tiny, tmp_path / "model"))
    change_a_weight(model)
    new, _ = start(model, weight_cache="off")
    assert new[0] != old[0]
    assert [start(model), start(model)] == [(new, True), (new, False)]
    assert len(entries(root)) == 1


def test_rehashing_finds_a_change_that_the_file_system_hides(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(file_watch, "_stamp", lambda _: file_watch._Stamp(1, 1, 1, 1))
    old, _ = start(model := shutil.copytree(tiny, tmp_path / "model"))
    change_a_weight(model)
    assert start(model) == (old, False)
    new, _ = start(model, rehash_weights=True)
    assert new[0] != old[0] and start(model) == (new, False)


def test_changed_vectors_show_a_change_that_the_file_system_hides(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(file_watch, "_stamp", lambda _: file_watch._Stamp(1, 1, 1, 1))
    start(model := shutil.copytree(tiny, tmp_path / "model"))
    write_checkpoint(model, tensors={name: -x for name, x in tiny_tensors(tiny_config()).items()})
    new, _ = start(model, weight_cache="off")
    assert [start(model), start(model)] == [(new, True), (new, False)]


def test_a_process_whose_package_was_upgraded_stores_nothing(tiny, root, monkeypatch):
    monkeypatch.setattr(weight_cache, "IMPORTED_NS", 0)
    assert start(tiny)[1] and not entries(root)


def test_mapped_weights_are_not_free_memory(tiny, root):
    start(tiny)
    host = mock.Mock(total=2**30, available=2**30)
    with mock.patch("psutil.virtual_memory", return_value=host):
        gc.collect()
        before = machine.memory().available_bytes
        with LLM(tiny, speculation=False):
            assert before - machine.memory().available_bytes == entries(root)[0].stat().st_size


def test_the_drafters_copy_never_evicts_its_model(tiny, root):
    start(tiny)
    (entry,) = entries(root)
    with LLM(tiny, weight_cache_gib=1.05 * entry.stat().st_size / 2**30) as llm:
        ready(llm)
    assert entries(root) == [entry]


def test_verify_always_hashes_the_files(tiny, tmp_path):
    body = '{"prompt": "The tide", "max_tokens": 3, "seed": 1}'
    (tmp_path / "in").write_text(f'{{"custom_id": "a", "url": "/v1/completions", "body": {body}}}')
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert command(["run-batch", str(tiny), *files]) == 0
    assert not start(tiny)[1]
    for model in (["--model", str(tiny)], ["--local", str(tiny)]):
        with packing() as spy:
            assert command(["verify", str(tmp_path / "out"), *model]) == 0
        assert spy.called


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_costs_one_slow_start(tiny, root, damage, caplog):
    expected, _ = start(tiny)
    start(tiny, quantization="int8")
    DAMAGE[damage](entries(root))
    assert [start(tiny), start(tiny)] == [(expected, True), (expected, False)]
    assert caplog.text.count("That costs only time") == 1


@pytest.mark.parametrize("fault", ["not a folder", "full disk", "small limit"])
def test_a_cache_that_cannot_be_written_costs_only_time(tiny, root, fault, monkeypatch, caplog):
    expected = start(tiny, weight_cache="off")
    assert not root.exists()
    if fault == "not a folder":
        root.write_text("")
    elif fault == "full disk":
        fill_the_disk(monkeypatch)
    limit = 1e-6 if fault == "small limit" else 1
    assert [start(tiny, weight_cache_gib=limit) for _ in range(2)] == [expected] * 2
    assert "That costs only time" in caplog.text
    assert not entries(root) and not [*root.glob("*/draft")]


def test_two_first_starts_at_once_leave_one_whole_entry(tiny, root):
    script = (
        "import sys; from tests.loading.test_weight_cache import *\n"
        "with tiny_models_count(): print(start(sys.argv[1])[0])"
    )
    words = [sys.executable, "-c", script, str(tiny)]
    both = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = {own.communicate()[0] for own in both}
    result, has_packed = start(tiny)
    assert (printed, has_packed, len(entries(root))) == ({f"{result}\n"}, False, 1)


def test_a_mapped_entry_may_be_deleted_but_a_write_to_it_stops_the_engine(tiny, root):
    (_, expected), _ = start(tiny)
    with LLM(tiny, speculation=False) as llm, entries(root)[0].open("r+b", buffering=0) as file:
        assert command(["cache", "clear"]) == 0
        assert [*map(answer, run(llm, few_requests()))] == expected
        file.write(bytes(4096))
        with pytest.raises(EngineDeadError, match="weight cache"):
            run(llm, few_requests())


def test_the_command_lists_and_clears(tiny, root, capsys):
    assert command(["cache"]) == command(["cache", "clear"]) == 0 and not root.exists()
    start(tiny, quantization="int8")
    capsys.readouterr()
    assert command(["cache", "list"]) == 0
    assert f"{tiny} as int8, for " in (out := capsys.readouterr().out) and "holds 1 entry" in out
    assert command(["cache", "clear"]) == 0 and not entries(root)
    assert "Deleted 1 entry" in capsys.readouterr().out
