"""Drafts what followed the longest suffix of a sequence, in itself or in earlier replies."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Hashable, Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken

Tokens: TypeAlias = NDArray[np.int32]

# Earlier replies take four bytes a token. A scope's are searched whole, which limits their number.
SCOPE_TOKENS, HISTORY_TOKENS, MAX_SCOPES = 2**17, 2**22, 1024
_LEAD_TOKENS = 8  # of its prompt are kept with a reply, so that its first tokens can match
_LONGEST = 24  # a longer match is no better
_VOTERS = 32  # the latest occurrences, whose next tokens are counted
_COPYING = 6  # a match of this length is taken to be a copy of a passage
_EDIT_TOKENS = 12  # a copy may resume within so many tokens of where it broke off
_LENGTH_EDGES = (2, 3, 4, 6, 10, 20)
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.7, 0.85, 0.95)  # by class of length
_GAP = -1  # stands between replies, and where no token is yet


class _Text:
    """Token ids that only grow. A gap precedes and follows them."""

    def __init__(self, first: Items[int] | Tokens = ()) -> None:
        self.ids, self.size = np.full(2, _GAP, np.int32), 1
        self.add(first)

    def add(self, tokens: Items[int] | Tokens) -> None:
        if (end := self.size + len(tokens)) >= len(self.ids):
            self.ids = np.pad(self.ids, (0, end + end // 4 - self.size + 16), constant_values=_GAP)
        self.ids[self.size : end], self.size = tokens, end


class _Match(NamedTuple):
    """The places in a text where the last `length` tokens of a sequence also end, in order."""

    text: _Text
    ends: list[int]
    length: int
    resumes: bool = False  # it lies just past where a copy broke off

    def after(self, token_id: int) -> "_Match | None":
        ids = self.text.ids
        ends = [end + 1 for end in self.ends if ids[end + 1] == token_id]
        return _Match(self.text, ends, self.length + 1, self.resumes) if ends else None


@dataclass
class _Context:
    """A sequence's tokens, and its match after them and after each of this step's drafts."""

    text: _Text = field(default_factory=_Text)
    matches: list[_Match | None] = field(default_factory=lambda: [None])
    drafts: list[int] = field(default_factory=list)
    copy: _Match | None = None  # the last long match that broke off
    copy_age: int = 0  # tokens since


class SuffixDrafter(Drafter):
    """Proposes the token that most often followed the longest match.

    Replies are shared only among the requests that share the prefix cache, since speed would show
    what others have generated.
    """

    lookup_seconds = 2e-4

    def __init__(self, *, shares_replies: bool) -> None:
        self._shares_replies = shares_replies
        self._contexts: dict[int, _Context] = {}
        self._replies: dict[Hashable, _Text] = {}  # by scope, least recently extended first
        self._history_tokens = 0

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        proposals = {}
        for sequence, so_far in drafts.items():
            context = self._contexts.get(sequence.id) or _Context()
            self._contexts[sequence.id], matches = context, context.matches
            if context.text.size <= sequence.num_tokens:
                self._catch_up(sequence, context)
            while context.drafts != so_far[: len(context.drafts)]:
                del context.drafts[-1], matches[-1]
            while len(matches) <= len(so_far):
                drafted = context.drafts = so_far[: len(matches)]
                grown = matches[-1] and matches[-1].after(drafted[-1])
                matches.append(grown or self._search(sequence, context, drafted))
            if token := matches[-1] and _vote(matches[-1], is_own=matches[-1].text is context.text):
                proposals[sequence] = token
        return proposals

    def remember(self, sequence: Sequence) -> None:
        if not self._shares_replies or len(sequence.output_ids) < 2:
            return
        start = max(0, sequence.prompt.end - _LEAD_TOKENS, sequence.num_tokens - SCOPE_TOKENS // 2)
        reply = (*sequence.token_ids(start, sequence.num_tokens), _GAP)
        text = self._replies.pop(_scope(sequence), None) or _Text()
        self._history_tokens -= text.size - 1
        if text.size + len(reply) > SCOPE_TOKENS:
            text = _Text(text.ids[: text.size][-(SCOPE_TOKENS // 2 - 2) :])
        text.add(reply)
        self._replies[_scope(sequence)] = text
        self._history_tokens += text.size - 1
        while self._history_tokens > HISTORY_TOKENS or len(self._replies) > MAX_SCOPES:
            self._history_tokens -= self._replies.pop(next(iter(self._replies))).size - 1

    def retain(self, running: Container[int]) -> None:
        self._contexts = {key: kept for key, kept in self._contexts.items() if key in running}

    def reset_prefix_cache(self) -> None:
        self._replies.clear()
        self._contexts.clear()
        self._history_tokens = 0

    def _catch_up(self, sequence: Sequence, context: _Context) -> None:
        new, match = (
            sequence.token_ids(context.text.size - 1, sequence.num_tokens),
            context.matches[0],
        )
        context.text.add(new)
        context.copy_age += len(new)
        for index, token_id in enumerate(new):
            if match is None:
                break
            last, match = match, match.after(token_id)
            if match is None and (last.length >= _COPYING or (last.resumes and last.length > 1)):
                context.copy, context.copy_age = last, len(new) - index
        is_settled = match and (match.resumes or match.length >= _COPYING)
        context.drafts = []
        context.matches[:] = [match if is_settled else self._search(sequence, context, [])]

    def _search(self, sequence: Sequence, context: _Context, drafts: list[int]) -> _Match | None:
        own = context.text
        tail = [*own.ids[max(1, own.size - _LONGEST) : own.size].tolist(), *drafts][-_LONGEST:]
        best = _longest(own, tail, 0, own.size - 1)
        if replies := self._replies.get(_scope(sequence)):
            other = _longest(replies, tail, 0, replies.size)
            best = other if other and other.length > (best.length if best else 1) else best
        if (copy := context.copy) and (age := context.copy_age + len(drafts)) <= _EDIT_TOKENS:
            edge = copy.ends[-1]
            near = _longest(copy.text, tail, edge + 1, min(edge + _EDIT_TOKENS, copy.text.size - 1))
            if near and best and near.length >= best.length:
                return near._replace(ends=near.ends[:1], resumes=True)
            if age == 1 and edge + 1 < copy.text.size and (not best or best.length < _COPYING):
                return _Match(copy.text, [edge + 1], 0, resumes=True)  # one token was replaced
        return best


def _scope(sequence: Sequence) -> Hashable:
    """The root key covers `cache_salt`, and a server puts the API key into that."""
    return sequence.root_key, sequence.prompt.adapter


def _longest(text: _Text, tail: list[int], start: int, end: int) -> _Match | None:
    """Finds the longest suffix of `tail` that ends in text[start:end]."""
    ids, length = text.ids, 1
    ends = (ids[start:end] == tail[-1]).nonzero()[0] + start
    if not len(ends):
        return None
    while length < len(tail) and len(longer := ends[ids[ends - length] == tail[-1 - length]]):
        ends, length = longer, length + 1
    return _Match(text, ends[-_VOTERS:].tolist(), length)


def _vote(match: _Match, *, is_own: bool) -> DraftToken | None:
    ids = match.text.ids
    votes = Counter(int(ids[end + 1]) for end in reversed(match.ends))  # ties go to the latest
    del votes[_GAP]
    if not votes:
        return None
    ((token_id, count),) = votes.most_common(1)
    length, is_split = bisect_right(_LENGTH_EDGES, match.length), len(votes) > 1
    prior = _PRIORS[length] * count / votes.total()
    if resumes := match.resumes and match.length < _COPYING:
        prior = max(prior, 0.7)
    agreement = -1 if is_split else int(count > 1)
    return DraftToken(token_id, (length, agreement, resumes, is_own), prior)
