"""Ends a job that has failed, so that the reason reaches the user and no process is left."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import termios
import threading
import time
from typing import Any, NoReturn

from minitensor.base import system

_LONGEST_DRAIN = 2.0  # seconds
_FORWARDING = 0.2  # for what the launcher's daemon has read to reach the launcher
_LONGEST_ABORT = 1.0

# MPICH's and Open MPI's mpiexec, and the daemons through which they start a machine's ranks.
MPIEXECS = ("prterun", "orterun", "mpirun", "mpiexec")
_LAUNCHERS = ("hydra_pmi_proxy", "prted", "orted", *MPIEXECS)
_KILL_IF_STUCK = """
for _ in $(seq 15); do
    left=; for each; do kill -0 "$each" && left="$left $each"; done
    set -- $left; [ $# = 0 ] && exit
    sleep 0.1
done
kill -KILL "$@"
"""


def flush_output() -> None:
    """Before an exit that Python takes no part in."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _has_unread_errors() -> bool:
    try:
        return not os.isatty(2) and any(fcntl.ioctl(2, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def announce(reason: str) -> None:
    """Returns once the launcher has the reason. On an abort, it drops what it has yet to read."""
    flush_output()
    if reason:
        with contextlib.suppress(OSError):  # in one piece, and wherever the script has sys.stderr
            os.write(2, f"minitensor: {reason}\n".encode(errors="replace"))
    deadline = time.monotonic() + _LONGEST_DRAIN
    while _has_unread_errors() and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(_FORWARDING)


def launchers(kinds: tuple[str, ...] = _LAUNCHERS) -> list[int]:
    """The processes of mpiexec that have led to this one, the nearest first. None under srun."""
    return [x for x, name in system.ancestors() if name.partition(".")[0] in kinds]


def end_stuck_launcher() -> None:
    """After an abort, mpiexec and its ssh wait without a limit for a host that is out of reach.

    So a process stays behind. It kills this rank's daemon and what the launcher has started on this
    machine, unless they end in a moment.
    """
    if found := launchers():
        stuck = {found[0], *(child for each in found[:2] for child in system.children(each))}
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with contextlib.suppress(OSError):
            command = ["sh", "-c", _KILL_IF_STUCK, "sh", *map(str, stuck)]
            subprocess.Popen(command, start_new_session=True, **quiet)


def abort(mpi: Any, status: int) -> NoReturn:
    """MPI's own abort waits for the launcher, which may be out of reach."""
    threading.Timer(_LONGEST_ABORT, os._exit, [status]).start()
    mpi.COMM_WORLD.Abort(status)
    os._exit(status)
