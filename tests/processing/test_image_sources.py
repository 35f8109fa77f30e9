"""Where images may come from. Every URL here is that of the test's own server on loopback."""

import base64
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from samebit.processing.images import sources
from samebit.processing.images.sources import MediaAccess

DATA = bytes(range(256))


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 2**20)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.path)
            kind, _, target = self.path[1:].partition("?")
            self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
            self.send_header("Location", target or "/loop")
            self.end_headers()
            with suppress(ConnectionError):
                for _ in range({"large": 2**13, "slow": 100}.get(kind, 1)):
                    self.wfile.write(DATA)
                    time.sleep(0.05 * (kind == "slow"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_data_urls_as_clients_write_them():
    text = base64.b64encode(DATA).decode()
    spellings = [
        text,
        quote(text),
        text.rstrip("="),
        base64.encodebytes(DATA),
        base64.urlsafe_b64encode(DATA),
    ]
    for own in spellings:
        own = own if isinstance(own, str) else own.decode()
        assert MediaAccess().read(f"data:image/jpg;base64,{own}") == DATA
    for url, message in {"data:image/png,a": "the form", "data:;base64,b'a'": "not base64"}.items():
        with pytest.raises(ValueError, match=message):
            MediaAccess().read(url)


def test_nothing_is_opened_by_default(site, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    with pytest.raises(ValueError, match="only with --allowed-media-domains"):
        MediaAccess().read(site.url)
    with pytest.raises(ValueError, match="only with --allowed-local-media-path"):
        MediaAccess().read((tmp_path / "a").as_uri())
    assert not site.seen


def test_an_allowed_host_is_fetched_and_may_redirect_to_itself(site):
    for domain in ("127.0.0.1", f"127.0.0.1:{site.server_port}"):
        assert MediaAccess([domain]).read(f"{site.url}/to?/picture") == DATA


def test_no_other_host_is_reached_even_by_a_redirect(site):
    other = f"localhost:{site.server_port}"
    for url in (
        f"http://{other}/a",
        f"http://127.0.0.1@{other}/a",
        f"{site.url}/to?http://{other}/a",
    ):
        with pytest.raises(ValueError, match="'localhost' is not in --allowed-media-domains"):
            MediaAccess(["127.0.0.1"]).read(url)
    with pytest.raises(ValueError, match="is not in"):
        MediaAccess(["127.0.0.1:1"]).read(f"{site.url}/a")
    assert "/a" not in site.seen


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("loop", "5 redirects"),
        ("missing", "answered 404"),
        ("large", "over 1 MiB"),
        ("slow", "took over"),
    ],
)
def test_a_fetch_is_bounded(site, monkeypatch, path, message):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.5 if path == "slow" else 60)
    with pytest.raises(ValueError, match=message):
        MediaAccess(["127.0.0.1"]).read(f"{site.url}/{path}")


def test_only_files_inside_the_allowed_folder_are_read(tmp_path):
    (root := tmp_path / "media").mkdir()
    for path in (root / "a b é.png", tmp_path / "media-private"):
        path.write_bytes(DATA)
    (root / "inside").symlink_to(root / "a b é.png")
    (root / "outside").symlink_to(tmp_path / "media-private")
    (root / "up").symlink_to(tmp_path)
    os.mkfifo(root / "pipe")
    access = MediaAccess(folder=str(root))
    for url in ((root / "a b é.png").as_uri(), f"file://{root}/a b é.png", f"file://{root}/inside"):
        assert access.read(url) == DATA
    names = (
        "../media-private",
        "%2e%2e/media-private",
        "outside",
        "up/media-private",
        "pipe",
        "no",
        "",
    )
    for name in names:
        with pytest.raises(ValueError, match="not a file in --allowed-local-media-path"):
            access.read(f"file://{root}/{name}")
