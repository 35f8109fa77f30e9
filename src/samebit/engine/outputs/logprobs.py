"""The logprobs of a sequence's tokens, as dictionaries or packed into bytes."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from samebit.engine.outputs.request_output import Logprob
from samebit.processing.tokenization.tokenizer import Tokenizer
from samebit.sampling import SamplerOutput


def logprobs_entry(sample: SamplerOutput, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """Returns one position's logprobs: the chosen token first, then the alternatives by rank."""
    assert sample.logprob is not None and sample.rank is not None
    text_of = tokenizer.token_text
    entry = {sample.token_id: Logprob(sample.logprob, sample.rank, text_of(sample.token_id))}
    for rank, (token_id, logprob) in enumerate(sample.top, 1):
        entry[token_id] = Logprob(logprob, rank, text_of(token_id))
    return entry


class PackedLogprobs(Sequence[dict[int, Logprob] | None]):
    """A compact list of logprobs that builds each dictionary only when it is read.

    An alternative takes 12 bytes here, and about 200 in a dictionary.
    """

    def __init__(self, tokenizer: Tokenizer, *, of_prompt: bool = False) -> None:
        self._tokenizer = tokenizer
        self._unscored = int(of_prompt)  # a prompt's first token has no entry
        self._record = _record(0)
        self._data = bytearray()

    def append(self, sample: SamplerOutput) -> None:
        """Adds a position. Every sample must have the same number of alternatives."""
        if not self._data:
            self._record = _record(len(sample.top))
        self._data += self._record.pack(
            sample.token_id, sample.logprob, sample.rank, *chain(*sample.top)
        )

    def extend(self, other: "PackedLogprobs") -> None:
        self._record = other._record if other._data else self._record
        self._data += other._data

    def __copy__(self) -> "PackedLogprobs":
        twin = PackedLogprobs(self._tokenizer, of_prompt=bool(self._unscored))
        twin.extend(self)
        return twin

    def chosen(self) -> Iterator[float | None]:
        """Yields the logprob of the chosen token at each position."""
        yield from [None] * self._unscored
        for start in range(0, len(self._data), self._record.size):
            yield _record(0).unpack_from(self._data, start)[1]

    def __len__(self) -> int:
        return self._unscored + len(self._data) // self._record.size

    def __getitem__(self, index: Any) -> Any:
        if (place := range(len(self))[index] - self._unscored) < 0:
            return None
        token_id, logprob, rank, *top = self._record.unpack_from(
            self._data, place * self._record.size
        )
        sample = SamplerOutput(token_id, logprob, rank, [*zip(top[::2], top[1::2], strict=True)])
        return logprobs_entry(sample, self._tokenizer)


@cache
def _record(alternatives: int) -> struct.Struct:
    return struct.Struct("<idi" + "id" * alternatives)
