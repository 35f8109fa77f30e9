"""Runs the real scheduler and cache against a fake runner, with faults drawn from one seed.

A fake KV slot holds a hash of its sequence's salt and of every token up to it. The runner reads
each slot that real attention would, and asserts that it holds what that sequence expects. A fake
recurrent state is the same hash, of its last position. A fake image has one number in all its rows.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from samebit import SamplingParams
from samebit.cache.disk import DiskTier
from samebit.cache.keys import root_key
from samebit.engine.images import ImageFeatures
from samebit.sampling import SamplerInput, SamplerInputBuilder, SamplerOutput
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.budget import SchedulerLimits
from samebit.scheduler.caches import attention, recurrent
from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.sequence import Finish, Sequence
from samebit.step import (
    CacheKind,
    Chunk,
    ChunkResult,
    ImageSpan,
    MemoryPlan,
    ModelInput,
    PerKind,
    StepResult,
    Tile,
    Transfer,
)

TOKENS = 5  # so few that sequences often share what they generate
STOP = 0
LONGEST_IMAGE = 4


@dataclass
class StopAtZero:
    """A stop checker that treats token 0 as end-of-sequence."""

    enabled: bool

    def accept(self, token_id):
        return Finish("stop") if self.enabled and token_id == STOP else None


@dataclass
class LateMasks:
    """A mask source whose masks become ready after a random number of polls."""

    random: random.Random
    seen: Counter
    ready: set = field(default_factory=set)

    def is_ready(self, output_ids, drafts):
        if self.random.random() < 0.6:
            self.ready.add((*output_ids, *drafts))
        is_ready = (*output_ids, *drafts) in self.ready
        self.seen["late draft" if drafts else "late mask"] += not is_ready
        return is_ready

    def allowed_bits(self, output_ids, drafts):
        assert (*output_ids, *drafts) in self.ready, "sampled without its mask"


class FakeEncoder:
    """Takes a few pieces of work to give back a tile's pixels as its rows."""

    def encode(self, pixels):
        yield from [2.0] * len(pixels)
        return pixels[:, 0, :1].astype(np.float32)


def make_sequence(
    number, prompt, max_tokens, *, salt=None, seed=0, scored=False, stops=False, masks=None, **own
):
    return Sequence(
        id=number,
        prompt=ModelInput(0, tuple(prompt)),
        root_key=root_key("model", salt),
        max_tokens=max_tokens,
        sampler_builder=SamplerInputBuilder(SamplingParams(**own), seed, prompt, set()).for_choice(
            0, masks
        ),
        stop_checker=StopAtZero(stops),
        num_prompt_logprobs=0 if scored else None,
    )


def states(salt, tokens, images=()):
    """Returns what each position's KV slot should hold."""
    result, state = [], len(salt or "")
    seen = {span.start: span.tile.digest for span in images}
    for position, token in enumerate(tokens):
        image = int.from_bytes(seen.get(position, b""))
        result.append(state := hash((state, token, image) if image else (state, token)))
    return result


def next_token(state, seed, position):
    return hash((state, seed, position)) // 7 % TOKENS


@dataclass
class Client:
    """A sequence, with the output that it would get if it ran alone."""

    sequence: Sequence
    tokens: list
    states: list
    output: list = field(default_factory=list)
    scores: list = field(default_factory=list)


