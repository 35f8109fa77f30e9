"""Sums up a diff as its comparisons arrive, and writes its lines, its JSON and its page."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samebit.commands.diff.comparison import Branch, Comparison, Kind
from samebit.commands.diff.store import Side
from samebit.commands.pages import render_page
from samebit.errors import brief
from samebit.version import __version__

FORMAT, FORMAT_VERSION = "samebit-diff", 1
PAGE_COMPARISONS = 200  # of each kind
_LABELS: Mapping[Kind, str] = {
    "equal": "equal",
    "drifted": "drifted",
    "parted": "parted",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "skipped": "skipped",
}


class Report:
    """Keeps only sums and the page's comparisons. The others go straight to `show` and `write`."""

    def __init__(
        self,
        runs: Mapping[Side, str | None],
        fingerprints: Mapping[Side, Mapping[str, str | None]],
        show: Callable[[str], None],
        write: Callable[[str], None] | None,
    ) -> None:
        """A run's name is None if a model stands in for it."""
        self.counts, self.notes = Counter[Kind](), list[str]()
        self.is_incomplete = False  # something that should have been compared was not
        self._runs, self._fingerprints, self._show, self._write = runs, fingerprints, show, write
        self._kept: list[Comparison] = []
        self._partings = Counter[int]()  # by the bit length of the token's index
        self._shifted = self._ranked = self._likeliest = self._other_seeds = 0
        self._sum = self._absolute = self._largest = 0.0

    def add(self, found: Comparison, shifts: Sequence[float], agrees: Sequence[bool] = ()) -> None:
        self._shifted += len(shifts)
        self._sum += sum(shifts)
        self._absolute += sum(map(abs, shifts))
        self._largest = max([self._largest, *map(abs, shifts)])
        self._ranked, self._likeliest = self._ranked + len(agrees), self._likeliest + sum(agrees)
        is_first = not self._differences
        self.counts[found.kind] += 1
        if found.kind == "equal":
            return
        if found.kind == "parted":
            seeds = {own.seed for own in (found.a, found.b) if own and own.seed is not None}
            self._other_seeds += len(seeds) > 1
            self._partings.update([found.token.bit_length()] if found.token is not None else [])
        if self.counts[found.kind] <= PAGE_COMPARISONS:
            self._kept.append(found)
        self._show(f"{title(found)}: {sentence(found)}")
        if self._write:
            self._write(f"{_OPENING if is_first else ','}\n{json.dumps(found.model_dump())}")

    def lacks(self, notes: Sequence[str]) -> None:
        """Takes a sentence for each thing that could not be compared."""
        self.notes += notes
        self.is_incomplete |= bool(notes)

    def finish(self) -> None:
        if self._other_seeds:
            self.notes.append(
                f"The seeds differ in {self._other_seeds} of the answers that parted. Give each "
                "request a seed, or both runs the same --seed."
            )
        for side, name in self._runs.items():
            self._show(f"{side.upper()}: {', '.join(filter(None, [name, *self._models(side)]))}")
        for line in (*self.notes, *self._figures(), self._headline()):
            self._show(line)
        if self._write:
            self._write(
                f"{'' if self._differences else _OPENING}\n], {json.dumps(self._summary())[1:]}\n"
            )

    def page(self) -> str:
        places = range(max(self._partings, default=-1) + 1)
        return render_page(
            __package__,
            runs={side: (name, self._models(side)) for side, name in self._runs.items()},
            headline=self._headline(),
            counts=[
                (kind, _LABELS[kind], self.counts[kind]) for kind in _LABELS if self.counts[kind]
            ],
            figures=self._figures(),
            notes=self.notes,
            partings=[(_span(bits), self._partings[bits]) for bits in places],
            comparisons=sorted(self._kept, key=lambda own: own.kind != "parted"),
            left_out=self._differences - len(self._kept),
            labels=_LABELS,
            title=title,
            sentence=sentence,
            version=__version__,
        )

    @property
    def _differences(self) -> int:
        return self.counts.total() - self.counts["equal"]

    def _models(self, side: Side) -> list[str]:
        own = [*self._fingerprints[side].items()]
        shown = [f"{model} ({key})" if model else brief(key, 80) for key, model in own[:8]]
        return shown + [f"{len(own) - 8} more"] * (len(own) > 8)

    def _headline(self) -> str:
        total = self.counts.total()
        if not self._differences:
            return f"All {total} answers are equal." if total != 1 else "The one answer is equal."
        others = (
            f"{self.counts[kind]} {_LABELS[kind]}" for kind in [*_LABELS][1:] if self.counts[kind]
        )
        return f"{self.counts['equal']} of {total} answers are equal: {', '.join(others)}."

    def _figures(self) -> list[str]:
        lines = []
        if self._ranked:
            share = self._likeliest / self._ranked
            lines.append(f"A's token is B's likeliest at {share:.1%} of {self._ranked} positions.")
        if self._shifted and self._largest:
            lines.append(
                f"Over {self._shifted} tokens with the same context, B's logprob less A's averages "
                f"{self._sum / self._shifted:+.3g}. Its size averages "
                f"{self._absolute / self._shifted:.3g}, and reaches {self._largest:.3g}."
            )
        elif not self._shifted and self._runs["b"] is None:
            lines.append("A's logprobs are unknown, so no shift was measured.")
        return lines

    def _summary(self) -> dict[str, Any]:
        count = self._shifted
        shift = {"mean": self._sum / (count or 1), "mean_absolute": self._absolute / (count or 1)}
        return {
            "samebit_version": __version__,
            **{
                side: {"run": name, "models": self._fingerprints[side]}
                for side, name in self._runs.items()
            },
            "counts": {kind: self.counts[kind] for kind in _LABELS},
            "shift": {"tokens": count, **shift, "largest": self._largest} if count else None,
            "agreement": self._likeliest / self._ranked if self._ranked else None,
            "notes": self.notes,
        }


_OPENING = f'{{"format": "{FORMAT}", "version": {FORMAT_VERSION}, "differences": ['


def title(found: Comparison) -> str:
    branch = found.a or found.b
    name = (branch and branch.place) if found.custom_id is None else brief(found.custom_id)
    return f"{name}, choice {found.choice}" if found.choice else str(name)


def sentence(found: Comparison) -> str:
    a, b, shift, note = found.a, found.b, found.shift, f" {found.note}" if found.note else ""
    if found.kind == "drifted" and found.token is None:
        cosine = "" if found.cosine is None else f", at a cosine of {found.cosine:.6f}"
        return f"the numbers differ by up to {shift or 0:.3g}{cosine}.{note}"
    if found.kind == "drifted":
        return f"equal tokens. From token {found.token}, logprobs move up to {shift:.3g}.{note}"
    if not (a and b):
        return f"{_LABELS[found.kind]}.{note}"
    where = f"character {found.character or 0}" if found.token is None else f"token {found.token}"
    moved = "" if shift is None else f" Logprobs there move up to {shift:.3g}."
    if found.token is None and (a.at, a.after) == (b.at, b.after):
        return f"A ends by {a.finish_reason}, and B by {b.finish_reason}.{note}"
    return (
        f"parts at {where}, where A has {_token(a, found)} and B {_token(b, found)}.{moved}{note}"
    )


def _token(branch: Branch, found: Comparison) -> str:
    if branch.token is not None:
        return brief(branch.token)
    if branch.token_id is not None:
        return f"id {branch.token_id} (in {brief(branch.at)})"
    return brief(branch.at) if branch.at and found.token is None else "its end"


def _span(bits: int) -> str:
    return str(bits) if bits < 2 else f"{2 ** (bits - 1)} to {2**bits - 1}"
