"""Threads, memory, the kernel cache, settings and DEBUG output."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minitensor import Context, GlobalCounters, Tensor, TinyJit, getenv, nn
from minitensor.backends.cpu import llvm
from minitensor.engine import programs, templates
from minitensor.helpers import LruCache
from minitensor.runtime import allocator, cache
from minitensor.schedule import passes
from test.common import close, counted, forgetting_everything, normal, run_python

COMPUTE = """
from minitensor import GlobalCounters, Tensor
print((Tensor([1., 2.]) * 3).sum().item(), GlobalCounters.compile_count)
"""


def test_results_are_the_same_bits_for_any_thread_count():
    a, results = Tensor(normal(301, 1200)), []
    for threads in (1, 2, 7):
        with Context(THREADS=threads):
            results.append([x.numpy() for x in (a @ a.T, a.softmax(), a.sum(), a.sum(0))])
    close(results[0][0], normal(301, 1200) @ normal(301, 1200).T)
    for other in results[1:]:
        for ours, expected in zip(other, results[0], strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_python_threads_have_their_own_training_mode_and_right_results():
    double = TinyJit(lambda x: x @ x.T * 2 + Tensor.training)

    def work(seed):
        Tensor.training = seed % 2
        array = normal(40, 50 + seed, seed=seed)
        for _ in range(20):
            close(double(Tensor(array)), array @ array.T * 2 + seed % 2)
            close(Tensor(array).exp().sum(0), np.exp(array).sum(0))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert not Tensor.training


def test_a_forked_child_computes():
    script = """
import os, warnings
from minitensor import Tensor
warnings.simplefilter("ignore")
total = lambda: Tensor.ones(1 << 20).contiguous().sum().item()
total()
if os.fork() == 0:
    os._exit(int(total() != 1 << 20))
