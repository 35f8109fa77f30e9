"""Additions to the OpenAPI document: error responses, examples and streamed replies."""

from typing import Any, Literal

from pydantic import BaseModel


class Error(BaseModel):
    """OpenAI's error object."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """The body of an error response from any route but the Messages routes."""

    error: Error


class AnthropicError(BaseModel):
    """Anthropic's error object."""

    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    """The body of an error response from the Messages routes."""

    type: Literal["error"]
    error: AnthropicError


FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused."},
    "5XX": {"model": ErrorBody, "description": "The request failed, or the engine has stopped."},
}
ANTHROPIC_FAILURES = {status: x | {"model": AnthropicErrorBody} for status, x in FAILURES.items()}


def example(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the `openapi_extra` that shows `body` as a route's request."""
    return {"requestBody": {"content": {"application/json": {"example": body}}}}


def generation(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a generation route, with `body` as its example."""
    reply = {
        "description": "The reply, whole or as server-sent events.",
        "content": {"text/event-stream": {}},
    }
    return example(body) | {"responses": {"200": reply}}
