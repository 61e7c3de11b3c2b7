"""Times minitensor beside PyTorch, torch.compile, JAX and tinygrad, and prints the ratios.

Each runs in its own process. They take turns in every round, so a noisy moment hits them all.
A result is timed only after it has matched PyTorch's.
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from bench import chart, peaks, worker, workloads

PEERS = ["PyTorch", "torch.compile", "JAX", "tinygrad", "tinygrad CL"]
BACKENDS = ["CPU", "CL"]  # ours, besides LLVM
TOLERANCE = 1e-4  # relative, in norm; ten times that for the losses after updates
PAUSE_SECONDS = 0.25  # for the last contender's threads to stop spinning


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    import llvmlite.binding

    core = llvmlite.binding.get_host_cpu_name()
    return f"{names[0] if names else platform.processor()} ({core}), {os.cpu_count()} cores"


def ask(pipe: Connection, request: Any) -> Any:
    pipe.send(request)
    return pipe.recv()


def mismatch(name: str, results: list[np.ndarray], reference: list[np.ndarray]) -> str | None:
    for call, (result, expected) in enumerate(zip(results, reference, strict=True)):
        if result.shape != expected.shape:
            return f"call {call} has the shape {result.shape}"
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE * (10 if call and name in workloads.STEPS else 1):
            return f"call {call} is off by {error:.1e}"
    return None


def measure(
    name: str, pipes: dict[str, Connection], rounds: int, seconds: float
) -> dict[str, float]:
    """The median over the rounds of each contender's median time."""
    results = {contender: ask(pipe, name) for contender, pipe in pipes.items()}
    if isinstance(results["PyTorch"], Exception):
        sys.exit(f"the reference failed on {name}: {results['PyTorch']}")
    times: dict[str, list[float]] = {}
    for contender, result in results.items():
        problem = (
            result if isinstance(result, Exception) else mismatch(name, result, results["PyTorch"])
        )
        if problem is None:
            times[contender] = []
        elif contender in PEERS:
            print(f"{contender} is left out of {name}: {problem}", file=sys.stderr)
        else:
            sys.exit(f"{contender} failed on {name}: {problem}")
    for _ in range(rounds):
        for contender, samples in times.items():
            time.sleep(PAUSE_SECONDS)
            samples.append(ask(pipes[contender], seconds))
    return {contender: statistics.median(samples) for contender, samples in times.items()}


def contenders(name: str, peers: list[str]) -> list[str]:
    if name in workloads.PRETRAINED:
        able = ["PyTorch", *BACKENDS, *["torch.compile"] * name.startswith("resnet")]
        return ["minitensor", *(peer for peer in peers if peer in able)]
    return ["minitensor", *peers, *["2 devices"] * (name in workloads.STEPS)]


def speedup(times: dict[str, float]) -> float:
    return min(times[peer] for peer in PEERS if peer in times) / times["minitensor"]


def row(name: str, times: dict[str, float], peers: list[str], peak: peaks.Peaks) -> list[str]:
    ours = times["minitensor"]

    def cell(contender: str) -> str:
        seconds = times.get(contender)
        return "-" if seconds is None else f"{seconds * 1e3:.2f} ({seconds / ours:.2f})"

    share = peak.share(name, ours)
    figures = [f"{speedup(times):.2f}", share, cell("2 devices")]
    return [name, f"{ours * 1e3:.2f}", *map(cell, peers), *figures]


def main() -> None:
    everything = [name for group in workloads.GROUPS.values() for name in group]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["main"],
        metavar="WORKLOAD",
        help=f"a group ({', '.join(workloads.GROUPS)}) or one of {', '.join(everything)}",
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS + BACKENDS, default=PEERS[:3])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and round")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the times as SVG")
    args = parser.parse_args()
    names = [name for given in args.names for name in workloads.GROUPS.get(given, [given])]
    if unknown := set(names) - set(everything):
        parser.error(f"no workload {unknown.pop()}")

    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would slow the peers down
        os.environ.pop(name, None)
    peers = list(dict.fromkeys(["PyTorch", *args.peers]))
    context, pipes = multiprocessing.get_context("spawn"), {}
    peak, found = peaks.measure(), {}
    for contender in ("minitensor", "2 devices", *peers):
        pipes[contender], theirs = context.Pipe()
        context.Process(target=worker.serve, args=(contender, theirs)).start()
        theirs.close()
    try:
        print(f"{processor()}; {peak}.")
        print("Milliseconds, and in brackets that time over minitensor's.\n")
        header = ["Workload", "minitensor", *peers, "Fastest peer / ours", "Of peak", "2 devices"]
        print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for name in names:
            taking = {contender: pipes[contender] for contender in contenders(name, peers)}
            found[name] = measure(name, taking, args.rounds, args.seconds)
            print(f"| {' | '.join(row(name, found[name], peers, peak))} |", flush=True)
    finally:
        for pipe in pipes.values():
            pipe.send(None)
    print(f"\nGeometric mean: {statistics.geometric_mean(map(speedup, found.values())):.2f}")
    if args.chart:
        args.chart.write_text(chart.draw(found, peers, processor()))


if __name__ == "__main__":
    main()
