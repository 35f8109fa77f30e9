"""Gets the bytes of an image from a URL. Only data URLs work unless the operator allows more."""

import asyncio
import base64
import os
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from samebit.errors import brief

MAX_BYTES = 2**26
FETCH_SECONDS, MAX_REDIRECTS = 10.0, 5
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaAccess(NamedTuple):
    """Where images may come from. A refusal is a `ValueError` with a clause that says why."""

    domains: Sequence[str] = ()  # host names, each with or without a port
    folder: str | None = None

    def read(self, url: str) -> bytes:
        match url[:6].partition(":")[0].lower():
            case "data":
                data = _from_data_url(url)
            case "http" | "https":
                data = self._fetch(url)
            case "file":
                data = self._from_file(url)
            case _:
                raise ValueError("it is not a data:, http:, https: or file: URL")
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES >> 20} MiB, which is the limit")
        return data

    def _from_file(self, url: str) -> bytes:
        """Links are followed first. Every failure reads alike, so none tells what a path holds."""
        if self.folder is None:
            raise ValueError("files are read only with --allowed-local-media-path. Use a data URL")
        root, parts = Path(self.folder).expanduser().resolve(), urlsplit(url)
        path = os.path.realpath(unquote(parts.path, errors="surrogateescape"))
        refusal = ValueError("it is not a file in --allowed-local-media-path")
        if parts.netloc not in ("", "localhost") or not Path(path).is_relative_to(root):
            raise refusal
        try:
            with open(
                path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
            ) as file:
                # A link may have taken the place of a part of the path meanwhile.
                opened = Path(f"/proc/self/fd/{file.fileno()}").readlink()
                if not (
                    opened.is_relative_to(root) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                ):
                    raise refusal
                return file.read(MAX_BYTES + 1)
        except OSError:
            raise refusal from None

    def _fetch(self, url: str) -> bytes:
        if not self.domains:
            raise ValueError("URLs are fetched only with --allowed-media-domains. Use a data URL")
        import httpx  # slow, and most servers never fetch

        # On a thread with a loop of its own, since only that bounds the time of a whole exchange.
        try:
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(lambda: asyncio.run(self._download(url))).result()
        except TimeoutError:
            raise ValueError(f"fetching it took over {FETCH_SECONDS:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ValueError(f"fetching it failed with {type(error).__name__}") from None

    async def _download(self, given: str) -> bytes:
        import httpx

        url, allowed = httpx.URL(given), {domain.lower() for domain in self.domains}
        plain = {"Accept-Encoding": "identity"}  # so that the limit counts what is stored
        async with asyncio.timeout(FETCH_SECONDS), httpx.AsyncClient(timeout=None) as client:
            for _ in range(MAX_REDIRECTS + 1):
                if allowed.isdisjoint((url.host, url.netloc.decode())):
                    raise ValueError(f"{brief(url.host)} is not in --allowed-media-domains")
                async with client.stream("GET", url, headers=plain) as response:
                    if response.next_request:
                        url = response.next_request.url
                        continue
                    if response.status_code != 200:
                        raise ValueError(f"its server answered {response.status_code}")
                    data = bytearray()
                    async for piece in response.aiter_raw():
                        data += piece
                        if len(data) > MAX_BYTES:
                            break
                    return bytes(data)
        raise ValueError(f"it has over {MAX_REDIRECTS} redirects")


def _from_data_url(url: str) -> bytes:
    """The media type is not read, since clients often give the wrong one."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("a data URL must have the form data:image/png;base64,...")
    try:
        data = unquote_to_bytes(text).translate(_URL_SAFE, b" \t\r\n=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise ValueError("its data is not base64") from None
