"""`gguf_load`, against the `gguf` package's writer and its values."""

import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from minitensor import GlobalCounters, Tensor, dtypes, nn
from minitensor.errors import CheckpointError
from minitensor.nn.state import gguf_load, load_state_dict
from test.common import close, devices, normal
from test.nn.quantized import TYPES, is_packed, random_blocks, values_of, write_gguf


@pytest.mark.parametrize("name", TYPES)
def test_each_type_has_the_packages_values_to_the_bit(tmp_path, name):
    """With any bytes at all, so also for scales that are subnormal, infinite or NaN."""
    shape = random_blocks(name, (48, 512)).shape
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    weight = gguf_load(write_gguf(tmp_path / "m.gguf", {"w": (name, blocks)}))[1]["w"]
    before = GlobalCounters.mem_used
    assert is_packed(weight.realize()) and GlobalCounters.mem_used - before <= blocks.nbytes
    with np.errstate(invalid="ignore"):
        expected, found = values_of(name, blocks), weight.numpy()
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("alignment", [None, 16, 64])
def test_metadata_and_plain_tensors(tmp_path, alignment):
    metadata = {"n": 3, "rate": 0.5, "yes": True, "words": ["a", "", "数据"], "rows": [[1], [2, 3]]}
    values, brain = normal(3, 1, 5), normal(2, 3).astype(ml_dtypes.bfloat16)
    tensors = {"f32": values, "f16": values.astype(np.float16), "i8": np.arange(3, dtype=np.int8)}
    others = {
        "bf16": ("BF16", brain.view(np.uint8)[:, None]),
        "q": ("Q8_0", random_blocks("Q8_0", (3, 32))),
    }
    path = write_gguf(tmp_path / "m.gguf", tensors | others, metadata, alignment=alignment)
    found, loaded = gguf_load(path)
    assert found.items() >= {**metadata, "general.architecture": "llama"}.items()
    for key, expected in tensors.items():
        np.testing.assert_array_equal(loaded[key].numpy(), expected, strict=True)
    assert loaded["bf16"].dtype is dtypes.bfloat16
    np.testing.assert_array_equal(loaded["bf16"].numpy(), brain.astype(np.float32))
    np.testing.assert_array_equal(loaded["q"].numpy(), values_of(*others["q"]))


def test_another_type_is_named_when_it_is_used(tmp_path):
    tensors = {"odd": ("IQ4_NL", random_blocks("IQ4_NL", (2, 32))), "x": normal(2)}
    loaded = gguf_load(write_gguf(tmp_path / "m.gguf", tensors))[1]
    assert loaded["odd"].shape == (2, 32) and loaded["x"].tolist() == normal(2).tolist()
    with pytest.raises(CheckpointError, match=r"'odd'.*IQ4_NL"):
        (loaded["odd"] + 1).numpy()


def test_a_model_in_several_files(tmp_path):
    tensors = {f"w{n}": normal(4, seed=n) for n in range(3)}
    write_gguf(tmp_path / "m.gguf", tensors, {"n": 3}, split_max_tensors=1)
    for number in (1, 2):
        metadata, loaded = gguf_load(tmp_path / f"m-0000{number}-of-00003.gguf")
        assert metadata["n"] == 3
        assert {k: x.tolist() for k, x in loaded.items()} == {
            k: x.tolist() for k, x in tensors.items()
        }
    (tmp_path / "m-00003-of-00003.gguf").rename(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match=r"m-00003-of-00003\.gguf"):
        gguf_load(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(CheckpointError, match="one of 3 files"):
        gguf_load(tmp_path / "renamed.gguf")


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
def test_it_loads_into_a_sharded_model_and_stays_packed(tmp_path, dtype):
    layer, blocks, mesh = (
        nn.Linear(256, 64, bias=False),
        random_blocks("Q4_K", (64, 256)),
        devices(2),
    )
    layer.weight.replace(layer.weight.cast(dtype)).shard_(mesh, 0)
    path = write_gguf(tmp_path / "m.gguf", {"weight": ("Q4_K", blocks)})
    before = GlobalCounters.mem_used
    load_state_dict(layer, gguf_load(path)[1])
    assert GlobalCounters.mem_used - before <= blocks.nbytes and layer.weight.dtype is dtype
    close(layer(Tensor(x := normal(3, 256), mesh)), x @ values_of("Q4_K", blocks).T)


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "m.gguf", {"w": normal(64)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(CheckpointError, match="big-endian"):
        gguf_load(path)
    for wrong, cause in ((tmp_path, "folder"), (tmp_path / "none.gguf", "No such file")):
        with pytest.raises(CheckpointError, match=cause):
            gguf_load(wrong)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CheckpointError, match="pip install gguf"):
        gguf_load(path)
