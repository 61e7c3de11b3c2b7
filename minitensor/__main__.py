"""`python -m minitensor` lists the devices, what was detected, and how to enable a missing one."""

from __future__ import annotations

import argparse
import sys

from minitensor.base.mesh import device_kind, device_name
from minitensor.errors import MinitensorError
from minitensor.registry import KINDS
from minitensor.runtime.backend import backend_of
from minitensor.tensor import Tensor


def _report(kind: str) -> bool:
    """Prints what is known of one kind of device, and says whether it can run a kernel."""
    lines, state = [], "default" if device_kind(device_name(None)) == kind else "ready"
    try:
        for line in backend_of(kind).describe():
            lines.append(line)
        if backend_of(kind).runs_here:
            (Tensor([1.0], kind) + 1).item()
    except MinitensorError as error:
        lines, state = [" ".join(str(error).split()), *lines], "missing"
    print(f"{kind:<7}{state:<9}" + f"\n{'':<16}".join(lines))
    return state != "missing"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m minitensor", description=__doc__)
    parser.add_argument(
        "kinds", nargs="*", metavar="DEVICE", help="only these; fail if one is missing"
    )
    kinds = [kind.upper() for kind in parser.parse_args().kinds]
    if unknown := set(kinds) - KINDS:
        parser.error(f"there is no device {unknown.pop()}; there are {', '.join(KINDS)}")
    try:
        device_name(None)
    except MinitensorError as error:
        parser.error(f"DEV: {error}")
    works = [_report(kind) for kind in kinds or KINDS]
    sys.exit(int(bool(kinds) and not all(works)))


if __name__ == "__main__":
    main()
