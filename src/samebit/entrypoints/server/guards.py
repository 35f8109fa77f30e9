"""Access control: API keys, and the origins of web pages that may call the server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from samebit.entrypoints.server.errors import Failure
from samebit.entrypoints.server.streaming import json_response
from samebit.errors import brief

OPEN_PATHS = ("/health", "/ping", "/metrics", "/", "/docs")

_KEY_DIGEST = "samebit.key_digest"  # set in the scope of a request that has a valid key
_NO_KEY = bytes(hashlib.sha256().digest_size)


class RequireKey:
    """Middleware that requires a valid API key on every route except `OPEN_PATHS`.

    It compares digests in constant time, and always all of them, so timing reveals nothing about a
    key.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        given = [hashlib.sha256(key.strip()).digest() for key in keys]
        valid = [own for one in given for own in self._digests if hmac.compare_digest(one, own)]
        if valid:
            scope[_KEY_DIGEST] = valid[0]
        elif (path := route_path(scope)) not in OPEN_PATHS:
            message = (
                "This server needs a valid API key, as `Authorization: Bearer KEY` or "
                "`x-api-key: KEY`."
            )
            body = Failure(401, message, code="invalid_api_key").body_for(path)
            refusal = json_response(body, 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        return await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """Returns the path without --root-path, which a proxy may or may not have removed."""
    path, root = str(scope["path"]), scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def cache_salt(scope: Scope, client_salt: str | None) -> str:
    """Returns the engine's cache salt, which is equal only for the same key and `client_salt`.

    The client's salt is hashed after a fixed-length digest of its key, so no client can forge
    another's.
    """
    digest = hashlib.sha256(scope.get(_KEY_DIGEST, _NO_KEY))
    if client_salt is not None:
        digest.update(b":")
        digest.update(client_salt.encode(errors="surrogatepass"))
    return digest.hexdigest()


class CheckOrigin:
    """Middleware that refuses requests from web pages, except allowed origins and the server's.

    CORS alone would only hide the response from the page. The request would still run.
    """

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = set(allowed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        for origin in headers.getlist("origin"):
            if self._allowed.isdisjoint(("*", origin)) and not _is_same_origin(
                origin, scope, headers
            ):
                message = f"Pages from {brief(origin)} may not call this server."
                failure = Failure(403, f"{message} Add that origin to --allowed-origins.")
                refusal = json_response(failure.body_for(route_path(scope)), 403)
                return await refusal(scope, receive, send)
        return await self._app(scope, receive, send)


def _is_same_origin(origin: str, scope: Scope, headers: Headers) -> bool:
    """Returns whether `origin` is this server on a loopback address.

    Other names do not count, because DNS can point any name here, and it would then match Host.
    Behind a forwarded port, the page's port is the one in Host and not the server's.
    """
    try:
        page = urlsplit(origin)
        name, port = page.hostname or "", page.port or (443 if page.scheme == "https" else 80)
        is_loopback = name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
    is_here = page.netloc == headers.get("host") or port == scope["server"][1]
    return page.scheme == scope["scheme"] and is_loopback and is_here
