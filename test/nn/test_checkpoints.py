"""Checkpoints: ours, safetensors' own, PyTorch's, and damaged ones."""

import os
import pickle
import random
import resource
import signal
import time
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from minitensor import GlobalCounters, Tensor, TinyJit, dtypes, nn
from minitensor.base.folders import atomic_write
from minitensor.errors import CheckpointError
from minitensor.nn.state import (
    get_state_dict,
    load_state_dict,
    safe_load,
    safe_load_metadata,
    safe_save,
    torch_load,
)
from test.common import ROOT, close, devices, normal, run_python

THEIRS = {
    dtype.name: torch.tensor(abs(normal(3, 2)) * 9).to(getattr(torch, dtype.name))
    for dtype in dtypes.all
}
THEIRS |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(2, 0)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (f"torch.{ours[key].dtype.name}", ours[key].shape) == (
            str(tensor.dtype),
            tensor.shape,
        )
        assert ours[key].tolist() == tensor.tolist()


def test_files_pass_to_and_from_safetensors_torch(path):
    safetensors.torch.save_file(THEIRS, path)
    same(loaded := safe_load(path), THEIRS)
    loaded["turned"] = loaded["bfloat16"].T.shard(devices(3), 1)
    safe_save(loaded, path, {"note": "text", "step": 7})
    same(loaded, safetensors.torch.load_file(path))
    contents, start, header = safe_load_metadata(path)
    assert header["__metadata__"] == {"note": "text", "step": "7", "minitensor_format": "1"}
    first, end = header["scalar"]["data_offsets"]
    assert contents[start + first : start + end].bitcast("float32").item() == 2.5


def test_each_device_reads_only_its_part(path):
    safe_save({"weight": Tensor(normal(3, 1000))}, path)
    layer = nn.Linear(1000, 3, bias=False)
    layer.weight.shard_(devices(4, "CPU"), 0).realize()
    GlobalCounters.reset()
    before = dict(GlobalCounters.mem_peak_per_device)
    load_state_dict(layer, safe_load(path))
    grown = {name: peak - before[name] for name, peak in GlobalCounters.mem_peak_per_device.items()}
    assert {name: size for name, size in grown.items() if size} == dict.fromkeys(
        ("CPU", "CPU:1", "CPU:2"), 4000
    )
    assert GlobalCounters.bytes_moved == 0
    close(layer.weight, normal(3, 1000), 0)


class Run:
    """A model with all that resuming needs."""

    def __init__(self, count):
        Tensor.manual_seed(4)
        self.model = [nn.Linear(3, 5), nn.BatchNorm(5), lambda x: x.dropout(0.2), nn.Linear(5, 1)]
        for weight in nn.state.get_parameters(self.model):
            weight.shard_(devices(count), 0 if weight.ndim == 2 else None)
        self.schedule = nn.optim.CosineAnnealingLR(
            nn.optim.AdamW(nn.state.get_parameters(self.model), 0.05), 10, warmup_steps=2
        )
        self.count = count

    @TinyJit
    @Tensor.train()
    def step(self):
        self.schedule.optimizer.zero_grad()
        x = Tensor.randn(7, 3).shard(devices(self.count), 0)
        loss = (x.sequential(self.model) - x[:, :1]).square().mean().backward()
        self.schedule.optimizer.step()
        self.schedule.step()
        return loss

    def losses(self):
        return [self.step().item() for _ in range(4)]

    def save(self, path):
        safe_save({**get_state_dict(self), "rng": Tensor.get_rng_state()}, path)

    def resume(self, path):
        load_state_dict(self, state := safe_load(path))
        Tensor.set_rng_state(state["rng"])
        return self


@pytest.mark.parametrize("count", [1, 3])
def test_a_run_resumes_on_another_number_of_devices(path, count):
    run = Run(2)
    run.losses()
    run.save(path)
    close(run.losses(), Run(count).resume(path).losses())


