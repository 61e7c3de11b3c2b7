"""LU, Cholesky, QR and Jacobi's method as graphs, for (batch, rows, columns) with fixed sizes.

Each is a few native loops, so its graph does not grow with the matrix. The first three work on a
panel of columns at a time, as LAPACK does: an inner loop factors the panel while it is in the
cache, and one matrix product applies it to the rest. Shapes cannot change within a loop, so what is
finished is masked, not cut off. Matrices are held transposed, which makes a column one run of
memory.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minitensor.dtype import dtypes, to_numpy
from minitensor.helpers import ceildiv
from minitensor.tensor.batch_loops import Batch, put, take
from minitensor.tensor.ops.reduce import first_position
from minitensor.uop import tensors
from minitensor.uop.composites import composite_of_fixed_sizes
from minitensor.uop.node import UOp, as_index, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.tensors import batched_dot

_PANEL = 32  # the most columns in one
_MOST_SWEEPS = 30  # of Jacobi's method, which takes about ten


def epsilon(x: UOp) -> float:
    return float(np.finfo(to_numpy(x.dtype)).eps)


def swapped(x: UOp) -> UOp:
    rank = len(x.shape)
    return tensors.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def row_in(x: UOp) -> UOp:
    """The row of each element."""
    return tensors.iota_along(x.shape, len(x.shape) - 2, dtypes.int32)


def column_in(x: UOp) -> UOp:
    return tensors.iota_along(x.shape, len(x.shape) - 1, dtypes.int32)


def on_diagonal(x: UOp) -> UOp:
    return row_in(x).eq(column_in(x))


def identity_like(x: UOp) -> UOp:
    return on_diagonal(x).cast(x.dtype)


def tril(x: UOp, offset: int = 0) -> UOp:
    return (column_in(x) <= row_in(x) + offset).where(x, 0.0)


def triu(x: UOp) -> UOp:
    return (column_in(x) >= row_in(x)).where(x, 0.0)


def diagonal(x: UOp) -> UOp:
    """Of square matrices, as a row."""
    return tensors.gather(x, column_in(tensors.narrow(x, 1, 0, 1)), 1)


def with_identity(x: UOp, size: int) -> UOp:
    """Square matrices, continued along the diagonal with ones up to a size."""
    padded = tensors.pad(x, (0, 0, 0), (x.shape[0], size, size))
    if padded is x:
        return x
    is_added = row_in(padded) >= as_index(x.shape[1]).cast(dtypes.int32)
    return (on_diagonal(padded) & is_added).where(1.0, padded)


def _panels(size: int) -> tuple[int, int]:
    """How many there are, and their width."""
    count = max(ceildiv(size, _PANEL), 1)
    return count, ceildiv(size, count)


def _in_panels(x: UOp, axis: int, count: int) -> UOp:
    return x.reshape((*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))


def _panel(x: UOp, axis: int, count: int, number: UOp) -> UOp:
    part = take(_in_panels(x, axis, count), axis, number)
    return part.reshape(tensors.replaced(x.shape, axis, x.shape[axis] // count))


def _with_panel(x: UOp, count: int, number: UOp, rows: UOp) -> UOp:
    return put(_in_panels(x, 1, count), 1, number, _in_panels(rows, 1, 1)).reshape(x.shape)


def _combined(weights: UOp, rows: UOp) -> UOp:
    """The sum of the rows, each times its entry in a column of weights."""
    return tensors.reduce(weights.expand(rows.shape) * rows, Ops.ADD, [len(rows.shape) - 2])


def _triangle_inverse(batch: Batch, x: UOp, is_lower: bool) -> UOp:
    """Of small triangles, by substitution. What lies outside them is not used."""
    axis, x = len(x.shape) - 2, tril(x) if is_lower else triu(x)

    def step(n: UOp, inverse: UOp) -> list[UOp]:
        line = take(x, axis, n)
        unit = column_in(line).eq(n).cast(x.dtype)
        rest = unit - _combined(swapped(line), inverse)
        return [put(inverse, axis, n, rest / take(line, axis + 1, n).expand(rest.shape))]

    return batch.repeat(x.shape[-1], step, tensors.zeros_like(x), reverse=not is_lower)[0]


class Triangle(NamedTuple):
    """Triangular matrices, ready for substitution a panel at a time."""

    matrix: UOp  # padded to whole panels. What lies across the diagonal only ever meets zeros
    inverses: UOp  # of the blocks on the diagonal, as (batch, blocks, rows, columns)
    is_lower: bool

    def transposed(self) -> Triangle:
        return Triangle(swapped(self.matrix), swapped(self.inverses), not self.is_lower)

    def solve(self, rhs: UOp) -> UOp:
        """The `x` with `triangle @ x = rhs`."""
        return _substituted(self.matrix, self.inverses, rhs, is_lower=self.is_lower)


@composite_of_fixed_sizes
def _substituted(matrix: UOp, inverses: UOp, rhs: UOp, *, is_lower: bool) -> UOp:
    batch, (entries, size, width) = Batch(matrix), rhs.shape
    count, panel = map(upper, inverses.shape[1:3])
    rhs = batch.placed(tensors.pad(rhs, (0, 0, 0), (entries, count * panel, width)))

    def step(number: UOp, x: UOp) -> list[UOp]:
        known = batched_dot(_panel(matrix, 1, count, number), x, "ik kj ij")
        rest = _panel(rhs, 1, count, number) - known
        inverse = take(inverses, 1, number).reshape((entries, panel, panel))
        return [_with_panel(x, count, number, batched_dot(inverse, rest, "ik kj ij"))]

    (x,) = batch.repeat(count, step, tensors.zeros_like(rhs), reverse=not is_lower)
    return tensors.narrow(x, 1, 0, size)


def _in_blocks(x: UOp) -> tuple[UOp, UOp]:
    """Square matrices padded to whole panels, and the blocks on their diagonals."""
    entries, (count, panel) = x.shape[0], _panels(upper(x.shape[1]))
    matrix = Batch(x).placed(with_identity(x, count * panel))
    blocks = matrix.reshape((entries, count, panel, count, panel))
    own = tensors.iota_along((entries, count, panel, 1, panel), 1, dtypes.int32)
    return matrix, tensors.gather(blocks, own, 3).reshape((entries, count, panel, panel))


def lower_triangle(x: UOp) -> Triangle:
    matrix, corners = _in_blocks(x)
    return Triangle(matrix, _triangle_inverse(Batch(x), corners, True), True)


def triangles_of_lu(packed: UOp) -> tuple[Triangle, Triangle]:
    """L and U, from what `lu` gives."""
    matrix, of_lower, of_upper = _with_block_inverses(packed)
    return Triangle(matrix, of_lower, True), Triangle(matrix, of_upper, False)


@composite_of_fixed_sizes
def _with_block_inverses(packed: UOp) -> tuple[UOp, UOp, UOp]:
    """One loop inverts the blocks of both L and U."""
    matrix, corners = _in_blocks(packed)
    both = tensors.cat([on_diagonal(corners).where(1.0, corners), swapped(corners)], 1)
    inverses, count = _triangle_inverse(Batch(packed), both, True), corners.shape[1]
    of_lower, of_upper = (tensors.narrow(inverses, 1, start, count) for start in (0, count))
    return matrix, of_lower, swapped(of_upper)


@composite_of_fixed_sizes
def cholesky(a: UOp) -> UOp:
    """L, from the lower triangle. Its diagonal is not positive if the matrix is not."""
    batch, (count, panel) = Batch(a), _panels(upper(a.shape[1]))
    columns = batch.placed(swapped(with_identity(a, count * panel)))

    def factor_panel(number: UOp, done: UOp) -> list[UOp]:
        earlier = batched_dot(_panel(done, 2, count, number), done, "ki kj ij")
        rest = _panel(columns, 1, count, number) - earlier

        def step(n: UOp, found: UOp) -> list[UOp]:
            at = number * panel + n
            line = take(rest, 1, n) - _combined(take(found, 2, at), found)
            line = line / take(line, 2, at).sqrt().expand(line.shape)
            return [put(found, 1, n, (column_in(line) >= at).where(line, 0.0))]

        (found,) = batch.repeat(panel, step, tensors.zeros_like(rest))
        return [_with_panel(done, count, number, found)]

    (done,) = batch.repeat(count, factor_panel, tensors.zeros_like(columns))
    return tensors.shrink(swapped(done), (0, 0, 0), a.shape)


@composite_of_fixed_sizes
def lu(a: UOp) -> tuple[UOp, UOp]:
    """L below the diagonal and U from it up, and the rows of `a` that `L @ U` has, as a column.

    Rows are not swapped as they become pivots. Each notes its turn, and they are sorted at the end.
    """
    batch, (count, panel) = Batch(a), _panels(upper(a.shape[1]))
    entries, size = a.shape[0], count * panel

    def factor_panel(number: UOp, columns: UOp, turns: UOp) -> list[UOp]:
        first = number * panel

        def step(n: UOp, part: UOp, turns: UOp) -> list[UOp]:
            line, is_free = take(part, 1, n), turns.eq(size)
            sizes = is_free.where(line.abs(), -1.0)
            largest = tensors.reduce(sizes, Ops.MAX, [2]).expand(line.shape)
            pivot = first_position(sizes.eq(largest) | sizes.ne(sizes), [2])
            is_pivot = column_in(line).eq(pivot.expand(line.shape))
            value = tensors.gather(line, pivot, 2).expand(line.shape)
            is_below = is_free & ~is_pivot
            factors = (is_below & value.ne(0.0)).where(line / value, 0.0).contiguous()
            heads = tensors.gather(part, pivot.expand((entries, panel, 1)), 2)
            heads = (row_in(heads) > n).where(heads, 0.0).contiguous()
            finished = is_below.where(factors, line)
            part = part - heads.expand(part.shape) * factors.expand(part.shape)
            return [put(part, 1, n, finished), is_pivot.where(first + n, turns), pivot]

        part, turns, pivots = batch.repeat(panel, step, _panel(columns, 1, count, number), turns)
        pivots = tensors.permute(pivots.reshape((panel, entries, 1)), (1, 2, 0))
        factors = (turns.expand(part.shape) > row_in(part) + first).where(part, 0.0)
        corner = tensors.gather(factors, pivots.expand((entries, panel, panel)), 2)
        corner = on_diagonal(corner).where(1.0, corner)
        heads = tensors.gather(columns, pivots.expand((entries, size, panel)), 2)
        heads = (row_in(heads) >= first + panel).where(heads, 0.0)
        tops = batched_dot(heads, _triangle_inverse(batch, corner, False), "ck kj cj")
        columns = columns - batched_dot(tops, factors, "ck ki ci")
        return [_with_panel(columns, count, number, part), turns]

    unused = tensors.full((entries, 1, size), size, dtypes.int32)
    columns, turns = batch.repeat(count, factor_panel, swapped(with_identity(a, size)), unused)
    order = swapped(tensors.scatter(unused, turns, column_in(turns), 2, None))
    order = tensors.narrow(order, 1, 0, a.shape[1])
    rows = tensors.narrow(swapped(columns), 2, 0, a.shape[2])
    return tensors.gather(rows, order.expand(a.shape), 1), order


def _reflection(line: UOp, at: UOp, count: int) -> tuple[UOp, UOp]:
    """The `n` for which `I - n.T @ n` clears a row past `at`, and whether it was clear already.

    From step `count` on there is nothing to do, and `n` is zero.
    """

    def spread(x: UOp) -> UOp:
        return x.expand(line.shape)

    position, is_due = column_in(line), at < count
    line = ((position >= at) & is_due).where(line, 0.0)
    top = tensors.reduce(line.abs(), Ops.MAX, [2])
    line = line / spread(((top > 0.0) & (top < math.inf)).where(top, 1.0))  # so no square vanishes
    pivot = tensors.reduce(position.eq(at).where(line, 0.0), Ops.ADD, [2])
    tail = tensors.reduce((position > at).where(line * line, 0.0), Ops.ADD, [2])
    length = (pivot * pivot + tail).sqrt()
    is_zero = length.eq(0.0)
    normal = position.eq(at).where(spread(pivot + (pivot < 0.0).where(-length, length)), line)
    normal = normal * spread(is_zero.where(0.0, 1.0 / (length * (length + pivot.abs())).sqrt()))
    return normal.contiguous(), tail.eq(0.0) & ~is_zero


def _reflected(rows: UOp, normals: UOp, mixing: UOp) -> UOp:
    """Each row after a panel's reflections, which add up to `I - normals.T @ mixing @ normals`."""
    along = batched_dot(batched_dot(rows, normals, "ci ki ck"), mixing, "ck kj cj")
    return rows - batched_dot(along, normals, "cj ji ci")


