"""Times PyTorch's everyday ops, layers and optimizers beside ours, forward and backward.

`python -m bench.everyday [WORD ...]` runs the cases whose names hold one of the words. Each figure
is the best of five interleaved rounds. The target is 3 times PyTorch's; 5 for linear algebra.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from minitensor import Tensor, TinyJit, nn

ROUNDS, SECONDS_A_ROUND = 5, 0.02
RNG = np.random.default_rng(0)
Step = Callable[[], Any]


class Case(NamedTuple):
    arrays: Callable[[], list[np.ndarray]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    jits: bool = True


CASES: dict[str, Case] = {}


def floats(*shapes: tuple[int, ...]) -> Callable[[], list[np.ndarray]]:
    return lambda: [RNG.standard_normal(shape, np.float32) for shape in shapes]


def method(name: str, arrays: Callable[[], list[np.ndarray]], *args: Any, **options: Any) -> None:
    """For a method of ours that is a method or a function of PyTorch's with the same arguments."""
    op = name.split()[0]
    ours, theirs = getattr(Tensor, op), getattr(F, op, None) or getattr(torch, op)
    CASES[name] = Case(
        arrays, lambda *x: ours(*x, *args, **options), lambda *x: theirs(*x, *args, **options)
    )


def positions(size: int, *shape: int) -> np.ndarray:
    return RNG.integers(0, size, shape)


def positive_definite() -> list[np.ndarray]:
    (x,) = floats((256, 256))()
    return [x @ x.T / 256 + np.eye(256, dtype=np.float32)]


def warp() -> list[np.ndarray]:
    """Images, and a grid that moves each pixel a little."""
    image, noise = floats((8, 32, 64, 64), (8, 64, 64, 2))()
    line = np.linspace(-1, 1, 64, dtype=np.float32)
    return [image, np.stack(np.meshgrid(line, line), -1) + noise * 0.05]


def their_rotary(x: torch.Tensor) -> torch.Tensor:
    angles = torch.outer(torch.arange(512.0), 10000 ** -(torch.arange(32) / 32)).repeat(1, 2)
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


SQUARE, IMAGES, HEADS = (1024, 1024), (8, 32, 64, 64), (4, 8, 512, 64)
for name in ("expm1", "nan_to_num", "norm", "median"):
    method(f"{name} 1024 x 1024", floats(SQUARE))
method("log1p 1024 x 1024", lambda: [abs(x) for x in floats(SQUARE)()])
method("norm of rows", floats(SQUARE), dim=1)
method("norm with p=3", floats(SQUARE), p=3, dim=1)
for name in ("atan2", "mse_loss", "l1_loss", "huber_loss"):
    method(f"{name} 1024 x 1024", floats(SQUARE, SQUARE))
method("kl_div 1024 x 1024", lambda: [abs(x) for x in floats(SQUARE, SQUARE)()], reduction="sum")
method("outer 1024 x 1024", floats((1024,), (1024,)))
method("narrow 1024 x 1024", floats(SQUARE), 1, 100, 512)
CASES["unbind and stack 8 x 512 x 256"] = Case(
    floats((8, 512, 256)),
    lambda x: Tensor.stack(x.unbind()[::-1]),
    lambda x: torch.stack(x.unbind()[::-1]),
)
for shape in (SQUARE, (100_000, 9)):
    CASES[f"median of rows {shape}"] = Case(
        floats(shape), lambda x: x.median(1), lambda x: x.median(1).values
    )
for axis in (0, 1):
    CASES[f"index_select along {axis}"] = Case(
        lambda: [*floats(SQUARE)(), positions(1024, 2048)],
        *[lambda x, at, axis=axis: x.index_select(axis, at)] * 2,
    )
CASES["index_add 50,000 rows of 64"] = Case(
    lambda: [*floats((10_000, 64), (50_000, 64))(), positions(10_000, 50_000)],
    *[lambda x, y, at: x.index_add(0, at, y)] * 2,
)
method("searchsorted 100,000", lambda: [np.sort(x := floats((100_000,))()[0]), x])
CASES["bincount 1,000,000"] = Case(
    lambda: [positions(1000, 1_000_000)], Tensor.bincount, torch.bincount, jits=False
)
for mode in ("nearest", "bilinear", "bicubic"):
    method(f"interpolate {mode} x 2", floats(IMAGES), scale_factor=2, mode=mode)