def test_a_file_of_format_version_1_resumes():
    """Every later release must open this file as it is."""
    never_stopped = [
        0.1644704,
        1.1079025,
        1.1162231,
        0.7855659,
    ]  # the next losses of the run that saved it
    close(Run(1).resume(ROOT / "test/nn/format_1.safetensors").losses(), never_stopped)


def test_saving_over_the_file_that_the_weights_come_from(path):
    safe_save({"a": Tensor([1, 2]), "b": Tensor([3])}, path)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    old = safe_load(path)
    safe_save({"a": old["a"] * 10}, link)
    assert (safe_load(path)["a"].tolist(), old["b"].tolist()) == ([10, 20], [3])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    unread = safe_load(path)
    path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="overwritten"):
        unread["a"].tolist()


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match="not a regular file"):
        safe_save({"a": Tensor([1])}, path)
    assert path.is_fifo()


def test_a_full_disk_or_a_kill_leaves_the_old_file(path):
    safe_save({"a": Tensor([1])}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = Tensor.ones(100_000).realize()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot save .*model.safetensors"):
            safe_save({"a": large}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(path.parent) == [path.name]
    killed = (
        "import os, sys; from minitensor import *; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    )
    assert (
        run_python(
            "-c", killed + "nn.state.safe_save({'a': Tensor([2])}, sys.argv[1])", path
        ).returncode
        == -9
    )
    assert safe_load(path)["a"].tolist() == [1]


def save_and_die(path):
    """In a process that the system ends in the middle of writing the tensor."""
    script = """if True:
        import resource, signal, sys
        from minitensor import Tensor, nn
        state = {"a": Tensor(bytes(500_000)).realize()}
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        nn.state.safe_save(state, sys.argv[1])"""
    assert run_python("-c", script, path).returncode == -signal.SIGXFSZ


def test_the_next_save_in_the_folder_removes_what_a_killed_one_left(path):
    save_and_die(path.with_name("step_100.safetensors"))
    assert len(os.listdir(path.parent)) == 1
    safe_save({"a": Tensor([1])}, path)
    assert os.listdir(path.parent) == [path.name]


def test_a_save_leaves_other_writers_and_the_users_files_alone(path):
    old = [".model.safetensors.0123456789ab.partial", ".b.00000000-999999999.0123456789ab.partial"]
    kept = [".c.00000000-999999999.0123456789ab.partial", "mine.partial", ".mine.partial"]
    for name in old + kept:
        path.with_name(name).write_text("some")
        if name != kept[0]:  # which another machine has just written to
            os.utime(path.with_name(name), (time.time() - 7200,) * 2)
    with atomic_write(path.with_name("slow")) as unfinished:
        safe_save({"a": Tensor([1])}, path)
        assert unfinished.exists()
    assert set(os.listdir(path.parent)) == {*kept, path.name, "slow"}


@pytest.mark.parametrize("name", ["w" * 255, "é" * 127, "a" + "\N{SNAKE}" * 63, "two\nlines"])
def test_any_name_that_the_file_system_takes(tmp_path, name):
    safe_save({"a": Tensor([4, 5])}, tmp_path / name)
    assert os.listdir(tmp_path) == [name] and safe_load(tmp_path / name)["a"].tolist() == [4, 5]


def test_a_failed_save_names_the_path_and_keeps_the_old_file(path):
    with pytest.raises(CheckpointError, match=r"absent/a: No such file or directory \(at [^ ]*\)$"):
        safe_save({}, path.parent / "absent" / "a")
    safe_save({}, path)
    with pytest.raises(CheckpointError, match="cannot save"):
        safe_save({"half a character: \ud800": Tensor([1])}, path)
    with pytest.raises(CheckpointError, match="strings as keys"):
        safe_save({"a": Tensor([1])}, path, {1: "one"})
    assert safetensors.torch.load_file(path) == {}


@pytest.mark.parametrize("dtype", ["float8_e5m2fnuz", "float8_e8m0fnu", "complex64"])
@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_a_dtype_that_we_lack_fails_only_where_it_is_used(path, form, dtype):
    state = {"weight": torch.ones(2, 3).to(getattr(torch, dtype)), "bias": torch.tensor([4.0, 5.0])}
    if form == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    loaded = (safe_load if form == "safetensors" else torch_load)(path)
    layer, weight = nn.Linear(3, 2), loaded["weight"]
    before = layer.bias.tolist()
    assert weight.shape == (2, 3)
    for use in (
        weight.tolist,
        lambda: (weight.sum(1) + loaded["bias"]).tolist(),
        lambda: weight.shard(devices(2), 0).realize(),
        lambda: load_state_dict(layer, loaded),
        lambda: safe_save(loaded, path.with_name("copy")),
    ):
        with pytest.raises(CheckpointError, match=f"'weight' from .*{path.name}.*dtype (?i:[cf])"):
            use()
    assert (layer.bias.tolist(), loaded["bias"].tolist()) == (before, [4, 5])


def test_loading_warns_if_no_key_matches():
    layer = nn.Linear(1, 1)
    for state in ({"net.bias": Tensor([3.0])}, {"state_dict": {"bias": Tensor([3.0])}}, {}):
        with pytest.warns(UserWarning, match=r"no key matches.*\['weight', 'bias'\]") as caught:
            assert load_state_dict(layer, state, strict=False) == []
        assert caught[0].filename == __file__ and str(list(state)) in str(caught[0].message)
    load_state_dict(layer, {"bias": Tensor([3.0])}, strict=False)  # a warning would be an error
    assert layer.bias.tolist() == [3]


@pytest.mark.parametrize("load", [safe_load, safe_load_metadata, torch_load])
def test_what_is_not_a_whole_checkpoint_is_refused_with_its_cause(path, load):
    (torch.save if load is torch_load else safetensors.torch.save_file)(THEIRS, path)
    for contents, cause in [
        (path.read_bytes()[:-9], "cut off"),
        (b"", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(CheckpointError, match=f"model.safetensors.*{cause}"):
            load(path)
    with pytest.raises(CheckpointError, match="No such file"):
        load(path.with_name("missing"))


def test_a_later_format_is_refused(path):
    safetensors.torch.save_file(THEIRS, path, {"minitensor_format": "2"})
    with pytest.raises(CheckpointError, match="version 2"):
        safe_load(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(path, zipped):
    base = torch.tensor(normal(4, 6))
    tensors = {
        key: x for key, x in THEIRS.items() if zipped or key not in ("uint16", "uint32", "uint64")
    }
    tensors |= {
        "view": base[1:, ::2].T,
        "weight": torch.nn.Parameter(base),
        **torch.nn.BatchNorm1d(2).state_dict(prefix="bn."),
    }
    torch.save(
        {"model": tensors, "layer": torch.nn.Linear(1, 1).state_dict(), "epoch": [3]},
        path,
        _use_new_zipfile_serialization=zipped,
    )
    loaded = torch_load(path)
    same(loaded["model"], tensors)
    assert (list(loaded["layer"]), loaded["epoch"]) == (["weight", "bias"], [3])

    rng, whole = random.Random(0), path.read_bytes()
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            torch_load(path)
        except CheckpointError as error:
            assert path.name in str(error)


def test_a_pickle_may_build_only_tensors(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for save in (
        lambda: torch.save(MakesAFolder(), path),
        lambda: path.write_bytes(pickle.dumps(MakesAFolder())),
    ):
        save()
        with pytest.raises(CheckpointError, match="mkdir, and only tensors"):
            torch_load(path)
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_tensor_must_fit_its_storage(path, tmp_path):
    torch.save(torch.zeros(100), tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(path, "w") as short:
        for name in whole.namelist():
            short.writestr(
                name,
                np.zeros(9, np.float32).tobytes() if name.endswith("data/0") else whole.read(name),
            )
    with pytest.raises(CheckpointError, match=path.name):
        torch_load(path)
