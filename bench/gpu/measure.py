"""Checks, times and profiles one workload, in a process that has opened one back end."""

import functools
import gc
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bench import with_minitensor, with_torch
from bench.gpu.workloads import TINY_BATCH, TINY_GPT, WORKLOADS, Op, Step, operations
from examples import models
from minitensor import Context, Device, GlobalCounters, Tensor, TinyJit, autocast, dtypes, nn
from minitensor.base.observers import Observer, Run, register_observer
from minitensor.base.settings import Switch
from minitensor.runtime.backend import backend_of

Figures = dict[str, Any]

# Of the relative norm. That of float32 is too tight for TF32, which gives about 3e-4.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
ROUNDS, ROUND_SECONDS, MOST_CALLS = 5, 0.015, 200
SLOW_SECONDS = 0.5  # a call that takes longer is timed only once
CALLS_TO_REPLAY = 3  # TinyJit replays from this call on


def _lookup(table: Tensor, indices: Tensor) -> Tensor:
    layer = nn.Embedding(1, 1)
    layer.weight = table
    return layer(indices)


OUR_OPS = with_minitensor.OPS | {
    "copy": lambda x: -x,  # a tensor never changes, so a real copy would be left out
    "add": lambda a, b: a + b,
    "conv2d": lambda x, w: x.conv2d(w, padding=1),
    "sort": lambda x: x.sort(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "embedding": _lookup,
}
TORCH_OPS = with_torch.OPS | {
    "copy": torch.clone,
    "add": torch.add,
    "conv2d": lambda x, w: F.conv2d(x, w, padding=1),
    "sort": lambda x: x.sort(dim=-1, stable=True),
    "cumsum": lambda x: x.cumsum(-1),
    "embedding": lambda table, indices: F.embedding(indices, table),
}


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over that of `expected`. Integers must be equal; NaN is inf."""
    if found.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found.long(), expected.long()) else math.inf
    error = float((found.to(expected.dtype) - expected).norm() / expected.norm())
    return math.inf if math.isnan(error) else error


def seconds_per_call(call: Callable[[], Any], wait: Callable[[], None]) -> tuple[float, float]:
    """The median over rounds of queued calls: until all are done, and until all are queued."""

    def timed(calls: int) -> tuple[float, float]:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        queued = time.perf_counter()
        wait()
        return (time.perf_counter() - start) / calls, (queued - start) / calls

    for _ in range(CALLS_TO_REPLAY):
        call()
    if (once := timed(1))[0] > SLOW_SECONDS:
        return once
    calls = min(MOST_CALLS, max(3, round(ROUND_SECONDS / once[0])))
    done, queued = zip(*(timed(calls) for _ in range(ROUNDS)), strict=True)
    return statistics.median(done), statistics.median(queued)


class _KernelTimes(Observer):
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_run(self, run: Run) -> None:
        self.seconds[run.launch.name].append(max(run.seconds.values()))


_KERNEL_TIMES = Switch("BENCH_KERNEL_TIMES", 0)


def kernel_times(call: Callable[[], Any], calls: int = 3) -> list[tuple[str, int, float]]:
    """Each kernel's name, with its launches and seconds in one call. The slowest comes first."""
    times = _KernelTimes()
    register_observer(_KERNEL_TIMES, lambda _: times)
    with Context(BENCH_KERNEL_TIMES=1):
        for _ in range(CALLS_TO_REPLAY - 1):
            call()
        times.seconds.clear()
        for _ in range(calls):
            call()
    rows = [(name, len(all) // calls, sum(all) / calls) for name, all in times.seconds.items()]
    return sorted(rows, key=lambda row: -row[2])


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def _our_function(op: Op) -> Callable[..., tuple[Tensor, ...]]:
    forward = functools.partial(OUR_OPS[op.function], **op.options)

    def with_gradients(*given: Tensor) -> tuple[Tensor, ...]:
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in given[:-1]]
        result = forward(*operands).backward(given[-1])
        return result.detach(), *(x.grad for x in operands if x.requires_grad)

    return with_gradients if op.backward else lambda *given: _as_tuple(forward(*given))


def _torch_function(op: Op) -> Callable[..., tuple[torch.Tensor, ...]]:
    forward = functools.partial(TORCH_OPS[op.function], **op.options)

    def with_gradients(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in given[:-1]]
        result, wanted = forward(*operands), [x for x in operands if x.requires_grad]
        return result.detach(), *torch.autograd.grad(result, wanted, given[-1])

    return with_gradients if op.backward else lambda *given: _as_tuple(forward(*given))


class Bench:
    """One of our back ends, and PyTorch on the GPU if it sees one and on the processor if not."""

    def __init__(self, backend: str, tiny: bool, emulated: bool) -> None:
        Device.DEFAULT = self._backend = backend
        self._tiny = tiny
        self._torch_device = "cuda" if not emulated and torch.cuda.is_available() else "cpu"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        Tensor.manual_seed(time.time_ns() % 2**31)

    def describe(self) -> Figures:
        lines, is_gpu = list(backend_of(self._backend).describe()), True
        if self._backend == "CL":
            from minitensor.backends.opencl import driver

            is_gpu = driver.is_gpu(driver.chosen_devices()[0])
        (Tensor([1.0]) + 1).item()
        found = {
            "device": "; ".join(lines[:2]),
            "is_gpu": is_gpu,
            "torch": f"{torch.__version__} on the CPU",
        }
        if self._torch_device == "cuda":
            card = torch.cuda.get_device_properties(0)
            found |= {"torch": f"{torch.__version__} on {card.name}", "memory": card.total_memory}
        return found

    def tidy(self) -> None:
        """Frees memory. It raises if a failed kernel has spoilt the device's context."""
        gc.collect()
        self._wait()
        backend_of(self._backend).allocator(self._backend).empty_cache()
        if self._torch_device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _wait(self) -> None:
        Device[self._backend].synchronize()

    def _wait_for_torch(self) -> None:
        if self._torch_device == "cuda":
            torch.cuda.synchronize()

    def _to_torch(self, x: Tensor) -> torch.Tensor:
        array = np.asarray(x.data())  # 16-bit floats come as their bits
        bits = torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)
        return bits.to(self._torch_device).view(getattr(torch, x.dtype.name))

    def _operands(self, op: Op) -> list[Tensor]:
        """Fresh values, made on the device. With gradients, the last is that of the result."""
        shapes, dtype = op.tiny if self._tiny else op.shapes, getattr(dtypes, op.dtype)
        found = [Tensor.randn(*shape, dtype=dtype) for shape in shapes]
        if op.function == "embedding":
            found[1] = Tensor.randint(*shapes[1], high=shapes[0][0])
        if op.backward:
            shape = OUR_OPS[op.function](*found, **op.options).shape
            found.append(Tensor.randn(*shape, dtype=dtype))
        return [x.realize() for x in found]

    def _steps(self, step: Step, wide: bool) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Our step and PyTorch's, from the same weights. With `wide`, PyTorch's is a reference."""
        size, batch = (TINY_GPT, TINY_BATCH) if self._tiny else (step.size, step.batch)
        is_low, net = step.dtype != "float32", models.GPT(**size)
        dtype = torch.float64 if wide and not is_low else torch.float32
        weights = {
            key: self._to_torch(x.realize()).to(dtype).requires_grad_()
            for key, x in nn.state.get_state_dict(net).items()
        }
        x, y = (
            Tensor.randint(batch, size["context"], high=size["vocabulary"]).realize() for _ in "xy"
        )
        ours = TinyJit(autocast(enabled=is_low)(with_minitensor.training_step(net)))
        theirs = with_torch.training_step(
            functools.partial(with_torch.gpt, size=size),
            weights,
            autocast=torch.bfloat16 if is_low and not wide else None,
        )
        tokens = [self._to_torch(x).long(), self._to_torch(y).long()]
        return functools.partial(ours, x, y), functools.partial(theirs, *tokens)

    def _compiled(self, call: Callable[[], Any]) -> tuple[list[Any], Figures]:
        """Makes the calls before the first replay."""
        start, before = time.perf_counter(), GlobalCounters.compile_count
        results = [call() for _ in range(CALLS_TO_REPLAY - 1)]
        took, count = time.perf_counter() - start, GlobalCounters.compile_count - before
        return results, {"compile_seconds": took, "compiled_kernels": count}

    def check(self, name: str) -> Figures:
        """Compares a replay with PyTorch's result in the next wider dtype."""
        work = WORKLOADS[name]
        figures = self._check_step(work) if isinstance(work, Step) else self._check_op(work)
        error = max(figures["errors"])
        return figures | {"error": error, "right": error <= TOLERANCES[work.dtype]}

    def _check_step(self, step: Step) -> Figures:
        ours, theirs = self._steps(step, wide=True)
        first, figures = self._compiled(ours)
        losses = [loss.item() for loss in (*first, ours())]
        expected = [theirs().item() for _ in losses]
        error = relative_error(*torch.tensor([losses, expected], dtype=torch.float64))
        return figures | {"errors": [error], "losses": losses, "torch_losses": expected}

    def _check_op(self, op: Op) -> Figures:
        ours = TinyJit(_our_function(op))
        figures = self._compiled(functools.partial(ours, *self._operands(op)))[1]
        operands = self._operands(op)  # other values, so that a result left in memory is wrong
        wide = torch.float64 if op.dtype == "float32" else torch.float32
        given = [x.to(wide) if x.is_floating_point() else x for x in map(self._to_torch, operands)]
        if not all(0.5 < x.std() < 2 for x in given if x.is_floating_point()):
            raise ArithmeticError("the random operands are not standard normal")
        expected = (-given[0],) if op.function == "copy" else _torch_function(op)(*given)
        pairs = zip(map(self._to_torch, ours(*operands)), expected, strict=True)
        return figures | {"errors": [relative_error(*pair) for pair in pairs]}

    def _torch_calls(self, op: Op, operands: Sequence[Tensor]) -> list[Callable[[], Any]]:
        """PyTorch's ways to do an op, on random values of its own. The fastest will count."""
        dtype, device = getattr(torch, op.dtype), self._torch_device
        given = [
            torch.randn(x.shape, dtype=dtype, device=device)
            if x.is_floating_point()
            else self._to_torch(x)
            for x in operands
        ]
        layouts = [given]
        if op.function == "conv2d":
            torch.backends.cudnn.benchmark = True
            layouts.append([x.contiguous(memory_format=torch.channels_last) for x in given])
        return [functools.partial(_torch_function(op), *layout) for layout in layouts]

    def time(self, name: str, profile: bool) -> Figures:
        work, figures = WORKLOADS[name], {}
        if isinstance(work, Step):
            ours, *theirs = self._steps(work, wide=False)
        else:
            operands = self._operands(work)
            ours = functools.partial(TinyJit(_our_function(work)), *operands)
            theirs = self._torch_calls(work, operands)
            if not operations(work):
                figures["bytes"] = sum(x.nbytes() for x in (*operands, *ours()))
            elif not self._tiny:
                figures["operations"] = operations(work)
        figures["seconds"], figures["host_seconds"] = seconds_per_call(ours, self._wait)
        if self._torch_device == "cuda" or self._tiny:
            times = (seconds_per_call(call, self._wait_for_torch)[0] for call in theirs)
            figures["torch_seconds"] = min(times)
        return figures | ({"kernels": kernel_times(ours)} if profile else {})
