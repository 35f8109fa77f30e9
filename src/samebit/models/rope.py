"""RoPE's config and scaling methods, and the frequencies that they give.

The frequencies affect the output's bits. They are computed in 40-digit decimals, whose ln and exp
are correctly rounded on every platform, and then rounded once to float64.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from samebit.backends.base import Rotary

GROUP_KEYS = ("rope_parameters", "rope_scaling")  # the current name, and the older one
_LOOSE_KEYS = ("rope_theta", "partial_rotary_factor")  # older configs have them at the top
_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = (*GROUP_KEYS, *_LOOSE_KEYS, _ORIGINAL)

_TAU = Decimal("6.283185307179586476925286766559005768394")
PRECISE = Context(prec=40, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


_Divisors = tuple[Annotated[float, Field(ge=2**-10)], ...]


class _Rope(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    rope_theta: float = Field(10000.0, gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)

    def check(self, head_dim: int, *, may_be_partial: bool) -> None:
        """Raises `ValueError` if these settings do not fit such heads."""
        if (width := self._width(head_dim)) < head_dim and not may_be_partial:
            raise ValueError("partial_rotary_factor must be 1 in this family")
        if width < 2 or width % 2:
            raise ValueError("partial_rotary_factor must leave whole pairs of head_dim")
        if any(len(divisors) * 2 != width for divisors in self._divisors()):
            raise ValueError("RoPE needs one divisor for each pair of head_dim")

    def rotary(self, head_dim: int) -> Rotary:
        width = self._width(head_dim)
        with localcontext(PRECISE):
            step = -2 * Decimal(self.rope_theta).ln() / width
            turns = [(step * pair).exp() / _TAU for pair in range(width // 2)]
            return Rotary(tuple(map(float, self._scaled(turns))), float(self._magnitude()))

    def _width(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def _divisors(self) -> Sequence[Sequence[float]]:
        """Returns each list of divisors that there is. The first one applies."""
        return ()

    def _scaled(self, turns: list[Decimal]) -> list[Decimal]:
        if not (lists := self._divisors()):
            return turns
        return [rate / Decimal(own) for rate, own in zip(turns, lists[0], strict=True)]

    def _magnitude(self) -> Decimal:
        return Decimal(1)


class PlainRope(_Rope):
    """RoPE without scaling."""

    rope_type: Literal["default"]


class _ScaledRope(_Rope):
    factor: float = Field(ge=1)

    def _interpolated(self, turns: Decimal, weight: Decimal) -> Decimal:
        """Interpolates from the original frequency (`weight` 0) to it divided by `factor` (1)."""
        weight = min(max(weight, Decimal(0)), Decimal(1))
        return turns * (1 - weight) + turns / Decimal(self.factor) * weight


class LinearRope(_ScaledRope):
    """Linear RoPE scaling, which divides every frequency by `factor`."""

    rope_type: Literal["linear"]

    def _scaled(self, turns: list[Decimal]) -> list[Decimal]:
        return [self._interpolated(rate, Decimal(1)) for rate in turns]


class Llama3Rope(_ScaledRope):
    """Llama 3's RoPE scaling, which lowers only the low frequencies."""

    rope_type: Literal["llama3"]
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must not be below low_freq_factor")
        return self

    def _scaled(self, turns: list[Decimal]) -> list[Decimal]:
        low, high = Decimal(self.low_freq_factor), Decimal(self.high_freq_factor)
        context = self.original_max_position_embeddings
        return [self._interpolated(rate, (high - rate * context) / (high - low)) for rate in turns]


class YarnRope(_ScaledRope):
    """YaRN RoPE scaling (Peng et al., 2023): a ramp over the frequencies, and a sharper softmax."""

    rope_type: Literal["yarn"]
    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat = 1.0  # vLLM's option; it multiplies the magnitude
    finetuned: bool = Field(False, exclude=True)  # informational only
    mscale: float = Field(0.0, ge=0)
    mscale_all_dim: float = Field(0.0, ge=0)

    def _scaled(self, turns: list[Decimal]) -> list[Decimal]:
        def pair_that_turns(times: float) -> Decimal:
            ratio = self.original_max_position_embeddings / (Decimal(times) * _TAU)
            return len(turns) * ratio.ln() / Decimal(self.rope_theta).ln()

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = Decimal(math.floor(first)), Decimal(math.ceil(last))
        first, last = max(first, Decimal(0)), min(last, Decimal(2 * len(turns) - 1))
        width = last - first or Decimal("0.001")
        return [self._interpolated(rate, (pair - first) / width) for pair, rate in enumerate(turns)]

    def _magnitude(self) -> Decimal:
        return self._usual_magnitude() * Decimal(self.attn_factor)

    def _usual_magnitude(self) -> Decimal:
        if self.attention_factor is not None:
            return Decimal(self.attention_factor)
        growth = Decimal(self.factor).ln() / 10
        if self.mscale and self.mscale_all_dim:
            return (1 + Decimal(self.mscale) * growth) / (1 + Decimal(self.mscale_all_dim) * growth)
        return 1 + growth


