"""Data sets from folders, and from a server on the loopback address."""

import functools
import gzip
import http.server
import threading

import pytest

from minitensor import Context, dtypes, fetch
from minitensor.errors import CheckpointError, MinitensorError
from minitensor.nn import datasets

LABELS = "train-labels-idx1-ubyte"


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/cut":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "100")
        self.end_headers()
        self.wfile.write(b"only this")

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(digits, tmp_path, monkeypatch):
    """Serves `digits` in place of the real addresses, with an empty cache and no system copy."""
    handler = functools.partial(Handler, directory=digits)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{listening.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "_URLS", dict.fromkeys(datasets._URLS, url))
        monkeypatch.setattr(datasets, "_SYSTEM", tmp_path / "system")
        with Context(MINITENSOR_CACHE=str(tmp_path / "cache")):
            yield url
        listening.shutdown()


def test_a_download_is_cached(digits):
    first = datasets.mnist()
    assert [x.shape for x in first] == [(200, 1, 28, 28), (200,), (40, 1, 28, 28), (40,)]
    assert {x.dtype for x in first} == {dtypes.uint8}
    for path in digits.iterdir():
        path.unlink()
    assert datasets.mnist()[3].tolist() == [n % 10 for n in range(40)]
    with pytest.raises(MinitensorError, match=r"404.*dataset-fashion-mnist"):
        datasets.mnist(fashion=True)


def test_the_system_copy_and_plain_files_need_no_download(digits, tmp_path):
    (tmp_path / "system").mkdir()
    folder = digits.rename(tmp_path / "system" / "fashion-mnist")
    (folder / LABELS).write_bytes(gzip.decompress((folder / f"{LABELS}.gz").read_bytes()))
    (folder / f"{LABELS}.gz").unlink()
    assert datasets.mnist(fashion=True)[1][:3].tolist() == [0, 1, 2]
    assert datasets.mnist(root=folder)[0][1, 0, :, 0].tolist() == [0, 0, 255, 255] + [0] * 24


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"<html>sign in</html>",
        b"\0\0\x08\x01\xff\xff\xff\xffabc",
        gzip.compress(bytes(999))[:20],
    ],
)
def test_a_damaged_file_is_refused_by_name_and_not_cached(digits, tmp_path, contents):
    (digits / f"{LABELS}.gz").write_bytes(contents)
    for root in (digits, None):
        with pytest.raises(CheckpointError, match=LABELS):
            datasets.mnist(root=root)
    assert not list((tmp_path / "cache").rglob(f"{LABELS}*"))


def test_a_cut_off_download_leaves_nothing(server, tmp_path):
    with pytest.raises(MinitensorError, match="9 of 100 bytes"):
        fetch(server + "cut")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
