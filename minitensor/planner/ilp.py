"""A mixed-integer linear program (ILP), and the only code that calls the solver HiGHS."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.errors import ShardingError

_INTEGRAL = 1e-6  # a value this close to a whole number counts as one
_OLDEST = (1, 8)  # before it, `setSolution` takes other arguments


def _highspy() -> Any:
    try:
        import highspy
    except ImportError:
        raise ShardingError("auto_shard needs the solver HiGHS: pip install highspy") from None
    return highspy


class _Highs:
    """HiGHS reports a failure by a status and carries on, so this checks that of every call."""

    def __init__(self) -> None:
        self._solver = solver = _highspy().Highs()
        if (solver.versionMajor(), solver.versionMinor()) < _OLDEST:
            raise ShardingError(
                f"auto_shard needs highspy {_OLDEST[0]}.{_OLDEST[1]} or later, and this is "
                f"{solver.version()}: pip install --upgrade highspy"
            )

    def call(self, method: str, *arguments: Any) -> None:
        # A warning is no failure: it comes with a time-out, or with a tiny coefficient.
        if getattr(self._solver, method)(*arguments) == _highspy().HighsStatus.kError:
            raise ShardingError(
                f"auto_shard: the solver HiGHS failed in {method}(). That is a fault of the "
                "planner or of highspy, not of your model."
            )

    def run(self, deadline: float) -> NDArray[Any] | None:
        """The best values found in time, if any are feasible."""
        self.call("setOptionValue", "time_limit", max(deadline - time.monotonic(), 0.1))
        try:
            self.call("run")
        except ShardingError:  # other code may have started HiGHS' global pool with more threads
            self.call("setOptionValue", "threads", 0)
            self.call("run")
        info, solution = self._solver.getInfo(), self._solver.getSolution()
        is_found = info.valid and info.primal_solution_status == _highspy().kSolutionStatusFeasible
        return np.array(solution.col_value) if is_found else None


class IntegerProgram:
    """Minimises the sum of `costs` times variables, which start at 0, under linear constraints."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._upper: list[float] = []
        self._integers: list[int] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []

    def variable(self, cost: float = 0, integer: bool = False, upper: float = 1) -> int:
        self._integers += [len(self.costs)] * integer
        self.costs.append(cost)
        self._upper.append(upper)
        return len(self.costs) - 1

    def equal(self, terms: Mapping[int, float], value: float) -> None:
        self._rows.append((terms, value, value))

    def at_most(self, terms: Mapping[int, float], value: float) -> None:
        self._rows.append((terms, -math.inf, value))

    def _loaded(self, gap: float) -> _Highs:
        solver, count, none = _Highs(), len(self.costs), np.zeros(0, np.int32)
        for option, value in {"output_flag": False, "mip_rel_gap": gap, "threads": 1}.items():
            solver.call("setOptionValue", option, value)
        bounds = np.zeros(count), np.array(self._upper, float)
        solver.call("addCols", count, np.array(self.costs), *bounds, 0, none, none, np.zeros(0))
        terms, *limits = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, terms[:-1])], dtype=np.int32)
        columns = np.fromiter((x for row in terms for x in row), np.int32)
        factors = np.fromiter((x for row in terms for x in row.values()), float)
        solver.call(
            "addRows", len(terms), *np.array(limits, float), len(columns), starts, columns, factors
        )
        return solver

    def solve(self, gap: float, seconds: float) -> NDArray[Any] | None:
        """Values that cost at most `gap` more than the best, or else the best found in time."""
        solver, costs = self._loaded(gap), np.array(self.costs)
        deadline = time.monotonic() + seconds
        integers, highspy = np.array(self._integers, np.int32), _highspy()

        solver.call("setOptionValue", "presolve", "off")  # it takes longer than it saves
        relaxed = solver.run(deadline)  # which is often integral already
        if relaxed is None or np.all(np.abs(relaxed - relaxed.round())[integers] < _INTEGRAL):
            return relaxed
        solver.call("setOptionValue", "presolve", "on")
        kinds = np.full(len(integers), int(highspy.HighsVarType.kInteger), np.uint8)
        solver.call("changeColsIntegrality", len(integers), integers, kinds)
        # Among the choices that the relaxation mixes there is mostly a good one, and soon found.
        unused = integers[relaxed[integers] < _INTEGRAL]
        zeros = np.zeros(len(unused))
        solver.call("changeColsBounds", len(unused), unused, zeros, zeros)
        near = solver.run(deadline)
        if near is not None and costs @ near <= (1 + gap) * (costs @ relaxed):
            return near
        solver.call("changeColsBounds", len(unused), unused, zeros, zeros + 1)
        if near is not None:
            solver.call("setSolution", len(near), np.arange(len(near), dtype=np.int32), near)
        found = near, solver.run(deadline)
        return min((x for x in found if x is not None), key=costs.dot, default=None)
