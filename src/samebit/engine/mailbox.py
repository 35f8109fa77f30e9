"""Carries deltas from the engine's thread to the caller that waits for them."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from samebit.engine.admission import Request
from samebit.engine.core import Delta
from samebit.engine.outputs import RequestOutput
from samebit.engine.served import ServedModel
from samebit.engine.transcript import Transcript
from samebit.errors import EngineDeadError


class Mailbox:
    """For requests that were submitted together. The engine never waits for its reader.

    It holds no more than the requests' own output, since a slow reader gets deltas merged.
    """

    def __init__(self, model: ServedModel, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._items: deque[Delta | EngineDeadError] = deque()
        self._open = {request: Transcript(model, request) for request in requests}
        self._index = {request: index for index, request in enumerate(requests)}

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def backlog(self) -> int:
        return len(self._items)

    def put(self, item: Delta | EngineDeadError) -> None:
        self._items.append(item)

    def take(self) -> list[tuple[int, RequestOutput]]:
        """The new outputs, each with its request's index. Raises if a request has failed."""
        touched: dict[Request, Transcript] = {}
        while self._items:
            if isinstance(item := self._items.popleft(), EngineDeadError):
                raise item
            touched.setdefault(item.request, self._open[item.request]).add(item)
        outputs = []
        for request, transcript in touched.items():
            if output := transcript.take_output():
                outputs.append((self._index[request], output))
            if transcript.finished:
                del self._open[request]
        return outputs


class BlockingMailbox(Mailbox):
    def __init__(self, model: ServedModel, requests: Sequence[Request]) -> None:
        super().__init__(model, requests)
        self.ready = threading.Event()


class AsyncMailbox(Mailbox):
    def __init__(self, model: ServedModel, requests: Sequence[Request]) -> None:
        super().__init__(model, requests)
        self.ready = asyncio.Event()
        self.loop = asyncio.get_running_loop()


def wake(mailboxes: Iterable[Mailbox]) -> None:
    """Each event loop is woken once, however many of its streams have news."""
    events: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for mailbox in mailboxes:
        if isinstance(mailbox, AsyncMailbox):
            events[mailbox.loop].append(mailbox.ready)
        elif isinstance(mailbox, BlockingMailbox):
            mailbox.ready.set()
    for loop, ready in events.items():
        with suppress(RuntimeError):  # the loop has closed, and its readers with it
            loop.call_soon_threadsafe(_set_all, ready)


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()
