"""Moves products out of a loop, where one large product does the work of a small one per iteration.

    before:  for t: h = tanh(xs[t] @ u + h @ w)       for t: dw += hs[t].T @ g
    after:   p = xs @ u                               for t: gs[t] = g
             for t: h = tanh(p[t] + h @ w)            dw = hs.T @ gs, summed over t too

The first is for what needs no carry, and the second for a gradient that is summed over the
iterations. Both apply an op to all iterations at once, along a new first axis, as `vmap` would.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from minitensor.base.mesh import Sharding
from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.uop import loops, tensors
from minitensor.uop.loops import Loop, Output
from minitensor.uop.node import Dim, UOp, as_index, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE, VIEWS
from minitensor.uop.records import Collect, SliceArg
from minitensor.uop.rewrite import map_graph, toposort

# A hoisted product takes at most this many times the memory of the loop's `xs` and `ys`. A loop
# over chunks may be there to keep just that product small.
_MOST_GROWTH = 8

_SAME_VALUE = (Ops.DETACH, Ops.UNMARKED)
_STACKABLE = ELEMENTWISE | VIEWS | {*_SAME_VALUE, Ops.DOT, Ops.GATHER, Ops.REDUCE, Ops.CAT}


def _is_marked_cast(node: UOp) -> bool:
    """Whether it is a cast as `autocast` makes it."""
    return node.op is Ops.CALL and node.src[0].op is Ops.CAST and node.src[0].src == node.src[1:]


def _for_all(node: UOp, stacks: Sequence[UOp | None], length: Dim) -> UOp:
    """A node's values in all iterations, from its sources'. One that does not change has None."""
    with origin_scope(node.origin or NOWHERE):
        return _stacked(node, stacks, length)


def _stacked(node: UOp, stacks: Sequence[UOp | None], length: Dim) -> UOp:
    op, arg, shape = node.op, node.arg, (length, *node.shape)
    pairs = list(zip(node.src, stacks, strict=True))
    if op is Ops.DOT:
        new = max(arg.a + arg.b) + 1
        a, b = (x if stack is None else stack for x, stack in pairs)
        labels = (own if x is None else (new, *own) for own, x in zip(arg, stacks, strict=False))
        return tensors.dot(a, b, *labels, (new, *arg.out))
    if op in ELEMENTWISE:
        sources = [
            _spread(stack, shape) if stack is not None else tensors.broadcast(x, x.shape and shape)
            for x, stack in pairs
        ]
        stacked = UOp(op, node.dtype, tuple(sources), arg)
        stacked.origin = node.origin
        return stacked
    sources = [tensors.broadcast(x, (length, *x.shape)) if s is None else s for x, s in pairs]
    if op is Ops.RESHAPE:
        return sources[0].reshape(shape)
    if op is Ops.EXPAND:
        return _spread(sources[0], shape)
    if op is Ops.PERMUTE:
        arg = (0, *(axis + 1 for axis in arg))
    elif op is Ops.FLIP:
        arg = tuple(axis + 1 for axis in arg)
    elif op in (Ops.PAD, Ops.SHRINK):
        arg = SliceArg((0, *arg.starts), shape)
    elif op is Ops.WINDOW:
        arg = tuple(window._replace(axis=window.axis + 1) for window in arg)
    elif op is Ops.REDUCE:
        arg = arg._replace(axes=tuple(axis + 1 for axis in arg.axes))
    elif op in (Ops.GATHER, Ops.CAT):
        arg += 1
    return sources[0] if op is Ops.UNMARKED else UOp(op, node.dtype, tuple(sources), arg)


def _spread(stack: UOp, shape: tuple[Dim, ...]) -> UOp:
    ones = (1,) * (len(shape) - len(stack.shape))
    return stack.reshape((*stack.shape, *ones)).expand(shape)


def without_constant_carries(loop: Loop) -> Loop:
    """The body reads the first value of a carry that it only passes on, such as a weight."""
    passed = [x.src[0] if x.op is Ops.UNMARKED else x for x in loop.nexts]
    firsts = {x: x.src[0] for x, after in zip(loop.carries, passed, strict=True) if after is x}
    if not firsts:
        return loop
    roots = loops.substitute_inside(loop.roots, firsts, loops.inside(loop.counter, loop.roots))
    kept = [x if x in firsts else new for x, new in zip(loop.carries, roots, strict=False)]
    return loop.with_roots([*kept, *roots[len(kept) :]])


def with_idle_checks(loop: Loop) -> Loop:
    """A check that does not change runs before the loop. It passes if no iteration will run."""
    counter, length = loop.counter, loop.length
    if length is not None and not (isinstance(length, UOp) and length.vmin < 1):
        return loop

    def is_older(node: UOp) -> bool:
        return node.serial < counter.serial

    checks = {x for x in toposort(loop.roots, is_older) if x.op is Ops.CHECK and not is_older(x)}
    if not (checks := checks and checks - loops.inside(counter, loop.roots).keys()):
        return loop
    runs = loop.carries[0].src[0] if length is None else as_index(length).cast(dtypes.int64) > 0

    def rebuilt(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node in checks:
            gate = runs
            if runs.device is not None:
                gate = tensors.reshard(runs, Sharding.replicated(node.device or runs.device))
                gate = gate if node.device else tensors.anywhere(gate)
            sources = gate.expand(node.shape).where(sources[0], 0), sources[1]
        copy = node.with_src(*sources)
        copy.origin = copy.origin or node.origin
        return copy

    new = map_graph(loop.roots, rebuilt, is_older)
    return loop.with_roots([new[root] for root in loop.roots])


def with_products_before(loop: Loop) -> Loop:
    """The loop, reading slices of each product that needs no carry and has one fixed operand."""
    if (length := loop.length) is None or loop.recomputes:
        return loop
    counter, body = loop.counter, loops.inside(loop.counter, loop.roots)
    inner, stacks, products = loops.in_inner_loops(body), dict[UOp, UOp](), []
    for node in (x for x in body if x not in inner):
        changing = [source for source in node.src if source in body]
        if loops.is_own(node, Ops.SLICE, counter):
            stacks[node] = node.src[0]
        elif node.op is Ops.CAST and node.src[0] is counter:
            stacks[node] = tensors.iota(length, node.dtype)
        elif (node.op in _STACKABLE or _is_marked_cast(node)) and stacks.keys() >= set(changing):
            stacks[node] = _for_all(node, [stacks.get(source) for source in node.src], length)
            products += [node] if node.op is Ops.DOT and len(changing) == 1 else []
    held = [*(x for x in stacks if x.op is Ops.SLICE), *(y for _, y in loop.outputs)]
    room = _MOST_GROWTH * sum(capacity(x.shape) for x in held)
    small = {x: None for x in stacks if capacity(x.shape) <= room or x.op in VIEWS}
    for node in list(small):  # nor may anything on the way to a product be large
        if node.op is not Ops.SLICE and any(x in stacks and x not in small for x in node.src):
            del small[node]
    slices = {x: loops.slice_at(stacks[x], counter) for x in products if x in small}
    return loop.with_roots(loops.substitute_inside(loop.roots, slices, body)) if slices else loop


def results_with_products_after(loop: Loop) -> list[UOp]:
    """The same as `loop.results()`. The loop only collects what the work after it needs."""
    body = loops.inside(loop.counter, loop.roots)

    def outputs(collect: Callable[[Output], UOp]) -> list[UOp]:
        after = _After(loop, body, collect)
        return [after.sum(x) if how is Collect.SUM else after.stack(x) for how, x in loop.outputs]

    needed: dict[Output, None] = {}

    def note(output: Output) -> UOp:
        needed[output], (how, x) = None, output
        return tensors.empty(
            x.shape if how is Collect.SUM else (loop.counter.arg.length, *x.shape), x.dtype
        )

    outputs(note)
    results, count = loop._replace(outputs=tuple(needed)).results(), len(loop.carries)
    return results[:count] + outputs(dict(zip(needed, results[count:], strict=True)).__getitem__)


class _After:
    """Builds what is computed after a loop, from outputs that `collect` gives."""

    def __init__(self, loop: Loop, body: Collection[UOp], collect: Callable[[Output], UOp]) -> None:
        self._loop, self._body, self._collect = loop, body, collect
        # Stacking what is rematerialized would take the memory that this is meant to save.
        self._saves_memory = loop.recomputes or any(node.op is Ops.DELAY for node in body)
        self._length: Dim = loop.counter.arg.length

    def stack(self, node: UOp) -> UOp:
        if node not in self._body:
            return tensors.broadcast(node, (self._length, *node.shape))
        if loops.is_own(node, Ops.SLICE, self._loop.counter):
            return node.src[0]
        is_cast = _is_marked_cast(node) or (
            node.op is Ops.CAST and node.src[0].dtype.kind == "float"
        )
        is_whole_view = node.op in VIEWS and node.op is not Ops.SHRINK
        if is_cast or is_whole_view or node.op in _SAME_VALUE:
            return _for_all(node, [self.stack(source) for source in node.src], self._length)
        return self._collect((Collect.STACK, node))

    def sum(self, node: UOp) -> UOp:
        terms, pending = [], [node]
        while pending:  # a weight that is used many times has a long chain of sums
            term = pending.pop()
            if term.op is Ops.ADD and term in self._body and term.src[0].shape == term.src[1].shape:
                pending += term.src
            else:
                terms.append(term)
        hoisted = [x for x in terms if self._is_hoisted(x)]
        rest = [x for x in terms if x not in hoisted] if hoisted else [node]
        totals = [self._hoisted(x) for x in hoisted]
        if rest:
            wide = sum(rest[1:], rest[0]).cast(accumulator_dtype(node.dtype))
            totals.append(self._collect((Collect.SUM, wide)).cast(node.dtype))
        return sum(totals[1:], totals[0])

    def _is_hoisted(self, node: UOp) -> bool:
        while node.op in VIEWS or (node.op is Ops.CAST and node.src[0].dtype.kind == "float"):
            node = node.src[0]
        if self._saves_memory or node not in self._body:
            return False
        if node.op is Ops.SCATTER:  # the gradient of a lookup, which costs a whole table each time
            return node.arg.op is Ops.ADD and tensors.is_zero(node.src[0])
        return node.op is Ops.DOT and all(source in self._body for source in node.src)

    def _hoisted(self, node: UOp) -> UOp:
        with origin_scope(node.origin or NOWHERE):
            return self._summed(node)

    def _summed(self, node: UOp) -> UOp:
        if node.op is Ops.DOT:
            labels = node.arg
            new, (a, b) = max(labels.a + labels.b) + 1, map(self.stack, node.src)
            return tensors.dot(a, b, (new, *labels.a), (new, *labels.b), labels.out)
        if node.op is Ops.SCATTER:
            return node.with_src(
                node.src[0], *(self._joined(x, node.arg.axis) for x in node.src[1:])
            )
        return node.with_src(self._hoisted(node.src[0]))

    def _joined(self, node: UOp, axis: int) -> UOp:
        """Its values in all iterations, one after the other along an axis."""
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(node.shape) + 1))
        shape = tensors.replaced(node.shape, axis, self._length * node.shape[axis])
        return tensors.permute(self.stack(node), order).reshape(shape)
