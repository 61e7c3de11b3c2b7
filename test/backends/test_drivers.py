"""Compilers and drivers that are missing, limited or strict, and copies between back ends."""

import dataclasses
import itertools
import re
import subprocess
from unittest import mock

import numpy as np
import pytest

from minitensor import Context, GlobalCounters, Tensor, codegen, dtypes, nn
from minitensor.backends.cpu import cc
from minitensor.backends.opencl import compiler as opencl_compiler
from minitensor.backends.opencl import driver as opencl
from minitensor.codegen.render import c
from minitensor.engine.programs import line_of
from minitensor.errors import DeviceError, ShardingError
from minitensor.runtime.backend import Toolchain, toolchain_of
from test.backends.cases import computed
from test.backends.test_conformance import check
from test.common import ROOT, close, devices, forgetting_everything, kernels_of, normal, run_python

KINDS = ("LLVM", "CPU", "CL")


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(KINDS, 2)))
def test_copies_between_back_ends(source, target):
    values = normal(3, 7, 5)
    x = Tensor(values, source, requires_grad=True)
    split = x.shard(devices(2, source), axis=2).shard(devices(3, target), axis=1)
    (split.to(target) * 2).sum().backward()
    assert np.array_equal(split.numpy(), values)
    assert x.grad.device == source and np.array_equal(x.grad.numpy(), np.full_like(values, 2))


def test_a_mesh_cannot_mix_back_ends():
    with pytest.raises(ShardingError, match="cannot mix back ends"):
        Tensor([1, 2]).shard(("CL", "CPU"), axis=0)


def test_without_a_c_compiler_cpu_warns_once_and_uses_llvm():
    script = "from minitensor import Tensor\nfor n in 2, 3: print(Tensor.ones(n).sum().item())"
    done = run_python("-W", "always", "-c", script, DEV="CPU", PATH="")
    assert done.stdout == "2.0\n3.0\n"
    assert (
        done.stderr.count("Warning: CPU devices will use LLVM") == 1
        and "Install clang" in done.stderr
    )


def test_a_steps_kernels_share_a_few_compiler_runs():
    with forgetting_everything(), Context(DEV="CPU"):
        toolchain_of("CPU")
        before = GlobalCounters.compile_count
        with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
            computed("contractions")
    assert GlobalCounters.compile_count - before > 8 and run.call_count <= 4


def test_without_a_driver_the_error_says_what_to_install():
    no_platforms = mock.patch.object(opencl.api(), "get_platforms", list)
    with no_platforms, pytest.raises(DeviceError, match="pocl-opencl-icd"):
        opencl.chosen_devices()


@pytest.mark.needs("opencl")
def test_the_device_is_chosen_by_name_or_number():
    first = opencl.real_devices()[0]
    for name in ("0", first.name[2:9].upper()):
        with Context(CL_DEVICE=name):
            assert opencl.chosen_devices()[0] == first
    with Context(CL_DEVICE="abacus"), pytest.raises(DeviceError, match="0 is "):
        opencl.chosen_devices()


@pytest.mark.needs("opencl")
def test_a_forked_child_is_refused_and_the_parent_goes_on():
    script = """
import os
from minitensor import Tensor, errors
x = (Tensor([1.0]) + 1).realize()
if not os.fork():
    for use in (x.item, (x + 1).item, (x * 3).item, lambda: Tensor([2])):
        try: use()
        except errors.DeviceError as error: print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
print((x + 1).item())
"""
    assert run_python("-c", script, DEV="cl").stdout == "True\n" * 4 + "3.0\n"


JOB = """
from minitensor import Device, Mesh, Tensor, parallel
from minitensor.backends.opencl import driver

def hardware_in_use(rank):
    used = [queue.commands.device for queue in driver._queues]
    return [device.platform.get_devices().index(device) for device in used]

mesh = Mesh(Device.workers(), dp=3)
total = Tensor([1, 2, 3], "LLVM").shard(mesh, dp=0).square().sum().item()
print(*parallel.cast(mesh, hardware_in_use).values(), total)
"""


def test_a_rank_has_a_queue_only_on_the_opencl_device_of_its_local_rank(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    two = {"POCL_DEVICES": "pthread pthread", "CL_DEVICE": "portable", "PYTHONPATH": str(ROOT)}
    done = run_python("-m", "minitensor.launch", "-n", 3, script, DEV="CL", **two)
    assert done.stdout == "[0] [1] [0] 14\n", done.stderr


BUILDING_ONE_PROGRAM = """
import subprocess, sys
from minitensor import Tensor
print(Tensor([1, 2]).sum().item(), flush=True)
if len(sys.argv) > 1:
    subprocess.run([sys.executable, sys.argv[0]])
"""


def test_processes_that_live_together_do_not_share_pocls_cache(tmp_path):
    (script := tmp_path / "script.py").write_text(BUILDING_ONE_PROGRAM)
    folders = {"MINITENSOR_CACHE": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path / "shared")}
    for arguments, output in ((["and a child"], "3\n3\n"), ([], "3\n")):
        done = run_python(script, *arguments, DEV="CL", CL_DEVICE="portable", **folders)
        assert done.stdout == output, done.stderr
        built = {x.relative_to(tmp_path).parts[:2] for x in tmp_path.rglob("*.so")}
        assert built == {("pocl", "0"), ("pocl", "1")}


