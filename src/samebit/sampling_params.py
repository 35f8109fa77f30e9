"""A request's sampling parameters."""

import copy
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, Self, TypeAlias

from pydantic import BeforeValidator, Field

from samebit.errors import InvalidRequestError, brief
from samebit.policy import absent
from samebit.policy.requests import SAMPLING_PARAMS
from samebit.policy.screening import Screen, log_once
from samebit.structured_outputs import GuidedDecodingParams as GuidedDecodingParams  # as in vLLM
from samebit.structured_outputs import OutputFormat, StructuredOutputsParams
from samebit.validation import DICT_FAILS_FAST, Rule, validate_fields

INT32_MAX = 2**31 - 1
SEED_RANGE = (-(2**63), 2**63 - 1)
MAX_CHOICES = 1024
MAX_STOPS, MAX_STOP_CHARACTERS = 256, 4096
MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS = 2048, 2**14  # the characters of all words together
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class RequestOutputKind(enum.Enum):
    """Whether `AsyncLLM.generate` yields all the text so far, only the new text, or one result."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def is_integer(value: object) -> bool:
    """Whether `value` is a Python or NumPy integer. A boolean is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _to_int(value: Any) -> object:
    return int(value) if type(value) is not int and is_integer(value) else value


def _to_float(value: object) -> object:
    if type(value) in (float, int):  # pydantic converts an int
        return value
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ValueError("not a number")
    return float(value)


def _to_list(value: Any) -> Any:
    """Copies a collection, such as a NumPy array, to a list. Other values stay as they are."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        return value
    return list(value.tolist() if hasattr(value, "tolist") else value)


def _to_dict(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else value


def _to_token_id(key: object) -> object:
    """JSON spells the keys of `logit_bias` as strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else _to_int(key)


def _are_stops(stop: str | list[str]) -> bool:
    stops = [stop] if isinstance(stop, str) else stop
    return len(stops) <= MAX_STOPS and all(0 < len(text) <= MAX_STOP_CHARACTERS for text in stops)


def _are_bad_words(words: list[str]) -> bool:
    fits = len(words) <= MAX_BAD_WORDS and sum(map(len, words)) <= MAX_BAD_WORD_CHARACTERS
    return fits and all(word.strip() and not _SURROGATE.search(word) for word in words)


def integer_rule(low: int, high: int) -> Rule:
    return Rule(
        f"an integer from {low} to {high}", Field(ge=low, le=high), BeforeValidator(_to_int)
    )


def _number(low: float, high: float) -> Rule:
    bounds = Field(ge=low, le=high)
    return Rule(f"a number from {low:g} to {high:g}", bounds, BeforeValidator(_to_float))


_TOP_P = Rule("above 0 and at most 1", Field(gt=0, le=1), BeforeValidator(_to_float))
TRUNCATION = Rule(
    f"an integer from 1 to {INT32_MAX}, or -1 for what fits",
    Field(ge=-1, le=INT32_MAX),
    BeforeValidator(_to_int),
    holds=lambda count: count != 0,
)
_STOP = Rule(
    f"at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters, none of them empty",
    BeforeValidator(_to_list),
    holds=_are_stops,
)
_BAD_WORDS = Rule(
    f"a list of at most {MAX_BAD_WORDS} words with {MAX_BAD_WORD_CHARACTERS} characters in all, "
    "each of them Unicode text and not blank",
    BeforeValidator(_to_list),
    holds=_are_bad_words,
)
_Strings: TypeAlias = Annotated[list[str], Field(fail_fast=True)]
_Switch: TypeAlias = Annotated[bool, Rule("True or False")]
_BiasedId: TypeAlias = Annotated[int, Rule("keyed by token ids", BeforeValidator(_to_token_id))]
_Bias: TypeAlias = Annotated[float, _number(-100, 100)]
_Biases: TypeAlias = Annotated[dict[_BiasedId, _Bias], DICT_FAILS_FAST]


