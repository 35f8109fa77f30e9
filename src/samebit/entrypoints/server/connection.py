"""Closes connections whose client stops sending its request, or stops reading its reply."""

import asyncio
import logging
from http import HTTPStatus

from uvicorn.protocols.http.h11_impl import H11Protocol

from samebit.entrypoints.server.encoding import encode
from samebit.entrypoints.server.errors import Failure
from samebit.entrypoints.server.guards import route_path

logger = logging.getLogger(__name__)

# A request may pause for this many seconds, or fall this many seconds behind the minimum rate.
RECEIVE_SECONDS, RECEIVE_BYTES_PER_SECOND = 20.0, 2**14
SEND_SECONDS = 60.0  # how long a client may read nothing once the socket's buffers are full
_RECEIVE_SECONDS_AT_SHUTDOWN = 1.0


class Connection(H11Protocol):
    """An HTTP/1.1 connection with timeouts for receiving a request and for sending its reply.

    uvicorn times only the pause between two requests. sse-starlette's `send_timeout` would miss
    replies that are not streamed and the last bytes of those that are, and it leaves the socket
    open until the client has read them.
    """

    _receive_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _is_shutting_down = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So that the last unsent bytes are timed too. At 0, a TLS transport would never resume.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("sslcontext") else 0)
        self._reset_receive_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._reset_receive_timer(len(data))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._reset_receive_timer()

    def shutdown(self) -> None:
        super().shutdown()
        self._is_shutting_down = True
        self._reset_receive_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timer = self.loop.call_later(SEND_SECONDS, self._drop_reader)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._send_timer:
            self._send_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._receive_timer, self._send_timer)):
            timer.cancel()

    @property
    def _awaits_body(self) -> bool:
        return bool(self.cycle) and self.cycle.more_body and not self.cycle.response_started

    def _reset_receive_timer(self, received: int = 0) -> None:
        """Sets the receive deadline. Only body bytes extend it, unless the request was refused."""
        timeout = _RECEIVE_SECONDS_AT_SHUTDOWN if self._is_shutting_down else RECEIVE_SECONDS
        deadline = self.loop.time() + timeout
        if timer := self._receive_timer:
            earned = received / RECEIVE_BYTES_PER_SECOND if self._awaits_body else 0
            deadline = min(deadline, timer.when() + earned)
            timer.cancel()
        is_idle = not self.cycle or self.cycle.response_complete
        waits = is_idle or self._awaits_body
        self._receive_timer = self.loop.call_at(deadline, self._drop_sender) if waits else None

    def _drop_sender(self) -> None:
        if self._awaits_body and not self.transport.is_closing():
            failure = Failure(408, "The request's body stopped arriving, or came too slowly.")
            if self._is_shutting_down:
                failure = Failure(503, "The server is shutting down.")
            logger.info("Closing a connection with half a request: %s", failure.message)
            body = encode(failure.body_for(route_path(self.scope)))  # type: ignore[arg-type]
            status = HTTPStatus(failure.status)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.cycle.disconnected = True  # discards anything that the application sends later
            self.transport.write((head + body).encode())
        self.transport.close()

    def _drop_reader(self) -> None:
        logger.warning("Dropping a reply whose client has read nothing for %g s.", SEND_SECONDS)
        self.transport.abort()
