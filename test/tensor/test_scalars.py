"""Numbers and Variables that a tensor's dtype cannot hold: the exact result, or a refusal."""

import math
import operator

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, Variable, dtypes
from minitensor.errors import DTypeError

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def variable(value):
    return Variable("n", min(value, 1), max(value, 1)).bind(value)


either_form = pytest.mark.parametrize("form", [int, variable])


def ends(dtype):
    return [int(np.iinfo(dtype).min), 5, int(np.iinfo(dtype).max)]


@either_form
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_integer_ops_with_a_number_above_the_dtype(dtype, form):
    values = ends(dtype)
    x, n = Tensor(values, dtype=dtype), 2 * values[-1] + 2 + (1 << np.iinfo(dtype).bits)
    pairs = [
        (x // form(n), [v // n for v in values]),
        (x.idiv(form(n)), [0, 0, 0]),
        (x.fmod(form(n)), values),
        (x.mod(form(n), reverse=True), [n % v if v else 0 for v in values]),
        (x >> form(n), [-(v < 0) for v in values]),
        (x << form(n), [0, 0, 0]),
        (x.minimum(form(n)), values),
        (x.maximum(form(-n)), values),
        (x.clamp(form(-n), form(n)), values),
        (x.clamp(6, form(n)), [6, 6, values[-1]]),
        (x.hardtanh(form(-n), 4), [values[0], 4, 4]),
    ]
    assert all(result.dtype is x.dtype for result, _ in pairs)
    assert Tensor.stack([result for result, _ in pairs]).tolist() == [want for _, want in pairs]


@either_form
def test_results_that_fit_beside_a_number_that_does_not(form):
    x = Tensor([45, 200], dtype="uint8")
    results = [x % form(256), x + form(-40), x.sub(form(300), reverse=True), x & form(0xFF0F)]
    assert Tensor.stack(results).tolist() == [[45, 200], [5, 160], [255, 100], [13, 8]]


@pytest.mark.parametrize(
    ("dtype", "number", "form"),
    [
        ("uint8", 261, int),
        ("uint8", -1, variable),
        ("int32", 2**32 + 5, variable),
        ("int32", 2**64 + 5, int),
        ("int64", 2**63, int),
        ("int64", -(2**63) - 1, int),
        ("uint64", 2**64, int),
        ("uint64", -1, variable),
    ],
)
def test_integers_are_compared_by_value(dtype, number, form):
    values = ends(dtype)
    results = [compare(Tensor(values, dtype=dtype), form(number)) for compare in COMPARISONS]
    assert Tensor.stack(results).tolist() == [[f(v, number) for v in values] for f in COMPARISONS]


def test_signed_and_unsigned_tensors_are_compared_by_value():
    a, b = [-1, -1, 7, 7], [2**64 - 1, 0, 7, 2**63]
    results = [f(Tensor(a, dtype="int64"), Tensor(b, dtype="uint64")) for f in COMPARISONS]
    assert Tensor.stack(results).tolist() == [list(map(f, a, b)) for f in COMPARISONS]
    larger = Tensor(a, dtype="int64").maximum(Tensor(b, dtype="uint64"))
    assert larger.tolist() == list(map(max, a, b))


@pytest.mark.parametrize(
    ("dtype", "number"),
    [("float16", 1e5), ("float16", 1e-9), ("float16", 2049), ("float32", 1e40), ("float32", 1e-50)],
)
def test_floats_are_compared_with_a_number_that_they_would_round_away(dtype, number):
    values = [0.0, 2048.0, math.inf]
    results = [compare(Tensor(values, dtype=dtype), number) for compare in COMPARISONS]
    assert Tensor.stack(results).tolist() == [[f(v, number) for v in values] for f in COMPARISONS]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_float_equals_the_number_that_it_was_made_from(dtype):
    assert (Tensor([0.1], dtype=dtype) == 0.1).item()


@either_form
def test_float16_arithmetic_with_a_large_number(form):
    x, small, n = Tensor([-49152.0], dtype="half"), Tensor([0.25], dtype="half"), form(98304)
    pairs = [
        (x + n, 49152),
        (-x - n, -49152),
        (small * n, 24576),
        (x / n, -0.5),
        (x.div(n, reverse=True), -2),
        (x % n, 49152),
        (x.div(n, True, "floor"), -2),
        (x.idiv(n, True), -2),
        (small.pow(n, reverse=True), 98304**0.25),
        (x.lerp(n, 0.5), 24576),
        (small.lerp(small * 2, n), 24576),
        ((-small * 4) ** (n + 1), -1),
    ]
    assert all(result.dtype is dtypes.float16 for result, _ in pairs)
    results = Tensor.cat([result for result, _ in pairs]).numpy()
    np.testing.assert_allclose(results, [want for _, want in pairs], rtol=1e-3)


def test_float32_arithmetic_with_a_number_beyond_it():
    x = Tensor([1e30])
    results = Tensor.cat(x / 1e40, x * 1e-50, x * 1e-44, x / 2**150, Tensor([10**9]) / 1e40)
    assert results.dtype is dtypes.float32
    expected = [1e-10, 1e-20, 1e-14, 1e30 / 2**150, 1e-31]
    np.testing.assert_allclose(results.numpy(), expected, rtol=1e-6)


STORING = {
    "maximum": lambda x, n: x.maximum(n),
    "clamp": lambda x, n: x.clamp(n),
    "where": lambda x, n: (x > 1).where(x, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "masked_select": lambda x, n: x.masked_select(x > 1, size=2, fill_value=n),
    "scatter": lambda x, n: x.scatter(0, Tensor([0]), n),
    "assign": lambda x, n: x.assign(n),
    "element": lambda x, n: operator.setitem(x, 0, n),
    "slice": lambda x, n: operator.setitem(x, slice(2), n),
    "tensor": lambda x, n: Tensor(n, dtype=x.dtype),
    "arange": lambda x, n: Tensor.arange(n + 1, dtype=x.dtype),
    "dividend": lambda x, n: x.div(n, True, "floor"),
    "shifted": lambda x, n: x.rshift(n, reverse=True),
    "base": lambda x, n: x.pow(n, reverse=True),
    "modulus": lambda x, n: x % n,
}
STORING_A_CONSTANT = {
    "pad": lambda x, n: x.pad((1, 0), value=n),
    "full": lambda x, n: x.full_like(n),
    "list": lambda x, n: Tensor([1, n], dtype=x.dtype),
    "floats": lambda x, n: Tensor([1.0, n + 0.5], dtype=x.dtype),
    "linspace": lambda x, n: Tensor.linspace(0, n, 3, dtype=x.dtype),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, int) for name in STORING | STORING_A_CONSTANT] + [(name, variable) for name in STORING],
)
def test_a_number_that_the_result_cannot_hold_is_refused(name, form):
    op = (STORING | STORING_A_CONSTANT)[name]
    op(Tensor([1, 2, 3], dtype="int8"), form(127))
    with pytest.raises(DTypeError, match=r"128.* does not fit dtypes.int8.* 127"):
        op(Tensor([1, 2, 3], dtype="int8"), form(128))


