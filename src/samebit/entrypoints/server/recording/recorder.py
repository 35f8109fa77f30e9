"""Turns a server's finished exchanges into records."""

from collections.abc import Sequence
from functools import partial

from samebit.entrypoints.server.encoding import encode, pieces, read_block
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.reply import Json, Keep
from samebit.entrypoints.server.recording.chain import ChainWriter
from samebit.errors import InvalidRequestError

MAX_RECORD_BYTES = 2**28 - 2**10  # so that `verify` can read its line
_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")  # JSON has them only as white space


class Recorder:
    """Writes each exchange to the chain, with the manifest of what answered it."""

    def __init__(self, api: Api, chain: ChainWriter) -> None:
        self.chain, self._manifest = chain, api.manifest()
        chain.append(self._manifest)

    def begin(
        self, api: Api, url: str, request: bytes, entry: ModelEntry, history: Sequence[bytes]
    ) -> Keep:
        """Returns the function that records the response. It raises at once on a full disk.

        `api` has the weights that answer it.
        `history` has the items of the earlier turns that the request refers to.
        """
        request_size = len(request) + sum(map(len, history))
        self.chain.check_room(request_size)

        async def keep(response: Json, size: int) -> None:
            work = partial(self._write, api, url, request, entry, history, response)
            await api.thread_pools.run("reply", request_size + size, work)

        return keep

    def _write(
        self,
        api: Api,
        url: str,
        request: bytes,
        entry: ModelEntry,
        history: Sequence[bytes],
        response: Json,
    ) -> None:
        fields = record_fields(url, request, response, history)
        manifest = self._manifest
        lacks_adapter = entry.adapter and all(
            entry.manifest not in own.adapters for own in manifest.models
        )
        if lacks_adapter or manifest.models[0].system_fingerprint != api.engine.model.fingerprint:
            self._manifest = manifest = api.manifest(entry)
        self.chain.append(manifest, fields)


def record_fields(url: str, request: bytes, response: Json, history: Sequence[bytes] = ()) -> bytes:
    """Returns an exchange as `ChainWriter.append` takes it. The request's JSON stays as sent."""
    text = request.translate(_LINE_ENDS).decode("utf-8-sig", "surrogatepass")
    start = b'"url":%b,"request":%b,' % (
        encode(url).encode(),
        text.encode(errors="backslashreplace"),
    )
    if history:
        start += b'"history":[%b],' % b",".join(history)
    room = MAX_RECORD_BYTES - len(start)
    if len(block := read_block(pieces(response), room)) >= room:
        message = f"Its record would be over {MAX_RECORD_BYTES >> 20} MiB. Split the request."
        raise InvalidRequestError(message)
    return b'%b"response":%b' % (start, block)
