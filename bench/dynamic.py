"""Times programs whose graph changes from step to step, and small reads, beside PyTorch.

Each figure comes from a fresh process with an empty cache, after ten steps of warming up. Give the
names of some sections to run only those.
"""

import functools
import itertools
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bench import overheads

WARM_UP = 10
TRANSFORMER = {"vocabulary": 1000, "context": 160, "width": 128, "heads": 4, "layers": 2}
# For each model, the sizes that it is trained on at first, and those at which it is then timed.
SIZES = {
    "mlp": ([64, 512, 200, 97, 350, 128, 420, 70], [100, 256]),
    "cnn": ([16, 64, 40, 23, 50, 31, 28, 57], [24, 48]),
    "gpt": ([20, 160, 75, 33, 128, 50, 100, 141], [40, 120]),
}


def cold(call: str) -> list[float]:
    """What a function of this module returns, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        code = f"from bench import dynamic; print(*dynamic.{call})"
        return [float(x) for x in overheads.in_process(code, MINITENSOR_CACHE=folder)[1].split()]


def seconds_each(step: Callable[[Any], Any], arguments: Iterable[Any]) -> list[float]:
    times = []
    for argument in arguments:
        start = perf_counter()
        step(argument)
        times.append(perf_counter() - start)
    return times


def trainer(name: str, framework: str = "minitensor") -> Callable[[int], float]:
    """A training step for a batch size, an image's side or a length."""
    rng = np.random.default_rng(0)

    def batch(size: int) -> tuple[Any, Any]:
        if name == "gpt":
            tokens = rng.integers(TRANSFORMER["vocabulary"], size=(16, size + 1), dtype=np.int32)
            return tokens[:, :-1].copy(), tokens[:, 1:].copy()
        shape = (size, 784) if name == "mlp" else (32, 1, size, size)
        return rng.random(shape, np.float32), rng.integers(10, size=shape[0], dtype=np.int32)

    if framework == "torch":
        import torch

        from bench import with_torch

        forward = functools.partial(with_torch.gpt, size=TRANSFORMER)
        theirs = with_torch.training_step(forward, with_torch.weights(name, TRANSFORMER))
        return lambda size: theirs(*map(torch.from_numpy, batch(size))).item()

    from bench import with_minitensor
    from minitensor import Tensor

    model = AnyImageCNN() if name == "cnn" else with_minitensor.model(name, TRANSFORMER)
    ours = with_minitensor.training_step(model)
    return lambda size: ours(*map(Tensor, batch(size))).item()


class AnyImageCNN:
    def __init__(self) -> None:
        from minitensor import nn

        sizes = [(1, 32, 1), (32, 64, 1), (64, 64, 2)]
        self.convs = [nn.Conv2d(a, b, 3, stride=stride, padding=1) for a, b, stride in sizes]
        self.norms, self.head = [nn.BatchNorm(b) for _, b, _ in sizes], nn.Linear(64, 10)

    def __call__(self, x: Any) -> Any:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x)).relu()
            x = x.max_pool2d() if conv is self.convs[0] else x
        return self.head(x.mean((2, 3)))


def changing_lengths(framework: str) -> list[float]:
    lengths = np.random.default_rng(0).integers(60, 141, WARM_UP + 40).tolist()
    return [statistics.mean(seconds_each(trainer("gpt", framework), lengths)[WARM_UP:])]


def at_sizes(name: str, size: int, after_others: bool) -> list[float]:
    """The time of a step and its most memory, with these sizes fixed or symbolic."""
    from minitensor import GlobalCounters

    step = trainer(name)
    seconds_each(step, [*SIZES[name][0] * after_others, size, size])
    GlobalCounters.reset()
    seconds = statistics.median(seconds_each(step, [size] * 20))
    return [seconds, max(GlobalCounters.mem_peak_per_device.values())]


