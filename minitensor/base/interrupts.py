"""Delivers a Ctrl-C that Python would drop.

Python raises `KeyboardInterrupt` in whatever code is running. If that is a finalizer (`__del__`, a
weak reference's callback), there is no caller to raise it to, so Python gives it to
`sys.unraisablehook`, which prints it, and the program goes on. An eager loop frees nodes and memory
all the time, so it would lose one Ctrl-C in fifty. The hook here raises that exception again once
the finalizers are over, and passes all others on to the hook that was there before.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import sys
import threading
import time
from types import FrameType
from typing import Any

_LONGEST_WAIT = 0.1  # seconds


class _SignalWhenDropped:
    """Python code that signalled itself would be interrupted itself, so it returns one of these.

    Its caller is the interpreter, which drops the result, and so runs this finalizer written in C.
    """

    __del__ = _thread.interrupt_main


class _Redelivery:
    """Stands in for the handler of SIGINT until it has raised the exception.

    The user's handler has run already, and does not run again.
    """

    def __init__(self, error: BaseException, frame: FrameType) -> None:
        self._error, self._frame, self._instruction = error, frame, frame.f_lasti
        self._deadline = time.monotonic() + _LONGEST_WAIT
        self._handler = _signal.signal(_signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> object:
        # One instruction can free many objects, and each of their finalizers must run.
        is_freeing = frame is not self._frame and self._frame.f_lasti == self._instruction
        if is_freeing and time.monotonic() < self._deadline and self._is_caller_of(frame):
            return _SignalWhenDropped()
        _signal.signal(_signal.SIGINT, self._handler)
        raise self._error.with_traceback(None)

    def _is_caller_of(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        return frame is not None


def keep_interrupts() -> None:
    """Puts the hook in front of the present one."""
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> object:
        is_interrupt = isinstance(unraisable.exc_value, KeyboardInterrupt)
        if (
            is_interrupt
            and threading.current_thread() is threading.main_thread()
            and (frame := sys._getframe().f_back) is not None  # None when the program is over
            and _signal.getsignal(_signal.SIGINT) is not None  # None could not be put back
        ):
            _Redelivery(unraisable.exc_value, frame)
            return _SignalWhenDropped()
        return earlier(unraisable)

    sys.unraisablehook = hook
