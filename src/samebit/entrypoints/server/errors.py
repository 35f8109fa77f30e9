"""Maps exceptions to HTTP statuses and error bodies, in OpenAI's shape or Anthropic's."""

from typing import Any, NamedTuple

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from samebit.errors import (
    ContextLengthError,
    EngineDeadError,
    InvalidRequestError,
    PoolTooSmallError,
    RecordingError,
    SamebitError,
)
from samebit.policy.screening import MAX_PROBLEMS
from samebit.validation import explain

NOT_AN_OBJECT = "The body must be a JSON object, sent as application/json."

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class UnknownModelError(InvalidRequestError):
    """The request names a model or adapter that this server does not have (HTTP 404)."""


class UnknownResponseError(InvalidRequestError):
    """The request names a response that is not stored for its API key (HTTP 404)."""


class ServerFullError(SamebitError):
    """The server is at capacity (HTTP 429). The request may succeed once others have finished."""


class Failure(NamedTuple):
    """An error response: its HTTP status and the fields of OpenAI's error object."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, kind)
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def body_for(self, path: str) -> dict[str, Any]:
        """Returns the body in the protocol of the route at `path`."""
        return self.anthropic_body() if f"{path}/".startswith("/v1/messages/") else self.body()


def failure_of(error: Exception) -> Failure:
    """Returns the response for `error`. An unexpected error's message is not sent to the client."""
    match error:
        case UnknownModelError():
            return Failure(404, str(error), error.param, "model_not_found")
        case UnknownResponseError():
            code = "previous_response_not_found" if error.param else "response_not_found"
            return Failure(404, str(error), error.param, code)
        case PoolTooSmallError():
            return Failure(400, str(error), error.param, "kv_pool_too_small")
        case ContextLengthError():
            return Failure(400, str(error), error.param, "context_length_exceeded")
        case InvalidRequestError():
            return Failure(400, str(error), error.param)
        case ValidationError():
            return _invalid_body(error)
        case HTTPException():
            return Failure(error.status_code, error.detail)
        case ServerFullError():
            return Failure(429, str(error))
        case EngineDeadError():
            return Failure(503, str(error))
        case RecordingError():
            return Failure(507, str(error), code="not_recorded")
        case SamebitError():
            return Failure(500, str(error))
    return Failure(500, "The server failed on this request. Its log has the cause.")


def _invalid_body(error: ValidationError) -> Failure:
    """Reports the first problem of each field."""
    firsts: dict[object, int] = {}
    for index, problem in enumerate(error.errors(include_url=False)):
        firsts.setdefault(problem["loc"][:1], index)
    failures = [_invalid_field(error, index) for index in [*firsts.values()][:MAX_PROBLEMS]]
    return failures[0]._replace(message=" ".join(failure.message for failure in failures))


def _invalid_field(error: ValidationError, index: int) -> Failure:
    problem = error.errors(include_url=False)[index]
    path, cause = problem["loc"], problem.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        return failure_of(cause)
    if not path:
        return Failure(400, NOT_AN_OBJECT)
    field = str(path[0])
    expected = _ALTERNATIVES.get(field) if len(path) > 1 else None
    return Failure(400, explain(error, field=field, expected=expected, index=index), field)


# One message for each union field, because pydantic reports each branch as a separate error.
_ALTERNATIVES = {
    **dict.fromkeys(
        ("prompt", "input"),
        "should be a string, a list of strings, a list of token ids or a list of such lists",
    ),
    **dict.fromkeys(
        ("stop", "queries", "items", "text_1", "text_2", "data_1", "data_2"),
        "should be a string or a list of strings",
    ),
    "documents": 'should be a string or a list of strings. To rerank, each may also be {"text"}',
    "prompt_embeds": "should be a base64 string or a list of them",
    "tool_choice": 'should be auto, none, required, {"type": "function", "function": {"name"}} '
    'or {"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}',
    "guided_json": "should be a JSON schema",
}
