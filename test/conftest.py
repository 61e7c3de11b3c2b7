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
