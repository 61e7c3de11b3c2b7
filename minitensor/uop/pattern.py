"""`UPat` describes nodes, and a `PatternMatcher` is a table of rules that replace them."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.dtype import DType
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

Rule = Callable[..., Any]


class UPat:
    """Matches a node by op, dtype, arg and sources; what is left out matches anything.

    `src` is a pattern per source, or one pattern that every source must match. A `name` passes
    the node to the rule, and a name that stands twice must match the same node.
    """

    def __init__(
        self,
        op: Ops | Iterable[Ops] | None = None,
        dtype: DType | Iterable[DType] | None = None,
        src: tuple[UPat, ...] | UPat | None = None,
        arg: Any = None,
        name: str | None = None,
    ) -> None:
        ops = [op] if isinstance(op, Ops) else op
        dtypes = [dtype] if isinstance(dtype, DType) else dtype
        self.ops = None if ops is None else frozenset(ops)
        self.dtypes = None if dtypes is None else frozenset(dtypes)
        self.src, self.arg, self.name = src, arg, name

    def match(self, node: UOp, named: dict[str, UOp]) -> bool:
        """Whether `node` fits. Named nodes are added to `named`."""
        if (
            (self.ops is not None and node.op not in self.ops)
            or (self.dtypes is not None and node.dtype not in self.dtypes)
            or (self.arg is not None and node.arg != self.arg)
            or (self.name is not None and named.setdefault(self.name, node) is not node)
        ):
            return False
        if self.src is None:
            return True
        if isinstance(self.src, UPat):
            return all(self.src.match(source, named) for source in node.src)
        return len(self.src) == len(node.src) and all(
            pattern.match(source, named) for pattern, source in zip(self.src, node.src, strict=True)
        )


class PatternMatcher:
    """Rules, tried in order. A rule gets the named nodes, and `ctx` if it has that parameter.

    It returns the replacement, or None to let the next rule try.

    >>> double_negation = UPat(Ops.NEG, src=(UPat(Ops.NEG, src=(UPat(name="x"),)),))
    >>> x = UOp.const(2.0)
    >>> PatternMatcher([(double_negation, lambda x: x)]).rewrite(-(-x)) is x
    True
    """

    def __init__(self, patterns: Sequence[tuple[UPat, Rule]]) -> None:
        self.patterns = list(patterns)

    @functools.cached_property
    def _by_op(self) -> dict[Ops, list[tuple[UPat, Rule, bool]]]:
        table: dict[Ops, list[tuple[UPat, Rule, bool]]] = {op: [] for op in Ops}
        for pattern, rule in self.patterns:
            takes_context = "ctx" in inspect.signature(rule).parameters
            for op in pattern.ops or Ops:
                table[op].append((pattern, rule, takes_context))
        return table

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        return PatternMatcher(self.patterns + other.patterns)

    def rewrite(self, node: UOp, ctx: Any = None, fired: Counter[str] | None = None) -> Any:
        """What the first rule that applies to `node` returns, or None. `fired` counts that rule."""
        for pattern, rule, takes_context in self._by_op[node.op]:
            named: dict[str, UOp] = {}
            if pattern.match(node, named):
                result = rule(ctx=ctx, **named) if takes_context else rule(**named)
                if result is not None and result is not node:
                    if fired is not None:
                        fired[getattr(rule, "__name__", "a rule")] += 1
                    return result
        return None
