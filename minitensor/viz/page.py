"""`VIZ`: one HTML page with each plan's passes, kernels and collectives. `page.html` draws them."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

from minitensor.engine.link import Launch
from minitensor.engine.plan import names
from minitensor.inspection import NOWHERE, Observer, Run
from minitensor.sharding.placement import sharding_of
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from minitensor.viz.lines import path_for, save, short

_MOST_PLANS = 32  # the latest
_LONGEST_ARG = 160


def _arg(node: UOp) -> str:
    if node.op is Ops.EXCHANGE:
        return str(node.arg.name)
    if node.op is Ops.CUSTOM_KERNEL:
        return ", ".join({kernel.name for _, kernel in node.arg.variants})
    if node.op in (Ops.BUFFER, Ops.PARAM):
        return f"input {node.arg[0]}"
    is_shown = node.op in (Ops.RESHARD, Ops.MULTI, Ops.ON, Ops.RESHAPE, Ops.EXPAND)  # elsewhere
    return (
        ""
        if node.arg is None or is_shown
        else repr(node.arg[0] if node.op is Ops.RESULT else node.arg)[:_LONGEST_ARG]
    )


def _placement(node: UOp, is_global: bool) -> str:
    if node.device is None or len(node.device) == 1 or node.op is Ops.CUSTOM_KERNEL:
        return ""
    return str(sharding_of(node)) if is_global or node.op is Ops.MULTI else ""


class Page(Observer):
    def __init__(self, setting: object) -> None:
        self._path = path_for(setting, "minitensor_viz.html")
        self._texts: dict[str, int] = {}  # each is stored once, and named by its number
        self._passes: list[dict[str, Any]] = []
        self._plans: deque[tuple[dict[str, Any], dict[Launch, dict[str, Any]]]] = deque(
            maxlen=_MOST_PLANS
        )
        self._count = 0

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def rewritten(self, name: str, root: UOp, fired: Mapping[str, int]) -> None:
        order = toposort(root.src)
        numbers = {node: at for at, node in enumerate(order)}
        is_global = not any(node.op is Ops.MULTI for node in order)
        nodes = []
        for node in order:
            op, place, is_backward = node.origin or NOWHERE
            kind = node.dtype.name + (str(list(node.shape)) if node.shape else "")
            origin = f"{op}{' gradient' * is_backward} {short(place)}".strip()
            texts = (node.op.name, kind, _placement(node, is_global), _arg(node), origin)
            nodes.append([*map(self._text, texts), [numbers[source] for source in node.src]])
        self._passes.append({"name": name, "nodes": nodes, "rules": dict(fired)})

    def planned(self, launches: Sequence[Launch], sources: Callable[[int], str]) -> None:
        steps = {
            launch: {
                "name": launch.name,
                "place": short(launch.place),
                "devices": names(launch.devices),
                "isKernel": bool(launch.kernels),
                "operations": launch.operations,
                "bytes": launch.sent or launch.memory,
                "source": self._text(sources(at)),
                "seconds": None,
                "runs": 0,
            }
            for at, launch in enumerate(launches)
        }
        self._count += 1
        self._plans.append(
            ({"number": self._count, "passes": self._passes, "steps": list(steps.values())}, steps)
        )
        self._passes = []

    def ran(self, run: Run) -> None:
        for _, steps in reversed(self._plans):
            if (step := steps.get(run.launch)) is not None:
                seconds = max(run.seconds.values())
                step["seconds"], step["runs"] = (
                    min(step["seconds"] or seconds, seconds),
                    step["runs"] + 1,
                )
                return

    def close(self) -> None:
        data = json.dumps(
            {"texts": list(self._texts), "plans": [plan for plan, _ in self._plans]},
            separators=(",", ":"),
        )
        template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        # With no "<" in it, nothing of the user's can end the element that holds the data.
        save(self._path, template.replace("{{data}}", data.replace("<", "\\u003c")), "the page")