@Screen("sampling parameter", SAMPLING_PARAMS).constructor()
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """A request's settings for sampling, stopping and logprobs, with vLLM's names and defaults.

    docs/reference/sampling.md explains them. A bad value raises `InvalidRequestError`.
    The engine copies the settings when it accepts a request.
    """

    n: Annotated[int, integer_rule(1, MAX_CHOICES)] = 1
    temperature: Annotated[float, _number(0, 1e6)] = 1.0
    top_p: Annotated[float, _TOP_P] = 1.0
    top_k: Annotated[int, integer_rule(-1, INT32_MAX)] = 0
    min_p: Annotated[float, _number(0, 1)] = 0.0
    seed: Annotated[int | None, integer_rule(*SEED_RANGE)] = None
    presence_penalty: Annotated[float, _number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, _number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, _number(1e-6, 1e6)] = 1.0
    logit_bias: Annotated[_Biases | None, BeforeValidator(_to_dict)] = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[_Strings | None, _BAD_WORDS] = None
    max_tokens: Annotated[int | None, integer_rule(0, INT32_MAX)] = 16
    min_tokens: Annotated[int, integer_rule(0, INT32_MAX)] = 0
    stop: Annotated[str | _Strings | None, _STOP] = None
    stop_token_ids: list[int] | None = None
    ignore_eos: _Switch = False
    include_stop_str_in_output: _Switch = False
    skip_special_tokens: _Switch = True
    detokenize: _Switch = True
    logprobs: Annotated[int | None, integer_rule(0, INT32_MAX)] = None
    prompt_logprobs: Annotated[int | None, integer_rule(0, INT32_MAX)] = None
    trace_decode_token_ids: list[int] | None = None
    truncate_prompt_tokens: Annotated[int | None, TRUNCATION] = None
    truncation_side: Annotated[Literal["left", "right"] | None, Rule("left or right")] = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # vLLM's older name for the above
    output_kind: Annotated[RequestOutputKind, Rule("a RequestOutputKind")] = (
        RequestOutputKind.CUMULATIVE
    )

    best_of: InitVar[int | None] = None

    def __post_init__(self, best_of: int | None) -> None:
        validate_fields(self, InvalidRequestError)
        if best_of not in (None, self.n):
            raise InvalidRequestError(
                f"best_of={brief(best_of)} is supported only where it equals n. Ask for that many "
                "choices with n, and pick one by its logprobs.",
                "best_of",
            )
        if best_of is not None:
            log_once("best_of changes nothing. It equals n.")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop needs detokenize to be True.", "stop")
        for name in ("stop_token_ids", "allowed_token_ids", "trace_decode_token_ids"):
            if (ids := getattr(self, name)) is not None:
                setattr(self, name, ids := token_id_list(name, ids))
            if ids == [] and name != "stop_token_ids":
                raise _refusal(name, "a list of at least one id", [])
        if self.trace_decode_token_ids:
            self.max_tokens = len(self.trace_decode_token_ids)
        self.output_format()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        """Like the constructor, but None stands for a default, except as `max_tokens`."""
        return cls(**{k: v for k, v in given.items() if v is not None or k == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def output_format(self) -> OutputFormat | None:
        """Returns the validated constraint on the output's format, if there is one."""
        names = ("structured_outputs", "guided_decoding")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if len(given) > 1:
            raise InvalidRequestError(f"Give only one of {' and '.join(names)}.", names[1])
        for name, value in given.items():
            if not isinstance(value, StructuredOutputsParams):
                raise _refusal(name, "a StructuredOutputsParams", value)
            return value.output_format(name)
        return None

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def token_id_list(name: str, ids: object) -> list[int]:
    """Copies `ids` to a list of Python integers. Floats and booleans are refused."""
    if not isinstance(items := _to_list(ids), list):
        raise _refusal(name, "a list of token ids", ids)
    if set(map(type, items)) <= {int}:
        return items
    for item in items:
        if not is_integer(item):
            raise InvalidRequestError(f"{name} holds {brief(item)}, which is no token id.", name)
    return [int(item) for item in items]


def _refusal(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {brief(value)}.", name)


if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> NoReturn:
        raise absent.no_attribute(__name__, name)
