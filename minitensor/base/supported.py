"""Refuses Windows in one line. The package imports this before anything that needs POSIX."""

import sys
from types import TracebackType


def _refuse_windows() -> None:
    refusal = ImportError(
        "minitensor runs on Linux and macOS. On Windows, use it inside WSL: "
        "https://learn.microsoft.com/windows/wsl/install"
    )
    report = sys.excepthook

    def without_traceback(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if error is refusal:
            print(error, file=sys.stderr)
        else:
            report(kind, error, frames)

    sys.excepthook = without_traceback
    raise refusal


if sys.platform in ("win32", "cygwin"):
    _refuse_windows()
