"""`VIZ`: writes one HTML page with the graph after each pass, and the kernels and collectives.

This module gathers the data, and `page.html` draws it.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minitensor.base.observers import Observer, Run, brief_names
from minitensor.base.origins import NOWHERE
from minitensor.engine.link import Launch
from minitensor.sharding.placement import sharding_of
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from minitensor.viz.output import path_for, save, short_location

_MOST_PLANS = 32  # the latest
_LONGEST_ARG = 160
# Their args can be read off the type and the placement.
_SHOWN_ELSEWHERE = (Ops.RESHARD, Ops.MULTI, Ops.ON, Ops.RESHAPE, Ops.EXPAND)


def _arg(node: UOp) -> str:
    if node.op is Ops.EXCHANGE:
        return str(node.arg.name)
    if node.op is Ops.CUSTOM_KERNEL:
        return ", ".join(sorted({kernel.name for _, kernel in node.arg.variants}))
    if node.op in (Ops.BUFFER, Ops.PARAM):
        return f"input {node.arg.slot if node.op is Ops.PARAM else node.arg.identity}"
    if node.arg is None or node.op in _SHOWN_ELSEWHERE:
        return ""
    return repr(node.arg.position if node.op is Ops.RESULT else node.arg)[:_LONGEST_ARG]


def _placement(node: UOp, is_global: bool) -> str:
    if node.device is None or len(node.device) == 1 or node.op is Ops.CUSTOM_KERNEL:
        return ""
    return str(sharding_of(node)) if is_global or node.op is Ops.MULTI else ""


@dataclass
class _Plan:
    """All that the page shows of one plan, so that all of it goes when the plan is dropped."""

    number: int
    texts: dict[str, int] = field(default_factory=dict)
    passes: list[dict[str, Any]] = field(default_factory=list)
    steps: dict[Launch, dict[str, Any]] = field(default_factory=dict)

    def text(self, text: str) -> int:
        """Each is stored once, and named by its number."""
        return self.texts.setdefault(text, len(self.texts))

    def data(self) -> dict[str, Any]:
        return vars(self) | {"texts": list(self.texts), "steps": list(self.steps.values())}


class VizPage(Observer):
    def __init__(self, setting: object) -> None:
        self._path = path_for(setting, "minitensor_viz.html")
        self._plans: deque[_Plan] = deque(maxlen=_MOST_PLANS)
        self._next = _Plan(1)

    def on_pass(self, name: str, root: UOp, fired: Mapping[str, int]) -> None:
        order = toposort(root.src)
        numbers = {node: at for at, node in enumerate(order)}
        is_global = not any(node.op is Ops.MULTI for node in order)
        nodes = []
        for node in order:
            op, place, is_backward = node.origin or NOWHERE
            kind = node.dtype.name + (str(list(node.shape)) if node.shape else "")
            origin = f"{op}{' gradient' * is_backward} {short_location(place)}".strip()
            texts = (node.op.name, kind, _placement(node, is_global), _arg(node), origin)
            nodes.append([*map(self._next.text, texts), [numbers[source] for source in node.src]])
        self._next.passes.append({"name": name, "nodes": nodes, "rules": dict(fired)})

    def on_schedule(self, launches: Sequence[Launch], sources: Callable[[int], str]) -> None:
        plan = self._next
        plan.steps = {
            launch: {
                "name": launch.name,
                "place": short_location(launch.place),
                "devices": brief_names(launch.devices),
                "isKernel": bool(launch.kernels),
                "operations": launch.operations,
                "bytes": launch.sent or launch.memory,
                "source": plan.text(sources(at)),
                "seconds": None,
                "runs": 0,
            }
            for at, launch in enumerate(launches)
        }
        self._plans.append(plan)
        self._next = _Plan(plan.number + 1)

    def on_run(self, run: Run) -> None:
        for plan in reversed(self._plans):
            if (step := plan.steps.get(run.launch)) is not None:
                seconds = max(run.seconds.values())
                step["seconds"] = (
                    None if run.is_emulated else min(step["seconds"] or seconds, seconds)
                )
                step["runs"] += 1
                return

    def close(self) -> None:
        data = json.dumps([plan.data() for plan in self._plans], separators=(",", ":"))
        self._plans.clear()  # this object lives on in the keys of cached plans
        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        # With no "<" in it, nothing of the user's can end the element that holds the data.
        save(self._path, template.replace("{{data}}", data.replace("<", "\\u003c")), "the page")
