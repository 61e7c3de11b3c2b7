"""`fetch`, against servers on the loopback address."""

import contextlib
import gzip
import hashlib
import http.server
import socket
import threading
import zlib

import pytest

from minitensor import Context, Tensor, fetch
from minitensor.base import download
from minitensor.errors import MinitensorError

DATA = bytes(range(256)) * 40
PACKED = gzip.compress(DATA)
SECRETS = {"Authorization": "Bearer abc", "Cookie": "session=abc", "X-Api-Key": "abc"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        answer = self.server.answers[self.path.partition("?")[0]]
        status, headers, body = answer() if callable(answer) else answer
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers, self.requests = {}, []

    def offer(self, path, body=b"", status=200, headers=None):
        self.answers[path] = status, headers or {}, body
        return f"http://127.0.0.1:{self.server_port}{path}"

    def redirect(self, path, to):
        return self.offer(path, status=302, headers={"Location": to})


def serving():
    with Server() as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield listening
        listening.shutdown()


server = pytest.fixture(serving, name="server")
other_server = pytest.fixture(serving, name="other_server")


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Context(MINITENSOR_CACHE=str(tmp_path)):
        yield tmp_path / "downloads"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_a_file_is_downloaded_once(server):
    url = server.offer("/a", b"old")
    assert fetch(url).read_bytes() == b"old"
    server.offer("/a", b"new")
    assert fetch(url).read_bytes() == b"old" and len(server.requests) == 1
    assert fetch(url, allow_caching=False).read_bytes() == b"new"


def test_it_unpacks_and_checks(server):
    url = server.offer("/a.gz", PACKED)
    with pytest.raises(MinitensorError, match="SHA-256"):
        fetch(url, sha256="0" * 64)
    assert fetch(url, gunzip=True, sha256=sha256(DATA)).read_bytes() == DATA
    assert fetch(url).read_bytes() == PACKED
    assert Tensor.from_url(url, gunzip=True).tolist() == list(DATA)
    with pytest.raises(MinitensorError, match="Not a gzipped file"):
        fetch(server.offer("/b.gz", DATA), gunzip=True)


def test_it_gives_up_on_a_silent_server(monkeypatch):
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(MinitensorError, match="timed out"),
    ):
        fetch(f"http://127.0.0.1:{silent.getsockname()[1]}/file")


def test_credentials_stay_with_their_origin(server, other_server):
    away = other_server.redirect("/3", other_server.offer("/4", DATA))
    server.redirect("/2", away)
    url = server.redirect("/1", "/2")
    assert fetch(url, headers={**SECRETS, "User-Agent": "mine"}).read_bytes() == DATA
    assert [{key: seen[key] for key in SECRETS} for seen in server.requests] == [SECRETS] * 2
    assert [("abc" in str(x), x["User-Agent"]) for x in other_server.requests] == [
        (False, "mine")
    ] * 2


def test_a_password_in_the_url_stays_with_its_origin(server, other_server):
    url = server.redirect("/a", other_server.offer("/b", DATA)).replace("//", "//me:pass@")
    assert fetch(url).read_bytes() == DATA
    assert server.requests[0]["Authorization"] == "Basic bWU6cGFzcw=="
    assert "Authorization" not in other_server.requests[0]


