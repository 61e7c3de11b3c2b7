"""The 8-bit floats, against PyTorch."""

import numpy as np
import pytest
import safetensors.torch
import torch

from minitensor import Context, Tensor, dtypes
from minitensor.nn.state import safe_load, safe_save, torch_load
from test.common import BACKENDS, close, devices, normal

PAIRS = [(dtypes.fp8e4m3, torch.float8_e4m3fn), (dtypes.fp8e5m2, torch.float8_e5m2)]
each_dtype = pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=["e4m3", "e5m2"])


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@each_dtype
@pytest.mark.parametrize("backend", BACKENDS)
def test_casts_round_and_overflow_as_in_pytorch(backend, ours, theirs):
    exact = every_value(theirs).float().numpy()
    ties = (exact[:-1] + exact[1:]) / 2
    large = np.array([464, 465, 1000, 61439, 61440, 1e5, np.inf, -1000, -np.inf], np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), large])
    expected = torch.tensor(values).to(theirs).float().numpy()
    with Context(**BACKENDS[backend]):
        widened = Tensor(np.arange(256, dtype=np.uint8)).bitcast(ours).float().numpy()
        narrowed = Tensor(values).cast(ours).numpy()
    np.testing.assert_array_equal(widened, exact)
    np.testing.assert_array_equal(narrowed, expected)
    np.testing.assert_array_equal(Tensor(values, dtype=ours).numpy(), expected)
    assert np.signbit(widened[128]) and np.signbit(narrowed[128])


def test_numbers_that_are_too_large():
    assert Tensor.full((2,), 1000, dtype=dtypes.fp8e4m3).tolist() == [448, 448]
    assert Tensor(1e5, dtype=dtypes.fp8e5m2).item() == np.inf


@each_dtype
def test_arithmetic_gives_float32_and_movement_keeps_the_dtype(ours, theirs):
    x = Tensor(normal(6, 6) * 50).cast(ours).shard(devices(2), 0).realize()
    wide = torch.tensor(x.numpy())
    for use in (
        *(lambda x: x + x, lambda x: x * 100, lambda x: x @ x, lambda x: x.sum(0)),
        *(lambda x: x.mean(), lambda x: x.tanh(), lambda x: x.cumsum(0), lambda x: x.softmax(1)),
    ):
        assert use(x).dtype is dtypes.float32
        close(use(x), use(wide))
    for use in (lambda x: x.T.flip(0), lambda x: x[[1, 4]], lambda x: x.max(), lambda x: -x):
        assert use(x).dtype is ours
        close(use(x), use(wide), 0)
    x[x < 0], wide[wide < 0] = 2, 2
    assert x.dtype is ours
    close(x.cat(x), torch.cat([wide, wide]), 0)


@each_dtype
def test_files_and_other_libraries(tmp_path, ours, theirs):
    values = every_value(theirs)
    torch.save({"x": values}, tmp_path / "a.pt")
    safetensors.torch.save_file({"x": values}, tmp_path / "a.safetensors")
    for x in (
        torch_load(tmp_path / "a.pt")["x"],
        safe_load(tmp_path / "a.safetensors")["x"],
        Tensor(values),
    ):
        assert x.dtype is ours and bytes(x.data()) == bytes(range(256))
    safe_save({"x": x}, tmp_path / "b.safetensors")
    for back in (
        safetensors.torch.load_file(tmp_path / "b.safetensors")["x"],
        torch.from_dlpack(x),
    ):
        assert back.dtype is theirs and back.view(torch.uint8).tolist() == list(range(256))
