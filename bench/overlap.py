"""Times the data-parallel GPT step on two hosts with a slow link, beside PyTorch's DDP over gloo.

The hosts are network namespaces with one core each, so this needs Linux and root. The link is
slowed until sending the gradients alone takes half as long as computing.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import hosts, workloads

ROOT = Path(__file__).resolve().parent.parent
ROUNDS, STEPS = 4, 3
PAYLOAD = 1448 / 1514  # of an Ethernet frame of TCP


def seconds(step: Callable[[], Any]) -> list[float]:
    times = []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times[1:]


@functools.cache
def half_step() -> Callable[[], Any]:
    """One worker's share of the step, with nothing sent."""
    from bench import with_minitensor
    from minitensor import Tensor, TinyJit

    step = TinyJit(with_minitensor.training_step(with_minitensor.model("gpt")))
    x, y = (Tensor(array[: len(array) // 2]).realize() for array in workloads.inputs("gpt"))
    return lambda: step(x, y).realize()


def time_half_step(rank: int) -> list[float]:
    from minitensor import Context

    with Context(DEV="LLVM"):
        return seconds(half_step())


def in_job(wanted: list[str]) -> None:
    from bench import overlap, with_minitensor  # by its name, so that the workers can import it
    from minitensor import Context, Device, GlobalCounters, Mesh, Tensor, parallel

    mesh = Mesh(Device.workers(), dp=2)
    step = with_minitensor.prepare("gpt", 2, "WORKER")
    for _ in range(2):
        GlobalCounters.reset()
        step()
    sent = GlobalCounters.bytes_moved // 2  # by each worker
    parts = Tensor.ones(2, sent // 4).shard(mesh, dp=0).contiguous().realize()

    def computing() -> list[float]:
        return list(map(max, *parallel.cast(mesh, overlap.time_half_step).values()))

    timers: dict[str, Callable[[], list[float]]] = {
        "computing": computing,
        "sending": lambda: seconds(lambda: parts.shard(Mesh(mesh.devices[::-1]), 0).realize()),
        "overlapped": lambda: seconds(step),
        "in turn": Context(OVERLAP=0)(lambda: seconds(step)),
    }
    rounds = [[timers[name]() for name in wanted] for _ in range(1 + ROUNDS)]
    times = (statistics.median(itertools.chain(*each)) for each in zip(*rounds[1:], strict=True))
    print(json.dumps([sent, *times]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overlap", description=__doc__)
    parser.add_argument("--open-mpi", type=Path, metavar="PREFIX", help="use it, and not MPICH")
    parser.add_argument("--no-ddp", action="store_true", help="leave PyTorch out")
    parser.add_argument("wanted", nargs="*", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).wanted:
        return in_job(args.wanted)
    if not hosts.is_possible():
        parser.error("it needs Linux, root and iproute2")
    cores = sorted(os.sched_getaffinity(0))
    environment = {"THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": str(ROOT)}
    options: Any = {"stdout": subprocess.PIPE, "env": {**os.environ, **environment}}
    # A host's name ends in its number.
    choice = f"case $(hostname) in *0) core={cores[0]};; *) core={cores[-1]};; esac"

    with hosts.hosts(2) as pair, tempfile.TemporaryDirectory() as folder:
        (python := Path(folder, "python")).write_text(
            f'#!/bin/sh\n{choice}\nexec taskset -c "$core" {sys.executable} "$@"\n'
        )
        python.chmod(0o755)

        def timed(*wanted: str) -> Any:
            job = [python, "-m", "minitensor.launch", __file__, *wanted]
            command = pair.mpiexec(2, *job, open_mpi=args.open_mpi)
            return json.loads(subprocess.run(command, check=True, **options).stdout)

        sent, compute = timed("computing")
        pair.limit(rate := sent / PAYLOAD / (compute / 2))
        _, compute, send, both, in_turn = timed("computing", "sending", "overlapped", "in turn")
        print(
            f"At {rate * 8e-9:.2f} Gbit/s, computing takes {compute * 1e3:.0f} ms "
            f"and sending {send * 1e3:.0f} ms.\n"
            f"The step takes {both * 1e3:.0f} ms, which hides {1 - (both - compute) / send:.0%} "
            f"of the sending; with OVERLAP=0, {in_turn * 1e3:.0f} ms."
        )
        if not args.no_ddp:
            ranks = (
                pair.on(rank, python, "-m", "bench.workers", "ddp", rank, f"{folder}/store")
                for rank in range(2)
            )
            jobs = [subprocess.Popen(command, **options) for command in ranks]
            ddp = max(float(job.communicate()[0]) for job in jobs)
            print(f"PyTorch DDP takes {ddp * 1e3:.0f} ms, {ddp / both:.2f} times ours.")


if __name__ == "__main__":
    main()
