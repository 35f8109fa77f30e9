from samebit.cache.pool import BlockPool


def published(pool, keys):
    blocks = pool.acquire((), len(keys))
    return [pool.publish(block, key) for block, key in zip(blocks, keys, strict=True)]


def test_empty_blocks_are_reused_before_memory_is_touched():
    pool = BlockPool(10**9)
    for _ in range(5):
        pool.release(blocks := pool.acquire((), 3))
        assert sorted(blocks) == [0, 1, 2]


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(4)
    old, new = published(pool, [b"a", b"b"]), published(pool, [b"c", b"d"])
    pool.release(old)
    pool.release(new)
    pool.lookup([b"a", b"b"])  # a lookup does not count as a use
    assert pool.acquire((), 1) == [old[1]]
    assert (pool.lookup([b"a", b"b"]), pool.lookup([b"c", b"d"])) == (old[:1], new)


def test_idle_blocks_that_were_found_count_against_the_room():
    pool = BlockPool(3)
    pool.release(found := published(pool, [b"a", b"b"]))
    assert pool.fits(found, 1) and not pool.fits(found, 2)
    assert (pool.held, pool.lookup([b"a", b"b"])) == (0, found)


def test_a_block_computed_twice_is_kept_once():
    pool = BlockPool(2)
    first, second = published(pool, [b"a"]), published(pool, [b"a"])
    assert (first, pool.held) == (second, 1)
    pool.check_invariants([first, second])


def test_a_reset_leaves_held_blocks_with_their_sequences():
    pool = BlockPool(2)
    held = published(pool, [b"a"])
    pool.release(published(pool, [b"b"]))
    pool.forget()
    assert pool.lookup([b"a"]) == pool.lookup([b"b"]) == []
    pool.check_invariants([held])


def test_a_table_grows_to_the_whole_length_or_not_at_all():
    pool, table = BlockPool(3), []
    assert pool.extend_table(table, 2) and pool.extend_table(table, 1) and table == [0, 1]
    assert not pool.extend_table(table, 4) and (table, pool.held) == ([0, 1], 2)


def test_with_enough_idle_blocks_it_evicts_before_it_touches_more_memory():
    pool = BlockPool(10, max_idle=2)
    for number in range(5):
        pool.release([pool.publish(*pool.acquire((), 1), bytes([number]))])
    assert pool.vacant() == [range(2, 10)]
    assert sorted(pool.acquire((), 10)) == list(range(10))


def test_a_favored_block_outlives_newer_ones_but_not_forever():
    pool, survived = BlockPool(2), []
    pool.release(shared := published(pool, [b"shared"]))
    pool.favor(shared * 10)
    for number in range(7):
        pool.release(published(pool, [bytes([number])]))
        survived.append(pool.find(b"shared") is not None)
    assert survived == [True] * 4 + [False] * 3
