"""`python -m minitensor` lists the devices, what was detected, and how to enable a missing one."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from minitensor.config import CC
from minitensor.engine.backends import target_of
from minitensor.errors import DeviceError, MinitensorError
from minitensor.mesh import device_name
from minitensor.runtime import cc, llvm, opencl, pool
from minitensor.tensor import Tensor


def _llvm() -> Iterator[str]:
    target = target_of("LLVM")
    yield (
        f"{llvm.host_processor()} with {target.name}, {pool.current().count} threads, "
        f"{target.l2_bytes >> 10} kB of second-level cache"
    )
    yield f"CPU_TARGET can be {', '.join(llvm.runnable_targets())}"


def _cpu() -> Iterator[str]:
    command, version = cc.find(CC.value)
    yield f"{shlex.join(command)} ({version}) with {target_of('CPU').name}"


def _opencl() -> Iterator[str]:
    chosen = opencl.chosen_devices()
    yield f"{opencl.label(chosen[0])}, with the {target_of('CL').name} schedules"
    for number, device in enumerate(opencl.real_devices()):
        has = ("fp16", "fp64")
        floats = [("" if f"cl_khr_{name}" in device.extensions else "no ") + name for name in has]
        yield f"CL_DEVICE={number}{' (in use)' * (device in chosen)}: {opencl.label(device)}"
        memory, largest = device.global_mem_size >> 20, device.max_mem_alloc_size >> 20
        yield (
            f"  driver {device.driver_version}, {device.max_compute_units} units, "
            f"{memory} MB in buffers of up to {largest} MB, "
            f"groups of {device.max_work_group_size} with {device.local_mem_size >> 10} kB, "
            f"{', '.join(floats)}"
        )


def _workers() -> Iterator[str]:
    if missing := [name for name in ("mpi4py", "cloudpickle") if find_spec(name) is None]:
        raise DeviceError(
            f"pip install {' '.join(missing)}, and mpich unless the system has an MPI"
        )
    yield "one for each process of `python -m minitensor.launch -n COUNT script.py`"


_REPORTS: dict[str, Callable[[], Iterator[str]]] = {
    "LLVM": _llvm,
    "CPU": _cpu,
    "CL": _opencl,
    "NULL": lambda: iter(["counts work and runs none"]),
    "WORKER": _workers,
}


def _report(kind: str) -> bool:
    """Prints what is known of one kind of device, and says whether it can run a kernel."""
    lines, state = [], "default" if device_name(None).startswith(kind) else "ready"
    try:
        for line in _REPORTS[kind]():
            lines.append(line)
        if kind in ("LLVM", "CPU", "CL"):
            (Tensor([1.0], kind) + 1).item()
    except MinitensorError as error:
        lines, state = [" ".join(str(error).split()), *lines], "missing"
    print(f"{kind:<7}{state:<9}" + f"\n{'':<16}".join(lines))
    return state != "missing"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m minitensor", description=__doc__)
    parser.add_argument(
        "kinds", nargs="*", metavar="DEVICE", help="only these; fail if one is missing"
    )
    kinds = [kind.upper() for kind in parser.parse_args().kinds]
    if unknown := set(kinds) - _REPORTS.keys():
        parser.error(f"there is no device {unknown.pop()}; there are {', '.join(_REPORTS)}")
    try:
        device_name(None)
    except MinitensorError as error:
        parser.error(f"DEV: {error}")
    works = [_report(kind) for kind in kinds or _REPORTS]
    sys.exit(int(bool(kinds) and not all(works)))


if __name__ == "__main__":
    main()