class Simulation:
    """One seeded run of random requests, limits and faults against the real scheduler."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        block_size, blocks = rng.choice([1, 2, 3, 4, 8]), rng.randint(3, 14)
        pages, caching = rng.choice([0, 0, 1, 5, 40]), rng.random() < 0.85
        rows, window = rng.randint(1, 30), rng.choice([None, None, 1, 3, 9])
        self.has_images, self.is_two_way = rng.random() < 0.4, rng.random() < 0.5
        max_rows = rows + LONGEST_IMAGE * (self.has_images and self.is_two_way)
        span = attention.window_span(window, max_rows, block_size) if window else 0
        self.images = ImageFeatures(FakeEncoder(), 1, rng.choice([0, 30, 1000]), is_shared=caching)
        self.plan = MemoryPlan(
            *("float16", blocks, block_size, max_rows, blocks * block_size),
            window=window,
            window_blocks=window and min(blocks, span + rng.choice([0, 0, 5])),
            state_slots=rng.choice([0, 0, 0, 3, 7, 20]),
            swap_pages=PerKind(pages, pages, pages),
        )
        self.disk = {}  # by page or file name, and kind
        files = DiskTier("", lambda name: any((name, kind) in self.disk for kind in CacheKind), 100)
        self.tables = BlockTables(
            self.plan,
            caching=caching,
            message_end_ids=[STOP],
            disk=files if self.chance(0.4) else None,
        )
        depth = rng.choice([3, 1e9])
        self.scheduler = Scheduler(
            SchedulerLimits(
                *(rng.randint(1, 8), rows, lambda at: 1 + at / depth),
                max_step_lookups=rng.choice([1, 20, 1000]),
                max_step_listed_ids=rng.choice([4, 1000]),
            ),
            self.tables,
        )
        self.drafting = rng.random() < 0.6
        self.longest = block_size * blocks
        self.stems = [[rng.randrange(TOKENS) for _ in range(self.longest)] for _ in range(2)]
        self.memory = {}
        self.clients = {}
        self.prompt_keys = {}
        self.seen = Counter()

    @mock.patch.object(attention, "KEPT_TOKENS", 4)
    @mock.patch.object(recurrent, "SNAPSHOT_DISTANCES", (2, 12))
    @mock.patch.object(recurrent, "MAX_DRAFTS", 4)
    def run(self, requests=25):
        arrivals = list(range(requests))
        for _ in range(20_000):
            while arrivals and self.random.random() < 0.5:
                self.arrive(arrivals.pop())
            self.inject_faults()
            if self.scheduler.has_work:
                self.step()
            elif not arrivals:
                break
            self.scheduler.check_invariants()
        assert not self.clients, "some sequences never finished"
        assert self.tables.usage == 0
        return self.seen + Counter(vars(self.scheduler.counts))

    def arrive(self, number):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randint(1, self.longest - 1)]
        if rng.random() < 0.4:
            prompt[rng.randrange(len(prompt))] = rng.randrange(TOKENS)
        max_tokens = rng.randint(0, self.longest - len(prompt))
        salt, seed, stops = (
            rng.choice([None, None, None, "s"]),
            rng.randrange(2),
            rng.random() < 0.3,
        )
        images = self.place_images(prompt) if self.has_images else ()
        tokens = list(prompt)
        for position in range(max_tokens):
            tokens.append(next_token(states(salt, tokens, images)[-1], seed, position))
            if stops and tokens[-1] == STOP:
                break
        sequence = make_sequence(
            number,
            prompt,
            max_tokens,
            salt=salt,
            seed=seed,
            scored=rng.random() < 0.2,
            stops=stops,
            masks=LateMasks(rng, self.seen) if self.chance(0.2) else None,
            repetition_penalty=rng.choice([1, 1, 2]),
        )
        sequence.priority = rng.choice([0, 0, 0, -1, 1])
        sequence.prompt = replace(sequence.prompt, images=images)
        sequence.features = self.images.finder(sequence.root_key, number)
        sequence.prompt_keys = self.prompt_keys.setdefault((salt, *prompt, *images), [])
        if len(tokens) > len(prompt) and self.chance(0.2):
            self.set_expected_ids(sequence, tokens)
        self.stems.append(tokens)  # a later prompt may continue this one, as a chat does
        self.clients[number] = Client(sequence, tokens, states(salt, tokens, images))
        self.scheduler.add(sequence)

    def place_images(self, prompt):
        """They are at few places and of few kinds, so that prompts share some."""
        images = []
        for start, size in ((0, 1), (2, LONGEST_IMAGE), (6, 3), (17, LONGEST_IMAGE)):
            if start + size <= len(prompt) and self.chance(0.8):
                tile = Tile.of(b"", np.full((size, 1, 3), self.chance(0.8), np.uint8))
                images.append(ImageSpan(start, start + size, tile, is_two_way=self.is_two_way))
                prompt[start : start + size] = [0] * size
        return tuple(images)

    def encode_image(self):
        if encoding := self.scheduler.encoding:
            self.scheduler.counts.encoded_tiles += self.images.advance(encoding)

    def check_images(self, chunk):
        given = chunk.input
        for span, rows in zip(given.images, chunk.features, strict=True):
            assert span.end <= given.end or not span.is_two_way, "an image is cut"
            assert (rows.start, rows.end) == (
                max(span.start, given.start),
                min(span.end, given.end),
            )
            assert {*np.frombuffer(rows.data, np.float32)} == {span.tile.pixels[0, 0, 0]}

    def set_expected_ids(self, sequence, tokens):
        """Gives the sequence a recorded output. If that is wrong, it ends at the wrong token."""
        expected, start = tokens[sequence.prompt.end :], sequence.prompt.end
        if self.chance(0.5):
            wrong = self.random.randrange(len(expected))
            expected[wrong] = (expected[wrong] + 1) % TOKENS
            del tokens[start + wrong + 1 :]
        sequence.expected_ids = tuple(expected)

    def inject_faults(self):
        if self.clients and self.random.random() < 0.04:
            client = self.clients.pop(self.random.choice(list(self.clients)))
            self.seen[
                "abort while running"
                if client.sequence.id in self.scheduler.running
                else "abort while waiting"
            ] += 1
            self.scheduler.remove(client.sequence)
        if self.random.random() < 0.01:
            self.seen["reset"] += 1
            self.tables.forget()
            self.images.forget()
            for kind, runs in self.tables.vacant().items():
                for block in (block for run in runs for block in run):
                    self.memory.update(dict.fromkeys(self.slots_of(Transfer(block, 0, kind))))

    def propose(self, room, rows):
        """Returns mostly correct drafts, and sometimes more than there is room for."""
        drafts = {}
        for sequence in room:
            truth = self.clients[sequence.id].tokens[sequence.num_tokens :] + [1] * 6
            proposed = truth[: self.random.randint(0, 6)]
            drafts[sequence] = [
                t if self.chance(0.8) else self.random.randrange(TOKENS) for t in proposed
            ]
            if self.chance(0.5):
                self.draft_in_place(sequence, self.random.randint(0, 3))
        return drafts

    def draft_in_place(self, sequence, drafts):
        """Leaves rubbish wherever a drafter that shares the cache may write."""
        start = sequence.num_computed_tokens
        end, is_decoding = start + 1 + drafts, sequence.num_tokens == start + 1
        if is_decoding and drafts < self.plan.max_rows and self.tables.extend(sequence, end):
            if self.tables.spills or sequence.restores:
                return
            chunk = Chunk(sequence.id, ModelInput(start, (0,) * (end - start)), (), ())
            chunk = self.tables.lend(sequence, chunk)
            kinds = [CacheKind.FULL, *([CacheKind.WINDOW] if self.plan.window else [])]
            slots = [self.slot(chunk, p, kind) for kind in kinds for p in range(start, end)]
            slots += [(CacheKind.STATE, slot, 0) for _, slot in chunk.states.writes]
            self.memory.update(dict.fromkeys(slots))
            self.seen["drafted in place"] += 1

    def chance(self, probability):
        return self.random.random() < probability

    def step(self):
        late = self.seen["late mask"]
        plan = self.scheduler.schedule(self.propose if self.drafting else None)
        sizes = [len(chunk.input.token_ids) for chunk in plan.chunks]
        assert sizes or self.seen["late mask"] > late or self.scheduler.encoding, "an empty step"
        assert all(sizes) and sum(sizes) <= self.plan.max_rows
        for chunk in plan.chunks:
            self.check_images(chunk)
        written = [place for chunk in plan.chunks for place, _ in self.writes(chunk)]
        written += [slot for c in plan.chunks for t in c.restores for slot in self.slots_of(t)]
        assert len(set(written)) == len(written), "two rows write one slot"
        unsaved = tuple(transfer for transfer in plan.spills if not self.spill(transfer))
        results = [self.restore(chunk) for chunk in plan.chunks]
        ready = [c for c, failure in zip(plan.chunks, results, strict=True) if not failure]
        if self.chance(0.05):  # the step fails as a whole, and its chunks run again without drafts
            self.seen["rerun"] += 1
            for chunk in ready:
                self.memory.update(self.writes(chunk))
            ready = [chunk.without_drafts() for chunk in ready]
        failures = [self.write(chunk) for chunk in ready]
        ran = iter([failure or self.read(c) for c, failure in zip(ready, failures, strict=True)])
        results = tuple(failure or next(ran) for failure in results)
        for progress in self.scheduler.commit(plan, StepResult(results, unsaved)):
            self.receive(progress)
        self.encode_image()

    def slot(self, chunk, position, kind=CacheKind.FULL):
        first, blocks = chunk.window if kind == CacheKind.WINDOW else (0, chunk.blocks)
        index, offset = divmod(position, self.tables.block_size)
        assert 0 <= index - first < len(blocks), "the table misses a position"
        assert 0 <= blocks[index - first] < self.plan.capacities[kind]
        return kind, blocks[index - first], offset

    def slots_of(self, transfer):
        count = 1 if transfer.kind == CacheKind.STATE else self.tables.block_size
        return [(transfer.kind, transfer.block, offset) for offset in range(count)]

    def writes(self, chunk):
        """Returns each slot that a chunk writes, with its contents."""
        expected, positions = self.expected(chunk), range(chunk.input.start, chunk.input.end)
        kinds = [CacheKind.FULL, *([CacheKind.WINDOW] if self.plan.window else [])]
        slots = [(self.slot(chunk, p, kind), expected[p]) for kind in kinds for p in positions]
        if self.plan.state_slots:
            ends = [position for position, _ in chunk.states.writes]
            assert (
                ends == sorted(set(ends)) and ends[0] > positions[0] and ends[-1] == len(expected)
            )
            slots += [((CacheKind.STATE, s, 0), expected[p - 1]) for p, s in chunk.states.writes]
        return slots

    def spill(self, transfer):
        """Saves a block. A failed write leaves stale contents, which must never be used."""
        is_file = isinstance(transfer.page, str)
        assert is_file or 0 <= transfer.page < self.plan.swap_pages[transfer.kind]
        if saved := self.chance(0.95):
            self.disk[transfer[1:]] = [self.memory.get(slot) for slot in self.slots_of(transfer)]
        return saved or is_file  # a file is written later, so its failure is not reported

    def restore(self, chunk):
        lost = tuple(t for t in chunk.restores if self.chance(0.05) or t[1:] not in self.disk)
        for transfer in chunk.restores:
            slots = self.slots_of(transfer)
            saved = [None] * len(slots) if transfer in lost else self.disk[transfer[1:]]
            if transfer in lost and isinstance(transfer.page, int):
                self.disk[transfer[1:]] = saved
            elif transfer in lost and self.chance(0.5):
                self.disk.pop(transfer[1:], None)  # a bad file is deleted, if it can be
            self.memory.update(zip(slots, saved, strict=True))
            self.seen[f"{transfer.kind.name} restored"] += 1
        return ChunkResult(failed_restores=lost) if lost else None

    def expected(self, chunk):
        """Returns what each of the chunk's positions should hold, including its drafts."""
        client, certain = self.clients[chunk.sequence_id], chunk.input.end - chunk.drafts
        own = chunk.without_drafts().input.token_ids
        assert list(own) == client.tokens[chunk.input.start : certain]
        result = client.states[:certain]
        for token in chunk.input.token_ids[len(own) :]:
            result.append(hash((result[-1], token)))
        return result

    def write(self, chunk):
        fails = self.chance(0.005)
        self.memory.update((slot, None if fails else value) for slot, value in self.writes(chunk))
        return ChunkResult(error="fault") if fails else None

    def read(self, chunk):
        start, end, expected = chunk.input.start, chunk.input.end, self.expected(chunk)
        found = [self.memory.get(self.slot(chunk, p)) for p in range(end)]
        assert found == expected, "a wrong KV read"
        is_hit = start > 0 and self.clients[chunk.sequence_id].sequence.cached_tokens is None
        if window := self.plan.window:
            for position in range(max(0, start + 1 - window), end):
                slot = self.slot(chunk, position, CacheKind.WINDOW)
                assert self.memory.get(slot) == expected[position], "a wrong read in the window"
            self.seen["hit behind a window"] += is_hit and chunk.window.first > 0
        if self.plan.state_slots:
            state = self.memory.get((CacheKind.STATE, chunk.states.read, 0))
            assert state == (expected[start - 1] if start else None), "a wrong state"
            self.seen["hit on a snapshot"] += is_hit
        samples = []
        for row, token, _ in chunk.logits_requests:
            assert 0 <= row < len(chunk.input.token_ids)
            state = found[chunk.input.start + row]
            drawn = (
                next_token(state, token.seed, token.position)
                if isinstance(token, SamplerInput)
                else token
            )
            samples.append(SamplerOutput(drawn, logprob=state))
        if chunk.drafts and self.chance(0.1):  # a draft's row fails, and leaves rubbish behind
            self.seen["failed draft"] += 1
            failed = self.random.randint(1, chunk.drafts)
            for slot, value in self.writes(chunk):
                self.memory[slot] = None if value in expected[-failed:] else value
            del samples[-failed:]
        return ChunkResult(tuple(samples))

    def receive(self, progress):
        client = self.clients[progress.sequence.id]
        client.output += [sample.token_id for sample in progress.samples]
        client.scores += [(sample.token_id, sample.logprob) for sample in progress.prompt_samples]
        if progress.finish:
            length = client.sequence.prompt.end
            assert client.output == client.tokens[length:]
            scores = list(zip(client.tokens[1:length], client.states, strict=False))
            assert client.scores == (scores if client.sequence.num_prompt_logprobs == 0 else [])
        if progress.finish or progress.error:
            self.seen[progress.error or progress.finish.reason] += 1
            del self.clients[progress.sequence.id]
