"""Times minitensor beside other frameworks and inference engines, and prints the ratios.

Each runs in its own process. They take turns in every round, so a noisy moment hits them all.
A result is timed only after it has matched the first peer's.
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

from bench import chart, files, peaks, worker, workloads

FRAMEWORKS = ["PyTorch", "torch.compile", "JAX"]
ENGINES = ["OpenVINO", "ONNX Runtime", "llama.cpp"]
PEERS = [*FRAMEWORKS, *ENGINES, "tinygrad", "tinygrad CL"]
BACKENDS = ["CPU", "CL"]  # ours, besides LLVM
TOLERANCE = 1e-4  # relative, in norm; ten times that for the losses after updates
# llama.cpp keeps keys in 16 bits, and rounds activations to the weights' 16 bits, or else to 8.
LLAMA_TOLERANCES = {"F32": 5e-3, "BF16": 2e-2, "Q8_0": 6e-2, "Q4_0": 6e-2, "Q4_K": 6e-2}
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
    text = workloads.LLAMAS.get(name)
    for call, (result, expected) in enumerate(zip(results, reference, strict=True)):
        if result.shape != expected.shape:
            return f"call {call} has the shape {result.shape}"
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        limit = TOLERANCE * (10 if call and name in workloads.STEPS else 1)
        if not error <= (LLAMA_TOLERANCES[text.kind] if text else limit):
            return f"call {call} is off by {error:.1e}"
    return None


def measure(
    name: str, pipes: dict[str, Connection], rounds: int, seconds: float
) -> dict[str, float]:
    """The median over the rounds of each contender's median time."""
    results = {contender: ask(pipe, name) for contender, pipe in pipes.items()}
    if isinstance(expected := results[reference(name)], Exception):
        sys.exit(f"{reference(name)}, the reference, failed on {name}: {expected}")
    times: dict[str, list[float]] = {}
    for contender, result in results.items():
        problem = result if isinstance(result, Exception) else mismatch(name, result, expected)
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


def reference(name: str) -> str:
    if name in workloads.LLAMAS:
        return "llama.cpp"
    return "ONNX Runtime" if name in workloads.NETWORKS else "PyTorch"


def contenders(name: str, peers: list[str]) -> list[str]:
    """minitensor, the reference, and those of the peers that have the workload."""
    if name in workloads.LLAMAS:
        able = []
    elif name in workloads.NETWORKS:
        able = ["OpenVINO", *BACKENDS]
    elif name in (*workloads.PRETRAINED, "unet"):
        able = [*BACKENDS, *["torch.compile"] * (name != "gpt2-decoding")]
    else:
        able = [peer for peer in peers if peer not in ENGINES]
    chosen = [reference(name), *(peer for peer in peers if peer in able)]
    return ["minitensor", *dict.fromkeys(chosen), *["2 devices"] * (name in workloads.STEPS)]


def speedup(times: dict[str, float]) -> float:
    return min(times[peer] for peer in PEERS if peer in times) / times["minitensor"]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def row(name: str, times: dict[str, float], peak: peaks.Peaks) -> list[str]:
    ours, others = times["minitensor"], sorted(times.keys() - {"minitensor"}, key=times.get)
    cells = ", ".join(f"{x} {milliseconds(times[x])}" for x in others)
    return [name, milliseconds(ours), f"{speedup(times):.2f}", peak.share(name, ours), cells]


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
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS + BACKENDS, default=FRAMEWORKS + ENGINES
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and round")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the times as SVG")
    args = parser.parse_args()
    names = [name for given in args.names for name in workloads.GROUPS.get(given, [given])]
    if unknown := set(names) - set(everything):
        parser.error(f"no workload {unknown.pop()}")

    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would slow the peers down
        os.environ.pop(name, None)
    taking = {name: contenders(name, args.peers) for name in names}
    for name in names:
        files.write(name)
    context, pipes = multiprocessing.get_context("spawn"), {}
    peak, found = peaks.measure(), {}
    for contender in dict.fromkeys(x for own in taking.values() for x in own):
        pipes[contender], theirs = context.Pipe()
        context.Process(target=worker.serve, args=(contender, theirs)).start()
        theirs.close()
    try:
        print(f"{processor()}; {peak}.")
        print("Times are in milliseconds.\n")
        header = ["Workload", "minitensor", "Fastest peer / ours", "Of peak", "Others"]
        print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for name in names:
            own = {contender: pipes[contender] for contender in taking[name]}
            found[name] = measure(name, own, args.rounds, args.seconds)
            print(f"| {' | '.join(row(name, found[name], peak))} |", flush=True)
    finally:
        for pipe in pipes.values():
            pipe.send(None)
    print(f"\nGeometric mean: {statistics.geometric_mean(map(speedup, found.values())):.2f}")
    if args.chart:
        against_peers = {
            name: {x: seconds / times["minitensor"] for x, seconds in times.items() if x in PEERS}
            for name, times in found.items()
        }
        args.chart.write_text(chart.draw(against_peers, processor()))


if __name__ == "__main__":
    main()
