"""Servers on loopback that say what a test tells them to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.http import CHAT, COMPLETIONS


@contextmanager
def mock_server(answer, models='{"data": [{"id": "[red]mock"}]}', log=None):
    """`answer` takes a body, and gives a status, a text and any headers. A GET gets `models`."""
    seen = [] if log is None else log

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, models)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.append((url, self.headers["authorization"], body))
            self.reply(*answer(body))

        def reply(self, status, text, headers=()):
            with suppress(ConnectionError):  # the client may have given up
                self.send_response(status)
                for name, value in dict(headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield url
        finally:
            server.shutdown()


def relay(server, *, without=(), **changes):
    """A real server's `answer` to the body, less some fields and with others changed."""

    def answer(body):
        sent = {name: value for name, value in body.items() if name not in without}
        path = CHAT if "messages" in body else COMPLETIONS
        response = server.http.post(path, json=sent | {"model": None} | changes)
        kind = {"content-type": response.headers["content-type"]}
        return response.status_code, response.text, kind

    return answer
