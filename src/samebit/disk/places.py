"""Where the caches are on disk. A new format gets a new folder."""

import os
from pathlib import Path

from samebit.disk.folder import CacheFolder

CACHE_VARIABLE = "SAMEBIT_CACHE_DIR"


def weight_folder(max_gib: float = 0) -> CacheFolder:
    root = os.environ.get(CACHE_VARIABLE)
    root = root or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samebit")
    return _folder(root, "weights-v1", max_gib, "The weight cache")


def kv_folder(root: str, max_gib: float = 0) -> CacheFolder:
    return _folder(root, "kv-v1", max_gib, "The KV cache")


def _folder(root: str, name: str, max_gib: float, title: str) -> CacheFolder:
    """`root` may also be the cache's own subfolder, which is what messages show."""
    path = Path(os.path.expanduser(root)).absolute()
    path = path if path.name == name else path / name
    return CacheFolder(path, int(max_gib * 2**30), title)
