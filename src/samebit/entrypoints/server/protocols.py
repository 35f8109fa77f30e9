"""The routes that are translations of a chat, for batch files and records."""

from collections.abc import Callable, Mapping
from typing import Any

from samebit.entrypoints.server.anthropic.request import MessagesTranslation
from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.openai.responses.request import ResponsesTranslation
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.translation.translation import Translation

RESPONSES, MESSAGES = ResponsesTranslation.route, MessagesTranslation.route

# Each validates a body and translates it. There is no store, so a response is not kept.
TRANSLATORS: Mapping[str, Callable[[dict[str, Any]], Translation[Any, Any]]] = {
    RESPONSES: lambda body: ResponsesTranslation(
        ResponsesBody.model_validate(body | {"store": False})
    ),
    MESSAGES: lambda body: MessagesTranslation(MessagesBody.model_validate(body)),
}
