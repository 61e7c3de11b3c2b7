"""Finds a rank that is stopped, dead or cut off, even while the others have nothing to do.

An idle worker waits for the script without a limit, and a cut link gives no error. So each rank
sends a few small messages a second to its neighbours in a tree, and notices when theirs stop.
"""

from __future__ import annotations

import contextlib
import math
import struct
import time
from collections.abc import Sequence
from typing import Any

from minitensor.backends.mpi import tree
from minitensor.base.selection import Selection
from minitensor.base.settings import WORKER_TIMEOUT

PERIOD = 0.25  # seconds

_FANOUT = 16
# Of the timeout. A silent rank is named before one that waits for it, and the job ends in time.
_SHARE = 0.75
# A beat carries the script's timeout, or one of these.
_BEAT, _CLOSING, _ENDING = struct.Struct("d"), 0.0, -1.0


class Loss(Exception):
    """Why the job cannot go on, in words that follow a rank's name. Empty if another said it."""


class Heartbeat:
    def __init__(self, mpi: Any, hosts: Sequence[int]) -> None:
        self._mpi, self._communicator = mpi, mpi.COMM_WORLD.Dup()
        rank, size = self._communicator.Get_rank(), len(hosts)
        self._parent = tree.parent(rank, size, _FANOUT) if rank else None
        below = tree.children(rank, Selection(range(size)), size, _FANOUT)
        # The seconds of silence, for each neighbour that has not closed.
        self._silence = {peer: 0.0 for peer in (self._parent, *below) if peer is not None}
        # A script may hold the interpreter lock for as long as it likes, where no link can fail.
        self._excused = 0 if hosts[rank] == hosts[0] else None
        self._sending = dict.fromkeys(self._silence, mpi.REQUEST_NULL)
        self._farewells: list[Any] = []
        self._timeout = float(WORKER_TIMEOUT.value) if WORKER_TIMEOUT > 0 else math.inf
        self._last = time.monotonic()

    @property
    def neighbours(self) -> list[int]:
        return list(self._silence)

    def tick(self) -> None:
        """Sends and takes beats, if that is due. It raises a `Loss`."""
        if (passed := time.monotonic() - self._last) < PERIOD / 2:
            return
        self._last += passed
        if self._parent is None and WORKER_TIMEOUT > 0:
            self._timeout = float(WORKER_TIMEOUT.value)
        for peer in self.neighbours:
            # Time in which this rank did not run, as when a whole job is suspended, does not count.
            self._silence[peer] += min(passed, 2 * PERIOD) * (peer != self._excused)
            try:
                if self._sending[peer].Test():
                    self._sending[peer] = self._send(peer, self._timeout)
                self._listen(peer)
            except self._mpi.Exception as error:
                raise Loss(lost(peer, error)) from error
            if self._silence.get(peer, 0) > (limit := max(_SHARE * self._timeout, 4 * PERIOD)):
                raise Loss(waited(f"WORKER:{peer} to show a sign of life", limit))

    def _send(self, peer: int, word: float) -> Any:
        return self._communicator.Isend(_BEAT.pack(word), peer)

    def _listen(self, peer: int) -> None:
        # A first probe may only fetch what a second one finds.
        while peer in self._silence and any(self._communicator.Iprobe(peer) for _ in range(2)):
            self._communicator.Recv(beat := bytearray(_BEAT.size), peer)
            (word,), self._silence[peer] = _BEAT.unpack(beat), 0.0
            if word == _ENDING:
                raise Loss
            if word == _CLOSING:
                del self._silence[peer]
            elif peer == self._parent:
                self._timeout = word

    def spread_the_end(self) -> None:
        """The launcher cannot end the ranks that it is cut off from."""
        for peer in self._silence:
            with contextlib.suppress(self._mpi.Exception):
                self._send(peer, _ENDING).Test()

    def close(self) -> None:
        self._farewells = [self._send(peer, _CLOSING) for peer in self._sending]

    def is_closed(self) -> bool:
        """Whether every neighbour's last beat has come."""
        for peer in self.neighbours:
            self._listen(peer)
        requests = [*self._sending.values(), *self._farewells]
        return bool(self._mpi.Request.Testall(requests)) and not self._silence


def waited(whom: object, seconds: float) -> str:
    return (
        f"has waited over {seconds:g} s for {whom}, so the job ends. "
        "If that is no fault, set WORKER_TIMEOUT higher."
    )


def lost(peer: int, error: object) -> str:
    return f"has lost WORKER:{peer}, so the job ends. MPI says: {error}"
