"""Shares one set of compute threads among the engines of several models."""

import threading
import time
from collections.abc import Callable, Hashable


class Turns:
    """Lets one engine take a step at a time: of those with work, the one that has run least.

    Alternating steps would not be fair, since a stream's are short and a prompt's are long.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._seconds: dict[Hashable, float] = {}  # of the engines with work
        self._holder: Hashable | None = None
        self._since = 0.0

    def wait(self, engine: Hashable) -> None:
        """Ends the engine's last turn, and blocks until its next. Idle time earns it nothing."""
        with self._changed:
            self._seconds.setdefault(engine, min(self._seconds.values(), default=0.0))
            self._pass_on(engine)
            self._changed.wait_for(lambda: self._holder is engine)

    def leave(self, engine: Hashable) -> None:
        """Call it when the engine has no work."""
        with self._changed:
            self._seconds.pop(engine, None)
            self._pass_on(engine)

    def _pass_on(self, engine: Hashable) -> None:
        if self._holder is None or self._holder is engine:
            now = self._clock()
            if self._holder in self._seconds:
                self._seconds[engine] += now - self._since
            self._holder = min(self._seconds, key=self._seconds.__getitem__, default=None)
            self._since = now
            self._changed.notify_all()
