"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back any tail that may yet become a stop string, so nothing sent is ever taken back."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now final, and the stop string that this piece completed.

        If it completes several, the one that starts first wins, and then the shortest.
        """
        text, old = self._held + piece, len(self._held)
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (found := [(start, stop) for start, stop in starts if start >= 0]):
            start, stop = min(found)
            self._held = ""
            return text[: start + len(stop) * self._include_stop], stop
        cut = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that is a proper prefix of `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
