from samebit.sampling.draw import Pick
from samebit.scheduler.budget import SchedulerLimits
from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.tables import BlockTables
from samebit.step import ChunkResult, StepResult
from tests.support.simulator import make_sequence


def scheduler_with(*sequences, blocks=100, max_sequences=8, budget=100):
    scheduler = Scheduler(
        SchedulerLimits(max_sequences, budget),
        BlockTables(blocks=blocks, block_size=4, caching=True),
    )
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def step(scheduler):
    """Returns the positions that each sequence computed."""
    plan = scheduler.schedule()
    results = [ChunkResult((Pick(9),) * len(chunk.queries)) for chunk in plan.chunks]
    scheduler.commit(plan, StepResult(tuple(results)))
    return {chunk.sequence_id: (chunk.input.start, chunk.input.end) for chunk in plan.chunks}


def test_a_long_prompt_is_chunked_and_does_not_stop_decoding():
    scheduler = scheduler_with(make_sequence(0, [1], 9), make_sequence(1, range(20), 1), budget=8)
    assert [step(scheduler) for _ in range(3)] == [
        {0: (0, 1), 1: (0, 7)},
        {0: (1, 2), 1: (7, 14)},
        {0: (2, 3), 1: (14, 20)},
    ]


def test_a_shared_prefix_is_computed_once_and_strangers_do_not_wait_for_it():
    sharers = [make_sequence(i, [*range(12), 50 + i], 1) for i in range(3)]
    scheduler = scheduler_with(*sharers, make_sequence(3, [7, 7], 1))
    assert [step(scheduler), step(scheduler)] == [
        {0: (0, 13), 3: (0, 2)},
        {1: (12, 13), 2: (12, 13)},
    ]


def test_a_sharer_takes_over_when_the_sequence_it_waited_for_is_aborted():
    first, second = (make_sequence(i, range(13), 1) for i in range(2))
    scheduler = scheduler_with(first, second, budget=6)
    step(scheduler)
    scheduler.remove(first)
    assert step(scheduler) == {1: (4, 10)}


def test_the_youngest_is_preempted_and_resumes_from_the_cache():
    scheduler = scheduler_with(make_sequence(0, [1] * 4, 2), make_sequence(1, [2] * 8, 2), blocks=4)
    assert [step(scheduler) for _ in range(3)] == [{0: (0, 4), 1: (0, 8)}, {0: (4, 5)}, {1: (8, 9)}]
    assert scheduler.counts.preemptions == 1


def test_no_more_sequences_run_than_allowed():
    scheduler = scheduler_with(*(make_sequence(i, [i], 1) for i in range(3)), max_sequences=2)
    assert [list(step(scheduler)), list(step(scheduler))] == [[0, 1], [2]]
