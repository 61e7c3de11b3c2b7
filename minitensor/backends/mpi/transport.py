"""Moves bytes between ranks. A wait polls, so it can give up and name the rank that is late.

Most MPI libraries move a large message only while they are being called. So a second thread polls
the transfers that are in flight while kernels run. It also keeps the rank's heartbeat going.
"""

from __future__ import annotations

import enum
import functools
import os
import socket
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minitensor.backends.mpi import ending, witness
from minitensor.backends.mpi.heartbeat import PERIOD, Heartbeat, Loss, lost, waited
from minitensor.base import system

MOST_BYTES = 1 << 30  # in one message: Open MPI counts them in 32 bits
IDLE = float("inf")  # the patience of a rank that waits for the script

# A blocking call of MPI would hold a core. We poll for so many seconds, and then with naps.
_BUSY_SPIN, _IDLE_SPIN, _LONGEST_NAP = 0.05, 0.003, 0.004
# Beside kernels, a poll costs them a switch of threads. A socket's buffer lasts about this long.
_BACKGROUND_NAP = 0.001
_FRUITFUL_POLL = 50e-6  # one that takes this long has moved bytes, and more may be waiting


class Tag(enum.IntEnum):
    """Between two ranks, the messages of one tag are matched in the order in which they begin."""

    COMMAND = enum.auto()
    ANSWER = enum.auto()
    DATA = enum.auto()
    AGREEMENT = enum.auto()


class Transfer(NamedTuple):
    peer: int
    request: Any


