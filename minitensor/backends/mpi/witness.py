"""Names the ranks of a host whose processes, or MPI's daemon, die while its network stays up.

mpiexec then kills the other ranks and drops their output, long before a heartbeat is missed. So
each host has one small process that mpiexec does not know of. On rank 0's host that is the witness,
which is this file. On the others it is a shell that holds a connection to the witness, and says
goodbye once its rank has ended. A connection that closes with no goodbye is that of a killed host.
A rank that outlives its daemon says so by the same way.

This imports only the standard library, so that the witness starts at once and stays small.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from typing import IO, Any, cast

_LONGEST_CONNECT = 10.0  # seconds
_LONGEST_LAUNCHER = 3.0  # from the loss until mpiexec has had its say
_GRACE = 1  # after a rank's sudden end, in which the rest of its host may be killed too
_HOLD = f'read line || sleep {_GRACE}; echo "$line"'
_GOODBYE, _ORPHAN = b"\n", b"o"
_TOKEN_BYTES = 16


def attend(
    mpi: Any, name: str | None, mpiexec: int, its_stderr: str
) -> subprocess.Popen[bytes] | None:
    """All ranks call this, and the first of each host gives a `name` for those that it has.

    Those get their host's process, which ends at once when it is sent a line. `mpiexec` is the
    launcher's process if that is on this machine, and else 0. `its_stderr` is a path, or empty.
    """
    everyone = mpi.COMM_WORLD
    if everyone.Get_rank() > 0:
        address, process = everyone.bcast(None), None
        try:
            process = _hold(everyone.Get_rank(), *address) if name else None
        except OSError as error:
            message = f"minitensor: if {name} is killed, it will not be named ({error})"
            print(message, file=sys.stderr)
        everyone.gather(process and name)
        return process
    token = secrets.token_bytes(_TOKEN_BYTES)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("", 0), backlog=everyone.Get_size()))
        server.settimeout(_LONGEST_CONNECT)
        everyone.bcast((socket.gethostname(), server.getsockname()[1], token))
        expected = {_hello(token, at): x for at, x in enumerate(everyone.gather(None)) if x}
        names = {0: name}  # by descriptor
        with contextlib.suppress(TimeoutError):
            while expected:
                connection = stack.enter_context(server.accept()[0])
                connection.settimeout(_LONGEST_CONNECT)
                with contextlib.suppress(OSError, KeyError):  # it is none of ours
                    hello = connection.recv(len(_hello(token, 0)))
                    names[connection.fileno()] = expected.pop(hello)
        is_open_mpi = mpi.get_vendor()[0] == "Open MPI"
        arguments = [
            mpiexec,
            its_stderr,
            int(is_open_mpi),
            *(f"{at}={x}" for at, x in names.items()),
        ]
        command = [sys.executable, "-I", "-S", __file__, *map(str, arguments)]
        return _detached(command, stdout=subprocess.DEVNULL, pass_fds=list(names)[1:])


def report_orphan(process: subprocess.Popen[bytes]) -> None:
    """Tells what `attend` gave that the host's daemon has died."""
    with contextlib.suppress(OSError, ValueError):
        os.write(cast(IO[bytes], process.stdin).fileno(), _ORPHAN + _GOODBYE)


def _hello(token: bytes, rank: int) -> bytes:
    return token + rank.to_bytes(4, "big")


def _hold(rank: int, host: str, port: int, token: bytes) -> subprocess.Popen[bytes]:
    with socket.create_connection((host, port), _LONGEST_CONNECT) as connection:
        connection.sendall(_hello(token, rank))
        return _detached(["sh", "-c", _HOLD], stdout=connection, stderr=subprocess.DEVNULL)


def _detached(command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
    """Its input closes when this rank ends."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **streams)


def _lost_host(names: dict[int, str]) -> str | None:
    """Waits for one, until rank 0 has ended. It gives its name and its fate."""
    selector, patience = selectors.DefaultSelector(), None
    for descriptor in names:
        selector.register(descriptor, selectors.EVENT_READ)
    while ready := selector.select(patience):
        for key, _ in ready:
            selector.unregister(key.fd)
            try:
                said = os.read(key.fd, 1)
            except OSError:
                said = b""
            if said == _ORPHAN:
                return f"{names[key.fd]}: MPI's daemon there has died"
            if key.fd == 0:
                patience = 0 if said else _GRACE
            elif not said:
                return f"{names[key.fd]}: its processes were killed"
    return None


def _wait_for(stderr: str) -> None:
    deadline = time.monotonic() + _LONGEST_LAUNCHER
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            os.readlink(stderr)  # which an ended process no longer has
            time.sleep(0.005)


def _main(mpiexec: int, its_stderr: str, is_open_mpi: bool, names: dict[int, str]) -> None:
    is_direct = False  # whether it writes where mpiexec does, and not through mpiexec
    with contextlib.suppress(OSError):
        os.dup2(os.open(its_stderr, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), 2)
        is_direct = True
    if (lost := _lost_host(names)) is None:
        return
    if mpiexec and is_open_mpi:  # left to itself, it exits with 0 when it has lost a daemon
        with contextlib.suppress(OSError):
            os.kill(mpiexec, signal.SIGKILL)
    if is_direct:  # in a file, mpiexec would write over these words
        _wait_for(its_stderr)
    print(f"minitensor: the job has lost {lost}.", file=sys.stderr)


if __name__ == "__main__":
    _pairs = (argument.split("=", 1) for argument in sys.argv[4:])
    _main(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "1", {int(at): name for at, name in _pairs})
