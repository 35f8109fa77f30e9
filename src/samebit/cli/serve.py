"""`samebit serve`: runs the OpenAI-compatible server."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from samebit.cli.api_flags import add_api_flags, api_options
from samebit.cli.engine_flags import add_engine_flags, check_engine_flags, engine_args
from samebit.cli.logs import log_to_stderr
from samebit.cli.parser import folder_path, integer_in
from samebit.engine.flags import add_decided_flags
from samebit.entrypoints.server.options import HttpOptions
from samebit.entrypoints.server.tls import TlsOptions
from samebit.errors import ConfigError, brief
from samebit.policy.flags import SERVE

USAGE = "[MODEL] [FLAGS]"


def add_arguments(parser: ArgumentParser) -> None:
    add, default = parser.add_argument, HttpOptions()
    add("--host", default=default.host, help="The address to listen on. Default: %(default)s.")
    add(
        "--port",
        type=integer_in(0, 65535),
        default=default.port,
        help="0 takes a free port. Default: %(default)s.",
    )
    add(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="One or more keys, of which a request needs one. Default: VLLM_API_KEY.",
    )
    add(
        "--allowed-origins",
        default="[]",
        metavar="JSON",
        help="A list of the origins that browsers may call from.",
    )
    for name in ("methods", "headers"):
        add(
            f"--allowed-{name}",
            default='["*"]',
            metavar="JSON",
            help=f"A list of the {name} that those origins may use. Default: %(default)s.",
        )
    add("--allow-credentials", action="store_true", help="Let those origins send cookies.")
    add(
        "--max-body-mib",
        type=integer_in(1),
        default=default.max_body_mib,
        metavar="N",
        help="A larger request gets a 413. Default: %(default)s.",
    )
    add(
        "--max-queued-seqs",
        type=integer_in(0),
        default=default.max_queued_seqs,
        metavar="N",
        help="Past this many beyond --max-num-seqs, requests get a 429. Default: %(default)s.",
    )
    add(
        "--shutdown-timeout",
        type=integer_in(0, 10**6),
        default=default.shutdown_timeout,
        metavar="SECONDS",
        help="The time that requests get to finish after a signal. Default: %(default)s.",
    )
    add("--record", type=folder_path, metavar="DIR", help="Keep every answer and its request here.")
    add(
        "--record-file-mib",
        type=integer_in(1),
        default=default.record_file_mib,
        metavar="N",
        help="Records go to a new file past this size. Default: %(default)s.",
    )
    add(
        "--uvicorn-log-level",
        choices=("trace", "debug", "info", "warning", "error", "critical"),
        default=default.log_level,
        help="The level of the HTTP server's own log. Default: %(default)s.",
    )
    add("--disable-uvicorn-access-log", action="store_true", help="Do not log each response.")
    add("--disable-fastapi-docs", action="store_true", help="Drop /, /docs and /openapi.json.")
    add("--root-path", default="", metavar="PATH", help="The prefix that a proxy serves it under.")
    add("--ssl-certfile", metavar="FILE", help="A PEM certificate, with which it serves HTTPS.")
    add("--ssl-keyfile", metavar="FILE", help="The certificate's key, unless it is in that file.")
    add("--ssl-ca-certs", metavar="FILE", help="The authorities that sign clients' certificates.")
    add(
        "--ssl-cert-reqs",
        type=integer_in(0, 2),
        default=0,
        metavar="N",
        help="A client's certificate is not asked for (0), optional (1) or required (2).",
    )
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's list of ciphers for TLS 1.2.")
    add_decided_flags(parser, SERVE)
    add_api_flags(parser)
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    """Serve a model over OpenAI's HTTP API."""
    from samebit.entrypoints.server import listener

    log_to_stderr(logging.INFO)
    listener.serve(engine_args(flags), api_options(flags), _http_options(flags))
    return 0


def _http_options(flags: Namespace) -> HttpOptions:
    tls = TlsOptions(
        certfile=flags.ssl_certfile,
        keyfile=flags.ssl_keyfile,
        ca_certs=flags.ssl_ca_certs,
        cert_reqs=flags.ssl_cert_reqs,
        ciphers=flags.ssl_ciphers,
    )
    return HttpOptions(
        tls=tls.context(),
        root_path=flags.root_path.rstrip("/"),
        access_log=not flags.disable_uvicorn_access_log,
        docs=not flags.disable_fastapi_docs,
        host=flags.host,
        port=flags.port,
        log_level=flags.uvicorn_log_level,
        api_keys=flags.api_key or _key_in_environment(),
        allowed_origins=_string_list("--allowed-origins", flags.allowed_origins),
        allowed_methods=_string_list("--allowed-methods", flags.allowed_methods),
        allowed_headers=_string_list("--allowed-headers", flags.allowed_headers),
        allow_credentials=flags.allow_credentials,
        max_body_mib=flags.max_body_mib,
        max_queued_seqs=flags.max_queued_seqs,
        shutdown_timeout=flags.shutdown_timeout,
        record=flags.record,
        record_file_mib=flags.record_file_mib,
    )


READERS = (check_engine_flags, api_options, _http_options)


def _key_in_environment() -> list[str]:
    if (key := os.environ.get("VLLM_API_KEY")) == "":
        raise ConfigError(
            "VLLM_API_KEY is empty, which would leave the server open. Give it a key, or unset it "
            "to serve without one."
        )
    return [] if key is None else [key]


def _string_list(flag: str, text: str) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list) and all(isinstance(x, str) for x in items):
            return tuple(items)
    raise ConfigError(
        f"""{flag} must be a JSON list of strings, such as '["*"]', not {brief(text)}."""
    )
