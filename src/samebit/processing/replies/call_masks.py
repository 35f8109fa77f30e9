"""Token masks for `tool_choice: "auto"`: none in free text, and a grammar's inside a call."""

from collections.abc import Callable, Sequence, Set

from samebit.errors import InvalidRequestError, SamebitError
from samebit.processing.grammars.matchers import Grammar, Matcher
from samebit.processing.grammars.worker import Prefix
from samebit.processing.replies.call_tracker import CallTracker, OpenCall
from samebit.sampling_params import SamplingParams


class CallMasks:
    """Token masks for `tool_choice: "auto"`, which constrain a choice only inside tool calls.

    Each call that the choice opens gets a new grammar `Matcher`.
    """

    def __init__(
        self,
        grammar: Grammar,
        start: CallTracker,
        bytes_of: Callable[[int], bytes],
        prefix_of: Callable[[bytes], Prefix],
        params: SamplingParams,
        eos_token_ids: Set[int],
    ) -> None:
        """`grammar` is from `call_grammar`. `bytes_of` gives what a token adds to the text.

        `prefix_of` gives what the grammar reads for the text that a call holds as it opens.
        """
        self._grammar = grammar
        self._bytes_of = bytes_of
        self._prefix_of = prefix_of
        self._params = params
        self._eos_token_ids = eos_token_ids
        self._tracker = start  # after the output so far
        self._drafts: tuple[int, ...] = ()
        self._drafted = start  # after the drafts that were last asked about
        self._matchers: dict[OpenCall, Matcher] = {}
        self._mask: bytes | None = None  # the last one for which there were no drafts

    @property
    def error(self) -> SamebitError | None:
        """The error to report if no token is allowed."""
        params, call = self._params, self._tracker.call
        if not self._mask:
            return self._matchers[call].error if call and call in self._matchers else None
        candidates = params.allowed_token_ids or range(8 * len(self._mask))
        if not (left := {token_id for token_id in candidates if allows(self._mask, token_id)}):
            return _leaves_no_token("allowed_token_ids")
        stop_ids = {*self._eos_token_ids, *(params.stop_token_ids or ())}
        if self._tracker.tokens < params.min_tokens and left <= stop_ids:
            return _leaves_no_token("min_tokens")
        return _leaves_no_token("bad_words") if params.bad_words else None

    def is_ready(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bool:
        call = self.tracker_after(output_ids, drafts).call
        return not call or self._matcher(call).is_ready(*_within(call, output_ids, drafts))

    def allowed_bits(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        tracker, mask = self.tracker_after(output_ids, drafts), None
        if tracker.must_end:
            bits = sum(1 << token_id for token_id in self._eos_token_ids)
            mask = bits.to_bytes(bits.bit_length() // 8 + 1, "little")
        elif call := tracker.call:
            mask = self._matcher(call).allowed_bits(*_within(call, output_ids, drafts))
        if not drafts:
            self._mask = mask
        return mask

    def close(self) -> None:
        while self._matchers:
            self._matchers.popitem()[1].close()

    def tracker_after(self, output_ids: Sequence[int], drafts: Sequence[int]) -> CallTracker:
        if new := output_ids[self._tracker.tokens :]:
            self._tracker = self._drafted = self._advanced(self._tracker, new)
            self._drafts = ()
            for call in self._matchers.keys() - {self._tracker.call}:
                self._matchers.pop(call).close()
        if tuple(drafts[: len(self._drafts)]) != self._drafts:
            self._drafted, self._drafts = self._tracker, ()
        self._drafted = self._advanced(self._drafted, drafts[len(self._drafts) :])
        self._drafts = tuple(drafts)
        return self._drafted

    def _advanced(self, tracker: CallTracker, token_ids: Sequence[int]) -> CallTracker:
        for token_id in token_ids:
            tracker = tracker.after(self._bytes_of(token_id))
        return tracker

    def _matcher(self, call: OpenCall) -> Matcher:
        if call not in self._matchers:
            self._matchers[call] = Matcher(self._grammar, self._prefix_of(call.text))
        return self._matchers[call]


def _leaves_no_token(name: str) -> InvalidRequestError:
    message = f"{name} leaves no token for the tool call that the model has opened."
    return InvalidRequestError(f'{message} Leave it out, or set tool_choice to "none".', name)


def _within(
    call: OpenCall, output_ids: Sequence[int], drafts: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """Returns the output tokens and the draft tokens that came after the call opened."""
    return output_ids[call.tokens :], drafts[max(0, call.tokens - len(output_ids)) :]


def allows(mask: bytes, token_id: int) -> bool:
    return any(byte >> token_id % 8 & 1 for byte in mask[token_id // 8 :][:1])
