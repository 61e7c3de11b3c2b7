"""`VIZ`: writes one HTML page with each plan's graphs, kernels, timeline and memory.

`plan.py` gathers the data. The files in `web/` draw it, and are all copied into the page.
"""

from __future__ import annotations

import datetime
import json
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from minitensor.base.observers import Observer, Run
from minitensor.engine.link import Launch, Linked
from minitensor.helpers import LruCache
from minitensor.schedule.steps import Schedule, Step
from minitensor.uop.node import UOp
from minitensor.viz.output import Report, short_location
from minitensor.viz.plan import Compilation, Forms, Plan

_MOST_PLANS = 32
_REPEAT_WEIGHT = 20  # how much more a plan counts if it is run again, which setting up is not
_WEB = Path(__file__).with_name("web")


def _main_plan(plans: Sequence[Plan]) -> Plan:
    """The steady step: the largest that repeats. Of a jitted function's plans, the most used."""

    def function(plan: Plan) -> object:
        return plan.request.name if plan.request.is_replay else plan.compiled

    runs: Counter[object] = Counter()
    for plan in plans:
        runs[function(plan)] += plan.runs
    largest = max(plans, key=lambda x: x.work * (_REPEAT_WEIGHT if runs[function(x)] > 1 else 1))
    alike = (plan for plan in plans if function(plan) == function(largest))
    return max(alike, key=lambda plan: (plan.runs, plan.number))


def _page(data: object) -> str:
    # With no "<" in it, nothing of the user's can end the element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")

    def content(name: re.Match[str]) -> str:
        if name[1] == "data":
            return text
        included = (_WEB / name[1]).read_text(encoding="utf-8")
        return included.partition("//# sourceMappingURL")[0]

    return re.sub(r"\{\{(.+?)\}\}", content, (_WEB / "page.html").read_text(encoding="utf-8"))


class VizPage(Observer):
    def __init__(self, setting: object) -> None:
        self._report = Report(setting, "minitensor_viz.html")
        self._plans: list[Plan] = []  # the one that was used last comes last
        self._made, self._compiling = 0, Compilation()
        self._by_first_step: WeakKeyDictionary[Step, Compilation] = WeakKeyDictionary()
        self._forms: Forms = LruCache(512)

    def _plan_of(self, launch: Launch) -> Plan | None:
        return next((plan for plan in reversed(self._plans) if launch in plan.launches), None)

    def on_pass(self, name: str, root: UOp, fired: Mapping[str, int]) -> None:
        if name == "as written":  # the last plan may have failed half way
            self._compiling = Compilation()
        self._compiling.add_pass(name, root, fired)

    def on_schedule(self, schedule: Schedule, linked: Linked) -> None:
        if not schedule.steps:
            return
        if (compiled := self._by_first_step.get(schedule.steps[0])) is None:
            if not self._compiling.passes:  # it was compiled before the setting was on
                return
            compiled, self._compiling = self._compiling, Compilation()
            compiled.add_steps(schedule.steps, self._forms)
            self._by_first_step[schedule.steps[0]] = compiled
        self._made += 1
        plan = Plan(self._made, compiled, schedule, linked)
        if len(self._plans) == _MOST_PLANS:
            main = _main_plan(self._plans)
            self._plans.pop(1 if self._plans[0] is main and main.runs > 1 else 0)
        self._plans.append(plan)

    def on_start(self, launches: Sequence[Launch], memory: Sequence[Any]) -> None:
        if launches and (plan := self._plan_of(launches[0])) is not None:
            self._plans.remove(plan)
            self._plans.append(plan)
            plan.start(launches[0], memory)

    def on_run(self, run: Run) -> None:
        if (plan := self._plan_of(run.launch)) is not None:
            plan.add_run(run)

    def close(self) -> None:
        plans, texts = sorted(self._plans, key=lambda plan: plan.number), dict[str, int]()
        data = {
            "script": short_location(" ".join(sys.argv[:1])),
            "written": datetime.datetime.now().astimezone().isoformat(),
            "plansMade": self._made,
            "main": plans.index(_main_plan(plans)) if plans else -1,
            "plans": [plan.data(lambda x: texts.setdefault(x, len(texts))) for plan in plans],
            "texts": list(texts),
        }
        # This object lives on in the keys of cached plans.
        self._plans.clear()
        self._forms.clear()
        self._by_first_step.clear()
        self._report.save(_page(data), "the page", is_empty=not plans)
