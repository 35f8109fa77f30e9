"""Allocates each layer's cache, and sorts the layers by the kind of cache that they use."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from samebit.backends.base import AttentionSpec, Backend, CacheLayer, CacheSpec, KVFormat
from samebit.disk.places import kv_folder
from samebit.runner.disk import BlockFiles
from samebit.runner.swap import BlockCodec, BlockSwapper
from samebit.step import CacheKind, MemoryPlan, PerKind, Transfer


def freed_window(specs: Sequence[CacheSpec], backend: Backend) -> int | None:
    """Returns the window behind which windowed layers need no blocks, if they can free any."""
    windows = [spec.window for spec in specs if isinstance(spec, AttentionSpec) and spec.window]
    return max(windows, default=None) if backend.frees_windows else None


def cache_bytes(
    specs: Sequence[CacheSpec], backend: Backend, kv_format: KVFormat, block_size: int
) -> PerKind:
    """Returns the size of one block of each kind, over all layers."""
    sizes = [0] * len(CacheKind)
    for spec in specs:
        kind = _kind(spec, frees_windows=backend.frees_windows)
        sizes[kind] += _block_bytes(spec, backend, kv_format, block_size)
    return PerKind(*sizes)


class LayerCaches:
    """A model's KV caches and recurrent states, with their swap space and disk tier."""

    def __init__(
        self, specs: Sequence[CacheSpec], backend: Backend, plan: MemoryPlan, rank: int = 0
    ) -> None:
        self.layers: list[CacheLayer] = []
        self._codecs = {kind: BlockCodec() for kind in CacheKind}
        for spec in specs:
            kind = _kind(spec, frees_windows=plan.window is not None)
            blocks, slots = plan.capacities[kind], plan.block_size
            if isinstance(spec, AttentionSpec):
                layer = backend.kv_layer(spec.kv_shape, plan.kv_format, blocks * slots)
            else:
                layer, slots = backend.state_layer(spec, blocks), 1
            size = _block_bytes(spec, backend, plan.kv_format, plan.block_size)
            self.layers.append(layer)
            self._codecs[kind].add(layer, slots, size)
        self.swappers = {
            kind: BlockSwapper(codec, backend.page_store(codec.size_bytes))
            for kind, codec in self._codecs.items()
            if codec.layers and plan.swap_pages[kind]
        }
        self.files = BlockFiles(kv_folder(*plan.disk), rank) if plan.disk else None

    def spill(self, transfer: Transfer) -> bool:
        """Returns whether it succeeded. A kind without layers has nothing to copy."""
        (block, page, kind), codec = transfer, self._codecs[transfer.kind]
        if isinstance(page, int):
            return not codec.layers or self.swappers[kind].spill(block, page)
        assert self.files
        self.files.write(page, codec.save(block, np.empty(codec.size_bytes, np.uint8)))
        return True

    def restore(self, transfer: Transfer) -> bool:
        (block, page, kind), codec = transfer, self._codecs[transfer.kind]
        if isinstance(page, int):
            return not codec.layers or self.swappers[kind].restore(block, page)
        assert self.files
        if (data := self.files.read(page, codec.size_bytes)) is not None:
            codec.restore(block, data)
        return data is not None

    def discard(self, blocks: Mapping[CacheKind, Sequence[range]]) -> None:
        for kind, runs in blocks.items():
            for (layer, slots, _), run in product(self._codecs[kind].layers, runs):
                layer.discard(run.start * slots, run.stop * slots)
        for swapper in self.swappers.values():
            swapper.clear()


def _kind(spec: CacheSpec, *, frees_windows: bool) -> CacheKind:
    if not isinstance(spec, AttentionSpec):
        return CacheKind.STATE
    return CacheKind.WINDOW if spec.window and frees_windows else CacheKind.FULL


def _block_bytes(spec: CacheSpec, backend: Backend, kv_format: KVFormat, block_size: int) -> int:
    if isinstance(spec, AttentionSpec):
        return block_size * backend.kv_slot_bytes(spec.kv_shape, kv_format)
    return backend.state_bytes(spec)