@composite_of_fixed_sizes
def qr(a: UOp, *, is_complete: bool) -> tuple[UOp, UOp, UOp]:
    """Q and R, by Householder reflections. Unless it is complete, Q is no wider than `a`.

    Also a row of the signs by which the columns of Q differ from the product of those.
    """
    batch, entries, (rows, columns) = Batch(a), a.shape[0], map(upper, a.shape[1:])
    count, panel = _panels(min(rows, columns))
    size, width = count * panel, rows if is_complete else min(rows, columns)

    def factor_panel(number: UOp, rest: UOp, normals: UOp, signs: UOp) -> list[UOp]:
        def step(n: UOp, part: UOp, signs: UOp) -> list[UOp]:
            at = number * panel + n
            normal, was_clear = _reflection(take(part, 1, n), at, min(rows - 1, columns))
            spread = normal.expand(part.shape)
            part = part - tensors.reduce(part * spread, Ops.ADD, [2]).expand(part.shape) * spread
            # As in LAPACK, a column with nothing below the diagonal keeps its sign.
            flips = column_in(signs).eq(at) & was_clear.expand(signs.shape)
            return [part, flips.where(-1.0, signs), normal]

        part = _panel(tensors.narrow(rest, 1, 0, size), 1, count, number)
        _, signs, own = batch.repeat(panel, step, part, signs)
        own = tensors.permute(own.reshape((panel, entries, rows)), (1, 0, 2))
        gram = batched_dot(own, own, "ki ji kj")
        mixing = _triangle_inverse(batch, on_diagonal(gram).where(1.0, gram), False)
        return [
            _reflected(rest, own, mixing),
            _with_panel(normals, count, number, own),
            signs,
            mixing,
        ]

    start = tensors.pad(swapped(a), (0, 0, 0), (entries, max(size, columns), rows))
    nothing = tensors.full((entries, size, rows), 0, a.dtype)
    ones = tensors.full((entries, 1, rows), 1, a.dtype)
    r, normals, signs, mixings = batch.repeat(count, factor_panel, start, nothing, ones)

    def unwind(number: UOp, q: UOp) -> list[UOp]:
        mixing = take(mixings, 0, number).reshape(mixings.shape[1:])
        return [_reflected(q, _panel(normals, 1, count, number), swapped(mixing))]

    q = signs.expand((entries, width, rows))
    (q,) = batch.repeat(count, unwind, on_diagonal(q).where(q, 0.0), reverse=True)
    r = tensors.shrink(swapped(r * signs.expand(r.shape)), (0, 0, 0), (entries, width, columns))
    return swapped(q), triu(r), signs