class Transport:
    def __init__(self, mpi: Any, timeout: float, hosts: Sequence[int]) -> None:
        """`hosts` has a number for the machine of each rank."""
        self.mpi, self._communicator = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._communicator.Get_rank()
        self.timeout = timeout  # in seconds, for one wait
        self._lock = threading.RLock()  # one thread at a time calls MPI
        self._heartbeat, self._spans_hosts = Heartbeat(mpi, hosts), len(set(hosts)) > 1
        self._witness = self._call_witness(hosts) if self._spans_hosts else None
        self._moving: list[Transfer] = []
        self._wake, self._is_open = threading.Event(), True
        self._thread = threading.Thread(target=self._background, name="MPI", daemon=True)
        self._thread.start()
        self._guard = ending.guard_exit(names([self.rank])) if self.rank else None
        for daemon in ending.launchers(ending.DAEMONS)[:1]:
            threading.Thread(target=self._outlive, args=[daemon], daemon=True).start()

    def _outlive(self, daemon: int) -> None:
        """MPICH may not notice that a daemon has died, and Open MPI names no rank."""
        ending.wait_until_orphaned(daemon)
        if self._is_open:
            if self._witness is not None:
                witness.report_orphan(self._witness)
            self._fail("")  # there is nobody to take its output

    def _call_witness(self, hosts: Sequence[int]) -> subprocess.Popen[bytes] | None:
        if not self._communicator.bcast(bool(ending.launchers())):  # srun names a lost task itself
            return None
        here = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        name = f"{names(here)} on {socket.gethostname()}" if self.rank == here[0] else None
        mpiexec = next(iter(ending.launchers(ending.MPIEXECS)), 0)
        return witness.attend(self.mpi, name, mpiexec, system.stderr_of(mpiexec))

    def abort(self, reason: str, status: int = 1) -> NoReturn:
        ending.announce(reason)
        self._lock.acquire(timeout=PERIOD)
        ending.abort(self.mpi, status)

    def _fail(self, predicate: str) -> NoReturn:
        """Ends the job because of another rank, which the launcher may not reach either."""
        ending.announce(predicate and f"WORKER:{self.rank} {predicate}")
        if self._lock.acquire(timeout=PERIOD):
            self._heartbeat.spread_the_end()
        if self._spans_hosts:
            ending.end_stuck_launcher()
        ending.abort(self.mpi, 1)

    def _begin(self, call: Any, data: Any, peer: int, tag: Tag) -> list[Transfer]:
        """The last piece is shorter than the others, if need be with no bytes."""
        whole = memoryview(data).cast("B")
        pieces = (whole[at : at + MOST_BYTES] for at in range(0, len(whole) + 1, MOST_BYTES))
        with self._lock:
            try:
                return [Transfer(peer, call([x, self.mpi.BYTE], peer, tag)) for x in pieces]
            except self.mpi.Exception as error:
                self._fail(lost(peer, error))

    def send(self, data: Any, peer: int, tag: Tag) -> list[Transfer]:
        return self._begin(self._communicator.Isend, data, peer, tag)

    def receive(self, room: Any, peer: int, tag: Tag) -> list[Transfer]:
        return self._begin(self._communicator.Irecv, room, peer, tag)

    def _unfinished(self, transfers: Iterable[Transfer]) -> list[Transfer]:
        left = []
        with self._lock:
            for transfer in transfers:
                try:
                    left += [transfer] if transfer.request and not transfer.request.Test() else []
                except self.mpi.Exception as error:
                    self._fail(lost(transfer.peer, error))
        return left

    def _wait(self, poll: Callable[[], Any], whom: Callable[[], object], patience: float) -> None:
        """Until `poll` gives true, or `patience` times the timeout has passed."""
        last, passed, spin = time.monotonic(), 0.0, _IDLE_SPIN if patience == IDLE else _BUSY_SPIN
        while not poll():
            # Time in which this rank did not run, as when a whole job is suspended, does not count.
            passed, last = passed + min((now := time.monotonic()) - last, 2 * PERIOD), now
            if passed > self.timeout * patience:
                self._fail(waited(whom(), self.timeout))
            if passed < spin:
                os.sched_yield()
            else:
                time.sleep(min(passed / 50, _LONGEST_NAP))

    def finish(self, transfers: Sequence[Transfer], patience: float = 1) -> None:
        left = list(transfers)

        def is_over() -> bool:
            left[:] = self._unfinished(left)
            return not left

        self._wait(is_over, lambda: names(sorted({x.peer for x in left})), patience)

    def take_message(self, source: int, tag: Tag, patience: float) -> tuple[int, bytearray]:
        """The sender and the bytes of the next message, of any length."""
        status, pieces = self.mpi.Status(), list[bytearray]()

        def has_come() -> Any:
            with self._lock:
                return self._communicator.Iprobe(source, tag, status)

        while not pieces or len(pieces[-1]) == MOST_BYTES:
            self._wait(has_come, functools.partial(names, [source]), 1 if pieces else patience)
            source = status.Get_source()
            pieces.append(bytearray(status.Get_count(self.mpi.BYTE)))
            with self._lock:
                request = self._communicator.Irecv(pieces[-1], source, tag)
            self.finish([Transfer(source, request)])
        return source, pieces[0] if len(pieces) == 1 else bytearray().join(pieces)

    def greatest(self, ranks: Sequence[int], value: int) -> int:
        """Of the ranks' values. Each round doubles the number of them that a rank has heard of."""
        at, (own, theirs), distance = ranks.index(self.rank), np.full((2, 1), value, np.int64), 1
        while distance < len(ranks):
            coming = self.receive(theirs, ranks[at - distance], Tag.AGREEMENT)
            self.finish(coming + self.send(own, ranks[(at + distance) % len(ranks)], Tag.AGREEMENT))
            own[0], distance = max(own[0], theirs[0]), 2 * distance
        return int(own[0])

    def keep_moving(self, transfers: Iterable[Transfer]) -> None:
        """Has these, and no others, polled while the caller does something else."""
        with self._lock:
            was_idle, self._moving = not self._moving, self._unfinished(transfers)
            if was_idle and self._moving:
                self._wake.set()

    def _background(self) -> None:
        try:
            while self._is_open:
                with self._lock:
                    started = time.thread_time()
                    self._moving = self._unfinished(self._moving)
                    is_fruitful = time.thread_time() - started > _FRUITFUL_POLL
                    self._heartbeat.tick()
                    self._wake.clear()
                if not self._moving:
                    self._wake.wait(PERIOD)
                elif not is_fruitful:
                    time.sleep(_BACKGROUND_NAP)
        except Loss as loss:
            self._fail(str(loss))
        except BaseException:
            self.abort(f"WORKER:{self.rank} failed.\n{traceback.format_exc()}")

    def close(self) -> None:
        """All ranks call this at the end, so that no message is left in flight."""
        self._is_open = False
        self._wake.set()
        self._thread.join()
        self._heartbeat.close()
        self._wait(self._heartbeat.is_closed, lambda: names(self._heartbeat.neighbours), 1)
        for companion in filter(None, (self._witness, self._guard)):
            companion.communicate(b"\n")


def names(ranks: Sequence[int]) -> str:
    return ", ".join(f"WORKER:{rank}" for rank in ranks[:8]) + " and others" * (len(ranks) > 8)