def test_an_allocation_above_the_devices_limit():
    largest = opencl.queue_for("CL").largest
    with pytest.raises(MemoryError, match=f"on CL, which takes at most {largest:,}"):
        Tensor.ones(largest + 1, dtype=dtypes.uint8, device="CL").realize()
    assert (Tensor([1], "CL") + 1).item() == 2


def test_programs_come_back_from_the_disk_cache(tmp_path):
    for compiles in (1, 0):
        before = GlobalCounters.compile_count
        with forgetting_everything(tmp_path):
            assert (Tensor([3, 4], "CL") * 77).tolist() == [231, 308]
        assert GlobalCounters.compile_count - before == compiles


@pytest.mark.parametrize(("kind", "words"), [("CPU", "const long *arguments"), ("CL", "__kernel")])
def test_debug_shows_source_and_times(kind, words, capsys):
    with Context(DEBUG=7):
        (Tensor.ones(99).shard(devices(2, kind), axis=0) * 3).sum().item()
    text = capsys.readouterr().err
    assert words in text and re.search(r"all_gather +\d+\.\d us", text)


@pytest.mark.needs("opencl")
def test_the_list_of_devices():
    text = run_python("-m", "minitensor", CC="no-such-compiler", CL_DEVICE="").stdout
    assert re.search(r"LLVM +default.*\nCPU +missing .*Install clang.*\nCL +ready", text, re.DOTALL)
    assert run_python("-m", "minitensor", "cl", CL_DEVICE="abacus").returncode == 1


@pytest.fixture
def limited():
    """Has the OpenCL device report less than it has."""

    def limit(**facts):
        compiler.target = dataclasses.replace(compiler.target, **facts)

    compiler = opencl_compiler.Compiler("gpu")
    with (
        mock.patch.object(opencl_compiler, "compiler_for", lambda schedules: compiler),
        forgetting_everything(),
        Context(DEV="CL"),
    ):
        yield limit


def test_small_work_groups_and_little_local_memory(limited, capsys):
    limited(group_size=8, largest_group=8, shared_bytes=1024)
    a, b = normal(37, 45), normal(45, 71)
    with Context(DEBUG=4):
        close((Tensor(a) @ Tensor(b)).max(1), (a @ b).max(1))
    text = capsys.readouterr().err
    assert set(re.findall(r"reqd_work_group_size\((\d+)", text)) == {"8"}
    assert 0 < 4 * sum(map(int, re.findall(r"__local float \w+\[(\d+)", text))) <= 1024


def test_few_arguments(limited):
    limited(most_arguments=12)
    x = Tensor(normal(9))
    chain = list(itertools.accumulate(range(14), lambda last, n: last.tanh(), initial=x))
    Tensor.realize(*chain)
    close(chain[2], np.tanh(np.tanh(normal(9))))

    def add_all(out, *terms):
        return out[0].store(sum(term[0] for term in terms)).sink()

    with pytest.raises(DeviceError, match="15 arguments, but the device takes at most 12"):
        Tensor.custom_kernel(Tensor.empty(1), *chain[:14], fxn=add_all)[0].item()


def test_a_device_without_float64(limited, capsys):
    limited(float64=False)
    values = normal(5, 7)
    x = Tensor(values, requires_grad=True)
    with Context(DEBUG=4), pytest.warns(UserWarning, match="no float64"):
        result = x.cumsum(1).sin() + x.abs().pow(1.7) + Tensor.linspace(0, 1, 7)
        close(result, np.sin(values.cumsum(1)) + abs(values) ** 1.7 + np.linspace(0, 1, 7))
        x.grad = Tensor(values)
        nn.optim.Adam([x], lr=0.1).step()
        close(x, values - 0.1 * np.sign(values), 1e-4)
    assert "double" not in capsys.readouterr().err
    with pytest.raises(DeviceError, match="CL has no float64"):
        (Tensor(np.ones(3)) + 1).tolist()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("target", cc.llvm.runnable_targets()[1:])
def test_c_for_each_other_instruction_set_that_runs_here(compiler, target):
    with Context(DEV="CPU", CC=compiler, CPU_TARGET=target):
        for name in ("float16", "movement", "rows", "contractions"):
            check(name)


CROSS = {"x86": ["clang --target=aarch64-linux-gnu"], "arm": ["clang --target=x86_64-linux-gnu"]}


def test_c_compiles_for_the_other_architecture():
    (command,) = CROSS[cc.llvm.host_architecture()]
    target, instruction = (
        ("neon", r"fmla\s+v\d+\.4s") if "aarch64" in command else ("avx512", "vfmadd.*zmm")
    )
    backend = Toolchain(c.render, compiler := cc.Compiler(command, target))
    text = ""
    for kernel in kernels_of(lambda: computed("convolutions")):
        loops = codegen.lower(*codegen.choose(kernel, compiler.target, True), compiler.target)
        text += compiler.assembly(
            backend.render("kernel", line_of(loops.sink, backend), compiler.target)
        )
    assert re.search(instruction, text)
