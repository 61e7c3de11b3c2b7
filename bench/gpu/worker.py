"""A process that measures. A kernel that crashes or hangs takes only that process with it."""

import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any


def _serve(pipe: Connection, settings: tuple[Any, ...]) -> None:
    bench = None
    while True:
        try:
            from bench.gpu.measure import Bench  # seconds, which the workers spend side by side

            method, arguments = pipe.recv()
            bench = bench or Bench(*settings)
            answer = getattr(bench, method)(*arguments)
        except EOFError:
            return
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            answer = {"failure": reason, "traceback": traceback.format_exc()}
        try:
            bench.tidy()
        except Exception:
            answer["spoilt"] = True
        pipe.send(answer)


class Worker:
    def __init__(self, *settings: Any) -> None:
        """`settings` are the arguments of `measure.Bench`."""
        self._settings = settings
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._settings), daemon=True)
        self._process.start()
        theirs.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def ask(self, seconds: float, method: str, *arguments: Any) -> dict[str, Any]:
        """What a method of `measure.Bench` gives, or a `failure`."""
        if seconds <= 0:
            return {"failure": "not run: the time is up"}
        if not self._process.is_alive():
            self._start()
        try:
            self._pipe.send((method, arguments))
            if self._pipe.poll(seconds):
                answer = self._pipe.recv()
            else:
                answer = {"failure": f"stopped after {seconds:.0f} s", "spoilt": True}
        except (EOFError, OSError):
            self._process.join()
            answer = {"failure": f"the process ended with status {self._process.exitcode}"}
        if answer.pop("spoilt", False):
            self.close()
        return answer
