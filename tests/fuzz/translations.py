"""What a request to /v1/responses or /v1/messages holds. The seeds are what real agents sent."""

import json
from pathlib import Path

from pydantic import ValidationError

from samebit import InvalidRequestError
from samebit.entrypoints.server.anthropic.request import MessagesTranslation
from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.openai.responses.request import ResponsesTranslation
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.processing.chat.messages import clean_messages
from tests.fuzz.targets import any_json, target

RECORDED = Path(__file__).parents[1] / "entrypoints/server/recorded"
REFUSAL = (InvalidRequestError, ValidationError)


def recorded(client):
    return [json.loads(path.read_text()) for path in sorted(RECORDED.glob(f"{client}-*.json"))]


def calls_and_results(translation):
    messages = clean_messages(translation.chat.messages)
    return sum(len(own.get("tool_calls", ())) + (own["role"] == "tool") for own in messages)


@target(*recorded("codex"), refusal=REFUSAL, shape=any_json)
def responses_bodies(given):
    """No call or result is lost."""
    translation = ResponsesTranslation(body := ResponsesBody.model_validate(given))
    kinds = [item.get("type") or "" for item in body.items]
    assert calls_and_results(translation) == sum("_call" in kind for kind in kinds)


@target(*recorded("claude-code"), refusal=REFUSAL, shape=any_json)
def messages_bodies(given):
    """No call or result is lost."""
    translation = MessagesTranslation(MessagesBody.model_validate(given))
    lists = [own["content"] for own in given["messages"] if isinstance(own.get("content"), list)]
    kinds = [block["type"] for blocks in lists for block in blocks]
    assert calls_and_results(translation) == kinds.count("tool_use") + kinds.count("tool_result")
