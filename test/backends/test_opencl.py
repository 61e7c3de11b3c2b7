"""What OpenCL drivers limit: work-groups, memory, float64 and the length of loops."""

import contextlib
import dataclasses
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor, TinyJit, UOp, nn
from minitensor.backends.opencl import compiler, driver, executor
from minitensor.engine import compile, programs
from minitensor.engine.batches import batches
from minitensor.errors import DeviceError
from minitensor.runtime.backend import target_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Copy, Start
from minitensor.uop.kernel import Kernel
from test.common import BACKENDS, close, forgetting_everything, normal

cl = driver.api()


@pytest.fixture(autouse=True)
def on_opencl():
    with Context(DEV="CL"):
        yield


def failure(code):
    return cl.RuntimeError(cl._cl._ErrorRecord("clEnqueueNDRangeKernel", code, "refused"))


@pytest.fixture
def groups_of(monkeypatch):
    """Has the driver allow every kernel fewer work-items than its device, and refuse more."""
    launch, info = cl.enqueue_nd_range_kernel, cl.Kernel.get_work_group_info

    def limit(most):
        def strict(queue, kernel, items, group):
            if group is not None and group[0] > most:
                raise failure(cl.status_code.INVALID_WORK_GROUP_SIZE)
            return launch(queue, kernel, items, group)

        monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *x: min(most, info(*x)))
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", strict)

    with forgetting_everything(), Context(**BACKENDS["CL-gpu"]):
        target_of("CL")  # before the limit, so that it shows only once a kernel is built
        yield limit


PROGRAMS = {
    "map": (lambda x: x * 2 + x.T, None, (200, 200)),
    "rows": (lambda x: x.softmax(1), None, (5, 1021)),
    "product": (lambda x: x @ x.T, None, (150, 72)),
    "scan": (lambda x: x.cumsum(0), None, (3001,)),
    "sort": (lambda x: x.sort()[0], None, (2040,)),
    "attention": (
        lambda x: x.scaled_dot_product_attention(x, x),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        (2, 70, 32),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "product" else pytest.mark.long) for x in PROGRAMS]
)
def test_a_kernel_keeps_to_its_own_largest_work_group(groups_of, name):
    groups_of(48)
    ours, theirs, shape = PROGRAMS[name]
    values = normal(*shape)
    close(ours(Tensor(values)), (theirs or ours)(torch.tensor(values).double()))


def test_a_limit_on_all_kernels_is_known_before_any_is_scheduled(groups_of):
    groups_of(24)
    with forgetting_everything():
        target = compiler.Compiler("gpu").target
    assert (target.group_size, target.largest_group) == (16, 16)


def test_a_kernel_that_cannot_have_smaller_work_groups_says_so(groups_of):
    groups_of(16)
    x = Tensor(normal(9, 8))
    with pytest.raises(DeviceError, match="work-groups of 32, but the driver allows it 16"):
        x.scaled_dot_product_attention(x, x).realize()


