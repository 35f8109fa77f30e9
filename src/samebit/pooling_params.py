"""The parameters of an embedding or a score."""

from dataclasses import dataclass
from typing import Annotated, Literal

from samebit.errors import InvalidRequestError
from samebit.policy.requests import POOLING_PARAMS
from samebit.policy.screening import Screen
from samebit.sampling_params import INT32_MAX, TRUNCATION, integer_rule
from samebit.validation import Rule, validate_fields


@Screen("pooling parameter", POOLING_PARAMS).constructor()
@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """How texts are read and what is done with their results, under vLLM's names.

    docs/guides/embeddings.md explains them. A bad value raises `InvalidRequestError`.
    """

    use_activation: Annotated[bool | None, Rule("True or False")] = None
    dimensions: Annotated[int | None, integer_rule(1, INT32_MAX)] = None
    prompt_name: Annotated[str | None, Rule("a string")] = None
    instruction: Annotated[str | None, Rule("a string")] = None
    add_special_tokens: Annotated[bool, Rule("True or False")] = True
    truncate_prompt_tokens: Annotated[int | None, TRUNCATION] = None
    truncation_side: Annotated[Literal["left", "right"] | None, Rule("left or right")] = None
    max_tokens_per_query: Annotated[int, integer_rule(0, INT32_MAX)] = 0
    max_tokens_per_doc: Annotated[int, integer_rule(0, INT32_MAX)] = 0

    def __post_init__(self) -> None:
        validate_fields(self, InvalidRequestError)
