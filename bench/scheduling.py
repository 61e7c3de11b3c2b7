"""Times the first GPT step at batch 64 on NULL devices, which only trace and schedule."""

import multiprocessing
import statistics
import tempfile
import time

from bench import with_minitensor, workloads
from examples import models
from minitensor import Context, Tensor, TinyJit, nn


def seconds_to_schedule(count: int) -> float:
    devices = [f"NULL:{n}" for n in range(count)]
    model = models.GPT(**workloads.GPT)
    Tensor.realize(*(weight.to_(devices) for weight in nn.state.get_parameters(model)))
    tokens = Tensor.zeros(64, workloads.GPT["context"], dtype="int32").shard(devices, 0).realize()
    step = TinyJit(with_minitensor.training_step(model))
    with tempfile.TemporaryDirectory() as empty, Context(MINITENSOR_CACHE=empty):
        start = time.perf_counter()
        step(tokens, tokens)
        return time.perf_counter() - start


if __name__ == "__main__":
    # A new process and an empty cache each time, so that nothing is remembered.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times = pool.map(seconds_to_schedule, [2, 64] * 3, chunksize=1)
    few, many = statistics.median(times[::2]), statistics.median(times[1::2])
    print(f"2 devices: {few:.2f} s; 64 devices: {many:.2f} s; ratio {many / few:.2f}")
