"""Data sets from folders, and from a server on the loopback address."""

import functools
import gzip
import http.server
import tarfile
import threading

import numpy as np
import pytest

from minitensor import Context, Tensor, dtypes
from minitensor.errors import CheckpointError, MinitensorError
from minitensor.nn import datasets

LABELS = "train-labels-idx1-ubyte"


class Handler(http.server.SimpleHTTPRequestHandler):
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
        gzip.compress(bytes(999), mtime=0)[:20],
    ],
)
def test_a_damaged_file_is_refused_by_name_and_not_cached(digits, tmp_path, contents):
    (digits / f"{LABELS}.gz").write_bytes(contents)
    for root in (digits, None):
        with pytest.raises(CheckpointError, match=LABELS):
            datasets.mnist(root=root)
    assert not list((tmp_path / "cache").rglob(f"{LABELS}*"))


def test_a_data_set_in_another_format_is_named(digits):
    with open(digits / f"{LABELS}.gz", "wb") as file:
        np.save(file, np.arange(200))
    with pytest.raises(CheckpointError, match=f"{LABELS}.*NumPy array"):
        datasets.mnist(root=digits)


def test_cifar_from_a_download_an_archive_or_its_files(digits, tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for label, name in enumerate(datasets._CIFAR_PARTS):
        (folder / name).write_bytes(bytes([label, *[7] * 1024, *[0] * 2048]) * 2)
    (tmp_path / "plain").mkdir()
    for path, mode in [
        (digits / "cifar-10-binary.tar.gz", "w:gz"),
        (tmp_path / "plain/cifar-10-binary.tar", "w"),
    ]:
        with tarfile.open(path, mode) as archive:
            archive.add(folder, folder.name)
    for root in (tmp_path, tmp_path / "plain", None):
        images, labels, _, test_labels = datasets.cifar(root)
        assert (labels.tolist(), test_labels.tolist()) == ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [5, 5])
        assert (images.shape, images[3, :, 9, 9].tolist()) == ((10, 3, 32, 32), [7, 0, 0])
    (folder / "test_batch.bin").write_bytes(bytes(100))
    with pytest.raises(CheckpointError, match=r"test_batch.bin.*cut off"):
        datasets.cifar(tmp_path)


def test_batches_resume_in_the_middle_of_an_epoch(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(10) * 10)
    arrays = np.load(tmp_path / "rows.npy", mmap_mode="r"), Tensor.arange(10)

    def epoch(**options):
        return [
            (x.tolist(), y.tolist())
            for x, y in datasets.batches(*arrays, batch_size=4, shuffle=True, **options)
        ]

    whole = epoch()
    assert sorted(pair for batch in whole for pair in zip(*batch, strict=True)) == [
        (10 * n, n) for n in range(10)
    ]
    assert epoch(start=1) == whole[1:] and epoch(seed=1) != whole
