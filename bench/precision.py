"""Times the GPT step in bfloat16 beside float32 and PyTorch's autocast, and counts its memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench import with_minitensor, with_torch, workloads
from minitensor import Device, GlobalCounters, Tensor, TinyJit, autocast

ROUNDS = 7


def ours(batch: np.ndarray, is_low: bool) -> tuple[Callable[[], Any], int]:
    before, (x, y) = GlobalCounters.mem_used, map(Tensor, batch)
    step = with_minitensor.training_step(with_minitensor.model("gpt"))
    jitted = TinyJit(autocast(enabled=is_low)(step))
    for _ in range(3):
        GlobalCounters.reset()
        jitted(x, y)
    return lambda: jitted(x, y), GlobalCounters.mem_peak_per_device[Device.DEFAULT] - before


def pytorch(batch: np.ndarray) -> Callable[[], Any]:
    weights, (x, y) = with_torch.weights("gpt"), torch.tensor(batch)
    step = with_torch.training_step(with_torch.gpt, weights, autocast=torch.bfloat16)
    for _ in range(3):
        step(x, y)
    return lambda: step(x, y)


def main() -> None:
    print("| Batch | float32 | bfloat16 | PyTorch autocast | Peak memory |\n|---|---|---|---|---|")
    for size in (8, 64):
        shape = (2, size, workloads.GPT["context"])
        batch = np.random.default_rng(0).integers(0, workloads.GPT["vocabulary"], shape, np.int32)
        (wide, wide_peak), (low, low_peak) = ours(batch, False), ours(batch, True)
        times: dict[Callable[[], Any], list[float]] = {wide: [], low: [], pytorch(batch): []}
        for _ in range(ROUNDS):
            for step, samples in times.items():
                time.sleep(0.2)  # for the last one's threads to stop spinning
                for _ in range(64 // size // 4 + 1):
                    start = time.perf_counter()
                    step()
                samples.append(time.perf_counter() - start)
        medians = " | ".join(f"{statistics.median(x) * 1e3:.0f} ms" for x in times.values())
        memory = f"{low_peak / 1e6:.0f} of {wide_peak / 1e6:.0f} MB ({low_peak / wide_peak:.2f})"
        print(f"| {size} | {medians} | {memory} |")


if __name__ == "__main__":
    main()
