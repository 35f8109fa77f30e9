"""Loads and caches LoRA adapters. An adapter is identified by its contents, never its name."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from samebit.backends.base import Adapter
from samebit.engine.manifest import Origin
from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.adapter_data import AdapterData
from samebit.loading.hub import Hub, ModelSource
from samebit.loading.lora import CONFIG_FILE, WEIGHTS_FILE
from samebit.policy.requests import LORA_REQUEST
from samebit.policy.screening import Screen
from samebit.processing.chat.template_files import TEMPLATE_FILES

logger = logging.getLogger(__name__)

_FILES = (CONFIG_FILE, WEIGHTS_FILE, "special_tokens_map.json", *TEMPLATE_FILES)
# A file can be written twice within one clock tick, so a timestamp this recent is not trusted.
_SETTLED_NANOSECONDS = 2 * 10**9


@Screen("argument of LoRARequest", LORA_REQUEST).constructor()
@dataclass(frozen=True)
class LoRARequest:
    """Selects a LoRA adapter for a request, by folder or Hub id.

    If the adapter's files change, later requests use the new contents. The name and the number are
    only labels for the caller.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""


@dataclass(frozen=True)
class LoadedAdapter:
    """A LoRA adapter that is ready for use, with the digest that identifies it."""

    digest: str
    weights: Adapter  # in the form that the engine's executor takes
    data: AdapterData | None = None  # from which another engine can prepare it
    chat_conflict: str | None = None  # why it cannot be used for chats, if that is so
    origin: Origin | None = None  # known in the process that read it


class AdapterStore:
    """A thread-safe cache of loaded LoRA adapters.

    It keeps the `capacity` most recently used ones, and any other for as long as it is referenced.
    """

    def __init__(
        self,
        read: Callable[[Path], AdapterData] | None,
        prepare: Callable[[AdapterData], Adapter],
        find_conflict: Callable[[Path], str | None],
        capacity: int,
        hub: Hub,
    ) -> None:
        self._hub = hub
        self._read = read
        self._prepare = prepare
        self._find_conflict = find_conflict
        self._capacity = capacity
        self._by_digest: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[object, LoadedAdapter] = OrderedDict()  # by stamp, or by digest
        self._lock = threading.Lock()

    def resolve(self, request: object) -> LoadedAdapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest) or not isinstance(
            request.lora_path, str | os.PathLike
        ):
            message = f"lora_request must be a LoRARequest with a path, not {brief(request)}."
            raise InvalidRequestError(message, "lora_request")
        return self.load(os.fspath(request.lora_path))

    def load(self, path: str, revision: str | None = None) -> LoadedAdapter:
        if self._read is None:
            raise InvalidRequestError(
                "Adapters need --enable-lora, or enable_lora=True.", "lora_path"
            )
        try:
            source = ModelSource(path, revision, _FILES, self._hub)
            stamp = _file_stamp(folder := source.folder)
            with self._lock:
                adapter = self._recent.pop(stamp, None) or self._from_data(
                    self._read(folder), self._find_conflict(folder)
                )
                if stamp and stamp == _file_stamp(folder):
                    self._remember(stamp, adapter)
        except ModelError as error:
            message = f"Cannot load the adapter {brief(path, 200)}. {error}"
            raise InvalidRequestError(message, "lora_path") from error
        return replace(adapter, origin=Origin.of(path, source.commit))

    def adopt(self, digest: str, fetch: Callable[[], AdapterData]) -> LoadedAdapter:
        """Returns an adapter that another process has read. Calls `fetch` if it is not cached."""
        with self._lock:
            weights = self._by_digest.get(digest)
            adapter = LoadedAdapter(digest, weights) if weights else self._from_data(fetch())
            self._remember(digest, adapter)
        return adapter

    def carry_over(self, adapter: LoadedAdapter) -> LoadedAdapter:
        """Prepares an adapter of the engine that this one replaces."""
        assert adapter.data
        with self._lock:
            return replace(adapter, weights=self._from_data(adapter.data).weights)

    def close(self) -> None:
        """Lets go of the model's weights, which adapters refer to."""
        with self._lock:
            self._prepare = lambda data: data
            self._recent.clear()
            self._by_digest.clear()

    def _from_data(self, data: AdapterData, chat_conflict: str | None = None) -> LoadedAdapter:
        if (weights := self._by_digest.get(data.digest)) is None:
            self._by_digest[data.digest] = weights = self._prepare(data)
        if chat_conflict:
            logger.warning("%s", chat_conflict)
        return LoadedAdapter(data.digest, weights, data, chat_conflict)

    def _remember(self, key: object, adapter: LoadedAdapter) -> None:
        self._recent[key] = adapter
        self._recent.move_to_end(key)
        if len(self._recent) > self._capacity:
            self._recent.popitem(last=False)


def _file_stamp(folder: Path) -> object:
    """Returns a value that changes when the adapter's files do, or None if none is reliable."""
    try:
        files = [path.stat() for name in _FILES if (path := folder / name).exists()]
    except OSError:
        return None
    if not files or any(time.time_ns() - file.st_ctime_ns < _SETTLED_NANOSECONDS for file in files):
        return None
    return tuple((file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns) for file in files)