def test_credentials_are_never_shown(server, capsys):
    url = server.offer("/a", b"").replace("//", "//me:hunter2@") + "?token=hunter2"
    for headers in ({}, {"Authorization": "Bearer hunter2\n"}):
        with pytest.raises(MinitensorError, match=r"127.0.0.1:\d+/a: ") as caught:
            fetch(url, headers=headers)
        assert "hunter2" not in str(caught.value) + capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "headers", "body", "words"),
    [
        (200, {}, b"", "empty"),
        (200, {}, b"\n<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (200, {}, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (200, {"Content-Length": 100}, b"only this", "9 of 100 bytes"),
        (200, {"Content-Length": None, "Transfer-Encoding": "chunked"}, b"2\r\nab\r\n", "2 bytes"),
        (200, {"Content-Length": None, "Content-Encoding": "gzip"}, PACKED[:-20], "incomplete"),
        (200, {"Content-Encoding": "compress"}, DATA, "encoding 'compress'"),
        (202, {}, b"come back later", "202"),
        (204, {}, b"", "204"),
        (206, {"Content-Range": "bytes 0-1/9"}, b"ab", "206"),
        (302, {}, b"nowhere", "302"),
        (302, {"Location": "/model.bin"}, b"", "redirects"),
        (404, {}, b"no such file", "404"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_answer_that_is_not_the_file_is_never_kept(
    server, downloads, status, headers, body, words
):
    url = server.offer("/model.bin", body, status, headers)
    with pytest.raises(MinitensorError, match=words):
        fetch(url, "model")
    assert not list(downloads.iterdir())
    server.offer("/model.bin", DATA)
    assert fetch(url, "model").read_bytes() == DATA
    server.offer("/model.bin", body, status, headers)
    with pytest.raises(MinitensorError):
        fetch(url, "model", allow_caching=False)
    assert fetch(url, "model").read_bytes() == DATA


def test_a_page_or_an_empty_file_can_be_asked_for(server):
    page = b"<html>text to train on</html>"
    assert fetch(server.offer("/wiki/Node.js", page)).read_bytes() == page
    for contents in (page, b""):
        url = server.offer("/a.txt", contents)
        assert fetch(url, sha256=sha256(contents)).read_bytes() == contents


def test_a_range_is_not_taken_for_the_whole(server):
    url = server.offer("/a", DATA[:2], 206)
    assert fetch(url, headers={"Range": "bytes=0-1"}).read_bytes() == DATA[:2]
    assert fetch(server.offer("/a", DATA)).read_bytes() == DATA


@pytest.mark.parametrize(
    ("encoding", "body", "gunzip"),
    [
        ("gzip", PACKED, False),
        ("X-GZIP", PACKED, False),
        ("deflate", zlib.compress(DATA), False),
        ("gzip, deflate", zlib.compress(PACKED), False),
        ("UTF-8", DATA, False),
        ("gzip", gzip.compress(PACKED), True),
        ("gzip", PACKED, True),  # a .gz file that the server declares as an encoding
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_content_encodings_are_undone(server, encoding, body, gunzip):
    url = server.offer("/a", body, headers={"Content-Encoding": encoding})
    assert fetch(url, gunzip=gunzip).read_bytes() == DATA


@pytest.mark.parametrize("name", ["w.bin", "\N{SNAKE}" * 63], ids=["short", "long"])
def test_urls_under_one_name_each_keep_their_file(server, downloads, name):
    urls = [server.offer(f"/{n}", b"version %d" % n) for n in range(3)]
    paths = [fetch(url, name, "models") for url in urls * 2]
    assert [path.read_bytes()[-1:] for path in paths] == [b"0", b"1", b"2"] * 2
    assert paths[0] == downloads / "models" / name and {path.name for path in paths} == {name}
    assert fetch(server.offer("/mirror"), name, "models", sha256=sha256(b"version 0")) == paths[0]
    assert len(server.requests) == 3


def test_a_name_that_is_taken_during_the_download(server):
    slow, quick, paths = server.offer("/slow"), server.offer("/quick", b"quick"), []
    folder = download.cached_path(slow).parent.parent

    def overtaken():
        with Context(MINITENSOR_CACHE=str(folder)):
            paths.append(fetch(quick, "w"))
        return 200, {}, b"slow"

    server.answers["/slow"] = overtaken
    assert (fetch(slow, "w").read_bytes(), paths[0].read_bytes()) == (b"slow", b"quick")


def test_an_absolute_name_or_no_caching_replaces_the_other_file(server, downloads, tmp_path):
    first, second = server.offer("/1", b"one"), server.offer("/2", b"two")
    for url, contents in [(first, b"one"), (second, b"two"), (first, b"one")]:
        assert fetch(url, tmp_path / "here") == tmp_path / "here"
        assert fetch(url, "w", allow_caching=False) == downloads / "w"
        assert (tmp_path / "here").read_bytes() == (downloads / "w").read_bytes() == contents
    assert fetch(second, "w").read_bytes() == b"two"


def test_the_downloads_of_the_first_release_are_used(server, downloads):
    url = server.offer("/a", b"fresh")
    (downloads / "set").mkdir(parents=True)
    for stored, options in {
        sha256(url.encode()): {},
        sha256(url.encode()) + ".gunzip": {"gunzip": True},
        "set/w": {"name": "w", "subdir": "set"},
    }.items():
        (downloads / stored).write_bytes(b"kept")
        assert fetch(url, **options) == downloads / stored
    assert not server.requests
    assert fetch(server.offer("/b", b"other"), "w", "set").read_bytes() == b"other"
    (downloads / "empty").touch()  # as it kept an answer with no contents
    assert fetch(url, "empty").read_bytes() == b"fresh"
