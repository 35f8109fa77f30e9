"""The body of the Messages routes. The objects inside it are checked as they are translated."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from samebit.entrypoints.server.limits import MAX_TOOLS
from samebit.entrypoints.server.openai.schemas import Items, Messages
from samebit.entrypoints.server.translation.body import TranslatedBody
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions


class MessagesBody(TranslatedBody):
    """The body of /v1/messages and of /v1/messages/count_tokens."""

    decisions: ClassVar[Decisions] = {**policy.CHAT, **policy.MESSAGES}
    spellings: ClassVar[Mapping[str, str]] = {
        "prompt": "messages",
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "continue_final_message": "a final assistant message",
    }

    messages: Messages
    system: SkipValidation[str | list[dict[str, Any]]] = ""
    max_tokens: int | None = None
    stop_sequences: Items[str] = Field([])
    tools: Annotated[Items[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] = Field({})
    context_management: dict[str, Any] = Field({})
