"""Streams chat replies from an OpenAI-compatible server, for `samebit chat --url`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import httpx

from samebit.commands.client.addresses import check_model_name, key_headers, root_url
from samebit.commands.client.failures import quoted_error, remote_errors
from samebit.commands.client.streams import Json, events_in, whole_reply
from samebit.engine.manifest import Manifest
from samebit.errors import InvalidRequestError, RemoteError

_CONNECT_SECONDS = 10  # a reply may take any time, and Ctrl-C stops it


class RemoteChat:
    """A client of one model on a server. It uses no proxy and follows no redirect."""

    def __init__(
        self, url: str, api_key: str | None, model: str | None, settings: Mapping[str, object]
    ) -> None:
        check_model_name(model, "--model-name")
        self._url, self._key, self._settings = root_url(url), api_key, settings
        self._http = httpx.Client(
            headers=key_headers(api_key),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            verify=httpx.create_ssl_context(),
            trust_env=False,
        )
        with remote_errors(self._url):
            self.model = model or self._first_model()

    def reply(
        self, messages: Sequence[Json], on_end: Callable[[Json, Json], None]
    ) -> Iterator[tuple[str, str, str | None]]:
        """Yields each new piece of reasoning and of content, and the finish reason once known.

        `on_end` gets the request and the whole response.
        """
        body = {"model": self.model, "messages": messages, "stream": True, **self._settings}
        finish, chunks, url = None, [], f"{self._url}/v1/chat/completions"
        with remote_errors(self._url), self._http.stream("POST", url, json=body) as response:
            self._check(response)
            for event in (e for line in _lines(response) for e in events_in([line])):
                if event.get("error"):
                    cause = quoted_error(event, self._key)
                    raise RemoteError(f"{self._url} failed in mid-reply: {cause}")
                chunks.append(event)
                for choice in event["choices"]:
                    delta, finish = choice["delta"], choice.get("finish_reason") or finish
                    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
                    yield str(reasoning or ""), str(delta.get("content") or ""), finish
        if finish is None:
            raise RemoteError(f"{self._url} ended its reply early.")
        with remote_errors(self._url):
            on_end(body, whole_reply(chunks))

    def manifest(self) -> Manifest:
        with remote_errors(self._url):
            if (response := self._http.get(f"{self._url}/manifest")).status_code == 404:
                raise RemoteError(f"{self._url} has no manifest. Only samebit's replies are saved.")
            self._check(response)
            return Manifest.model_validate(response.json())

    def close(self) -> None:
        self._http.close()

    def _first_model(self) -> str:
        self._check(response := self._http.get(f"{self._url}/v1/models"))
        return str(response.json()["data"][0]["id"])

    def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        reply: object = response.read().decode(errors="replace")
        with suppress(ValueError):
            reply = json.loads(response.content)
        message = (
            f"{self._url} answered with {response.status_code}: {quoted_error(reply, self._key)}."
        )
        if response.status_code == 401:
            message += " Give a key that it takes to --api-key."
        raise (InvalidRequestError if response.status_code == 400 else RemoteError)(message)


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """`iter_lines` would also split at U+2028, which JSON text may hold."""
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
    yield rest
