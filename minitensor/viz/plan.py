"""What the `VIZ` page shows of one plan: each pass's graph, the steps, their memory and times.

It is gathered as plain data while the plan is made and run, so it keeps no graph alive.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.base.observers import Run, brief_names
from minitensor.base.origins import NOWHERE, Origin, current_request
from minitensor.base.settings import CodeSetting
from minitensor.engine import programs
from minitensor.engine.link import Launch, Linked
from minitensor.engine.transfers import describe_transfers
from minitensor.helpers import LruCache
from minitensor.runtime.backend import backend_of
from minitensor.schedule.steps import LoopEdge, Region, Schedule, Step, devices_of
from minitensor.sharding.placement import sharding_of
from minitensor.uop.node import Dim, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Copies, Exchange
from minitensor.uop.rewrite import toposort
from minitensor.viz.lifetimes import lifetimes
from minitensor.viz.output import short_location, source_text
from minitensor.viz.peaks import peaks_of
from minitensor.viz.timeline import Event, Lane, scheduled_starts

_LONGEST_ARG = 400
_MOST_EVENTS = 20_000  # on the timeline; a loop's steps repeat
# Their args can be read off the type and the placement.
_SHOWN_ELSEWHERE = (Ops.RESHARD, Ops.MULTI, Ops.ON, Ops.RESHAPE, Ops.EXPAND)
# Every line that uses one of these makes the same node.
_SHARED = (Ops.CONST, Ops.VAR, Ops.AFFINE)

Forms = LruCache[object, dict[str, str]]


class _Node(NamedTuple):
    texts: tuple[str, ...]  # the op, the type, the placement and the arg
    origin: Origin
    sources: list[int]


def _type(node: UOp, size: Callable[[Dim], object] = repr) -> str:
    return node.dtype.name + f"[{', '.join(str(size(n)) for n in node.shape)}]" * bool(node.shape)


def _arg(node: UOp) -> str:
    if node.op in (Ops.EXCHANGE, Ops.COPY):
        return str(node.arg.name)
    if node.op is Ops.CUSTOM_KERNEL:
        return ", ".join(sorted({kernel.name for _, kernel in node.arg.variants}))
    if node.op in (Ops.BUFFER, Ops.PARAM):
        return f"input {node.arg.slot if node.op is Ops.PARAM else node.arg.identity}"
    if node.op is Ops.CONST and isinstance(node.arg, float):
        return repr(float(f"{node.arg:.7g}"))
    if node.op is Ops.REDUCE:
        return f"{node.arg.op.name} over {list(node.arg.axes)}"
    if node.arg is None or node.op in _SHOWN_ELSEWHERE:
        return ""
    return repr(node.arg.position if node.op is Ops.RESULT else node.arg)[:_LONGEST_ARG]


def _placement(node: UOp, is_global: bool) -> str:
    if node.device is None or len(node.device) == 1 or node.op is Ops.CUSTOM_KERNEL:
        return ""
    return str(sharding_of(node)) if is_global or node.op is Ops.MULTI else ""


def _forms(step: Step, known: Forms) -> dict[str, str]:
    """A kernel's config, definition, loops and source; an exchange's transfers."""
    if isinstance(call := step.call, LoopEdge | Copies):
        return {}
    if isinstance(call, Exchange):
        return {"transfers": describe_transfers(call)}
    device = devices_of(step.writes[0])[0]
    key = call, call.name, device, CodeSetting.values
    return known.get(key, lambda: programs.describe(call, device, level=6))


class Compilation:
    """The passes of one graph, and its steps' code. Each set of sizes makes a plan of it."""

    def __init__(self) -> None:
        self.passes: list[tuple[str, dict[str, int], list[_Node] | None]] = []
        self.steps: list[dict[str, Any]] = []
        self.source = functools.cache(source_text)
        self._numbers: dict[UOp, int] = {}  # of the latest pass, until the steps come
        self._root: UOp | None = None

    def add_pass(self, name: str, root: UOp, fired: Mapping[str, int]) -> None:
        if root is self._root:
            self.passes.append((name, dict(fired), None))
            return
        order = toposort(root.src)
        self._root, self._numbers = root, {node: at for at, node in enumerate(order)}
        is_global = not any(node.op is Ops.MULTI for node in order)
        nodes = []
        for node in order:
            texts = node.op.name, _type(node), _placement(node, is_global), _arg(node)
            origin = NOWHERE if node.op in _SHARED else node.origin or NOWHERE
            sources = [self._numbers[source] for source in node.src]
            nodes.append(_Node(tuple(map(sys.intern, texts)), origin, sources))
        self.passes.append((name, dict(fired), nodes))
        for place in {place for x in nodes for place in (*x.origin.callers, x.origin.place)}:
            self.source(place)  # now, since the file may be edited before the page is written

    def add_steps(self, steps: Sequence[Step], forms: Forms) -> None:
        for step in steps:
            nodes = {self._numbers[x] for x in (*step.nodes, *step.writes) if x in self._numbers}
            self.steps.append(
                {
                    "call": type(step.call).__name__,
                    "forms": _forms(step, forms),
                    "nodes": sorted(nodes),
                }
            )
        self._root, self._numbers = None, {}


