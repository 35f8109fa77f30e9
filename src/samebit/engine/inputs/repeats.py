"""Gives equal unseeded prompts different seeds, under an engine's seed."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from samebit.engine.inputs.processor import Request
from samebit.engine.inputs.seeds import repeated_seed
from samebit.policy.screening import log_once

MAX_COUNTED = 2**20  # prompts, beyond which the least recent starts again
_MAX_WATCHED = 2**12  # the same, if repeats are only logged
_NOTE = (
    "A sample was repeated, since under --seed equal prompts without a seed get equal answers. For "
    "different ones, use n or --vary-repeats."
)


class Repeats:
    """Counts how often each prompt has been sampled. It is thread-safe."""

    def __init__(self, are_varied: bool) -> None:
        self.are_varied = are_varied  # across calls. Within one, they always are.
        self._counts: OrderedDict[int, int] = OrderedDict()  # by the seed of a prompt's first time
        self._lock = threading.Lock()

    def applied(self, requests: Sequence[Request]) -> list[Request]:
        """Takes one call's requests, whose seeds derive from their prompts unless they have one."""
        within, results = Counter[int](), []
        with self._lock:
            for request in requests:
                if _is_sampled(request) and request.params.seed is None:
                    before, here = self._count(request.seed), within[request.seed]
                    within[request.seed] += 1
                    if before > here and not self.are_varied:
                        log_once(_NOTE)
                    repeats = before if self.are_varied else here
                    results.append(replace(request, seed=repeated_seed(request.seed, repeats)))
                else:
                    results.append(request)
        return results

    def _count(self, seed: int) -> int:
        before = self._counts.pop(seed, 0)
        self._counts[seed] = before + 1
        if len(self._counts) > (MAX_COUNTED if self.are_varied else _MAX_WATCHED):
            self._counts.popitem(last=False)
        return before


def _is_sampled(request: Request) -> bool:
    return not (request.params.is_greedy or request.params.trace_decode_token_ids)
