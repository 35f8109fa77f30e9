import math
from unittest import mock

from samebit.sampling import SamplerOutput
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.budget import SchedulerLimits
from samebit.scheduler.scheduler import Scheduler
from samebit.step import ChunkResult, MemoryPlan, StepResult
from tests.support.simulator import make_sequence


def scheduler_with(*sequences, blocks=100, max_sequences=8, budget=100, depth=math.inf, **more):
    scheduler = Scheduler(
        SchedulerLimits(max_sequences, budget, lambda context: 1 + context / depth, **more),
        BlockTables(MemoryPlan("float16", blocks, 4, budget, 4 * blocks), caching=True),
    )
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def step(scheduler):
    """Returns the positions that each sequence computed."""
    plan = scheduler.schedule()
    results = [
        ChunkResult((SamplerOutput(9),) * len(chunk.logits_requests)) for chunk in plan.chunks
    ]
    scheduler.commit(plan, StepResult(tuple(results)))
    return {chunk.sequence_id: (chunk.input.start, chunk.input.end) for chunk in plan.chunks}


def test_a_long_prompt_is_chunked_and_does_not_stop_decoding():
    scheduler = scheduler_with(make_sequence(0, [1], 9), make_sequence(1, range(20), 1), budget=8)
    assert [step(scheduler) for _ in range(3)] == [
        {0: (0, 1), 1: (0, 7)},
        {0: (1, 2), 1: (7, 11)},
        {0: (2, 3), 1: (11, 15)},
    ]


def test_beside_a_stream_a_prompts_chunks_shrink_as_its_context_grows():
    scheduler = scheduler_with(make_sequence(0, [1], 4), budget=64, depth=32)
    step(scheduler)
    scheduler.add(make_sequence(1, range(200), 1))
    chunks = [step(scheduler)[1] for _ in range(4)]
    assert chunks == [(0, 23), (23, 39), (39, 52), (52, 116)]  # the last one has no stream to mind


def test_a_step_looks_at_no_more_of_the_queue_than_it_could_admit():
    sequences = [make_sequence(i, [i] * 9, 9) for i in range(500)]
    scheduler = scheduler_with(*sequences, blocks=10, max_sequences=256)
    for _ in range(3):
        step(scheduler)
    assert [bool(sequence.prompt_keys) for sequence in sequences] == [True] * 4 + [False] * 496


def test_a_shared_prefix_is_computed_once_and_other_prompts_do_not_wait_for_it():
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


def test_cached_prompts_are_looked_up_a_few_at_a_time():
    scheduler = scheduler_with(make_sequence(0, range(41), 1), max_step_lookups=20)
    step(scheduler)
    for number in range(1, 6):
        scheduler.add(make_sequence(number, range(41), 1))
    assert [list(step(scheduler)) for _ in range(3)] == [[1, 2], [3, 4], [5]]


def test_sequences_that_list_many_ids_take_turns_and_let_others_pass():
    biases = dict.fromkeys(range(50), 1.0)
    heavy = [make_sequence(i, [i], 1, logit_bias=biases) for i in range(3)]
    light = make_sequence(3, [3], 1, logit_bias={1: 1.0})
    scheduler = scheduler_with(*heavy, light, max_step_listed_ids=80)
    assert [list(step(scheduler)), list(step(scheduler))] == [[0, 1, 3], [2]]


def test_a_sequence_whose_mask_is_late_skips_steps_and_keeps_its_place():
    masks = mock.Mock(**{"is_ready.side_effect": [True, False, False, True]})
    sequences = make_sequence(0, [1], 9, masks=masks), make_sequence(1, [2], 2)
    scheduler = scheduler_with(*sequences)
    steps = [step(scheduler) for _ in range(4)]
    assert steps == [{0: (0, 1), 1: (0, 1)}, {1: (1, 2)}, {}, {0: (1, 2)}]


def test_a_lower_priority_is_admitted_first_and_preempted_last():
    relaxed, urgent = make_sequence(0, [1, 2, 3], 9), make_sequence(1, [4, 5, 6], 9)
    urgent.priority = -1
    scheduler = scheduler_with(relaxed, blocks=3)
    step(scheduler)
    scheduler.add(make_sequence(2, [7] * 8, 1))
    scheduler.add(urgent)
    assert [*step(scheduler)] == [0, 1]
    while not scheduler.counts.preemptions:
        step(scheduler)
    assert ([*scheduler.running], [*scheduler.waiting]) == ([1], [0, 2])
