"""Ways in which a cache's files go bad. Each takes the list of them."""

import errno
import os
import shutil


def entries(root):
    return sorted(path for path in root.glob("*-v1/*") if len(path.name) >= 64)


def _flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 4
    path.write_bytes(data)


def _each(change):
    return lambda paths: [change(path) for path in paths]


def _exchange(paths):
    """Gives each file the whole and valid contents of another entry."""
    contents = [path.read_bytes() for path in paths]
    assert len(paths) > 1
    for path, other in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(other)


def _fifo(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "a flipped bit": _each(lambda path: _flip(path, path.stat().st_size // 3)),
    "a flipped bit in the trailer": _each(lambda path: _flip(path, -50)),
    "another version": _each(lambda path: _flip(path, -2)),
    "torn": _each(lambda path: os.truncate(path, path.stat().st_size // 2)),
    "empty": _each(lambda path: os.truncate(path, 0)),
    "zeros, as after a crash": _each(lambda path: path.write_bytes(bytes(path.stat().st_size))),
    "another entry's": _exchange,
    "writable by others": _each(lambda path: path.chmod(0o666)),
    "a FIFO": _each(_fifo),
}


def fill_the_disk(monkeypatch):
    """It seems to have room, and then a write fails halfway."""

    def write_entry(file, *_):
        file.write(b"half of it")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("samebit.disk.folder.write_entry", write_entry)


def leave_free(monkeypatch, free_bytes):
    usage = shutil.disk_usage("/")._replace(total=10**6, free=10**5 + free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
