"""Guesses that the text goes on as it did the last time that it ended this way."""

import sys
from collections.abc import Container, Iterable, Mapping

from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, Guess


class NgramDrafter(Drafter):
    """Tokens are kept as the characters of a string, so that `rfind` does the searching."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts: dict[int, str] = {}

    def guess(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Guess]:
        guesses = {}
        for sequence, so_far in drafts.items():
            known = self._texts.get(sequence.id, "")
            known += _as_text(sequence.token_ids(len(known), sequence.known))
            self._texts[sequence.id] = known
            text = known + _as_text(so_far)
            for length in range(min(self._longest, len(text) - 1), self._shortest - 1, -1):
                if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                    guesses[sequence] = Guess(ord(text[start + length]), grade=length)
                    break
        return guesses

    def retain(self, running: Container[int]) -> None:
        self._texts = {key: text for key, text in self._texts.items() if key in running}


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(chr(token_id % (sys.maxunicode + 1)) for token_id in token_ids)
