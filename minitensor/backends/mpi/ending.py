"""Ends a job that has failed, so that the reason reaches the user and no process is left."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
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
_SHORTEST_LOOK, _LONGEST_LOOK = 50e-6, 1.0  # between two looks at whether the daemon lives

# MPICH's and Open MPI's mpiexec, and the daemons through which they start a machine's ranks.
MPIEXECS = ("prterun", "orterun", "mpirun", "mpiexec")
_HYDRA = "hydra_pmi_proxy"
DAEMONS = (_HYDRA, "prted", "orted")
_LAUNCHERS = (*DAEMONS, *MPIEXECS)
_KILL_IF_STUCK = """
for _ in $(seq 15); do
    left=; for each; do kill -0 "$each" && left="$left $each"; done
    set -- $left; [ $# = 0 ] && exit
    sleep 0.1
done
kill -KILL "$@"
"""
# Its output is the rank's connection to MPICH's daemon, which speaks PMI-1. It pauses first, so
# that it is killed in silence if the rank has aborted. The last field of `stat` is the rank's wait
# status. MPICH reports any but 0 itself, and with the signal's name.
_GUARD = f"""
trap '' INT USR1 USR2
read _ && exit
read stat 2>/dev/null </proc/$PPID/stat
sleep {_FORWARDING}; echo "$1" >&2; sleep {_FORWARDING}
case ${{stat##* }} in 0 | "") echo "cmd=abort exitcode=1"; esac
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


def wait_until_orphaned(daemon: int) -> None:
    """Returns once the daemon that has started this rank is dead.

    It reads the rank's standard error, so that pipe tells at once, unless it is redirected.
    """
    pipe, pause = select.poll(), _SHORTEST_LOOK
    pipe.register(2, 0)
    while daemon in launchers():
        if pipe.poll(1000 * _LONGEST_LOOK):  # it breaks a moment before the rank has another parent
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_LOOK)


def guard_exit(name: str) -> subprocess.Popen[bytes] | None:
    """If a rank exits with 0 before its time, MPICH ends the job without a word, and with 0 too.

    So a shell stays beside it. Unless that is sent a line first, it names the rank and fails the
    job. It holds all of the rank's streams, or the daemon would act before it.
    """
    if not launchers((_HYDRA,)) or not (connection := os.environ.get("PMI_FD", "")).isdecimal():
        return None
    words = f"minitensor: the process of {name} has ended, so the job ends."
    with open(os.dup(1), "wb") as output:
        streams: Any = {"stdin": subprocess.PIPE, "stdout": int(connection)}
        command = ["sh", "-c", _GUARD, "sh", words]
        return subprocess.Popen(command, pass_fds=[output.fileno()], **streams)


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
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit handler
        threading.Timer(_LONGEST_ABORT, os._exit, [status]).start()
    mpi.COMM_WORLD.Abort(status)
    os._exit(status)
