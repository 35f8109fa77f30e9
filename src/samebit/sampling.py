"""The sampler's input and output for one token, and the builder of those inputs."""

import copy
from collections.abc import Iterable, Sequence, Set
from itertools import chain
from typing import NamedTuple, Protocol, Self

from samebit.sampling_params import SamplingParams


class SamplerInput(NamedTuple):
    """Everything besides the logits that determines one sampled token.

    `samebit.arithmetic.draw` specifies the result.
    """

    seed: int = 0
    choice: int = 0
    position: int = 0  # in the output
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_ids: Sequence[int] = ()
    output_ids: Sequence[int] = ()
    biases: Sequence[tuple[int, float]] = ()
    banned_ids: Sequence[int] = ()
    allowed_ids: Sequence[int] | None = None
    # A bit for each token id, lowest first. Ids past the end are masked.
    allowed_bits: bytes | None = None
    processed_logprobs: bool = False  # report logprobs after processing, not of the raw logits
    forced_id: int | None = None  # is reported in place of the token that is drawn


class SamplerOutput(NamedTuple):
    """A sampled or scored token, with its logprobs if they were requested."""

    token_id: int
    logprob: float | None = None
    rank: int | None = None  # from 1; ties go to the lower id
    top: Sequence[tuple[int, float]] = ()  # in order of rank


class MaskSource(Protocol):
    """Supplies the grammar's token masks for one sequence.

    Each method refers to the token that follows `output_ids` and then `drafts`. Between calls,
    `output_ids` may only grow.
    """

    def is_ready(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bool:
        """Returns at once whether `allowed_bits` can answer. Once true, it stays true."""

    def allowed_bits(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bytes | None: ...


def allows(mask: bytes, token_id: int) -> bool:
    """Returns whether a mask, as in `SamplerInput.allowed_bits`, has a token's bit set."""
    return any(byte >> token_id % 8 & 1 for byte in mask[token_id // 8 : token_id // 8 + 1])


class BadWords:
    """Bans the last token of each word, wherever the output ends with the word's other tokens."""

    def __init__(self, words: Iterable[Sequence[int]] = ()) -> None:
        self._last_ids: list[int] = []
        self._before: dict[int, BadWords] = {}  # a trie, which reads the output backwards
        for *start, last in words:
            node = self
            for token_id in reversed(start):
                node = node._before.setdefault(token_id, BadWords())
            node._last_ids.append(last)

    def banned_after(self, output_ids: Sequence[int], drafts: Sequence[int]) -> list[int]:
        banned, node = [*self._last_ids], self
        for token_id in chain(reversed(drafts), reversed(output_ids)):
            if token_id not in node._before:
                break
            node = node._before[token_id]
            banned += node._last_ids
        return banned


class SamplerInputBuilder:
    """Builds the `SamplerInput` for each token of one choice, from the tokens before it."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt_ids: Sequence[int],
        stop_ids: Set[int],
        *,
        suppressed_ids: Set[int] = frozenset(),
        bad_words: Sequence[Sequence[int]] = (),
        processed_logprobs: bool = False,
    ) -> None:
        self._constraint: MaskSource | None = None
        repeats = params.repetition_penalty != 1
        self._reads_output = repeats or bool(params.frequency_penalty or params.presence_penalty)
        self._bad_words, self._num_bad_words = BadWords(bad_words), len(bad_words)
        self._min_tokens, self._trace = params.min_tokens, params.trace_decode_token_ids or ()
        self._banned = tuple(sorted(suppressed_ids))
        self._banned_at_first = tuple(sorted(stop_ids | suppressed_ids)) if self._min_tokens else ()
        self._template = SamplerInput(
            seed=seed,
            temperature=params.temperature,
            top_k=params.top_k if params.top_k > 0 else None,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            prompt_ids=tuple(set(prompt_ids)) if repeats else (),
            biases=tuple((params.logit_bias or {}).items()),
            allowed_ids=params.allowed_token_ids and tuple(dict.fromkeys(params.allowed_token_ids)),
            processed_logprobs=processed_logprobs and params.logprobs is not None,
        )

    def for_choice(self, choice: int, constraint: MaskSource | None) -> Self:
        """Returns a builder for another choice of the request. Both share their id lists."""
        builder = copy.copy(self)
        builder._template, builder._constraint = self._template._replace(choice=choice), constraint
        return builder

    def num_listed_ids(self, position: int) -> int:
        """Counts the token ids in the input for this position. Sampling time grows with them."""
        template = self._template
        fixed = (
            template.prompt_ids,
            template.biases,
            template.allowed_ids or (),
            self._banned_at_first,
        )
        return sum(map(len, fixed)) + self._num_bad_words + position * self._reads_output

    def is_ready(self, output_ids: Sequence[int], drafts: Sequence[int] = ()) -> bool:
        """Returns whether the grammar's mask is ready, so that `after` may be called."""
        return self._constraint is None or self._constraint.is_ready(output_ids, drafts)

    def allowed_bits(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        return self._constraint.allowed_bits(output_ids, drafts) if self._constraint else None

    def after(self, output_ids: Sequence[int], drafts: Sequence[int] = ()) -> SamplerInput:
        """Returns the input for the token that follows `output_ids` and then `drafts`."""
        position = len(output_ids) + len(drafts)
        banned = self._banned_at_first if position < self._min_tokens else self._banned
        if self._num_bad_words:
            banned = tuple(sorted({*banned, *self._bad_words.banned_after(output_ids, drafts)}))
        mask = self.allowed_bits(output_ids, drafts)
        forced = self._trace[position] if position < len(self._trace) else None
        if mask and forced is not None and not allows(mask, forced):
            mask = b""  # which fails the row, since the grammar has no state after that token
        return self._template._replace(
            position=position,
            output_ids=(*output_ids, *drafts) if self._reads_output else (),
            banned_ids=banned,
            forced_id=forced,
            allowed_bits=mask,
        )
