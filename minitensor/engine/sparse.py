"""Makes work on a sparse tensor (`uop/sparse.py`) cost its rows, before the graph is partitioned.

With `g = SCATTER(zeros, i, rows, ADD)`, and `G` the total of each row that `i` names:

    w - g * rate      becomes    SCATTER(w, i, GATHER(w, i) - G * rate), which works in place
    (g * g).sum()     becomes    (G * G).sum()

Repeated indices are added up first, so each element meets the same operations as without this pass.
That holds for the other rows too. A rate such as inf would make them NaN, so a kernel looks at what
is added to them, and makes a pass over `w` unless that changes nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from minitensor.base.mesh import Sharding
from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import NOOPT
from minitensor.dtype import DType, dtypes
from minitensor.sharding.placement import sharding_of
from minitensor.uop import tensors
from minitensor.uop.index import footprint
from minitensor.uop.kernel import CustomKernel, Kernel, KernelKind
from minitensor.uop.node import Shape, UOp, as_index, upper
from minitensor.uop.opcodes import AxisType, Ops
from minitensor.uop.pattern import PatternMatcher
from minitensor.uop.rewrite import after_pass, graph_rewrite, toposort
from minitensor.uop.sparse import Rows, Sparse, sparse_form


class _Update(NamedTuple):
    """An input plus or minus sparse tensors, perhaps in a wider dtype."""

    table: UOp
    terms: dict[UOp, Sparse]  # by node


def _sum_of_rows(node: UOp) -> UOp | None:
    source = node.src[0]
    if node.arg.op is not Ops.ADD or node.size != 1 or (sparse := sparse_form(source)) is None:
        return None
    rows = _rows_of(source, [sparse]).of_sparse(sparse)
    total = tensors.reduce(rows, Ops.ADD, node.arg.axes) + sparse.formula.elsewhere(sparse.parts)
    return tensors.reshard(total, sharding_of(node))


def _rows_of(like: UOp, terms: list[Sparse]) -> Rows:
    return Rows(like, terms[0].formula.axis, [index for term in terms for index in term.indices])


def _as_update(node: UOp, updates: dict[UOp, _Update]) -> _Update | None:
    """`updates` has those of the node's sources that are updates."""
    if node.op is Ops.BUFFER:
        return _Update(node, {}) if node.dtype.kind == "float" else None
    if node.op in (Ops.CAST, Ops.RESHARD) and (inner := updates.get(node.src[0])) is not None:
        own = inner.table.dtype
        is_exact = node.dtype is own or (node.dtype.kind == "float" and node.dtype.itemsize >= 4)
        is_exact = is_exact and node.dtype.itemsize >= own.itemsize
        return inner if is_exact and node.device == inner.table.device else None
    if node.op not in (Ops.ADD, Ops.SUB):
        return None
    for table, term in (node.src, node.src[::-1])[: 1 + (node.op is Ops.ADD)]:
        inner = updates.get(table)
        if inner is None or table.shape != term.shape or (sparse := sparse_form(term)) is None:
            continue
        if all(other.formula.axis == sparse.formula.axis for other in inner.terms.values()):
            return _Update(inner.table, inner.terms | {term: sparse})
    return None


def _in_place(node: UOp, update: _Update) -> UOp:
    table, terms = update
    rows = _rows_of(table, list(terms.values()))
    compact = {table: rows.of_dense(table), **{x: rows.of_sparse(s) for x, s in terms.items()}}
    # Adding -0.0 changes nothing, so what the other rows gain is the update of that.
    gained = {x: sparse.formula.elsewhere(sparse.parts) for x, sparse in terms.items()}
    gained[table] = UOp.const(-0.0, table.dtype)
    return rows.written(_plus(table, _applied(node, gained)), _applied(node, compact))


def _applied(update: UOp, operands: dict[UOp, UOp]) -> UOp:
    """The update's arithmetic on operands of another shape, wherever those lie."""
    values = dict(operands)
    for node in toposort([update], operands.__contains__):
        if node not in values:
            sources = [values[source] for source in node.src]
            values[node] = sources[0] if node.op is Ops.RESHARD else node.with_src(*sources)
    return values[update]


def _plus(table: UOp, addend: UOp) -> UOp:
    """`table + addend`, for a scalar that is a zero or NaN. It takes no time if that is -0.0."""
    sharding = sharding_of(table)
    shapes = {sharding.local_shape(table.shape, rank): None for rank in range(len(sharding.mesh))}
    variants = tuple(((x, ()), _adding(x, table.dtype)) for x in shapes if 0 not in x)
    arguments = table, tensors.reshard(addend, Sharding.replicated(sharding.mesh))
    call = UOp(Ops.CUSTOM_KERNEL, dtypes.void, arguments, CustomKernel(variants, (0,)))
    return tensors.result(call, 0, table, table.device)


def _adding(shape: Shape, dtype: DType) -> Kernel:
    size = footprint(shape)
    table, addend = UOp.placeholder((upper(size),), dtype, 0), UOp.placeholder((1,), dtype, 1)[0]
    is_idle = (1.0 / addend).eq(-math.inf)
    at = UOp.range(is_idle.where(as_index(0), size), 0, AxisType.GLOBAL)
    loop = table[at].store(table[at] + addend).end(at)
    return Kernel("other_rows", KernelKind.CUSTOM, (), (), (loop.sink(),), is_rare=True)


def use_sparsity(sink: UOp) -> UOp:
    order = toposort([sink])
    if NOOPT or not any(node.op is Ops.SCATTER for node in order):
        return after_pass("use sparsity", sink)
    updates: dict[UOp, _Update] = {}
    rewritten: dict[UOp, UOp] = {}
    for node in order:
        if node.device is None:
            continue
        with origin_scope(node.origin or NOWHERE):
            if node.op is Ops.REDUCE and (total := _sum_of_rows(node)) is not None:
                rewritten[node] = total
            elif (update := _as_update(node, updates)) is not None:
                updates[node] = update
    for root in sink.src:  # only a result can have the memory of an input
        table, terms = updates.get(root, (root, {}))
        if terms and root.dtype is table.dtype and sharding_of(root) == sharding_of(table):
            with origin_scope(root.origin or NOWHERE):
                rewritten[root] = _in_place(root, updates[root])
    return graph_rewrite(sink, PatternMatcher([]), None, rewritten, name="use sparsity")
