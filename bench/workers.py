"""Times the data-parallel GPT step on MPI workers, beside PyTorch's DDP over gloo.

Each process has one thread. The batch is the same whatever the number of processes.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from bench import workloads

ROUNDS, STEPS = 5, 8


def median_seconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(3 + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def with_workers() -> None:
    from bench import with_minitensor
    from minitensor import Device

    print(median_seconds(with_minitensor.prepare("gpt", len(Device.workers()), "WORKER")))


def with_ddp(rank: int, store: str) -> None:
    import torch

    from bench import with_torch

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = {k: torch.nn.Parameter(x) for k, x in with_torch.weights("gpt").items()}
            self.listed = torch.nn.ParameterList(self.weights.values())

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return with_torch.gpt(self.weights, x)

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    parallel = torch.nn.parallel.DistributedDataParallel(
        model := Model(), gradient_as_bucket_view=True
    )
    step = with_torch.training_step(lambda weights, x: parallel(x), model.weights)
    x, y = (torch.tensor(array).chunk(2)[rank] for array in workloads.inputs("gpt"))
    print(median_seconds(lambda: step(x, y)))
    torch.distributed.destroy_process_group()


def timed(*commands: list[str]) -> float:
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    environment = {**os.environ, "THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": folder}
    jobs = [
        subprocess.Popen([sys.executable, *x], stdout=subprocess.PIPE, env=environment)
        for x in commands
    ]
    return max(float(job.communicate()[0]) for job in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.workers", description=__doc__)
    parser.add_argument("part", nargs="*", help=argparse.SUPPRESS)
    match parser.parse_args().part:
        case ["workers"]:
            return with_workers()
        case ["ddp", rank, store]:
            return with_ddp(int(rank), store)
    rounds = []
    for _ in range(ROUNDS):
        one, two = (timed(["-m", "minitensor.launch", "-n", n, __file__, "workers"]) for n in "12")
        with tempfile.TemporaryDirectory() as folder:
            ddp = timed(*(["-m", "bench.workers", "ddp", rank, f"{folder}/store"] for rank in "01"))
        rounds.append((one, two, ddp))
    one, two, ddp = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"1 worker {one * 1e3:.0f} ms; 2 workers {two * 1e3:.0f} ms, {one / two:.2f} times as fast"
    )
    print(f"PyTorch DDP on 2 processes {ddp * 1e3:.0f} ms, {ddp / two:.2f} times ours")


if __name__ == "__main__":
    main()
