"""Binds the server's socket, runs uvicorn on it, and shuts down gracefully on a signal."""

import asyncio
import gc
import ipaddress
import json
import logging
import signal
import socket
from contextlib import ExitStack, closing

import uvicorn

from samebit.engine.args import EngineArgs
from samebit.entrypoints.server import access_log
from samebit.entrypoints.server.connection import Connection
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.options import ApiOptions, HttpOptions
from samebit.entrypoints.server.recording.chain import ChainWriter
from samebit.entrypoints.server.recording.recorder import Recorder
from samebit.errors import ConfigError, brief

logger = logging.getLogger(__name__)

_ERROR_DELIVERY_SECONDS = 5  # time for aborted requests' errors to reach their clients


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that, on a signal, stops listening and lets accepted requests finish."""

    def __init__(self, api: Api, options: HttpOptions, chain: ChainWriter | None = None) -> None:
        # FastAPI is slow to import. By now, other cores index the vocabulary and load the drafter.
        from samebit.entrypoints.server.app import create_app

        app = create_app(api, options, Recorder(api, chain) if chain else None)
        config = uvicorn.Config(
            access_log.AccessLog(app) if options.access_log else app,
            http=Connection,
            log_level=options.log_level,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
        )
        config.load()
        config.ssl = options.tls  # read before the model was, so that a bad file fails fast
        access_log.logger.setLevel(logging.getLogger("uvicorn.error").level)
        logging.getLogger("uvicorn.asgi").setLevel(logging.DEBUG)  # its TRACE level logs every URL
        super().__init__(config)
        self._api = api
        self._timeout = options.shutdown_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Finishing the requests in flight, for up to %g s.", self._timeout)
        self._api.refuse_waiting()
        loop = asyncio.get_running_loop()
        loop.call_later(self._timeout, self._api.stop_engines)
        loop.call_later(self._timeout + _ERROR_DELIVERY_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        """Drops the remaining connections, which cancels their requests as a disconnect does."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(args: EngineArgs, api_options: ApiOptions, options: HttpOptions) -> None:
    """Serves until a signal arrives. Binds before loading the model, so a busy port fails fast."""
    with ExitStack() as stack:
        listener, chain = stack.enter_context(_bind(options.host, options.port)), None
        if options.record:
            chain = stack.enter_context(
                closing(ChainWriter(options.record, options.record_file_mib))
            )
            logger.info("Recording every answer, with its request, in %s.", options.record)
        api = stack.enter_context(Api(args, api_options))
        logger.info("Manifest: %s", json.dumps(api.manifest().as_json(with_templates=False)))
        server = _DrainingServer(api, options, chain)
        try:
            listener.listen(server.config.backlog)
        except OSError as error:
            raise _listen_error(options.host, options.port, error) from error
        # uvicorn raises the signal again after draining. This handler keeps the exit status 0.
        signal.signal(signal.SIGTERM, server.handle_exit)
        address, port = listener.getsockname()[:2]
        if not options.api_keys and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach this address can use the server: see --api-key.")
        scheme, host = (
            "https" if options.tls else "http",
            f"[{address}]" if ":" in address else address,
        )
        logger.info("Serving on %s://%s:%d", scheme, host, port)
        gc.freeze()  # shortens full collections, which stop every thread
        gc.enable()
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Binds without listening, so that clients are refused, not left waiting, while loading."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _listen_error(host, port, error) from error
    return listener


def _listen_error(host: str, port: int, error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(
        f"Cannot listen on {brief(host)}, port {port}: {cause}. Change --host or --port."
    )
