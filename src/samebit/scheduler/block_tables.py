"""Allocates every kind of cache to sequences, reusing the prefix cache where possible."""

from collections.abc import Collection, Mapping
from itertools import product

from samebit.cache.disk import DiskTier
from samebit.cache.keys import BlockKey
from samebit.cache.pool import blocks_for
from samebit.cache.tiers import TieredCache
from samebit.scheduler.caches.attention import FullAttentionManager, SlidingWindowManager
from samebit.scheduler.caches.base import CacheManager
from samebit.scheduler.caches.recurrent import RecurrentStateManager
from samebit.scheduler.sequence import Sequence
from samebit.step import CacheKind, Chunk, MemoryPlan, Transfer


class BlockTables:
    """Keeps the managers of a model's kinds of cache in step: a sequence gets all or none.

    Windowed and recurrent layers can resume only at some positions. A sequence's `checkpoints` ask
    for those: the end of its first message, and wherever another prompt is seen to part from it.
    A model without full attention still has that manager, whose blocks take no memory and whose
    keys show where prompts part.
    """

    def __init__(
        self,
        plan: MemoryPlan,
        *,
        caching: bool,
        message_end_ids: Collection[int] = (),
        disk: DiskTier | None = None,
    ) -> None:
        def cache(kind: CacheKind) -> TieredCache:
            return TieredCache(kind, plan.capacities[kind], plan.swap_pages[kind], disk)

        size = plan.block_size
        self.block_size, self.caching, self._disk = size, caching, disk
        self.managers: list[CacheManager] = [
            FullAttentionManager(cache(CacheKind.FULL), size, caching=caching)
        ]
        if plan.window:
            self.managers.append(
                SlidingWindowManager(
                    cache(CacheKind.WINDOW),
                    size,
                    caching=caching,
                    window=plan.window,
                    max_rows=plan.max_rows,
                )
            )
        if plan.state_slots:
            self.managers.append(
                RecurrentStateManager(cache(CacheKind.STATE), size, caching=caching)
            )
        self.pool = self.managers[0].pool
        self._caches = {manager.cache.kind: manager.cache for manager in self.managers}
        self._message_end_ids = message_end_ids if len(self.managers) > 1 else ()

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(cache.pool.held / cache.pool.capacity for cache in self._caches.values())

    @property
    def spills(self) -> tuple[Transfer, ...]:
        """The blocks that the next step must copy to lower tiers, before it writes any."""
        evicted = (spill for cache in self._caches.values() for spill in cache.swap.spills)
        return (*evicted, *(self._disk.writes if self._disk else ()))

    @property
    def used_files(self) -> tuple[str, ...]:
        return tuple(self._disk.used) if self._disk else ()

    def commit_spills(self, failed: Collection[Transfer]) -> None:
        for cache in self._caches.values():
            cache.swap.commit_spills(failed)
        if self._disk:
            self._disk.clear_plans()

    def blocks_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.block_size)

    def unwritten_keys(self, sequence: Sequence) -> list[BlockKey]:
        """Returns the keys of the blocks that a running sequence will yet compute or restore."""
        start = 0 if sequence.restores else sequence.num_computed_tokens
        return self._keys(sequence, start, sequence.num_tokens)

    def waits(self, sequence: Sequence, writers: Mapping[BlockKey, Sequence]) -> bool:
        """Returns whether another sequence is about to cache more of this one's beginning.

        That one then gets a checkpoint where they part. `writers` has the unwritten keys.
        """
        keys = self._keys(sequence, 0, sequence.first_logits_position)
        shared = next((n for n in range(len(keys), 0, -1) if keys[n - 1] in writers), 0)
        if not shared:
            return False
        writer, end = writers[keys[shared - 1]], shared * self.block_size
        if end > writer.num_computed_tokens and self._hit(keys)[0] >= shared:
            return False
        writer.checkpoints.add(end)
        return True

    def attach(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence after its longest hit. Returns False if it does not fit."""
        keys = self._keys(sequence, 0, sequence.first_logits_position)
        hit, seen = self._hit(keys)
        del keys[hit:]
        if not all(manager.can_attach(sequence, keys) for manager in self.managers):
            return False
        sequence.restores = tuple(t for own in self.managers for t in own.attach(sequence, keys))
        sequence.num_computed_tokens = hit * self.block_size
        if self._disk:
            self._disk.mark_used([*self._caches], keys)  # or its own new blocks could evict them
            for (kind, cache), key in product(self._caches.items(), keys):
                if (block := cache.pool.find(key)) is not None:
                    self._disk.refill(kind, block, key)
        ids = sequence.prompt.token_ids
        ends = [ids.index(token) for token in self._message_end_ids if token in ids]
        sequence.checkpoints |= {seen * self.block_size, min(ends, default=0)}
        sequence.checkpoints.update(span.end for span in sequence.prompt.images[-1:])
        return True

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for the next chunk of `tokens` in all. Returns False if a pool is full."""
        for manager in self.managers:
            if not manager.can_extend(sequence, tokens):
                return False
        for manager in self.managers:
            manager.extend(sequence, tokens)
        return True

    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Gives a chunk its block tables. Call it after all of a step's other allocations."""
        for manager in self.managers:
            chunk = manager.place(sequence, chunk)
        return chunk

    def lend(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Places a drafter's chunk where the next step will write, and changes nothing.

        It must lie past the computed tokens, within what `extend` has made room for. While there
        are `spills`, those places may still hold what must be saved.
        """
        for manager in self.managers:
            chunk = manager.lend(sequence, chunk)
        return chunk

    def advance(self, sequence: Sequence, computed: int) -> None:
        """After a successful step, publishes what it wrote and frees that of rejected drafts."""
        for manager in self.managers:
            manager.advance(sequence, computed)
        self._release_pages(sequence)
        sequence.num_computed_tokens = computed

    def detach(self, sequence: Sequence, failed: Collection[Transfer] = ()) -> None:
        """Frees a sequence's blocks. Published ones stay cached, but not pages that `failed`."""
        for transfer in failed:
            self._caches[transfer.kind].withdraw(transfer)
        if self._disk:
            keys = self._keys(sequence, 0, sequence.num_computed_tokens)
            self._disk.mark_used([*self._caches], keys)
        for manager in self.managers:
            manager.detach(sequence)
        self._release_pages(sequence)
        sequence.num_computed_tokens = 0

    def forget(self) -> None:
        """Empties the prefix cache, but for its disk tier."""
        for cache in self._caches.values():
            cache.forget()
        if self._disk:
            self._disk.clear_plans()  # their blocks may now be discarded

    def vacant(self) -> dict[CacheKind, list[range]]:
        """Returns the blocks whose memory may be discarded."""
        return {kind: cache.pool.vacant() for kind, cache in self._caches.items()}

    def check_invariants(self, running: Collection[Sequence]) -> None:
        """Asserts that the pools agree with the block tables. Call it between steps."""
        for manager in self.managers:
            holdings = manager.holdings()
            assert holdings.keys() == set(running)
            manager.pool.check_invariants(holdings.values())
            restores = (t for own in running for t in own.restores if t.kind is manager.cache.kind)
            manager.cache.swap.pages.check_invariants(
                [[t.page] for t in restores if isinstance(t.page, int)]
            )
        tables = self.managers[0].holdings().items()
        assert all(len(blocks) <= self.blocks_for(own.num_tokens) for own, blocks in tables)

    def _hit(self, keys: list[BlockKey]) -> tuple[int, int]:
        """Returns after how many blocks all layers can resume, and full attention alone."""
        seen = max(self.managers[0].hits(keys))
        others = [manager.hits(keys[:seen]) for manager in self.managers[1:]]
        return next(n for n in range(seen, -1, -1) if all(n in own for own in others)), seen

    def _release_pages(self, sequence: Sequence) -> None:
        for transfer in reversed(sequence.restores):
            self._caches[transfer.kind].release(transfer)
        sequence.restores = ()

    def _keys(self, sequence: Sequence, start: int, end: int) -> list[BlockKey]:
        """Returns the keys of the blocks that end in (start, end], or none if caching is off."""
        first, last = start // self.block_size, end // self.block_size
        return sequence.keys(first, last, self.block_size) if self.caching and first < last else []
