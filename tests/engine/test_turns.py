import threading

from samebit.engine.turns import Turns
from tests.support.servers import wait_until


def test_short_steps_get_as_much_time_as_long_ones():
    now, order = [0], []
    turns = Turns(lambda: now[0])

    def work(name, seconds, steps):
        for _ in range(steps):
            turns.wait(name)
            now[0] += seconds
            order.append(name)
        turns.leave(name)

    turns.wait("first")
    threads = [threading.Thread(target=work, args=own) for own in (("L", 5, 4), ("s", 1, 10))]
    for count, thread in enumerate(threads, 2):
        thread.start()
        wait_until(lambda count=count: len(turns._seconds) == count)
    turns.leave("first")
    for thread in threads:
        thread.join()
    assert "".join(order) == "LsssssLsssssLL"
