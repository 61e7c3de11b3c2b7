"""Times what is not kernels: starting, replaying, running without TinyJit, growing and sharing.

Each figure comes from fresh processes. Give the names of some sections to run only those.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from bench import workloads


def median_seconds(function: Callable[[], Any], seconds: float = 1.0) -> float:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 5:
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_process(code: str, **environment: str) -> tuple[float, str]:
    """The seconds from its start until it has printed a line, and that line."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", "-c", code],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - start
    if process.returncode:
        sys.exit(f"failed: {code}")
    return seconds, line


def figures(call: str, **environment: str) -> list[float]:
    """What a function of this module returns, in a process of its own."""
    code = f"from bench import overheads; print(*overheads.{call})"
    return [float(word) for word in in_process(code, **environment)[1].split()]


def medians(*measures: Callable[[], float], rounds: int = 3) -> list[float]:
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def start() -> None:
    def three_steps(framework: str, **environment: str) -> float:
        code = (
            f"from bench.with_{framework} import prepare as p; f = p('gpt'); f(); f(); print(f())"
        )
        return in_process(code, **environment)[0]

    def cold() -> float:
        with tempfile.TemporaryDirectory() as folder:
            return three_steps("minitensor", MINITENSOR_CACHE=folder)

    three_steps("minitensor")
    ours, jax, warm, torch = medians(
        cold, *(lambda name=name: three_steps(name) for name in ("jax", "minitensor", "torch"))
    )
    print(f"Three GPT steps, empty cache: {ours:.2f} s; JAX {jax:.2f} s; ratio {ours / jax:.2f}")
    print(f"Three GPT steps, warm: {warm:.2f} s; PyTorch {torch:.2f} s; ratio {warm / torch:.2f}")
    code = "import numpy; from time import time; t = time(); import minitensor; print(time() - t)"
    (added,) = medians(lambda: float(in_process(code)[1]), rounds=9)
    print(f"import minitensor, after NumPy: {added * 1e3:.0f} ms")


def replay() -> None:
    from minitensor import Tensor, TinyJit, nn

    x, y = Tensor.randn(8, 4).realize(), Tensor.randn(8, 1).realize()
    add = TinyJit(lambda x, y: x + y)
    print(f"Replay of x + y: {median_seconds(lambda: add(x, y)) * 1e6:.1f} us")
    for kind in (nn.optim.SGD, nn.optim.AdamW):
        model = nn.Linear(4, 1)
        optimizer = kind(nn.state.get_parameters(model))

        @TinyJit
        def step(x: Tensor, y: Tensor, model: Any = model, optimizer: Any = optimizer) -> Tensor:
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean().backward()
            optimizer.step()
            return loss

        seconds = median_seconds(lambda step=step: step(x, y))
        print(f"Replay of one layer's {kind.__name__} step: {seconds * 1e6:.1f} us")


def unjitted() -> None:
    from bench import with_minitensor
    from minitensor import Context

    for name in ("cnn", "gpt"):
        step = with_minitensor.prepare(name)
        plain = Context(JIT=0)(step)
        for function in (step, plain) * 3:
            function()
        jitted, eager = medians(
            *(lambda f=f: median_seconds(f, 0.5) for f in (step, plain)), rounds=7
        )
        print(
            f"{name} without TinyJit: {eager * 1e3:.1f} ms; "
            f"with it {jitted * 1e3:.1f} ms; ratio {eager / jitted:.2f}"
        )


def gpt_step(framework: str, layers: int, batch: int) -> tuple[float, float, float]:
    """The first step's seconds outside kernels, a later step's seconds, and the bytes they add."""
    import importlib

    import numpy as np

    from minitensor import GlobalCounters

    module, size = importlib.import_module(f"bench.with_{framework}"), {"layers": layers}
    size, rng = workloads.GPT | size, np.random.default_rng(0)
    tokens = rng.integers(0, size["vocabulary"], (2, batch, size["context"]), np.int32)
    before = _status("VmRSS")
    if framework == "torch":
        weights, inputs = module.weights("gpt", size), list(module.torch.tensor(tokens))
        step = module.training_step(lambda w, x: module.gpt(w, x, size), weights)
    else:
        step = module.TinyJit(module.training_step(module.model("gpt", size)))
        inputs = [module.Tensor(part) for part in tokens]
    begun, running = time.perf_counter(), GlobalCounters.time_sum_s
    step(*inputs)
    first = time.perf_counter() - begun - (GlobalCounters.time_sum_s - running)
    step(*inputs)
    return first, median_seconds(lambda: step(*inputs), 3), _status("VmHWM") - before


def _status(field: str) -> float:
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def growth() -> None:
    def measured(layers: int, batch: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return figures(f"gpt_step('minitensor', {layers}, {batch})", MINITENSOR_CACHE=folder)

    base = measured(4, 8)
    for title, size in (("layers", (40, 8)), ("batch", (4, 80))):
        compiling, step, memory = (a / b for a, b in zip(measured(*size), base, strict=True))
        print(
            f"Ten times the {title}: step x{step:.1f}, "
            f"memory x{memory:.1f}, compiling x{compiling:.2f}"
        )
    torch = figures("gpt_step('torch', 4, 8)")[2]
    print(
        f"The GPT step adds {base[2] / 1e6:.0f} MB to the process; in PyTorch {torch / 1e6:.0f} MB"
    )


def step_seconds(name: str) -> list[float]:
    from bench import with_minitensor

    step = with_minitensor.prepare(name)
    step(), step()
    begun, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - begun) < 2:  # the mean, which no stall hides from
        step()
        count += 1
    return [seconds / count]


def sharing() -> None:
    cores = len(os.sched_getaffinity(0))
    for name in workloads.STEPS:
        call = f"step_seconds('{name}')"

        def beside_busy_processes(call: str = call) -> float:
            busy = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(2)]
            try:
                return figures(call)[0]
            finally:
                for process in busy:
                    process.kill()
                    process.wait()

        alone, beside, crowded = medians(
            lambda call=call: figures(call)[0],
            beside_busy_processes,
            lambda call=call: figures(call, THREADS=str(4 * cores))[0],
        )
        print(
            f"{name} beside two busy processes: x{beside / alone:.2f}, where its share of cores "
            f"gives x{(cores + 2) / cores:.2f}; with THREADS={4 * cores}: x{crowded / alone:.2f}"
        )


def run_sections(sections: dict[str, Callable[[], None]]) -> None:
    """Those that the command line names, or else all."""
    if unknown := set(sys.argv[1:]) - sections.keys():
        sys.exit(f"no section {unknown.pop()}; there are {', '.join(sections)}")
    # An installed package has its bytecode, and the peers' would be slowed down by the others.
    for variable in ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    for section in sys.argv[1:] or sections:
        sections[section]()


SECTIONS = {function.__name__: function for function in (start, replay, unjitted, growth, sharing)}

if __name__ == "__main__":
    run_sections(SECTIONS)
