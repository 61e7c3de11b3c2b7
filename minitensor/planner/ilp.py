"""A mixed-integer programme over variables from 0 to 1, and its solution by HiGHS."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.errors import ShardingError

_WHOLE = 1e-6


def _highspy() -> Any:
    try:
        import highspy
    except ImportError:
        raise ShardingError("auto_shard needs the solver HiGHS: pip install highspy") from None
    return highspy


class Programme:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self._highest: list[float] = []
        self._integers: list[int] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []

    def variable(self, cost: float = 0, whole: bool = False, highest: float = 1) -> int:
        self._integers += [len(self.costs)] * whole
        self.costs.append(cost)
        self._highest.append(highest)
        return len(self.costs) - 1

    def equal(self, terms: Mapping[int, float], value: float) -> None:
        self._rows.append((terms, value, value))

    def at_most(self, terms: Mapping[int, float], value: float) -> None:
        self._rows.append((terms, -math.inf, value))

    def _loaded(self, gap: float) -> Any:
        solver, count, none = _highspy().Highs(), len(self.costs), np.zeros(0, np.int32)
        for option, value in {"output_flag": False, "mip_rel_gap": gap, "threads": 1}.items():
            solver.setOptionValue(option, value)
        bounds = np.zeros(count), np.array(self._highest, float)
        solver.addCols(count, np.array(self.costs), *bounds, 0, none, none, np.zeros(0))
        terms, *limits = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, terms[:-1])], dtype=np.int32)
        columns = np.fromiter((x for row in terms for x in row), np.int32)
        factors = np.fromiter((x for row in terms for x in row.values()), float)
        solver.addRows(len(terms), *np.array(limits, float), len(columns), starts, columns, factors)
        return solver

    def solve(self, gap: float, seconds: float) -> NDArray[Any] | None:
        """Values that cost at most `gap` more than the best, or else the best found in time."""
        solver, costs = self._loaded(gap), np.array(self.costs)
        deadline = time.monotonic() + seconds
        integers, highspy = np.array(self._integers, np.int32), _highspy()

        def run() -> NDArray[Any] | None:
            solver.setOptionValue("time_limit", max(deadline - time.monotonic(), 0.1))
            solver.run()
            is_found = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
            return np.array(solver.getSolution().col_value) if is_found else None

        relaxed = run()  # which is often whole already
        if relaxed is None or np.abs(relaxed - relaxed.round())[integers].max() < _WHOLE:
            return relaxed
        whole = np.full(len(integers), int(highspy.HighsVarType.kInteger), np.uint8)
        solver.changeColsIntegrality(len(integers), integers, whole)
        # Among the choices that the relaxation mixes there is mostly a good one, and soon found.
        unused = integers[relaxed[integers] < _WHOLE]
        zeros = np.zeros(len(unused))
        solver.changeColsBounds(len(unused), unused, zeros, zeros)
        if (near := run()) is not None and costs @ near <= (1 + gap) * (costs @ relaxed):
            return near
        solver.changeColsBounds(len(unused), unused, zeros, zeros + 1)
        if near is not None:
            solver.setSolution(len(near), np.arange(len(near), dtype=np.int32), near)
        return min((x for x in (near, run()) if x is not None), key=costs.dot, default=None)
