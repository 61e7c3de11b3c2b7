"""Runs a script with a WORKER device for each process of an MPI job.

    python -m minitensor.launch -n 4 train.py --its --args
    mpiexec -n 64 -hostfile hosts python -m minitensor.launch train.py

Rank 0 runs the script. Every rank computes on its own DEV, and the ranks on a machine share out
its GPUs.
"""

from __future__ import annotations

import argparse
import atexit
import dataclasses
import os
import runpy
import shutil
import signal
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from minitensor import registry
from minitensor.backends.mpi.ending import abort, announce, flush_output, launchers
from minitensor.backends.mpi.transport import names
from minitensor.backends.mpi.world import World, running
from minitensor.base import system
from minitensor.base.mesh import device_name
from minitensor.base.observers import drop_observers
from minitensor.base.settings import DEBUG, DEV, PROFILE, THREADS, VIZ
from minitensor.base.target import Target
from minitensor.errors import MinitensorError
from minitensor.runtime.backend import backend_of, target_of

__all__: list[str] = []

_HOW_TO_INSTALL = "pip install mpi4py cloudpickle, and mpich unless the system has an MPI"
_JOB_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SLURM_SIZES = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")

# Unless told otherwise, Open MPI refuses more ranks than cores, and binds each of a few to one.
# These are the settings of its versions 5 and 4. Other launchers ignore them.
_ANY_COUNT_UNBOUND = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}


def _start_job(count: int, command: Sequence[str]) -> NoReturn:
    # The launcher must be that of the MPI that mpi4py is told to load, or has in its environment.
    library = os.environ.get("MPI4PY_LIBMPI")
    folder = Path(library).parent.parent / "bin" if library else sysconfig.get_path("scripts")
    program = shutil.which("mpiexec", path=folder) or shutil.which("mpiexec")
    if program is None:
        sys.exit(f"minitensor.launch: there is no mpiexec: {_HOW_TO_INSTALL}")
    arguments = [program, "-n", str(count), sys.executable, "-m", __spec__.name, *command]
    os.execve(program, arguments, {**_ANY_COUNT_UNBOUND, **os.environ})


def _check_size(mpi: Any) -> None:
    """An MPI that does not understand its launcher makes each process a job of its own."""
    given = (os.environ.get(name, "") for name in (*_JOB_SIZES, *_SLURM_SIZES))
    if (started := next((int(x) for x in given if x.isdecimal()), 1)) <= mpi.COMM_WORLD.Get_size():
        return
    if "SLURM_PROCID" in os.environ and not launchers():
        vendor = mpi.get_vendor()[0]
        option = "--mpi=pmix" if vendor == "Open MPI" else "--mpi=pmi2"
        sys.exit(
            f"minitensor.launch: Slurm has {started} tasks, but {vendor} sees a job of one rank. "
            f"Start them with `srun {option}`; `srun --mpi=list` shows what this Slurm offers."
        )
    sys.exit(
        "minitensor.launch: this mpiexec belongs to another MPI than the one that mpi4py loads"
    )


def _undo_default_binding() -> None:
    """Open MPI binds each rank of a job of one or two to one core, of one or two threads."""
    is_small = os.environ.get("OMPI_COMM_WORLD_SIZE") in ("1", "2")
    if is_small and len(system.allowed_cores()) <= 2 and (daemons := launchers()):
        system.bind_to_cores(system.allowed_cores(daemons[0]))


