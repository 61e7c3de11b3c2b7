"""The rule table, row by row, and the rules that are derived from it."""

import functools

import numpy as np
import pytest

from minitensor import Partial, Replicate, Shard, Tensor, UOp, dtypes, nn, parallel, scan
from minitensor.sharding.rules import rows_of
from minitensor.uop import loops
from minitensor.uop import tensors as t
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS, ELEMENTWISE, PRIMITIVES
from minitensor.uop.records import Window
from test.common import close, devices, normal

X, Y = abs(normal(4, 6, 2)) + 0.5, abs(normal(4, 6, 2, seed=1)) + 0.5
INDEX = (abs(normal(4, 6, 2, seed=2)) * 100).astype(np.int32) % 6
PERMUTED = np.argsort(X, 1).astype(np.int32)
COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def resized(x, axis, size):
    return t.replaced(x.shape, axis, size)


# Each builds a primitive from sources of any size, so that it can be run on the parts too.
CASES = [
    *((lambda x, op=op: x.alu(op), [X]) for op in ELEMENTWISE if op <= Ops.ERF),
    *(
        (lambda x, y, op=op: x.alu(op, y), [X, Y])
        for op in (
            Ops.ADD,
            Ops.SUB,
            Ops.MUL,
            Ops.DIV,
            Ops.FLOORDIV,
            Ops.MOD,
            Ops.REM,
            Ops.POW,
            Ops.MAX,
            Ops.MIN,
            *COMPARISONS,
        )
    ),
    *(
        (lambda x, y, op=op: x.alu(op, y), [INDEX, PERMUTED + 1])
        for op in (Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR)
    ),
    (lambda x, y: UOp(Ops.THREEFRY, dtypes.uint32, (x, y)), [INDEX.astype(np.uint64)] * 2),
    (lambda x, y, z: x.fma(y, z), [X, Y, X]),
    (lambda x: x * 3.0, [X]),
    (lambda x: x.alu(Ops.CHECK, UOp.const(6)), [INDEX]),
    (lambda c, x, y: c.where(x, y), [X > 1, X, Y]),
    *(
        (lambda x, dtype=dtype: x.cast(dtype), [X])
        for dtype in (dtypes.float64, dtypes.float16, dtypes.int32, dtypes.bool)
    ),
    (lambda x: x.bitcast(dtypes.int32), [X]),
    (lambda x: x.reshape(-1, x.shape[2]), [X]),
    (lambda x: x.reshape(x.shape[0], -1, 3, x.shape[2]), [X]),
    (lambda x: x.expand(resized(x, 1, 5)), [X[:, :1]]),
    (lambda x: t.permute(x, (2, 0, 1)), [X]),
    (lambda x: t.flip(x, [1]), [X]),
    (lambda x: t.pad(x, (0, 1, 0), resized(x, 1, 9)), [-X]),
    (lambda x: t.narrow(x, 1, 1, 4), [X]),
    (lambda x: t.window(x, [Window(1, 3, 2, 1, 1, 1)]), [-X]),
    (lambda x: t.fold(x, [Window(1, 2)], (x.shape[0], 7)), [X]),
    (lambda x, y: t.cat([x, y], 1), [X, Y]),
    (lambda x, y: t.update(x, y, (0, 1, 0), (1, 2, 1)), [X, Y[:, :2]]),
    *(
        (lambda x, op=op: t.reduce(x, op, (0, 2)), [X])
        for op in (Ops.ADD, Ops.MAX, Ops.MIN, Ops.MUL)
    ),
    (lambda x, y: t.dot(x, y, (0, 1, 2), (0, 3, 2), (3, 0, 1)), [X, Y]),
    (lambda x, i: t.gather(x, i, 1), [X, INDEX]),
    (lambda x, i, y: t.scatter(x, i, y, 1, Ops.ADD), [X, INDEX, Y]),
    (lambda x, i, y: t.scatter(x, i, y, 1, None), [X, PERMUTED[:, :4], Y[:, :4]]),
    *(
        (lambda x, i, y, op=op: t.scatter(x, i, y, 1, op), [X, INDEX, Y])
        for op in (Ops.MUL, Ops.MAX, Ops.MIN)
    ),
    *((lambda x, op=op: t.scan(x, op, 1), [X]) for op in (Ops.ADD, Ops.MAX, Ops.MIN)),
    (lambda x, y: t.recurrence(x, y, 1), [X, Y]),
    (lambda x: t.sort(x, 1), [INDEX]),
    (lambda x: UOp(Ops.CONTIGUOUS, x.dtype, (x,)), [X]),
]


