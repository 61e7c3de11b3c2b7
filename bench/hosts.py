"""Several hosts on one Linux machine: network namespaces, joined by a switch. It needs root.

Each has its own name, address and TCP stack, so MPI takes it for another machine. A link can be
slowed or cut. `mpiexec` runs on the first host, and reaches the others through a stand-in for ssh.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Like ssh, it does not learn that the command has ended while the link is down.
_REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
{folder}/enter "$host" sh -c "$*"; status=$?
until ip -n {switch} link show "$host" | grep -q 'state UP'; do sleep 0.2; done
exit $status
"""
_ENTER = """#!/bin/sh
exec ip netns exec "$1" unshare --uts sh -c \\
    'hostname "$0" && mount --bind {folder}/hosts /etc/hosts && exec "$@"' "$@"
"""


def is_possible() -> bool:
    return sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip") is not None


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


class Hosts:
    def __init__(self, names: list[str], switch: str, folder: Path) -> None:
        self.names, self._switch, self._folder = names, switch, folder

    def on(self, host: int, *command: object) -> list[str]:
        return [str(self._folder / "enter"), self.names[host], *map(str, command)]

    def mpiexec(self, count: int, *command: object, open_mpi: Path | None = None) -> list[str]:
        """One rank on each of the first hosts. `open_mpi` is the prefix of its installation."""
        shell, hosts = self._folder / "shell", ",".join(self.names[:count])
        if open_mpi is None:
            program = Path(sysconfig.get_path("scripts"), "mpiexec")
            options = ["-launcher", "rsh", "-launcher-exec", shell, "-hosts", hosts]
            options += ["-genv", "UCX_TLS", "tcp,self"]  # or it finds that memory can be shared
        else:
            program = open_mpi / "bin" / "mpiexec"
            options = ["--allow-run-as-root", "--prtemca", "plm_ssh_agent", shell, "--host", hosts]
            options += ["--prefix", open_mpi, "-x", f"MPI4PY_LIBMPI={open_mpi}/lib/libmpi.so"]
        return self.on(0, program, *options, "-n", count, *command)

    def limit(self, bytes_per_second: float | None) -> None:
        """What each host can send, by the kernel's token bucket."""
        for name in self.names:
            rule = "pfifo"
            if bytes_per_second is not None:
                rule = f"tbf rate {bytes_per_second:.0f}bps burst 256kb latency 50ms"
            _run(f"tc -n {name} qdisc replace dev eth0 root {rule}")

    def connect(self, host: int, is_up: bool = True) -> None:
        """A link that is down drops packets at the switch."""
        _run(f"ip -n {self._switch} link set {self.names[host]} {'up' if is_up else 'down'}")

    def processes(self, *hosts: int) -> list[int]:
        names = [self.names[at] for at in hosts] or self.names
        return [int(x) for name in names for x in _run(f"ip netns pids {name}").split()]

    def kill(self, *hosts: int) -> None:
        for process in self.processes(*hosts):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


@contextlib.contextmanager
def hosts(count: int) -> Iterator[Hosts]:
    """They reach only each other. They are removed afterwards, with whatever runs on them."""
    switch, *names = (f"mt{os.getpid()}-{at}" for at in ("sw", *range(count)))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        stack.callback((made := Hosts(names, switch, folder)).kill)
        _run(f"ip -n {switch} link add name switch up type bridge")
        table = ["127.0.0.1 localhost"]
        for number, name in enumerate(names, 1):
            _run(f"ip -n {switch} link add name {name} type veth peer name eth0 netns {name}")
            _run(f"ip -n {switch} link set {name} master switch up")
            _run(f"ip -n {name} address add 10.77.0.{number}/24 dev eth0")
            for device in ("lo", "eth0"):
                _run(f"ip -n {name} link set {device} up")
            table.append(f"10.77.0.{number} {name}")
        (folder / "hosts").write_text("\n".join(table) + "\n")
        for name, text in (("shell", _REMOTE_SHELL), ("enter", _ENTER)):
            (folder / name).write_text(text.format(folder=folder, switch=switch))
            (folder / name).chmod(0o755)
        yield made