def _share_cores(machine: Any) -> None:
    """Ranks that were given the same cores split them."""
    if THREADS.value == 0:
        _undo_default_binding()
    cores = system.allowed_cores()
    sharing = [at for at, its in enumerate(machine.allgather(cores)) if its == cores]
    if THREADS.value == 0:
        THREADS.value = max(1, system.available_cores() // len(sharing))
        nth = sharing.index(machine.Get_rank())
        if each := len(cores) // len(sharing):
            system.bind_to_cores(cores[nth * each : (nth + 1) * each])


def _own_device(local_rank: int) -> str:
    """The GPU of the rank's number on its machine, unless DEV has an ordinal."""
    device = device_name(None)
    if not (backend := backend_of(device)).runs_here:
        return registry.HOST
    if ":" not in DEV.value and (ordinal := local_rank % max(backend.hardware_count(), 1)):
        DEV.value = device = f"{device}:{ordinal}"  # so that nothing here opens the first GPU too
    return device


def _suiting_all(targets: Sequence[Target]) -> Target:
    """The scheduler plans for one target. Each rank then generates code for its own.

    Only GPUs have kernels for a GPU's scatters and sorts, so one processor among the ranks makes
    this a processor's target. Its attention may then be more than a GPU has room for.
    """
    return dataclasses.replace(
        targets[0],
        group_size=min(x.group_size for x in targets),
        shared_bytes=min(x.shared_bytes for x in targets),
        dots=tuple(dot for dot in targets[0].dots if all(dot in x.dots for x in targets)),
        fuses_attention=len({x.group_size > 0 for x in targets}) == 1,
        float64=all(x.float64 for x in targets),
        most_arguments=min(x.most_arguments for x in targets),
        has_addresses=all(x.has_addresses for x in targets),
    )


def _join_job() -> World:
    try:
        import cloudpickle  # noqa: F401
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(f"minitensor.launch: MPI did not load ({error}): {_HOW_TO_INSTALL}")
    _check_size(MPI)
    try:
        running.append(_meet_the_others(MPI))
    except (Exception, KeyboardInterrupt):  # MPI would wait for the others, which wait for this one
        announce(f"{names([MPI.COMM_WORLD.Get_rank()])} did not start.\n{traceback.format_exc()}")
        abort(MPI, 1)
    return running[0]


def _meet_the_others(mpi: Any) -> World:
    everyone = mpi.COMM_WORLD
    _share_cores(machine := everyone.Split_type(mpi.COMM_TYPE_SHARED))
    try:
        device = _own_device(machine.Get_rank())
        own: Target | str = target_of(device)
    except MinitensorError as error:
        device, own = "", f"{names([everyone.Get_rank()])}: {error}"
    targets = everyone.allgather(own)
    hosts = everyone.allgather(machine.bcast(everyone.Get_rank()))
    if problem := next((x for x in targets if isinstance(x, str)), None):
        sys.exit(f"minitensor.launch: {problem}" if everyone.Get_rank() == 0 else 1)
    return World(mpi, device, _suiting_all(targets), hosts)


def _run_script(path: str) -> int:
    """Its exit status."""
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m minitensor.launch",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("-n", type=int, metavar="COUNT", help="start so many ranks on this machine")
    # One argument, or argparse would drop a "--" that follows the script's name.
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name the script to run")
    script = command[0]
    if args.n is not None:
        if args.n < 1 or any(name in os.environ for name in _JOB_SIZES):
            parser.error("-n is 1 or more, and is left out under mpiexec or srun")
        if not Path(script).exists():
            parser.error(f"there is no file {script}")
        _start_job(args.n, command)

    # Every rank can then import what the script's functions come from.
    sys.argv, sys.path[0] = command, str(Path(script).resolve().parent)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    job = _join_job()
    if job.rank > 0:
        drop_observers()  # rank 0 reports for all
        DEBUG.value, PROFILE.value, VIZ.value = 0, "", ""
        # Launchers send these to every rank. The script may want its workers for a last checkpoint.
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        try:
            job.serve()
        except BaseException:
            job.transport.abort(f"{names([job.rank])} failed.\n{traceback.format_exc()}")
    else:
        atexit.register(job.stop)  # after the script's threads and its own exit handlers
        status = _run_script(script)
        if job.is_forked:  # its exit must not stop the workers, nor close its parent's MPI
            flush_output()
            os._exit(status)
        sys.exit(status)


if __name__ == "__main__":
    main()