class DividedRope(_Rope):
    """RoPE with a divisor per frequency, which is how GGUF stores Llama 3's scaling."""

    rope_type: Literal["divided"]
    divisors: _Divisors

    def _divisors(self) -> Sequence[Sequence[float]]:
        return (self.divisors,)


class LongRope(_Rope):
    """LongRoPE (Ding et al., 2024): a divisor per frequency, for short and for long contexts.

    The long ones apply at every position. To switch as a sequence grows would change its past keys.
    """

    rope_type: Literal["longrope"]
    original_max_position_embeddings: int = Field(gt=1)
    short_factor: _Divisors
    long_factor: _Divisors
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None

    def _divisors(self) -> Sequence[Sequence[float]]:
        return (self.long_factor, self.short_factor)

    def _magnitude(self) -> Decimal:
        if self.attention_factor is not None:
            return Decimal(self.attention_factor)
        original = Decimal(self.original_max_position_embeddings)
        return (1 + Decimal(max(1, self.factor)).ln() / original.ln()).sqrt()


class ProportionalRope(_Rope):
    """Gemma 4's RoPE: the frequencies of a whole head, of which only the highest turn."""

    rope_type: Literal["proportional"]
    factor: float = Field(1.0, ge=1)

    def _width(self, head_dim: int) -> int:
        return head_dim

    def _scaled(self, turns: list[Decimal]) -> list[Decimal]:
        turning = int(self.partial_rotary_factor * len(turns))
        return [rate / Decimal(self.factor) * (pair < turning) for pair, rate in enumerate(turns)]


RopeSettings = Annotated[
    PlainRope | LinearRope | Llama3Rope | YarnRope | DividedRope | LongRope | ProportionalRope,
    Field(discriminator="rope_type"),
]


def normalize_rope(given: dict[str, Any], default_theta: float) -> dict[str, Any]:
    """Gathers a config's older spellings (`rope_theta`, `rope_scaling`) into `rope_parameters`."""
    settings = dict(given)
    rope: dict[str, Any] = {"rope_theta": default_theta}
    rope |= {name: settings.pop(name) for name in _LOOSE_KEYS if name in settings}
    for spelling in GROUP_KEYS:
        group = settings.pop(spelling, {})
        if not isinstance(group, dict):
            raise ValueError(f"{spelling} must be an object")
        rope |= {"rope_type": group["type"]} if group.get("type") else {}
        rope |= {k: v for k, v in group.items() if v is not None and k != "type"}
    original = settings.pop(_ORIGINAL, rope.get(_ORIGINAL, settings.get("max_position_embeddings")))
    if rope.setdefault("rope_type", "default") in ("llama3", "yarn", "longrope"):
        rope[_ORIGINAL] = original
    lengths = (settings.get("max_position_embeddings"), original)
    if rope["rope_type"] == "longrope" and all(type(n) is int and 0 < n < 2**63 for n in lengths):
        rope.setdefault("factor", settings["max_position_embeddings"] / original)
    return settings | {"rope_parameters": rope}


def replaces_rope_scaling(overrides: Mapping[str, Any]) -> bool:
    return any(spelling in overrides for spelling in GROUP_KEYS)


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `--hf-overrides`. RoPE's base and scaling are each replaced under any spelling."""
    for spelling in GROUP_KEYS:
        if isinstance(group := config.get(spelling), dict):
            config |= {key: group.pop(key) for key in _LOOSE_KEYS if key in group}
        if replaces_rope_scaling(overrides):
            config.pop(spelling, None)
    return config | dict(overrides)
