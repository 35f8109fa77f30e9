"""What callers may know of the loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebit.engine.costs import ModelCosts
from samebit.errors import InvalidRequestError, brief
from samebit.text.chat_template import ChatTemplate
from samebit.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    hidden_size: int
    max_model_len: int
    limit_is_the_pools: bool  # and so depends on the machine
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    costs: ModelCosts

    def chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template.", "messages"
            )
        return self.template

    def check_ids(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            outside = brief(min(ids) if min(ids) < 0 else max(ids))
            message = (
                f"{name} holds the token id {outside}, outside the vocabulary of {self.vocab_size}."
            )
            raise InvalidRequestError(message, name)