def episodes(framework: str) -> list[float]:
    """REINFORCE. The environment is noise, and ends after 80 to 120 steps."""
    rng = np.random.default_rng(0)
    if framework == "torch":
        import torch

        nn, tensor, stack = torch.nn, torch.tensor, torch.stack
        first, second = nn.Linear(4, 64), nn.Linear(64, 2)
        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 1e-2)
    else:
        from minitensor import Tensor, nn

        tensor, stack = Tensor, lambda parts: Tensor.stack(*parts)
        first, second = nn.Linear(4, 64), nn.Linear(64, 2)
        optimizer = nn.optim.Adam(nn.state.get_parameters([first, second]), 1e-2)

    def episode(length: int) -> None:
        chosen = []
        for _ in range(length):
            chances = second(first(tensor(rng.random(4, np.float32))).relu()).softmax(-1)
            chosen.append(chances[chances.multinomial(1).item()].log())
        optimizer.zero_grad()
        (-stack(chosen) * tensor(rng.random(length, np.float32))).sum().backward()
        optimizer.step()

    lengths = rng.integers(80, 121, WARM_UP + 20).tolist()
    return [statistics.mean(seconds_each(episode, lengths)[WARM_UP:])]


def small_reads(framework: str) -> list[float]:
    if framework == "torch":
        from torch import tensor
    else:
        from minitensor import Tensor as tensor
    a, positions = tensor(np.arange(4, dtype=np.float32)), itertools.cycle(range(4))
    reads = (lambda: (a + a).numpy(), lambda: a[next(positions)].item())
    return [min(timeit.repeat(read, timer=perf_counter, number=500)) / 500 for read in reads]


def first_step(layers: int) -> list[float]:
    TRANSFORMER.update(layers=layers)
    step = trainer("gpt")
    from minitensor import GlobalCounters

    return [seconds_each(step, [32])[0] - GlobalCounters.time_sum_s]


def resident_megabytes() -> list[float]:
    """After each 2,000 steps of a small model on ever new shapes."""
    from minitensor import Tensor, nn

    layer, rng, found = nn.Conv2d(1, 4, 3), np.random.default_rng(0), []
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer))
    for step in range(1, 10001):
        batch, height, width = rng.integers(8, 64, 3).tolist()
        optimizer.zero_grad()
        images = Tensor(rng.random((batch, 1, height, width), np.float32))
        (layer(images).square().mean() * rng.random()).backward()
        optimizer.step()
        if step % 2000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            found.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return found


def beside_torch(function: str, titles: Iterable[str], unit: str) -> None:
    ours, theirs = (cold(f"{function}({name!r})") for name in ("minitensor", "torch"))
    scale = {"ms": 1e3, "us": 1e6}[unit]
    for title, a, b in zip(titles, ours, theirs, strict=True):
        print(f"{title}: {a * scale:.1f} {unit}; PyTorch {b * scale:.1f}; ratio {b / a:.2f}")


def lengths() -> None:
    beside_torch("changing_lengths", ["A transformer step with a new length"], "ms")


def reinforce() -> None:
    beside_torch("episodes", ["A REINFORCE episode"], "ms")


def reads() -> None:
    beside_torch("small_reads", ["(a + a).numpy()", "a[i].item()"], "us")


def symbolic() -> None:
    for name, (_, sizes) in SIZES.items():
        for size in sizes:
            fixed, free = (cold(f"at_sizes({name!r}, {size}, {x})") for x in (False, True))
            time, memory = (b / a for a, b in zip(fixed, free, strict=True))
            print(
                f"{name} at {size}: {fixed[0] * 1e3:.1f} ms with fixed sizes; "
                f"with symbolic ones x{time:.2f}, and x{memory:.2f} of the memory"
            )


def layers() -> None:
    (few,), (many,) = (cold(f"first_step({count})") for count in (4, 48))
    print(f"Tracing and compiling 4 layers: {few:.2f} s; 48: {many:.2f} s; x{many / few:.2f}")


def memory() -> None:
    print("MB after each 2,000 shapes:", *(f"{n:.0f}" for n in cold("resident_megabytes()")))


SECTIONS = {x.__name__: x for x in (lengths, reinforce, reads, symbolic, layers, memory)}

if __name__ == "__main__":
    overheads.run_sections(SECTIONS)
