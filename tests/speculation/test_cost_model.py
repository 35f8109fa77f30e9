"""Draft length adapts to acceptance, load and the machine. Step times here are simulated."""

import math
import random
from functools import cache

import pytest

from samebit.sampling import SamplerOutput
from samebit.scheduler.scheduler import Progress
from samebit.speculation.cost_model import pass_cost
from samebit.speculation.drafter import Drafter, DraftToken
from samebit.speculation.speculator import Speculator
from samebit.step import Chunk, ChunkResult, ModelInput, StepPlan, StepResult
from tests.support.simulator import make_sequence

RIGHT, WRONG = 1, 2


class Coin(Drafter):
    """A drafter whose tokens are correct with probability `accuracy`."""

    def __init__(self, cost, accuracy, balance):
        self.balance = balance  # of the machine
        self.cost, self.accuracy, self.random, self.spent = cost, accuracy, random.Random(0), 0.0

    def propose(self, drafts):
        self.spent += self.cost * pass_cost(len(drafts), self.balance)
        return {
            s: DraftToken(RIGHT if self.random.random() < self.accuracy else WRONG, 0)
            for s in drafts
        }


@cache
def decoding(drafts):
    return Chunk(0, ModelInput(0, (0,) * (1 + drafts)), (), (), drafts)


def play(speculator, streams=1, steps=400):
    """Returns the mean draft length, and the speed against not drafting."""
    sequences = [make_sequence(i, [0], 10**6) for i in range(streams)]
    balance, noise = speculator.drafters[0].balance, random.Random(1)
    drafted = tokens = 0
    cost = -speculator.drafters[0].spent
    for _ in range(steps):
        drafts = speculator.propose(dict.fromkeys(sequences, 10**6), streams)
        kept = [[*drafts.get(s, ()), WRONG].index(WRONG) + 1 for s in sequences]
        progress = [
            Progress(s, samples=(SamplerOutput(RIGHT),) * n)
            for s, n in zip(sequences, kept, strict=True)
        ]
        drafted += (rows := sum(map(len, drafts.values())))
        stall = 20 if noise.random() < 0.03 else 1
        seconds = pass_cost(streams + rows, balance) * noise.lognormvariate(-3, 0.1) * stall
        plan = StepPlan(tuple(decoding(len(drafts.get(s, ()))) for s in sequences))
        speculator.learn(plan, StepResult((ChunkResult(),) * streams, (), seconds), progress)
        speculator.retain(range(streams))
        tokens, cost = tokens + sum(kept), cost + pass_cost(streams + rows, balance)
    speed = tokens / (cost + speculator.drafters[0].spent) / (streams / pass_cost(streams, balance))
    return drafted / steps / streams, speed


def speculator_with(cost, accuracy, balance=6):
    coin = Coin(cost, accuracy, balance)
    return Speculator([coin], 8, vocab_size=3, clock=lambda: coin.spent * math.exp(-3))


def test_drafts_are_longer_the_more_often_they_are_accepted():
    lengths = [play(speculator_with(0.08, accuracy))[0] for accuracy in (0.05, 0.5, 0.8, 1.0)]
    assert lengths == sorted(lengths) and lengths[0] < 0.5 and lengths[-1] > 5


def test_a_drafter_that_keeps_failing_is_seldom_asked():
    speculator = speculator_with(0.08, accuracy=None)  # so each draft costs time, and then raises
    assert play(speculator)[1] > 0.95


def test_drafts_give_way_to_load():
    lengths = [play(speculator_with(0.08, 0.7), streams)[0] for streams in (1, 4, 32)]
    assert lengths == sorted(lengths, reverse=True) and lengths[-1] == 0


def test_drafts_are_longer_on_a_machine_where_rows_are_cheap():
    lengths = [play(speculator_with(0, 0.7, balance))[0] for balance in (2, 6, 30)]
    assert lengths[0] + 1 < lengths[1] < lengths[2] - 1


@pytest.mark.parametrize("balance", [2.5, 6, 30])
@pytest.mark.parametrize("streams", [1, 8, 40])
@pytest.mark.parametrize("cost", [0, 0.08, 1])
@pytest.mark.parametrize("accuracy", [0, 0.2, 0.6])
def test_no_drafter_costs_over_five_percent(cost, accuracy, streams, balance):
    assert play(speculator_with(cost, accuracy, balance), streams)[1] > 0.95


@pytest.mark.parametrize("cost", [0, 0.08])
def test_a_drafter_that_was_given_up_on_gets_another_chance(cost):
    speculator = speculator_with(cost, 0)
    assert play(speculator)[0] < 0.5
    speculator.drafters[0].accuracy = 0.9
    assert play(speculator)[1] > 1.8


def test_a_drafter_that_is_slower_than_its_size_says_is_found_out():
    speculator = speculator_with(0.1, 0.8)
    speculator.drafters[0].cost = 1.2
    play(speculator)
    assert play(speculator)[1] > 0.97