print(os.wait()[1], total())
"""
    assert run_python("-c", script, THREADS="2").stdout == "0 1048576.0\n"


def test_memory_is_aligned_recycled_and_bounded():
    pool = type(allocator.HOST)(1 << 40)
    address = pool.alloc(4096)
    pool.returned.append((address, 4096))
    assert address % 64 == 0 and pool.alloc(4096) == address
    for megabytes in range(1, 60):
        pool.returned.append((pool.alloc(megabytes << 20), megabytes << 20))
    assert pool.held < 160 << 20  # of the 1,770 MB that were asked for


def test_an_allocation_larger_than_memory_raises():
    with pytest.raises(MemoryError, match="4,398,046,511,104 bytes on LLVM"):
        Tensor.ones(1 << 40).realize()
    assert Tensor.ones(3).sum().item() == 3


def test_the_disk_cache_is_reused_and_survives_damage(tmp_path):
    def run():
        return run_python("-c", COMPUTE, MINITENSOR_CACHE=str(tmp_path)).stdout

    folder = tmp_path / "kernels"
    assert (run(), run()) == ("9.0 1\n", "9.0 0\n")
    assert folder.stat().st_mode & 0o777 == 0o700
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert run() == "9.0 1\n"
    folder.chmod(0o777)  # others could have written there
    assert run() == "9.0 1\n"
    blocked = next(folder.iterdir())
    assert run_python("-c", COMPUTE, MINITENSOR_CACHE=str(blocked)).stdout == "9.0 1\n"


def long_chain(x, factor=0.5):
    for _ in range(20):
        x = (x * factor + 1).flip(0)
    return x


def test_a_stored_plan_needs_no_scheduling_and_survives_the_loss_of_its_code(tmp_path, monkeypatch):
    def run(factor=0.5):
        with forgetting_everything(tmp_path):
            result = long_chain(Tensor(normal(9)), factor).numpy()
        gc.collect()
        expected = normal(9)
        for _ in range(20):
            expected = (expected * np.float32(factor) + 1)[::-1]
        np.testing.assert_allclose(result, expected, 1e-6)
        return len(scheduled)

    scheduled, create = [], passes.create_schedule
    monkeypatch.setattr(passes, "create_schedule", lambda *x: scheduled.append(1) or create(*x))
    assert (run(), run(), run(0.25)) == (1, 1, 2)
    for entry in (tmp_path / "kernels").iterdir():
        if b"ELF" in entry.read_bytes()[:40]:
            entry.unlink()
    assert (run(), run()) == (3, 3)


def test_another_process_finds_a_stored_plan(tmp_path):
    arguments = "examples/train_gpt.py", "--steps", 3, "--devices", 2, "--layers", 1, "--sample", 5
    listings = []
    for seed in "12":
        assert not run_python(
            *arguments, MINITENSOR_CACHE=str(tmp_path), PYTHONHASHSEED=seed
        ).returncode
        listings.append(set((tmp_path / "kernels").iterdir()))
    assert listings[0] == listings[1]


def test_equal_layers_share_their_optimizer_kernels():
    def compiled(layers):
        weights = [Tensor(normal(8, 8, seed=n), requires_grad=True) for n in range(layers)]
        optimizer, x = nn.optim.AdamW(weights), Tensor(normal(4, 8))
        x.sequential([lambda x, w=w: (x @ w).tanh() for w in weights]).sum().backward()
        with forgetting_everything():
            before = GlobalCounters.compile_count
            optimizer.step()
            return GlobalCounters.compile_count - before

    assert compiled(4) == compiled(12)


def test_four_processes_share_the_disk_cache(tmp_path):
    def run(_):
        return run_python("-c", COMPUTE, MINITENSOR_CACHE=str(tmp_path)).stdout

    with ThreadPoolExecutor(4) as threads:
        assert {output[:4] for output in threads.map(run, range(4))} == {"9.0 "}
    assert run(0) == "9.0 0\n"


def test_the_disk_cache_drops_its_oldest_entries(tmp_path):
    for age in range(3):
        (tmp_path / str(age)).write_bytes(bytes(500_000))
        os.utime(tmp_path / str(age), (1000 - age,) * 2)
    with Context(MINITENSOR_CACHE_MB=1):
        cache.trim(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_counters():
    a = Tensor(normal(30, 30))
    GlobalCounters.reset()
    (a @ a).realize()
    assert (GlobalCounters.kernel_count, GlobalCounters.global_ops) == (1, 2 * 30**3)
    assert GlobalCounters.global_mem == 2 * a.nbytes() and GlobalCounters.time_sum_s > 0
    other = Tensor(normal(30, 30, seed=1))
    assert counted("compile_count", other @ other) == 0


def test_each_debug_level_adds_to_the_one_before(capsys):
    marks = [
        "plan: 1 steps on LLVM",
        r"matmul_\S+ .* us .* GFLOP/s .* GB/s",
        r"Tiling\(",
        "define void @",
    ]
    for level in range(5):
        a = Tensor(normal(20 + level, 21))
        with Context(DEBUG=level):
            (a @ a.T).realize()
        out, err = capsys.readouterr()
        assert (out, [bool(re.search(mark, err)) for mark in marks]) == (
            "",
            [n < level for n in range(4)],
        )


def test_settings_that_other_tools_wrote(monkeypatch):
    for text, value in [("True", 1), ("false", 0), ("", 0), ("3", 3)]:
        monkeypatch.setenv("DEBUG", text)
        assert getenv("DEBUG") == value
    monkeypatch.setenv("DEBUG", "app:*")
    with pytest.warns(UserWarning, match="DEBUG"):
        assert getenv("DEBUG") == 0
    show = "from minitensor import Tensor; print(Tensor([1]).device)"
    assert (
        run_python("-c", show, DEV="cpu").stdout
        == run_python("-c", show, CPU="1").stdout
        == "CPU\n"
    )
    assert "no device 'METAL'; there are LLVM, CPU" in run_python("-c", show, DEV="METAL").stderr


def test_many_shapes_leave_a_bounded_number_of_kernels_loaded(monkeypatch):
    for owner, name in ((templates, "_executables"), (programs, "_loaded")):
        monkeypatch.setattr(owner, name, LruCache(4))

    def loaded_after(sizes):
        for size in sizes:
            templates.eager.clear()  # so that each size is compiled
            assert Tensor.ones(size).contiguous().sum().item() == size
        gc.collect()
        return sum(type(thing) is llvm.Library for thing in gc.get_objects())

    assert loaded_after(range(20, 30)) >= loaded_after(range(30, 70))


WITH_FREE_PAGES_FAR_APART = """
import ctypes, mmap, numpy as np
from minitensor import Tensor
x = Tensor(np.arange(9, dtype=np.float32))
x.sin().numpy()

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

gap, holes = 1 << 32, 64
start = reserve(holes * gap)
while reserve(mmap.PAGESIZE) > start:
    pass
for n in range(holes):
    libc.munmap(start + n * gap, mmap.PAGESIZE)
print(np.allclose(x.exp().numpy(), np.exp(np.arange(9))))
"""


@pytest.mark.parametrize("device", ["LLVM", "CPU"])
def test_a_kernel_loads_in_a_fragmented_address_space(device):
    done = run_python("-c", WITH_FREE_PAGES_FAR_APART, DEV=device)
    assert done.stdout == "True\n", done.stderr