class Plan:
    def __init__(
        self, number: int, compiled: Compilation, schedule: Schedule, linked: Linked
    ) -> None:
        self.number, self.compiled, self.runs = number, compiled, 0
        lives = lifetimes(schedule)
        tensors = {value: at for at, value in enumerate(lives)}
        self.request, self._linked = current_request(), linked
        self.launches = {launch: at for at, launch in enumerate(linked.launches)}
        self._tensors: list[dict[str, Any]] = [
            {
                "type": _type(value, schedule.sizes),
                "bytes": schedule.sizes.nbytes(value),
                "devices": devices_of(value),
                "region": life.place.region,
                "slot": life.place.number,
                "first": life.first,
                "last": life.last,
            }
            for value, life in lives.items()
        ]
        self._steps: list[dict[str, Any]] = [
            {
                **code,
                "peaks": peaks_of(launch.devices) if launch.kernels else None,
                "reads": [tensors[value] for value in step.reads if value in tensors],
                "writes": [tensors[value] for value in step.writes if value in tensors],
                "seconds": None,
                "calls": 0,
            }
            for code, step, launch in zip(
                compiled.steps, schedule.steps, self.launches, strict=True
            )
        ]
        self._ends = {
            at: [device for value in step.arguments for device in devices_of(value)]
            for at, step in enumerate(schedule.steps)
            if isinstance(step.call, Exchange)
        }
        self._donated: dict[int, int] = {}  # for an input, the output that got its memory
        self._events: list[Event] = []  # of the run that is going on
        self._seconds: dict[int, float] = defaultdict(float)
        self._calls: Counter[int] = Counter()
        self._fastest: list[Event] = []
        self._fastest_key = (0, 0.0)

    @property
    def work(self) -> int:
        """A measure of its size that does not depend on the clock."""
        return sum(launch.operations + launch.memory + launch.sent for launch in self.launches)

    def start(self, first: Launch, memory: Sequence[Any]) -> None:
        """Some of its launches are about to run: all, or those up to or after the last check."""
        if self.launches[first] == 0:
            self._finish_run()
            self.runs += 1
            self.request = current_request() if self.runs == 1 else self.request
        outputs = memory[-1 - len(self._linked.outputs) : -1]
        donors = self._linked.donors.items()
        self._donated = {given: at for at, given in donors if outputs[at] is memory[given]}

    def add_run(self, run: Run) -> None:
        step = self.launches[run.launch]
        if not run.is_emulated and backend_of(run.launch.devices[0]).holds_values:
            self._seconds[step] += max(run.seconds.values())
            self._calls[step] += 1
            if len(self._events) < _MOST_EVENTS:
                self._events.append(Event(step, run.start, run.lanes))

    def _finish_run(self) -> None:
        """Keeps each step's best time, and the timeline of the fastest run that got furthest."""
        for at, seconds in self._seconds.items():
            step = self._steps[at]
            if step["seconds"] is None or seconds < step["seconds"]:
                step["seconds"], step["calls"] = seconds, self._calls[at]
        key = len(self._seconds), -sum(self._seconds.values())
        if key > self._fastest_key:
            self._fastest, self._fastest_key = self._events, key
        self._events, self._seconds, self._calls = [], defaultdict(float), Counter()

    def _memory(self) -> dict[str, Any]:
        """The tensors, and the bytes that are set aside for a run on each device."""
        reserved: Counter[str] = Counter()
        for at, parts in enumerate(self._linked.layout):
            for device, size in () if at in self._donated else parts:
                reserved[device] += size
        written: dict[int, int] = {}
        for tensor in reversed(self._tensors):
            if tensor["region"] is Region.OUTPUT:
                written[tensor["slot"]] = tensor["first"]
        tensors = [{**x, "region": x["region"].name.lower()} for x in self._tensors]
        for tensor in tensors:
            if tensor["region"] == "input" and self._donated.get(tensor["slot"]) in written:
                tensor["last"] = written[self._donated[tensor["slot"]]] - 1
        return {"tensors": tensors, "reserved": reserved}

    def data(self, text: Callable[[str], int]) -> dict[str, Any]:
        """For `web/model.js`. `text` gives a string's number in a table that all plans share."""
        self._finish_run()
        origins: dict[Origin, int] = {}
        lanes: dict[Lane, int] = {}

        def origin(of: Origin) -> int:
            return origins.setdefault(of._replace(graph=-1, number=-1), len(origins))

        def frames(places: Sequence[str]) -> list[list[int]]:
            return [[text(short_location(x)), text(self.compiled.source(x))] for x in places if x]

        def row(node: _Node) -> list[Any]:
            return [*map(text, node.texts), origin(node.origin), node.origin.number, node.sources]

        passes = [
            {"name": name, "rules": rules, "nodes": None if nodes is None else [*map(row, nodes)]}
            for name, rules, nodes in self.compiled.passes
        ]
        steps = [
            step
            | {
                "name": launch.name,
                "origin": origin(launch.origin),
                "number": launch.origin.number,
                "devices": brief_names(launch.devices),
                "nesting": (launch.opens is not None) - launch.closes,
                "operations": launch.operations,
                "bytes": launch.sent or launch.memory,
                "forms": {name: text(form) for name, form in step["forms"].items()},
            }
            for step, launch in zip(self._steps, self.launches, strict=True)
        ]
        start = self._fastest[0].start if self._fastest else 0
        scheduled = scheduled_starts(self._fastest, self._linked.launches, self._ends)
        events = [
            [
                event.step,
                round(event.start - start, 9),
                [
                    [lanes.setdefault(lane, len(lanes)), round(seconds, 9), round(starts[lane], 9)]
                    for lane, seconds in event.lanes.items()
                ],
            ]
            for event, starts in zip(self._fastest, scheduled, strict=True)
        ]
        return {
            "number": self.number,
            "request": self.request._replace(place=short_location(self.request.place))._asdict(),
            "runs": self.runs,
            "passes": passes,
            "steps": steps,
            "events": events,
            "isCut": len(events) == _MOST_EVENTS,
            "lanes": list(lanes),
            "overlaps": any(backend_of(device).overlaps for device, _ in lanes),
            "origins": [
                [x.op, x.is_backward, frames((*x.callers, x.place)), x.labels] for x in origins
            ],
            **self._memory(),
        }
