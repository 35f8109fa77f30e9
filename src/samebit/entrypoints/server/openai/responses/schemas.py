"""The body of /v1/responses. The objects inside it are checked as they are translated."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from samebit.entrypoints.server.limits import MAX_TOOLS
from samebit.entrypoints.server.openai.schemas import Count, Items
from samebit.entrypoints.server.translation.body import TranslatedBody
from samebit.errors import InvalidRequestError
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions
from samebit.processing.chat.messages import refusal


class ResponsesBody(TranslatedBody):
    """The body of /v1/responses."""

    decisions: ClassVar[Decisions] = {**policy.CHAT, **policy.RESPONSES}
    spellings: ClassVar[Mapping[str, str]] = {
        "prompt": "input",
        "messages": "input",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: SkipValidation[str | list[dict[str, Any]]] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[Items[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True
    reasoning: dict[str, Any] = Field({})
    text: dict[str, Any] = Field({})
    include: Items[str] = Field([])
    top_logprobs: Count = 0
    store: bool = True
    metadata: dict[str, Any] = Field({})

    def check_repeatable(self) -> None:
        """Refuses a NaN or an infinity in the fields that are stored or that a response repeats."""
        for name in ("input", "tools", "tool_choice", "reasoning", "text", "metadata"):
            try:
                json.dumps(getattr(self, name), ensure_ascii=False, allow_nan=False)
            except ValueError:
                message = f"{name} has a NaN or an infinity, which is not JSON."
                raise InvalidRequestError(message, name) from None

    @property
    def items(self) -> list[Any]:
        """The input as a list."""
        if not isinstance(self.input, str | list):
            raise refusal("input", "a string or a list of items", self.input)
        is_text = isinstance(self.input, str)
        return [{"role": "user", "content": self.input}] if is_text else [*self.input]

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
