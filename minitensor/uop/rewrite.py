"""Graph traversal and rewriting: topological order, substitution, and rules to a fixed point.

Nothing here recurses, because graphs get 100,000 nodes deep.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from minitensor.base.observers import observers
from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import Switch, this_thread
from minitensor.errors import CompileError
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher

_graphs = itertools.count()


def toposort(roots: Iterable[UOp], stop: Callable[[UOp], bool] | None = None) -> list[UOp]:
    """Every node under `roots`, sources first. Nodes that `stop` accepts count as leaves."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    parents: list[UOp] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if node.src and not (stop is not None and stop(node)):
                    parents.append(node)
                    pending.append(iter(node.src))
                    break
                order.append(node)
        else:
            pending.pop()
            if parents:
                order.append(parents.pop())
    return order


def substitute(roots: Iterable[UOp], replacements: Mapping[UOp, UOp]) -> tuple[UOp, ...]:
    """The roots with all the replacements made at once. Replacements are not searched again."""
    roots = tuple(roots)
    new = dict(replacements)
    if Switch.on:  # the same, but the copies keep their origins
        stop = replacements.__contains__
        map_graph(roots, lambda x, src: new[x] if stop(x) else x.with_src(*src), stop, new)
        return tuple(new[root] for root in roots)
    for node in toposort(roots, replacements.__contains__):
        if node not in new:
            new[node] = node.with_src(*(new[source] for source in node.src))
    return tuple(new[root] for root in roots)


def map_graph(
    roots: Iterable[UOp],
    rebuild: Callable[[UOp, tuple[UOp, ...]], UOp],
    stop: Callable[[UOp], bool],
    done: dict[UOp, UOp] | None = None,
) -> dict[UOp, UOp]:
    """Copies a graph in one pass, and gives each node's copy. Copies keep their nodes' origins.

    `rebuild` gets each node with the copies of its sources, or with its own sources if `stop`
    accepts it. The copies are added to `done`, where `rebuild` can look up earlier ones.
    """
    done = {} if done is None else done
    for node in toposort(roots, stop):
        sources = node.src if stop(node) else tuple(map(done.__getitem__, node.src))
        if Switch.on:
            with origin_scope(node.origin or NOWHERE):
                done[node] = rebuild(node, sources)
        else:
            done[node] = rebuild(node, sources)
    return done


def graph_rewrite(
    root: UOp,
    matcher: PatternMatcher,
    ctx: Any = None,
    replacements: Mapping[UOp, UOp] | None = None,
    name: str | None = None,
) -> UOp:
    """Applies the rules, sources first and to what they return too, until none applies.

    `replacements` act like rules that have matched already. `VIZ` shows a pass that has a `name`.
    """
    if not Switch.on:
        return _rewrite(root, matcher, ctx, replacements, None)
    with origin_scope(NOWHERE):
        result = _rewrite(root, matcher, ctx, replacements, fired := Counter[str]())
    return result if name is None else after_pass(name, result, fired)


def after_pass(name: str, root: UOp, fired: Mapping[str, int] | None = None) -> UOp:
    """Shows the observers the graph that a pass has made, and returns it."""
    for observer in observers() if Switch.on else ():
        observer.on_pass(name, root, fired or {})
    return root


@contextlib.contextmanager
def numbered(sink: UOp) -> Iterator[None]:
    """While a graph is compiled, each origin says which of its nodes a later one has come from."""
    graph, before = next(_graphs), {node: node.origin for node in toposort(sink.src)}
    for number, (node, origin) in enumerate(before.items()):
        # Every line that uses a constant makes the same node.
        known = origin if origin and node.op is not Ops.CONST else NOWHERE
        node.origin = known._replace(graph=graph, number=number)
    try:
        yield
    finally:  # nodes that read no input are in the user's graphs too
        for node, origin in before.items():
            node.origin = origin


def _rewrite(
    root: UOp,
    matcher: PatternMatcher,
    ctx: Any,
    replacements: Mapping[UOp, UOp] | None,
    fired: Counter[str] | None,
) -> UOp:
    done: dict[UOp, UOp] = {}
    becomes: dict[UOp, UOp] = {}  # nodes whose replacement is still being rewritten
    stack, is_done, result_of = [root], done.__contains__, done.__getitem__
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif node in becomes:
            if becomes[node] not in done:
                raise CompileError(f"graph_rewrite: the rules go round in a circle at {node!r}")
            done[node] = done[becomes.pop(node)]
            stack.pop()
        elif replacements and node in replacements:
            becomes[node] = replacements[node]
            stack.append(replacements[node])
        elif not all(map(is_done, node.src)):
            stack.extend(itertools.filterfalse(is_done, reversed(node.src)))
        else:
            if fired is not None:  # what a node becomes comes from where it came from
                this_thread.origin = node.origin or NOWHERE
            if any(map(operator.is_not, map(result_of, node.src), node.src)):
                replacement = node.rebuilt(tuple(map(result_of, node.src)), node.arg)
            else:
                replacement = matcher.rewrite(node, ctx, fired)
            if replacement is None:
                done[stack.pop()] = node
            else:
                becomes[node] = replacement
                stack.append(replacement)
    return done[root]


def map_symbols(arg: Any, replace: Callable[[UOp], Any]) -> Any:
    """An arg with each symbolic size or offset in it replaced."""
    if type(arg) is UOp:
        return replace(arg)
    if isinstance(arg, tuple) and not {int}.issuperset(map(type, arg)):
        items = [item if type(item) is int else map_symbols(item, replace) for item in arg]
        return tuple.__new__(type(arg), items)  # a record stays one
    return arg
