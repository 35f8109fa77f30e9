"""Checks the hash chains of recorded exchanges, and names each edited, removed or moved record."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from samebit.commands.runs.files import Stored
from samebit.entrypoints.server.recording.chain import Line, read_line


class Fault(NamedTuple):
    """A break in a chain, with the place where it shows."""

    file: Path
    line: int
    reason: str


class _Gap(NamedTuple):
    numbers: range
    file: Path  # of the record that follows it
    line: int


@dataclass
class _Chain:
    number: int  # the highest so far
    hash: str | None  # of that record, unless it was never seen
    first: int
    gaps: list[_Gap] = field(default_factory=list)
    anchor: int = 0  # the last record whose hash the user gave
    end: tuple[Path, int] = (Path(), 0)


class ChainCheck:
    """Takes a run's entries in order. Its memory grows with the faults, and not with the records.

    A chain must begin with record 1, unless it begins with one of the files in `may_begin`.
    """

    def __init__(self, last_hashes: Sequence[str], may_begin: Sequence[Path]) -> None:
        self._needs_anchors = bool(last_hashes)
        self._unseen, self._may_begin = {*last_hashes}, {*may_begin}
        self._chains: dict[str, _Chain] = {}
        self._current: _Chain | None = None
        self._file: Path | None = None  # the last that held a link

    def add(self, stored: Stored) -> str | None:
        """Returns what is wrong with the entry's place or bytes, if anything is."""
        line = read_line(stored.text.encode(errors="surrogatepass"))
        if stored.is_torn:
            return None
        if line is None:
            return self._unlinked(stored)
        fault: str | None
        if not line.is_intact and self._current and stored.file == self._file:
            chain, fault = self._current, self._edited(self._current, line)
        else:
            chain = self._chain_of(line, stored)
            fault = self._placed(chain, line, stored)
        self._current, self._file, chain.end = chain, stored.file, (stored.file, stored.line)
        if line.link.hash in self._unseen and not fault:
            self._unseen.remove(line.link.hash)
            chain.anchor = line.link.number
        return fault

    def faults(self) -> Iterator[Fault]:
        """Yields the faults that show only once all the entries have been added."""
        for chain in self._chains.values():
            for numbers, file, line in chain.gaps:
                span = f"Records {numbers[0]} to {numbers[-1]} are"
                what = span if len(numbers) > 1 else f"Record {numbers[0]} is"
                yield Fault(file, line, f"{what} missing before this line.")
            if self._needs_anchors and not chain.anchor:
                yield Fault(
                    *chain.end,
                    f"The chain ends here, at record {chain.number}, and no intact record of it "
                    "has the --last-hash. Its end was removed or edited, or it was written anew.",
                )

    def missing_hashes(self) -> list[str]:
        """Returns the given hashes that are in no chain, if no chain is at fault for them."""
        return sorted(self._unseen) if all(own.anchor for own in self._chains.values()) else []

    def summary(self) -> Iterator[str]:
        for chain in self._chains.values():
            text = f"The chain runs from record {chain.first} to {chain.number}"
            if chain.anchor == chain.number:
                yield f"{text}, and ends with the --last-hash."
            elif chain.anchor:
                yield f"{text}. The --last-hash covers it up to record {chain.anchor}."
            else:
                yield f"{text}, whose hash is {chain.hash}. Only a --last-hash proves it whole."

    def _unlinked(self, stored: Stored) -> str | None:
        if stored.given.get("samebit_record") == 1:
            if self._current and stored.given.get("number") == self._current.number + 1:
                self._current.number, self._current.hash = self._current.number + 1, None
            return "Its bytes are not as they were written: a program has reformatted it."
        if stored.file == self._file or self._needs_anchors:
            return "It is no part of the chain, so it was added or damaged."
        return None

    def _chain_of(self, line: Line, stored: Stored) -> _Chain:
        if (chain := self._chains.get(line.link.chain)) is None:
            is_excerpt = stored.is_manifest and stored.file in self._may_begin
            first = line.link.number if is_excerpt else 1
            chain = self._chains[line.link.chain] = _Chain(first - 1, None, first)
        return chain

    def _edited(self, chain: _Chain, line: Line) -> str:
        """Its number may have been edited too, so it counts only if it is the next."""
        if line.link.number == chain.number + 1:
            chain.number, chain.hash = line.link.number, line.link.hash
        return _EDITED.format(line.link.number)

    def _placed(self, chain: _Chain, line: Line, stored: Stored) -> str | None:
        (_, number, own), last, previous = line.link, chain.number, chain.hash
        if number <= last:
            is_late = _fill(chain.gaps, number) or number < chain.first
            how = "is out of order" if is_late else "is there twice"
            return f"Record {number} {how}: it stands after record {last}."
        if number > last + 1:
            chain.gaps.append(_Gap(range(last + 1, number), stored.file, stored.line))
        chain.number, chain.hash = number, own
        if not line.is_intact:
            return _EDITED.format(number)
        if number == last + 1 and previous not in (None, line.previous):
            return f"Record {number} does not follow from record {last}: one of them was replaced."
        return None


_EDITED = "Record {} was edited: its bytes do not have its hash."


def _fill(gaps: list[_Gap], number: int) -> bool:
    """Takes a number out of the gaps. Returns whether it was in one."""
    place = bisect_right(gaps, number, key=lambda gap: gap.numbers.start) - 1
    if place < 0 or number not in (gap := gaps[place]).numbers:
        return False
    parts = (range(gap.numbers.start, number), range(number + 1, gap.numbers.stop))
    gaps[place : place + 1] = [gap._replace(numbers=part) for part in parts if part]
    return True
