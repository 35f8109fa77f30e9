"""Probes a model that answers /v1/embeddings, and builds its request bodies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from samebit.commands.audit.connection import Call, Connection, RefusedError
from samebit.commands.audit.requests import VectorRequest
from samebit.commands.audit.vectors import VectorExchange, read_vectors
from samebit.commands.client.failures import remote_errors

_HELLO = VectorRequest(texts=("Hello",))


@dataclass(frozen=True)
class Embedder:
    """An embedding model under audit."""

    connection: Connection
    model: str
    takes_salts: bool = False

    @classmethod
    def probe(cls, connection: Connection, model: str) -> Self:
        """Raises `RefusedError` if the model does not embed."""
        plain, salted = cls(connection, model), cls(connection, model, takes_salts=True)
        plain.send([_HELLO], "")
        try:
            salted.send([_HELLO], "")
        except RefusedError:
            return plain
        return salted

    def send(self, requests: Sequence[VectorRequest], salt: str) -> list[VectorExchange]:
        """Sends requests concurrently. `salt` separates their cache entries from other trials'."""
        replies = self.connection.fetch_all([self._call(request, salt) for request in requests])
        with remote_errors(self.connection.url):
            return list(map(read_vectors, requests, replies))

    def _call(self, request: VectorRequest, salt: str) -> Call:
        body = {"model": self.model, "input": request.texts, "encoding_format": request.encoding}
        if self.takes_salts:
            body["cache_salt"] = request.salt(salt)
        return Call("/v1/embeddings", body, request is _HELLO or request.encoding == "base64")
