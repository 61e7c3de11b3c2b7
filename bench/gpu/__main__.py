"""Checks minitensor's results against PyTorch's, then times both, on each back end with a GPU.

With CUDA_EMULATE, sizes are tiny and nothing is timed. The exit status is 1 if a result is wrong,
a workload fails or no back end could run. A missed target is only reported.
"""

import argparse
import fnmatch
import functools
import json
import os
import queue
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from bench.gpu import report
from bench.gpu.report import Figures
from bench.gpu.worker import Worker
from bench.gpu.workloads import COPY, WORKLOADS, Op, operations
from minitensor.base.settings import getenv

_BYTES_PER_JOB = 9 << 30  # of the GPU's memory, so that checks side by side do not exhaust it

say = functools.partial(print, flush=True)


def matching(pattern: str) -> list[str]:
    """The workload of that name; otherwise those that a prefix or a shell pattern selects."""
    if pattern in WORKLOADS:
        return [pattern]
    return fnmatch.filter(WORKLOADS, pattern if set(pattern) & set("*?[") else f"{pattern}*")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="names, prefixes or patterns; all by default")
    add("--backends", type=str.upper, default="CUDA,CL", help="with commas; default: %(default)s")
    add("--list", action="store_true", help="print the workloads and their sizes")
    add("--profile", action="store_true", help="also print the time of each of our kernels")
    add("--tiny", action="store_true", help="tiny sizes, and allow a device that is no GPU")
    add("--json", type=Path, metavar="FILE", help="save all figures, as they come")
    jobs = min(8, (os.cpu_count() or 1) // 2) or 1
    add("--jobs", type=int, default=jobs, help="processes that compile and check; one times")
    add("--timeout", type=float, default=120, metavar="S", help="for one workload; default: 120")
    add("--budget", type=float, default=580, metavar="S", help="for the whole run; default: 580")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.names if not matching(pattern)]:
        parser.error(f"no workload matches {unknown[0]}; --list shows them")
    if options.jobs < 1:
        parser.error("--jobs is at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    chosen = {name for pattern in options.names or ["*"] for name in matching(pattern)}
    options.emulated = bool(getenv("CUDA_EMULATE"))
    works = [WORKLOADS[name] for name in chosen]
    if not options.emulated and any(isinstance(x, Op) and not operations(x) for x in works):
        chosen.add(COPY)  # their bandwidth is given as a share of its
    options.names = [name for name in WORKLOADS if name in chosen]
    options.tiny |= options.emulated
    return options


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._start = options, time.monotonic()
        self.results: dict[str, Figures] = {}  # by back end

    def _ask(self, worker: Worker, method: str, *arguments: object) -> Figures:
        left = self._start + self._options.budget - time.monotonic()
        return worker.ask(min(self._options.timeout, left), method, *arguments)

    def _save(self) -> None:
        if self._options.json:
            self._options.json.write_text(json.dumps(self.results, indent=1))

    def run(self, backend: str) -> None:
        options = self._options
        count = min(options.jobs, len(options.names))
        workers = [Worker(backend, options.tiny, options.emulated) for _ in range(count)]
        try:
            about = self._ask(workers[0], "describe")
            if "failure" not in about and not (about["is_gpu"] or options.tiny):
                about["failure"] = f"{about['device']} is no GPU; --tiny runs on it"
            self.results[backend] = about | {"tiny": options.tiny, "workloads": {}}
            if "failure" in about:
                say(f"{backend}: skipped. {about['failure']}")
                return
            say(f"{backend}: {about['device']}; PyTorch {about['torch']}")
            fitting = about["memory"] // _BYTES_PER_JOB if "memory" in about else count
            found = self.results[backend]["workloads"]
            self._check(workers[: max(1, fitting)], options.names, found)
            for worker in workers[1:]:
                worker.close()
            if count > 1:  # the other processes may have held the memory that a check lacked
                failures = {name: x.get("failure", "") for name, x in found.items()}
                short = [
                    name for name in failures if re.search("out.?of.?mem", failures[name], re.I)
                ]
                self._check(workers[:1], short, found)
            if not options.emulated:
                self._time(workers[0], found)
        finally:
            for worker in workers:
                worker.close()
            self._save()

    def _check(self, workers: list[Worker], names: list[str], found: dict[str, Figures]) -> None:
        """Side by side. This also fills the disk cache, so that the timing compiles nothing."""
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def check(name: str) -> tuple[str, Figures]:
            figures = self._ask(worker := idle.get(), "check", name)
            idle.put(worker)
            if self._options.emulated:
                figures.pop("compile_seconds", None)
            return name, figures

        pool = ThreadPoolExecutor(len(workers))
        try:
            # The last workloads take the longest to compile.
            for done in as_completed([pool.submit(check, x) for x in names[::-1]]):
                name, found[name] = done.result()
                say(report.check_line(name, found[name], not self._options.emulated))
                self._save()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _time(self, worker: Worker, found: dict[str, Figures]) -> None:
        say(f"checked after {time.monotonic() - self._start:.0f} s\n{report.HEADER}")
        for name in (name for name in self._options.names if "failure" not in found[name]):
            found[name] |= self._ask(worker, "time", name, self._options.profile)
            if "failure" not in found[name]:
                found[name] |= report.shares(name, found[name], found.get(COPY, {}))
            kernels = report.profile_lines(found[name].get("kernels", []))
            say("\n".join([report.row(name, found[name]), *kernels]))
            self._save()

    def summarise(self) -> bool:
        """Prints the tables, and says whether all that was run is right."""
        ran = {name: x["workloads"] for name, x in self.results.items() if "failure" not in x}
        for backend, found in ran.items():
            right = sum(x.get("right", False) and "failure" not in x for x in found.values())
            line = f"{backend}{', tiny sizes' * self._options.tiny}: {right} of {len(found)} right"
            if self._options.emulated:
                say(f"\n{line}; emulated, so nothing is timed")
                continue
            say(f"\n{report.HEADER}")
            say("\n".join(report.row(name, found[name]) for name in self._options.names))
            met = [x["met"] for x in found.values() if "met" in x]
            compiling = sum(x.get("compile_seconds", 0) for x in found.values())
            say(f"{line}, {sum(met)} of {len(met)} targets met, {compiling:.0f} s of compiling")
        if not self._options.emulated:
            say(f"{time.monotonic() - self._start:.0f} s in all")
        everything = [x for found in ran.values() for x in found.values()]
        return bool(ran) and all("failure" not in x and x["right"] for x in everything)


def main() -> None:
    options = parse_arguments()
    if options.list:
        for name in options.names:
            work = WORKLOADS[name]
            say(f"{name:<31}{work.dtype:<9}{work.shapes if isinstance(work, Op) else work.size}")
        return
    session = Session(options)
    for backend in options.backends.split(","):
        session.run(backend)
    sys.exit(int(not session.summarise()))


if __name__ == "__main__":
    main()