def build(primitive, arrays):
    return primitive(*(Tensor(array).uop for array in arrays))


def halves(array, placement, seed):
    """What each of two devices holds."""
    if isinstance(placement, Shard):
        return np.split(array, 2, placement.dim)
    if placement == Replicate():
        return [array, array]
    noise = normal(*array.shape, seed=seed + 5).astype(array.dtype)
    if placement.op in ("sum", "prod"):
        return [array - noise, noise] if placement.op == "sum" else [array / noise, noise]
    worse = array + (-1 if placement.op == "max" else 1)
    return [np.where(noise > 0, array, worse), np.where(noise > 0, worse, array)]


@pytest.mark.parametrize(("primitive", "arrays"), CASES)
def test_each_row_holds_on_the_parts(primitive, arrays):
    node = build(primitive, arrays)
    expected, rows = Tensor(node).numpy(), rows_of(node)
    assert rows
    for row in rows:
        if any(
            isinstance(p, Partial) and x.op is Ops.CONST
            for p, x in zip(row.inputs, node.src, strict=True)
        ):
            continue  # a constant cannot be given in parts here; the rows with two tensors cover it
        if node.op is Ops.SCATTER and row.output == Shard(node.arg.axis):
            # A part must know where it starts, so this row is run on devices.
            base, *rest = (Tensor(array).to(devices(2)) for array in arrays)
            whole = Tensor(
                primitive(base.shard(devices(2), row.output.dim).uop, *(x.uop for x in rest))
            )
            assert whole.placement == (row.output,)
            close(whole, expected)
            continue
        parts = [
            halves(array, p, n)
            for n, (array, p) in enumerate(zip(arrays, row.inputs, strict=False))
        ]
        results = [Tensor(build(primitive, own)).numpy() for own in zip(*parts, strict=True)]
        if isinstance(row.output, Shard):
            close(np.concatenate(results, row.output.dim).astype(float), expected.astype(float))
        else:
            close(functools.reduce(COMBINE[row.output.op], results), expected, 1e-4)


def test_each_row_of_a_slice_holds_on_the_parts():
    """It has a value only in a loop, so this takes the last one as a carry."""

    def last(array):
        return scan(lambda _, x: (x, None), array[0] * 0, array)[0].numpy()

    rows = rows_of(loops.slice_at(Tensor(X).uop, loops.new_counter(len(X))))
    assert len(rows) == 2
    for row in rows:
        parts = [last(part) for part in halves(X, row.inputs[0], 0)]
        close(np.concatenate(parts, row.output.dim), X[-1], 0)


def test_every_primitive_is_checked_and_has_a_gradient_rule():
    assert {build(*case).op for case in CASES} | {Ops.SLICE} == PRIMITIVES


def derived(function, *shapes):
    return {
        str(rule) for rule in parallel.sharding_rules(function, *(Tensor.empty(s) for s in shapes))
    }


def test_matmul_splits_by_rows_columns_or_the_contracted_axis():
    rules = derived(Tensor.matmul, (4, 6), (6, 8))
    assert rules == {
        *("R, R -> R", "S(0), R -> S(0)", "R, S(1) -> S(1)", "S(1), S(0) -> P(sum)"),
        *("P(sum), R -> P(sum)", "R, P(sum) -> P(sum)"),
    }


@pytest.mark.parametrize("function", [Tensor.softmax, Tensor.layernorm, nn.LayerNorm(8)])
def test_normalisations_split_by_their_batch_axes(function):
    assert derived(function, (4, 6, 8)) == {"R -> R", "S(0) -> S(0)", "S(1) -> S(1)"}


def test_attention_splits_by_batch_and_heads():
    rules = derived(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True), *[(2, 4, 6, 8)] * 3
    )
    assert {"S(0), S(0), S(0) -> S(0)", "S(1), S(1), S(1) -> S(1)", "S(2), R, R -> S(2)"} <= rules
    assert not any(rule.split(", ")[1] in ("S(2)", "S(3)") for rule in rules)


def test_a_users_function_gets_the_column_then_row_split():
    rules = derived(lambda x, up, down: (x @ up).gelu() @ down, (4, 6), (6, 8), (8, 6))
    assert "R, S(1), S(0) -> P(sum)" in rules
    assert not any(rule.startswith("S(1)") for rule in rules)


def test_deriving_rules_leaves_a_model_as_it_was():
    norm = nn.BatchNorm(3)
    with Tensor.train():
        assert derived(lambda x: norm(x).realize(), (4, 3, 2)) == {"R -> R", "S(1) -> S(1)"}
    assert norm.running_mean.tolist() == [0, 0, 0]
