"""What PyTorch's checkpoints hold beside dense weights."""

import argparse
import collections
import datetime
import decimal
import io
import os
import pathlib
import pickle
import random
import sys
import types

import numpy as np
import pytest
import torch

from minitensor import Tensor
from minitensor.errors import CheckpointError
from minitensor.nn.state import torch_load


@pytest.fixture(params=[(True, 2), (False, 2), (True, 5)], ids=["zip", "legacy", "protocol 5"])
def reloaded(request, tmp_path):
    """Saves a value with PyTorch, and loads it with minitensor."""

    def reload(value):
        is_zip, protocol = request.param
        path = tmp_path / "run.pt"
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return torch_load(path)

    return reload


class Calls:
    """Is pickled as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_plain_data_comes_back_equal_and_of_its_type(reloaded):
    values = [
        *(b"", b"\x00\x80", bytearray(), bytearray(b"\xfe"), 2 - 3j, decimal.Decimal("0.1")),
        *(set(), {"a", (1, 2)}, frozenset([3]), range(2, 10**12, 3), slice(1, None)),
        *(collections.Counter("aab"), collections.deque(), collections.deque([1, 2], maxlen=5)),
        argparse.Namespace(lr=0.1, out=pathlib.Path("/runs/ü"), inner=argparse.Namespace()),
        types.SimpleNamespace(depth=2),
        {pathlib.PureWindowsPath("C:/data"): 1, frozenset("x"): 2},
        datetime.datetime(2024, 2, 29, 13, 5, tzinfo=datetime.UTC),
        *(datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.timedelta(1.5)),
        *(np.float64(0.93), np.float16(2), np.int64(-4), np.bool_(True), np.str_(""), np.str_("é")),
        np.dtype("int16"),
        random.Random(0).getstate(),
    ]
    loaded = reloaded(values)
    assert [(type(x), x) for x in loaded] == [(type(x), x) for x in values]
    assert loaded[13].maxlen == 5


def test_numpy_arrays(reloaded):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid, grid.T, grid[:, ::2], grid.astype(">f4"), grid[:0], np.array(2.5), grid * 1j]
    arrays += [np.array(["cat", "ox"]), np.array([["a", None], [1, 2.5]], object).T]
    arrays.append(np.random.RandomState(0).get_state()[1])
    for ours, theirs in zip(reloaded(arrays), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable


def test_pytorchs_own_values_become_strings(reloaded):
    values = {
        "cuda:1": torch.device("cuda", 1),
        "cpu": torch.device("cpu"),
        "bfloat16": torch.bfloat16,
        "float8_e4m3fn": torch.float8_e4m3fn,
        "strided": torch.strided,
        "per_channel_affine": torch.per_channel_affine,
        str(torch.__version__): torch.__version__,
    }
    assert reloaded(list(values.values())) == list(values)


def test_kinds_of_dict_become_dicts(reloaded, monkeypatch):
    module = types.ModuleType("lightning.fabric.utilities.data")  # it holds the hyperparameters
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": module.__name__})
    for name in ("lightning", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    values = [collections.defaultdict(kind, a=[1]) for kind in (None, list, int, dict, set)]
    assert reloaded([*values, module.AttributeDict(a=[1])]) == [{"a": [1]}] * 6


def test_tensors_are_found_in_every_container_and_stay_shared(reloaded):
    x, loop = torch.tensor([1, 2]), []
    loop.append(loop)
    holders = [argparse.Namespace(x=x), collections.deque([x]), {x}, {x: 0}, loop]
    namespace, *others, loop = reloaded(holders)
    assert isinstance(namespace.x, Tensor) and namespace.x.tolist() == [1, 2]
    assert all(next(iter(other)) is namespace.x for other in others) and loop[0] is loop


def test_a_whole_training_state(reloaded):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 8])
    model(torch.ones(2)).backward(), optimizer.step(), schedule.step()
    state = {"optimizer": optimizer.state_dict(), "schedule": schedule.state_dict()}
    loaded = reloaded({**state, "rng": torch.get_rng_state()})
    assert loaded["schedule"] == state["schedule"]
    assert loaded["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    ours, theirs = (x["optimizer"]["state"][0]["exp_avg"].tolist() for x in (loaded, state))
    assert ours == theirs and loaded["rng"].tolist() == torch.get_rng_state().tolist()


def test_tensors_with_attributes_flags_or_from_other_devices(reloaded):
    plain = torch.tensor([1.0, -2.0])
    marked = [plain.clone(), torch.nn.Parameter(plain), torch.nn.Buffer(plain.clone())]
    for tensor in marked:
        tensor.group = {"decay": False}
    as_on_a_tpu = [
        Calls(
            torch._utils._rebuild_device_tensor_from_cpu_tensor, plain, plain.dtype, "xla", False
        ),
        Calls(torch._utils._rebuild_xla_tensor, plain.numpy(), torch.bfloat16, "xla", False),
    ]
    loaded = reloaded([*marked, torch._neg_view(-plain), *as_on_a_tpu])
    assert [x.tolist() for x in loaded] == [[1, -2]] * 6 and loaded[-1].dtype.name == "bfloat16"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (torch.Tensor.to_sparse, "sparse"),
        (torch.Tensor.to_sparse_csr, "sparse"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint32), "quantized"),
        (lambda x: x.to("meta"), "meta device"),
        (lambda x: x.to(torch.complex128).conj(), "complex128"),
    ],
)
def test_other_kinds_of_tensor_fail_only_when_used(reloaded, make, words):
    loaded = reloaded({"model": {"odd": make(torch.eye(2, 3)), "w": torch.tensor([7])}})["model"]
    assert (loaded["odd"].shape, loaded["w"].tolist()) == ((2, 3), [7])
    with pytest.raises(CheckpointError, match=f"'model.odd' from .*run.pt: .*{words}"):
        loaded["odd"].tolist()


def test_an_archive_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.tensor([3, 4]), tmp_path / "run.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch_load(tmp_path / "run.pt").tolist() == [3, 4]


@pytest.mark.parametrize(("size", "expected"), [(4, [30, 50]), (3, None)])
def test_a_storage_that_is_a_window_on_another(tmp_path, size, expected):
    """As PyTorch 0.3 wrote them. The tensor is elements 1 and 3 of a window that starts at 2."""
    file, window = io.BytesIO(), object()
    identity = ("storage", torch.LongStorage, "whole", "cpu", 8, ("part", 2, size))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return identity if value is window else None

    tensor = Calls(torch._utils._rebuild_tensor, window, 1, (2,), (2,))
    for value in (torch.serialization.MAGIC_NUMBER, 1001, {}, tensor, ["whole"]):
        Pickler(file, 2).dump(value)
    (path := tmp_path / "run.pt").write_bytes(
        file.getvalue() + np.array([8, *range(0, 80, 10)], "<i8").tobytes()
    )
    if expected:
        assert torch_load(path).tolist() == expected
    else:
        with pytest.raises(CheckpointError, match="outside its storage"):
            torch_load(path)


def test_plain_data_is_no_way_to_run_anything(reloaded, tmp_path):
    runs = Calls(os.mkdir, str(tmp_path / "ran"))
    marked = torch.ones(1)
    marked.note = runs
    for value in (
        marked,
        np.array([runs], object),
        argparse.Namespace(x=runs),
        collections.defaultdict(os.getcwd),
        Calls(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, runs.call[1], {}),
        Calls(np.ndarray, (1,), "O", bytes(8)),
        Calls(list, range(3)),
        torch.nn.Linear(1, 1),
    ):
        with pytest.raises(CheckpointError, match=r"would call .*, and only tensors"):
            reloaded(value)
    assert not (tmp_path / "ran").exists()
