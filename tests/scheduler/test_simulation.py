import os
from collections import Counter

import pytest

from samebit.cache.pool import BlockPool
from samebit.cache.swap import SwapTier
from samebit.scheduler import scheduler, sequence
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.caches.attention import SlidingWindowManager
from samebit.scheduler.caches.recurrent import RecurrentStateManager
from samebit.scheduler.scheduler import Scheduler, SchedulerCounts
from samebit.step import CacheKind, StateSlots, StateWrite
from tests.support import simulator
from tests.support.simulator import Simulation

SEEDS = int(os.environ.get("SAMEBIT_SIMULATION_SEEDS", 250))


def test_every_read_finds_what_it_should_and_no_block_leaks():
    seen = Counter()
    for seed in range(SEEDS):
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"Replay with Simulation({seed}).run()")
            raise
    events = ["abort while running", "abort while waiting", "reset", "fault", "failed draft"]
    events += ["stop", "length", "abort", "late mask", "late draft", *vars(SchedulerCounts())]
    events += ["rerun", "hit behind a window", "hit on a snapshot", "drafted in place"]
    events += [f"{kind.name} restored" for kind in CacheKind]
    assert all(seen[event] > SEEDS / 10 for event in events), seen


def key_without_parent(patch):
    real = sequence.block_key
    patch.setattr(sequence, "block_key", lambda parent, block: real(b"", block))


def key_without_salt(patch):
    patch.setattr(simulator, "root_key", lambda model, salt: b"")


def publishing_after_a_failure(patch):
    real = Scheduler._commit_chunk

    def commit(self, chunk, result):
        return real(self, chunk, result._replace(error=None))._replace(error=result.error)

    patch.setattr(Scheduler, "_commit_chunk", commit)


def publishing_rejected_drafts(patch):
    real = BlockTables.advance
    patch.setattr(
        BlockTables, "advance", lambda self, s, n: real(self, s, n + (n == s.num_tokens - 1))
    )


def writing_files_after_a_reset(patch):
    def forget(self):
        for manager in self.managers:
            manager.cache.forget()

    patch.setattr(BlockTables, "forget", forget)


def lending_the_current_state(patch):
    def lend(self, sequence, chunk):
        write = StateWrite(chunk.input.end, self._states[sequence].current or 0)
        return chunk._replace(states=StateSlots(None, (write,)))

    patch.setattr(RecurrentStateManager, "lend", lend)


def trusting_a_failed_spill(patch):
    real = SwapTier.commit_spills
    patch.setattr(SwapTier, "commit_spills", lambda self, failed: real(self, ()))


def keeping_a_bad_page(patch):
    patch.setattr(BlockPool, "withdraw", lambda self, block: None)


def drafting_past_a_late_mask(patch):
    patch.setattr(scheduler, "_while_ready", lambda sequence, drafts: drafts)


def leaking_a_block(patch):
    real = BlockPool.release
    patch.setattr(BlockPool, "release", lambda self, blocks: real(self, blocks[:4]))


def freeing_a_window_too_soon(patch):
    def first(self, count):
        return max(0, count * self.block_size + 2 - self._window) // self.block_size

    patch.setattr(SlidingWindowManager, "_first", first)


def keeping_the_state_of_rejected_drafts(patch):
    real = RecurrentStateManager.advance

    def advance(self, sequence, computed):
        real(self, sequence, min(sequence.num_tokens, self._states[sequence].writes[-1].position))

    patch.setattr(RecurrentStateManager, "advance", advance)


def resuming_from_an_older_snapshot(patch):
    def publish(self, sequence, state):
        count = min(state.position + self.block_size, sequence.num_tokens) // self.block_size
        return self.pool.publish(state.slot, *sequence.keys(count - 1, count, self.block_size))

    patch.setattr(RecurrentStateManager, "_publish", publish)


@pytest.mark.parametrize(
    "plant",
    [
        key_without_parent,
        key_without_salt,
        publishing_after_a_failure,
        publishing_rejected_drafts,
        trusting_a_failed_spill,
        writing_files_after_a_reset,
        lending_the_current_state,
        keeping_a_bad_page,
        drafting_past_a_late_mask,
        leaking_a_block,
        freeing_a_window_too_soon,
        keeping_the_state_of_rejected_drafts,
        resuming_from_an_older_snapshot,
    ],
)
def test_the_simulator_catches_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        [Simulation(seed).run() for seed in range(300)]