@pytest.mark.parametrize("op", [operator.floordiv, operator.mod, Tensor.minimum])
def test_a_negative_number_that_makes_unsigned_results_negative_is_refused(op):
    with pytest.raises(DTypeError, match="-3 does not fit"):
        op(Tensor([5], dtype="uint8"), -3)


def test_a_mask_times_a_number_beyond_int32_is_refused():
    with pytest.raises(DTypeError, match=r"does not fit dtypes\.int32"):
        Tensor([True]) * 2**40


def test_a_large_odd_exponent_keeps_the_sign():
    assert (Tensor([-1.0]) ** (2**24 + 1)).tolist() == [-1]


def test_a_large_variable_is_written_whole():
    x = Tensor([0, 0], dtype="int64")
    x[1] = variable(2**40)
    assert x.tolist() == [0, 2**40]


def test_a_replay_refuses_a_variable_that_no_longer_fits():
    x, n = Tensor([1, 2], dtype="int8"), Variable("n", 0, 1000)
    raised = TinyJit(lambda x, n: x.maximum(n))
    assert [raised(x, n.bind(v)).tolist() for v in (5, 6, 127)] == [[v, v] for v in (5, 6, 127)]
    with pytest.raises(DTypeError, match="128 does not fit"):
        raised(x, n.bind(128))