method("interpolate bicubic to 224", floats((8, 3, 375, 500)), (224, 224), mode="bicubic")
for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
    method(f"{name} 7 to 1", floats((32, 512, 7, 7)), 1)
    method(f"{name} 64 to 7", floats(IMAGES), 7)
for mode in ("nearest", "bilinear", "bicubic"):
    method(f"grid_sample {mode}", warp, mode, align_corners=False)
method("pixel_shuffle", floats(IMAGES), 2)
CASES["rotary"] = Case(floats(HEADS), lambda x: x.rotary(0), their_rotary)
CASES["attention with a mask, causal"] = Case(
    lambda: [*floats(HEADS, HEADS, HEADS)(), positions(9, 4, 1, 1, 512) > 0],
    lambda *x: Tensor.scaled_dot_product_attention(*x, is_causal=True, scale=0.1),
    lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, scale=0.1),
)
CONTINUING = torch.ones(128, 512, dtype=torch.bool).tril(512 - 128)
CASES["attention, bottom_right"] = Case(
    floats((4, 8, 128, 64), HEADS, HEADS),
    lambda *x: Tensor.scaled_dot_product_attention(*x, is_causal="bottom_right"),
    lambda *x: F.scaled_dot_product_attention(*x, CONTINUING),
)
CASES["cross_entropy with weights"] = Case(
    lambda: [*floats(SQUARE)(), positions(1024, 1024), positions(9, 1024) + 1],
    lambda x, y, w: x.cross_entropy(y, weight=w.float()),
    lambda x, y, w: F.cross_entropy(x, y, w.float()),
)
CASES["ctc_loss 32 x 200 frames, 40 labels"] = Case(
    lambda: [*floats((200, 32, 30))(), positions(29, 32, 40) + 1, *np.tile([[200], [40]], 32)],
    lambda x, *rest: x.log_softmax(2).ctc_loss(*rest),
    lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest),
)
CASES["linalg: cholesky 256"] = Case(
    positive_definite, lambda x: x.cholesky(), torch.linalg.cholesky
)
CASES["linalg: inverse 256"] = Case(floats((256, 256)), lambda x: x.inverse(), torch.linalg.inv)
for columns in (1, 256):
    CASES[f"linalg: solve 256 for {columns}"] = Case(
        floats((256, 256), (256, columns)), lambda a, b: a.solve(b), torch.linalg.solve
    )
CASES["linalg: inverse 4096 of 4 x 4"] = Case(
    floats((4096, 4, 4)), lambda x: x.inverse(), torch.linalg.inv
)
CASES["linalg: qr 256"] = Case(floats((256, 256)), Tensor.qr, torch.linalg.qr)
CASES["linalg: svd 256"] = Case(floats((256, 256)), Tensor.svd, torch.linalg.svd)