def _rotated(a: UOp, b: UOp, is_odd: bool) -> tuple[UOp, UOp, UOp]:
    """Each pair of rows made orthogonal and in each other's places, and whether that was needed."""
    aa, bb, ab = (tensors.reduce(x * y, Ops.ADD, [2]) for x, y in ((a, a), (b, b), (a, b)))
    gap = bb - aa
    root = (gap * gap + ab * ab * 4.0).sqrt()
    tangent = root.eq(0.0).where(0.0, ab * 2.0 / (gap + (gap < 0.0).where(-root, root)))
    cosine = 1.0 / (tangent * tangent + 1.0).sqrt()
    sine = tangent * cosine
    if is_odd:  # the last row and the first are no neighbours, and a quarter turn keeps both
        wraps = row_in(sine).eq(a.shape[1] - 1)
        cosine, sine = wraps.where(0.0, cosine), wraps.where(1.0, sine)
    c, s = cosine.expand(a.shape), sine.expand(a.shape)
    # The error falls quadratically, so a sweep that finds this little leaves only rounding.
    was_needed = ab * ab > aa * bb * epsilon(a) ** 1.5
    return (b * c + a * s).contiguous(), (b * s - a * c).contiguous(), was_needed


@composite_of_fixed_sizes
def orthogonalise(x: UOp) -> UOp:
    """The rows, rotated in pairs until all are orthogonal: one-sided Jacobi.

    Neighbours are rotated and trade places, the even pairs and then the odd ones, so that all have
    met after as many rounds as there are rows. A row of zeros is added if their number is odd.
    """
    batch, entries, half = Batch(x), x.shape[0], ceildiv(upper(x.shape[1]), 2)

    def moved(rows: UOp, by: int) -> UOp:
        place = (tensors.iota(half, dtypes.int32) + by) % half
        return tensors.gather(rows, place.reshape((1, half, 1)).expand(rows.shape), 1)

    def two_rounds(_: UOp, is_rough: UOp, even: UOp, odd: UOp) -> list[UOp]:
        even, odd, first = _rotated(even, odd, False)
        odd, even, second = _rotated(odd, moved(even, 1), True)
        return [is_rough | first | second, moved(even, -1), odd]

    def sweep(even: UOp, odd: UOp) -> list[UOp]:
        smooth = tensors.full((entries, half, 1), False, dtypes.bool)
        is_rough, even, odd = batch.repeat(half, two_rounds, smooth, even, odd)
        return [tensors.reduce(is_rough, Ops.MAX, range(3)).reshape(()), even, odd]

    x = tensors.pad(x, (0, 0, 0), (entries, 2 * half, x.shape[2]))
    halves = (tensors.narrow(x, 1, n * half, half) for n in (0, 1))
    return tensors.cat(batch.until_done(_MOST_SWEEPS, sweep, *halves), 1)
