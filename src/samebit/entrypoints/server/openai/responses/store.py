"""Keeps responses in memory, for retrieval and for `previous_response_id`."""

from collections import OrderedDict
from typing import NamedTuple

from samebit.entrypoints.server.errors import UnknownResponseError
from samebit.entrypoints.server.limits import MAX_MESSAGES
from samebit.errors import InvalidRequestError, brief

STORE_BYTES = 2**28  # shared evenly among the API keys, so that none can evict another's responses
MAX_TURN_BYTES = 2**24
_ENTRY_BYTES = 2**9
_GONE = (
    "It was deleted, made with store: false or another API key, or has expired: the server keeps "
    "only recent responses, and none across a restart."
)


class Stored(NamedTuple):
    """One turn. It refers to the turns before it, so a chain takes no more room than its text."""

    previous_id: str | None
    items: bytes  # its own input and output, as JSON values with commas between
    response: bytes  # as JSON

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.items) + len(self.response)


class ResponseStore:
    """One API key's responses, which evicts the least recently used. Use it from the event loop."""

    def __init__(self, max_bytes: int) -> None:
        self.max_turn_bytes = min(max_bytes, MAX_TURN_BYTES)
        self._max_bytes = max_bytes
        self._turns: OrderedDict[str, Stored] = OrderedDict()
        self._held = 0

    def add(self, response_id: str, turn: Stored) -> None:
        assert turn.size <= self.max_turn_bytes
        self._turns[response_id] = turn
        self._held += turn.size
        while self._held > self._max_bytes:
            self.delete(next(iter(self._turns)))

    def find(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._turns:
            raise UnknownResponseError(f"There is no response {brief(response_id)}. {_GONE}", param)
        return self._turns[response_id]

    def delete(self, response_id: str) -> None:
        self._held -= self.find(response_id).size
        del self._turns[response_id]

    def resume(self, response_id: str) -> list[bytes]:
        """Returns the items of each turn up to this one, and marks those turns as just used."""
        param, chain = "previous_response_id", [response_id]
        turn = self.find(response_id, param)
        while turn.previous_id:
            if turn.previous_id not in self._turns:
                lost = f"{brief(response_id)} follows {brief(turn.previous_id)}, which is gone."
                raise UnknownResponseError(f"{lost} {_GONE}", param)
            if len(chain) == MAX_MESSAGES:
                message = f"{param} continues more than {MAX_MESSAGES} responses."
                raise InvalidRequestError(message, param)
            chain.append(turn.previous_id)
            turn = self._turns[turn.previous_id]
        for link in chain:
            self._turns.move_to_end(link)
        return [self._turns[link].items for link in reversed(chain)]
