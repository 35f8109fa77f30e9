import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock

from samebit.disk import entry, folder
from samebit.disk.folder import CacheFolder
from tests.support.damage import leave_free

SIZE = 10_000


def name(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


def payload(number, size=SIZE):
    return np.random.default_rng(number).integers(0, 256, size, np.uint8)


def put(cache, number, size=SIZE):
    return cache.write(name(number), [payload(number, size)], size, {})


def held(cache, numbers):
    return [number for number in numbers if cache.has(name(number))]


@pytest.fixture
def cache(tmp_path):
    return CacheFolder(tmp_path / "root" / "cache", 55_000, "The cache")


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 256, 1000])
def test_a_payload_comes_back_whole_and_each_span_is_checked(cache, monkeypatch, size):
    monkeypatch.setattr(entry, "_WRITE_BYTES", 64)
    monkeypatch.setattr(entry, "_SPAN_BYTES", 256)
    data = payload(0, size)
    assert cache.write(name(0), np.array_split(data, 7), size, {"a": [1]})
    opened = cache.open(name(0))
    assert (opened.read().tobytes(), opened.facts) == (data.tobytes(), {"a": [1]})
    for place in range(0, size, 111):
        with (cache.path / name(0)).open("r+b", buffering=0) as file, ThreadPoolExecutor() as pool:
            os.pwrite(file.fileno(), bytes([data[place] ^ 1]), place)
            failures = [bool(check.exception()) for check in opened.map(pool)[1]]
            assert failures == [span == place // 256 for span in range(len(failures))]
            os.pwrite(file.fileno(), bytes([data[place]]), place)


def test_everything_is_private_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        put(cache, 0)
    finally:
        os.umask(before)
    paths = [cache.path.parent, cache.path, *cache.path.iterdir()]
    assert [path.stat().st_mode & 0o77 for path in paths] == [0] * 5


def test_the_least_recently_used_are_evicted_and_nothing_else_is(cache):
    for number in range(5):
        put(cache, number)
    (cache.path / "notes.txt").write_text("mine")
    cache.touch(map(name, [0, 1, 4, 2, 3]))
    cache.open(name(3)).read()  # which is no use
    put(cache, 5)
    assert held(cache, range(6)) == [0, 1, 4, 5]
    assert len(cache.clear()) == 4
    assert sorted(path.name for path in cache.path.iterdir()) in (
        ["lock", "notes.txt"],
        ["notes.txt"],
    )


def test_an_entry_beyond_the_limit_evicts_nothing(cache, caplog):
    assert put(cache, 0) and not put(cache, 1, 60_000)
    assert held(cache, range(2)) == [0] and "exceeds its limit" in caplog.text


def test_a_nearly_full_disk_is_not_filled(cache, monkeypatch, caplog):
    leave_free(monkeypatch, SIZE - 1)
    assert not put(cache, 0) and not put(cache, 1)
    assert caplog.text.count("the disk is nearly full") == 1


def test_files_that_were_copied_in_count(cache):
    put(cache, 0)
    for number in range(1, 9):
        (cache.path / name(number)).write_bytes(bytes(SIZE))
    put(restarted := CacheFolder(cache.path, 55_000, ""), 9)
    assert sum(file.size_bytes for file in restarted.files()) <= 55_000


def test_a_folder_that_others_can_write_to_gets_nothing(cache, caplog):
    cache.path.mkdir(parents=True)
    cache.path.chmod(0o777)
    assert not put(cache, 0) and not [*cache.path.iterdir()]
    assert "another user can write" in caplog.text


def test_another_users_file_is_not_read(cache, monkeypatch):
    put(cache, 0)
    if os.geteuid() == 0:
        real = os.fstat
        monkeypatch.setattr(os, "fstat", lambda d: os.stat_result((*real(d)[:4], 7, *real(d)[5:])))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 7)
    assert cache.open(name(0)) is None


def test_a_stuck_writer_and_a_killed_one_stop_nobody_for_long(cache, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    put(cache, 0)
    with FileLock(cache.path / "lock"):
        assert not put(cache, 1) and cache.open(name(0))
    assert "keeps it locked" in caplog.text
    (cache.path / "draft").write_bytes(b"half")
    assert put(cache, 1) and not (cache.path / "draft").exists()


def test_processes_that_write_at_once_keep_the_limit_and_never_show_half_a_file(cache):
    script = (
        "import sys, pathlib; from tests.disk.test_folder import *\n"
        "cache = CacheFolder(pathlib.Path(sys.argv[1]), 55_000, '')\n"
        "for number in np.random.default_rng(int(sys.argv[2])).integers(0, 12, 150).tolist():\n"
        "    assert put(cache, number)\n"
        "    found = cache.open(name(number ^ 1))\n"
        "    assert not found or (found.read() == payload(number ^ 1)).all()\n"
    )
    words = [sys.executable, "-c", script, str(cache.path)]
    writers = [subprocess.Popen([*words, str(n)], stderr=subprocess.PIPE) for n in range(3)]
    assert [(own.communicate()[1], own.returncode) for own in writers] == [(b"", 0)] * 3
    assert 40_000 < sum(file.size_bytes for file in cache.files()) <= 56_000