@pytest.mark.parametrize("code", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES"])
def test_a_launch_that_runs_out_of_memory_frees_the_cache_and_goes_on(code):
    x, launch = Tensor([1, 2]).realize(), cl.enqueue_nd_range_kernel
    Tensor(np.zeros(cached := 3 << 20, np.uint8)).realize()
    refusals = []

    def needing_the_cached_memory(*arguments):
        if any(buffer.size == cached for buffer in driver.buffers.values()):
            refusals.append(code)
            raise failure(getattr(cl.status_code, code))
        return launch(*arguments)

    with mock.patch.object(cl, "enqueue_nd_range_kernel", needing_the_cached_memory):
        assert (x + 1).tolist() == [2, 3]
    assert len(refusals) == 1


def test_a_launch_that_never_has_room_is_a_memory_error():
    x = Tensor([1, 2]).realize()
    full = failure(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
    with (
        mock.patch.object(cl, "enqueue_nd_range_kernel", side_effect=full),
        pytest.raises(MemoryError, match="CL is out of memory"),
    ):
        (x + 1).realize()
    assert (x + 1).tolist() == [2, 3]


def then_interrupted(owner, name):
    real = getattr(owner, name)

    def call(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    return mock.patch.object(owner, name, call)


@pytest.mark.parametrize("ending", ["Ctrl-C", "bad index"])
def test_a_batch_that_ends_early_leaves_no_copy_that_writes_into_reused_memory(ending):
    target, origin, byte = Block("CL", 64), Block("CL:1", 64), np.dtype(np.uint8)
    origin.allocator.write(origin.address, np.zeros(64), byte)
    (batch,) = batches([Start(0, [Copy("CL", "CL:1", (1, 0), (2, 0), 64)])], {})
    queue, slow_link = target.allocator, cl.UserEvent(driver.driver().context)
    cl.enqueue_barrier(queue.transfers, [slow_link])
    threading.Timer(0.2, slow_link.set_status, [cl.command_execution_status.COMPLETE]).start()
    if ending == "Ctrl-C":
        fault = then_interrupted(executor, "_copy")
    else:  # as in a loop's body, whose checks may lie between an exchange's start and its wait
        batch._checked, fault = 1, mock.patch.object(executor, "take_status", return_value=5)
    with fault, contextlib.suppress(KeyboardInterrupt):
        assert batch.run([0, target.address, origin.address]) == 5
    queue.write(target.address, np.ones(64), byte)
    queue.transfers.finish()
    assert queue.read(target.address, (64,), byte).all()


def test_an_interrupted_check_does_not_blame_the_next_one():
    table = Tensor([1.0, 2.0])
    with then_interrupted(cl, "enqueue_nd_range_kernel"), pytest.raises(KeyboardInterrupt):
        table[Tensor([5])].realize()
    assert table[Tensor([1])].tolist() == [2.0]


def test_float32_training_has_no_doubles_even_on_a_gpu_that_has_them():
    def train():
        weight = Tensor.randn(5, 7, requires_grad=True)
        optimizer = nn.optim.AdamW([weight])
        x = weight.dropout(0.1).cumsum(1).sin() + weight.abs().pow(1.7).cos() + weight % 0.3
        x.logcumsumexp(1).gelu().mean().backward()
        optimizer.step()

    with Context(**BACKENDS["CL-gpu"]):
        target = dataclasses.replace(target_of("CL"), float64=True)
    with Context(DEV="NULL", NULL_TARGET=target), Tensor.train():
        with mock.patch.object(compile, "link", wraps=compile.link) as link:
            train()
        calls = [step.call for made in link.call_args_list for step in made.args[0].steps]
        kernels = (x for x in calls if isinstance(x, Kernel))
        text = "".join(programs.describe(x, "NULL", 4)["source"] for x in kernels)
    assert text.count("__kernel") > 5 and "double" not in text


@pytest.mark.parametrize("backend", ["CL", "CL-gpu"])
def test_an_int32_keeps_its_sign_as_an_int64_or_an_index(backend):
    values, table = np.arange(-9, 10, dtype=np.int32), np.arange(100, 111)
    with Context(**BACKENDS[backend]):
        x = Tensor(values)
        results = x.long() < 5, (x > 0).where(x.long(), -7), Tensor(table)[x]
        Tensor.realize(*results)
    expected = values < 5, np.where(values > 0, values, -7), table[values]
    assert [x.tolist() for x in results] == [x.tolist() for x in expected]


def counting(out, steps):
    """One work-item's loop, which no compiler can shorten."""
    i = UOp.range(steps.shape[0], 0)
    return out[0].store(out.after(i)[0] * 3 + steps[i]).end(i).sink()


@pytest.mark.parametrize("rounds", [60_000, 70_000])
def test_a_long_loop_is_right_or_refused(rounds):
    steps, expected = np.arange(rounds, dtype=np.uint32), 0
    for step in range(rounds):
        expected = (expected * 3 + step) % 2**32
    start = Tensor(np.zeros(1, np.uint32))
    result = Tensor.custom_kernel(start, Tensor(steps), fxn=counting)[0]
    if rounds > 65_535 and "llvmpipe" in driver.chosen_devices()[0].name:
        with pytest.raises(DeviceError, match="65,535 rounds"):
            result.item()
    else:
        assert result.item() == expected
    assert Tensor(steps[:9]).sum().item() == 36


@pytest.mark.long
@pytest.mark.parametrize("schedules", ["", "gpu"], ids=["default", "gpu"])
def test_a_million_elements_are_sorted_scanned_and_scattered(schedules):
    keys = np.random.default_rng(0).integers(0, 1000, 1_000_003, np.int32)

    @TinyJit
    def step(x):
        counts = Tensor.zeros(1000, dtype=x.dtype).scatter_reduce(0, x, x.ones_like(), "sum")
        return x.argsort(), x.cumsum(), counts

    with Context(CL_SCHEDULES=schedules):
        for x in (keys, keys[::-1], keys // 2):
            expected = x.argsort(kind="stable"), x.cumsum(), np.bincount(x, minlength=1000)
            for actual, wanted in zip(step(Tensor(x)), expected, strict=True):
                np.testing.assert_array_equal(actual.numpy(), wanted)
