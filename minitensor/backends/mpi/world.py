"""Remote procedure calls over MPI: rank 0 has other ranks call a function, and gets the results.

Such a call is a cast. It goes down the broadcast tree, and answers and errors come back up. One is
under way at a time, so all ranks see them in one order.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import marshal
import math
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor import errors
from minitensor.backends.mpi import tree
from minitensor.backends.mpi.transport import IDLE, Tag, Transport
from minitensor.base.counters import GlobalCounters
from minitensor.base.mesh import device_ordinal
from minitensor.base.selection import Selection
from minitensor.base.settings import CAST_FANOUT, WORKER_TIMEOUT
from minitensor.base.target import Target
from minitensor.errors import DeviceError, MinitensorError
from minitensor.runtime.allocator import LOCK


class _Message(NamedTuple):
    chosen: Selection
    fanout: int
    timeout: float
    body: bytes  # apart, so that a rank which cannot read it still passes it on


def _known_error(name: str) -> Any:
    return getattr(errors, name, None) or getattr(builtins, name, None)


class _Failure(NamedTuple):
    kind: str  # the nearest base of the exception that every process knows
    text: str

    @staticmethod
    def of(error: BaseException) -> _Failure:
        known = (x for x in type(error).__mro__ if x is _known_error(x.__name__))
        return _Failure(next(known).__name__, "".join(traceback.format_exception(error)).rstrip())

    def raised(self, ranks: list[int]) -> Exception:
        """An error that is ours, and also of the kind that the script may be catching."""
        others = f" (and {len(ranks) - 1} more)" * (len(ranks) > 1)
        message = f"WORKER:{ranks[0]}{others} failed.\n{self.text}"
        kind = _known_error(self.kind)
        if issubclass(kind, MinitensorError):
            return kind(message)  # type: ignore[no-any-return]
        if issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # it needs other arguments, or cannot be a base
                both = type(self.kind, (DeviceError, kind), {"__str__": lambda _: message})
                return both(message)  # type: ignore[no-any-return]
        return DeviceError(message)


class World:
    """This process's view of the job."""

    def __init__(self, mpi: Any, device: str, target: Target, hosts: Sequence[int]) -> None:
        """`device` is the one that this rank computes on, and `target` suits every rank's."""
        self.device, self.target = device, target
        self.transport = Transport(mpi, float(WORKER_TIMEOUT.value), hosts)
        self.rank, self.size = self.transport.rank, len(hosts)
        self._is_busy, self._is_serving, self._process = self.rank > 0, True, os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this process is only a copy of the rank's."""
        return os.getpid() != self._process

    def check(self, device: str) -> None:
        if device_ordinal(device) >= self.size:
            raise DeviceError(f"there is no {device}; the job has {self.size} ranks")

    def _handle(self, data: bytes | bytearray) -> dict[int, bytes]:
        """Passes a message on, carries it out, and collects the answers from here down."""
        message: _Message = pickle.loads(data)
        transport = self.transport
        transport.timeout = message.timeout
        below = tree.children(self.rank, message.chosen, self.size, message.fanout)
        GlobalCounters.messages_sent += len(below)
        transport.finish([x for child in below for x in transport.send(data, child, Tag.COMMAND)])
        answers = {self.rank: self._answer(message.body)} if self.rank in message.chosen else {}
        # Those further down give up first, so that the right rank is named.
        patience = 1 + 0.5 / (1 + tree.depth(self.rank, self.size, message.fanout))
        for child in below:
            answers |= pickle.loads(transport.take_message(child, Tag.ANSWER, patience)[1])
        return answers

    def _answer(self, body: bytes) -> bytes:
        try:
            function, arguments = pickle.loads(body)
            return _dumps(function(self.rank, *arguments))
        except (Exception, SystemExit) as error:
            return _dumps(_Failure.of(error))

    def serve(self) -> None:
        transport = self.transport
        while self._is_serving:
            parent, data = transport.take_message(transport.mpi.ANY_SOURCE, Tag.COMMAND, IDLE)
            answers = pickle.dumps(self._handle(data))
            # The parent takes them only when it has done its own part.
            transport.finish(transport.send(answers, parent, Tag.ANSWER), IDLE)
        transport.close()

    @contextlib.contextmanager
    def _commanding(self) -> Iterator[None]:
        with LOCK:
            if self._is_busy or self.is_forked:
                raise DeviceError(
                    "only the script can use WORKER devices, not a function that it casts or a "
                    "process that it forks"
                )
            if not self._is_serving:
                raise DeviceError("the script is over, and the workers have stopped")
            self._is_busy = True
            try:
                yield
            except BaseException:  # such as Ctrl-C: the answers can no longer be matched up
                traceback.print_exc()
                self.transport.abort(
                    "a command to the workers was interrupted, so the job ends", 130
                )
            self._is_busy = False

    def cast(
        self, chosen: Selection, function: Callable[..., Any], *arguments: Any
    ) -> dict[int, Any]:
        """Has each chosen rank call `function(rank, *arguments)`, and gives what they return."""
        if chosen._meets(self.size, math.inf):
            self.check(f"WORKER:{chosen.ranks[-1]}")
        if CAST_FANOUT < 2 or not WORKER_TIMEOUT > 0:
            raise DeviceError("CAST_FANOUT must be 2 or more, and WORKER_TIMEOUT above 0")
        try:
            body = _dumps((function, arguments))
        except Exception as error:  # objects refuse with all kinds
            raise DeviceError(f"this cannot be sent to the workers: {error}") from error
        data = pickle.dumps(_Message(chosen, CAST_FANOUT.value, float(WORKER_TIMEOUT.value), body))
        with self._commanding():
            answers = self._handle(data)
        return _unpacked(answers)

    def stop(self) -> None:
        """Ends `serve` on the other ranks, or else the job: they would wait for ever."""
        try:
            self.cast(Selection(range(self.size)), _stop)
            self.transport.close()
        except DeviceError as error:
            self.transport.abort(str(error))
        except BaseException:  # Python would only print it, and go on to wait for the workers
            self.transport.abort(f"the workers could not be stopped.\n{traceback.format_exc()}")


def _stop(rank: int) -> None:
    world()._is_serving = False


@functools.cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    return Pickler


def _dumps(value: object) -> bytes:
    _pickler()(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _unpacked(answers: Mapping[int, bytes]) -> dict[int, Any]:
    results = {rank: pickle.loads(answers[rank]) for rank in sorted(answers)}
    if failed := [rank for rank, result in results.items() if isinstance(result, _Failure)]:
        raise results[failed[0]].raised(failed)
    return results


running: list[World] = []  # the launcher puts it here


def world() -> World:
    if not running:
        script = sys.argv[0] if sys.argv[0].endswith(".py") else "train.py"
        raise DeviceError(
            "WORKER devices exist only under the launcher: "
            f"python -m minitensor.launch -n 2 {script}"
        )
    return running[0]