def op_steps(case: Case) -> list[Step]:
    """Ours jitted, ours eager and PyTorch's: each computes the results and the gradients."""
    arrays = case.arrays()
    ours = [Tensor(x, requires_grad=x.dtype.kind == "f" or None) for x in arrays]
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    their_leaves = [x for x in theirs if x.requires_grad]

    def listed(results: Any) -> list[Any]:
        return list(results) if isinstance(results, tuple) else [results]

    their_seeds = [torch.randn(y.shape) for y in listed(case.theirs(*theirs)) if y.requires_grad]
    seeds = [Tensor(x) for x in their_seeds]

    def our_step(inputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
        results = listed(case.ours(*inputs))
        leaves = [x for x in inputs if x.requires_grad]
        if len(seeds) == 1:
            results += results[0].gradient(*leaves, gradient=seeds[0])
        elif seeds:
            total = sum((y * seed).sum() for y, seed in zip(results, seeds, strict=True))
            results += total.gradient(*leaves)
        Tensor.realize(*results)
        return results

    def their_step() -> Any:
        results = listed(case.theirs(*theirs))
        return their_seeds and torch.autograd.grad(results, their_leaves, their_seeds)

    jitted = TinyJit(our_step) if case.jits else our_step
    return [lambda: jitted(ours, seeds), lambda: our_step(ours, seeds), their_step]


def layer_steps(name: str, args: tuple[Any, ...], array: np.ndarray, inputs: int = 1) -> list[Step]:
    ours, theirs = getattr(nn, name)(*args), getattr(torch.nn, name)(*args)
    x, twin = Tensor(array), torch.tensor(array)
    if array.dtype.kind == "f":
        x.requires_grad_(), twin.requires_grad_()
    leaves = [w for w in (x, *nn.state.get_parameters(ours)) if w.requires_grad]
    their_leaves = [w for w in (twin, *theirs.parameters()) if w.requires_grad]

    def loss(layer: Any, x: Any) -> Any:
        y = layer(x) if inputs == 1 else layer(*[x] * inputs, need_weights=False)[0]
        return y.square().sum()

    @Tensor.train()
    def our_step() -> list[Tensor]:
        gradients = loss(ours, x).gradient(*leaves)
        Tensor.realize(*gradients)
        return gradients

    return [
        TinyJit(our_step),
        our_step,
        lambda: torch.autograd.grad(loss(theirs, twin), their_leaves),
    ]


def optimizer_steps(name: str, rows: int, **options: Any) -> list[Step]:
    """A whole step of a table that 1,024 rows are looked up in."""
    picks = positions(rows, 1024)

    def step(table: Any, optimizer: Any, at: Any) -> None:
        table(at).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    table, twin = nn.Embedding(rows, 64), torch.nn.Embedding(rows, 64, sparse=name == "SparseAdam")
    ours = table, getattr(nn.optim, name)([table.weight], **options), Tensor(picks)
    fast = {"fused": True} if name == "Adam" else {}
    theirs = twin, getattr(torch.optim, name)([twin.weight], **options, **fast), torch.tensor(picks)
    jitted = TinyJit(step)
    return [lambda: jitted(*ours), lambda: step(*ours), lambda: step(*theirs)]


STEPS: dict[str, Callable[[], list[Step]]] = {
    **{name: lambda case=case: op_steps(case) for name, case in CASES.items()},
    "Dropout": lambda: layer_steps("Dropout", (0.1,), *floats(SQUARE)()),
    "BatchNorm1d": lambda: layer_steps("BatchNorm1d", (1024,), *floats(SQUARE)()),
    "Embedding with padding_idx": lambda: layer_steps(
        "Embedding", (10_000, 256, 0), positions(10_000, 32, 128)
    ),
    "MultiheadAttention": lambda: layer_steps(
        "MultiheadAttention", (256, 4), *floats((128, 8, 256))(), inputs=3
    ),
    "Adam with weight_decay": lambda: optimizer_steps("Adam", 20_000, weight_decay=0.1),
    "RMSprop": lambda: optimizer_steps("RMSprop", 20_000),
    "SparseAdam, 500,000 rows": lambda: optimizer_steps("SparseAdam", 500_000),
}


def best_times(steps: list[Step], clock: Callable[[], float]) -> list[float]:
    for step in steps * 3:
        step()
    best = [float("inf")] * len(steps)
    for _ in range(ROUNDS):
        for at, step in enumerate(steps):
            time.sleep(0.01)  # for the last one's threads to stop spinning
            end = clock() + SECONDS_A_ROUND
            while (start := clock()) < end:
                step()
                best[at] = min(best[at], clock() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print("| Forward and backward | PyTorch | Jitted | Ratio | Eager | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, make in STEPS.items():
        if not options.words or any(word in name for word in options.words):
            *ours, theirs = best_times(make(), clock)
            cells = " | ".join(f"{x * 1e3:.2f} ms | {x / theirs:.2f}" for x in ours)
            print(f"| {name} | {theirs * 1e3:.2f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
