import gzip

import numpy as np
import pytest

from minitensor import Tensor
from test.common import devices


@pytest.fixture(params=[1, 2], ids=["one_device", "sharded"])
def make(request):
    """Makes a tensor from data: on one device, or split over two along its first axis."""

    def tensor(data, **options):
        plain = Tensor(data, **options)
        return plain.shard_(devices(request.param), 0 if plain.shape else None)

    return tensor


@pytest.fixture
def digits(tmp_path):
    """A folder with a small data set in MNIST's format. Each class lights up its own rows."""
    folder = tmp_path / "digits"
    folder.mkdir()
    for split, count in (("train", 200), ("t10k", 40)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(28) // 2 == labels[:, None]] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder
