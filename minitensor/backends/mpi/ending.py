"""Ends a job that has failed, so that the reason reaches the user and no process is left."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import termios
import threading
import time
from typing import Any, NoReturn

_LONGEST_DRAIN = 2.0  # seconds
_FORWARDING = 0.2  # for what the launcher's daemon has read to reach the launcher
_LONGEST_ABORT = 1.0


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


def abort(mpi: Any, status: int) -> NoReturn:
    """MPI's own abort waits for the launcher, which may be out of reach."""
    threading.Timer(_LONGEST_ABORT, os._exit, [status]).start()
    mpi.COMM_WORLD.Abort(status)
    os._exit(status)
