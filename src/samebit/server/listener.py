"""Runs the server."""

import logging
import socket
from collections.abc import Sequence
from contextlib import closing

import uvicorn

from samebit.engine.args import EngineArgs
from samebit.engine.background import BackgroundEngine
from samebit.errors import ConfigError, brief
from samebit.server.app import create_app
from samebit.server.catalog import Catalog, parse_lora_modules

logger = logging.getLogger(__name__)


def serve(
    args: EngineArgs,
    *,
    host: str,
    port: int,
    model_names: Sequence[str],
    lora_modules: Sequence[str],
    log_level: str,
) -> None:
    """Returns after a signal. The port is claimed first, so a busy one costs no loading time."""
    adapters = parse_lora_modules(lora_modules)
    if adapters and not args.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")
    with _bind(host, port) as listener, closing(BackgroundEngine(args)) as engine:
        if args.seed is not None:
            logger.info(
                "With --seed, a repeated prompt repeats its answer unless the request has a seed "
                "of its own. Use n for several different answers."
            )
        catalog = Catalog(engine.admission, model_names or [args.model])
        for name, path in adapters.items():
            catalog.load(name, path)
        app = create_app(engine, catalog)
        config = uvicorn.Config(app, log_level=log_level, log_config=None, lifespan="off")
        try:
            listener.listen(config.backlog)
        except OSError as error:
            raise _refusal(host, port, error) from error
        address, bound_port = listener.getsockname()[:2]
        logger.info(
            "Serving on http://%s:%d", f"[{address}]" if ":" in address else address, bound_port
        )
        uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Not yet listening: until the model is ready, clients are refused and not left hanging."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _refusal(host, port, error) from error
    return listener


def _refusal(host: str, port: int, error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(
        f"Cannot listen on {brief(host)}, port {port}: {cause}. Change --host or --port."
    )
