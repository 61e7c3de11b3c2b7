"""Times work on small parts of large tensors, beside PyTorch: sparse steps, and joins of many.

Both run in this process, by turns, and ours starts from an empty cache. With `--cpu-time` the clock
is the process's own, which suits a busy machine if `THREADS=1` and `OMP_NUM_THREADS=1` are set.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minitensor import Context, GlobalCounters, Tensor, TinyJit, nn

ROWS, WIDTH, LOOKUPS = 1_000_000, 32, 4096
PARTS = 500
WARM_UP = 10

clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
rng = np.random.default_rng(0)


def median_seconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(30):
        start = clock()
        function()
        times.append(clock() - start)
    return statistics.median(times)


def compare(title: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    GlobalCounters.reset()
    start = clock()
    ours()
    first, compiled, launches = (
        clock() - start,
        GlobalCounters.compile_count,
        GlobalCounters.kernel_count,
    )
    for _ in range(WARM_UP - 1):
        ours(), theirs()
    rounds = [(median_seconds(ours), median_seconds(theirs)) for _ in range(5)]
    mine, torchs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"{title:44} {mine * 1e3:7.3f} ms; PyTorch {torchs * 1e3:7.3f} ms; "
        f"ratio {torchs / mine:5.2f}. At first: {first:.2f} s, {compiled} compiled, {launches} run"
    )


def training_step(
    layer: Any, optimizer: Any, loss_of: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    def step(ids: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(layer(ids))
        loss.backward()
        optimizer.step()
        return loss  # or we would not compute it

    return step


def on_batches(step: Callable[[Any], Any], batches: list[Any]) -> Callable[[], Any]:
    """There are so many that the rows are not in cache."""
    turns = itertools.cycle(batches)
    return lambda: step(next(turns))


def steps() -> None:
    batches = rng.integers(0, ROWS, (256, LOOKUPS))
    ours, theirs = nn.Embedding(ROWS, WIDTH), torch.nn.Embedding(ROWS, WIDTH, sparse=True)
    ours.weight.realize()
    losses = {"sum": lambda x: x.sum(), "mean square": lambda x: x.square().mean()}
    for name, loss in (("SGD", "sum"), ("SGD", "mean square"), ("SparseAdam", "mean square")):
        step, peer = (
            training_step(layer, getattr(optim, name)([layer.weight], lr=0.01), losses[loss])
            for layer, optim in ((ours, nn.optim), (theirs, torch.optim))
        )
        for how, function in (("without TinyJit", step), ("with TinyJit", TinyJit(step))):
            compare(
                f"{name} on a {loss}, {how}",
                on_batches(function, [Tensor(ids) for ids in batches]),
                on_batches(peer, [torch.tensor(ids) for ids in batches]),
            )


def joins() -> None:
    ragged = [rng.standard_normal((1 + n, 16), np.float32) for n in range(PARTS)]
    equal = [rng.standard_normal((64, 16), np.float32) for _ in range(PARTS)]
    whole, starts = [np.concatenate(equal)], (64 * rng.permutation(PARTS)).tolist()
    cases: dict[str, tuple[list[Any], Callable[[Any, list[Any]], Any]]] = {
        "cat of all sizes": (ragged, lambda lib, xs: lib.cat(xs)),
        "stack along axis 1": (equal, lambda lib, xs: lib.stack(xs, dim=1)),
        "cat of slices": (whole, lambda lib, xs: lib.cat([xs[0][at : at + 9] for at in starts])),
        "cat of expressions": (ragged, lambda lib, xs: lib.cat([x.tanh() * 2 for x in xs])),
    }  # fmt: skip
    for title, (arrays, join) in cases.items():
        ours, theirs = [Tensor(x) for x in arrays], [torch.tensor(x) for x in arrays]

        def eager(join: Any = join, ours: list[Tensor] = ours) -> Tensor:
            return join(Tensor, ours).realize()

        def peer(join: Any = join, theirs: list[torch.Tensor] = theirs) -> torch.Tensor:
            return join(torch, theirs)

        for how, function in (("without TinyJit", eager), ("with TinyJit", TinyJit(eager))):
            compare(f"{title}, {how}", function, peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Context(MINITENSOR_CACHE=folder):
        steps()
        joins()
