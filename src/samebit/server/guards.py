"""What a request must pass before a route sees it."""

import hashlib
import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from samebit.errors import InvalidRequestError
from samebit.server.errors import Failure
from samebit.server.limits import parse_json
from samebit.server.responses import json_response

OPEN_PATHS = ("/health", "/metrics")


class RequireKey:
    """Digests are compared, and all of them, so that the time tells nothing of any key."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        message = "This server needs a valid API key, as `Authorization: Bearer KEY`."
        body = Failure(401, message, code="invalid_api_key").body()
        return await json_response(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)


class _BoundedRequest(Request):
    """FastAPI passes on only an `HTTPException` from the reading of a body."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._check_size(int(self.headers.get("content-length", 0)))
            data = bytearray()
            try:
                async for piece in self.stream():
                    data += piece
                    self._check_size(len(data))
            except ClientDisconnect as error:
                raise HTTPException(400, "The body ended early.") from error
            self._body = bytes(data)
        return self._body

    async def json(self) -> Any:
        try:
            return parse_json(await self.body())
        except InvalidRequestError as error:
            raise HTTPException(400, str(error)) from error

    def _check_size(self, size: int) -> None:
        if size > (mib := self.app.state.max_body_mib) * 2**20:
            raise HTTPException(413, f"The body is larger than --max-body-mib {mib} allows.")


class BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded
