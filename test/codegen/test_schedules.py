"""Every schedule that a family offers gives NumPy's answer, and BEAM takes only better ones."""

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch

from minitensor import Context, Tensor, Variable, codegen
from minitensor.codegen.cpu.rows import PLAIN, RowConfig
from minitensor.codegen.cpu.transpose import Transposition
from minitensor.codegen.cpu.winograd import Winograd
from minitensor.codegen.loops.builder import Builder
from minitensor.runtime.backend import target_of
from minitensor.uop.rewrite import substitute
from test.common import close, counted, forgetting_everything, kernels_of, normal


def convolved(x, w):
    if isinstance(x, Tensor):
        return x.conv2d(w, padding=1).relu()
    return torch.conv2d(torch.tensor(x), torch.tensor(w), padding=1).relu()


def attended(x):
    if isinstance(x, Tensor):
        return x.scaled_dot_product_attention(x, x)
    return torch.nn.functional.scaled_dot_product_attention(*[torch.tensor(x)] * 3)


# Each runs on tensors and on arrays.
CASES = {
    "product": (lambda a, b: a @ b, (37, 1100), (1100, 150)),
    "left transposed": (lambda a, b: a.T @ b, (431, 133), (431, 259)),
    "right transposed": (lambda a, b: a @ b.T, (5, 1131), (70, 1131)),
    "deep convolution": (convolved, (2, 131, 5, 7), (37, 131, 3, 3)),
    "transposes": (lambda a, b: a + b.T * (b.T > 0), (131, 47), (47, 131)),
    "leading sum": (lambda a: a.sum(0), (1031, 29)),
    "wide sum": (lambda a: a.sum(0), (53, 4201)),
    "middle maximum": (lambda a: a.max(1), (9, 1100, 251)),
    "vector and matrix": (lambda a, b: a @ b, (389,), (389, 1201)),
    "two passes": (lambda a: a - a.sum(1).reshape(-1, 1), (19, 333)),
    "attention": (attended, (2, 77, 20)),
}


def check(name):
    function, *shapes = CASES[name]
    arrays = [normal(*shape) for shape in shapes]
    close(function(*map(Tensor, arrays)), function(*arrays))


@pytest.mark.parametrize("steps", [0, 1, 2, 4])
@pytest.mark.parametrize("name", CASES)
def test_a_walk_through_the_neighbours_keeps_the_answer(name, steps, monkeypatch):
    choose, rng = codegen.choose, random.Random(f"{name}{steps}")

    def wandering(kernel, target, optimise):
        kernel, schedule = choose(kernel, target, optimise)
        for _ in range(steps):
            schedule = rng.choice([*schedule.neighbours(kernel, target)] or [schedule])
        return kernel, schedule

    monkeypatch.setattr(codegen, "choose", wandering)
    with forgetting_everything():
        check(name)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_transposes_of_each_width(dtype):
    array = (normal(3, 37, 70) * 9).round().astype(dtype)
    assert np.array_equal(Tensor(array).permute(0, 2, 1).contiguous().numpy(), array.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 47, 49, 203])
def test_scalars_packed_for_several_tiles_end_where_the_rows_do(rows, dtype):
    a, b = ((normal(2, 210, width) * 2).round().clip(-1, 1) for width in (203, 150))
    left, right = (Tensor(x).cast(dtype).realize() for x in (a, b))
    product = left[:, :, : Variable("rows", 1, 203).bind(rows)].transpose(1, 2) @ right
    assert np.array_equal(product[:, :rows].numpy(), a[:, :, :rows].swapaxes(1, 2) @ b)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64])
def test_a_rows_last_lanes_are_stored_and_their_neighbours_are_not(dtype):
    expected = (normal(7, 6, 20) * 3).astype(dtype)
    canvases, values = [Tensor(x) for x in expected], (normal(6, 20) * 3).astype(dtype)
    for at, canvas in enumerate(canvases):
        canvas[:, 1 : 10 + at] = Tensor(values[:, : 9 + at].copy())
        expected[at, :, 1 : 10 + at] = values[:, : 9 + at]
    Tensor.realize(*canvases)
    assert np.array_equal([canvas.numpy() for canvas in canvases], expected)


def test_a_convolution_leaves_its_transposing_to_a_map():
    kernels = kernels_of(lambda: check("deep convolution"))
    target = codegen.Target("avx2", 32, 16)
    kinds = [type(codegen.choose(kernel, target, True)[1]) for kernel in kernels]
    assert kinds[-2:] == [Winograd, Transposition]


@dataclasses.dataclass(frozen=True)
class Offer:
    """A schedule with just one neighbour."""

    own: object
    other: object

    def lower(self, kernel):
        return self.own.lower(kernel)

    def neighbours(self, kernel, target):
        return [self.other]


class Wrong:
    """Very fast, because it does a single row."""

    def lower(self, kernel):
        (row,) = kernel.rows
        first = row.with_src(row.src[0] // row.src[0].arg)
        stores = tuple(substitute(kernel.stores, {row: first}))
        return PLAIN.lower(dataclasses.replace(kernel, rows=(first,), stores=stores))


VECTORS = RowConfig(vector_axis=0, lanes=16, parts=1)


@pytest.mark.parametrize(
    ("default", "other", "winner"),
    [(PLAIN, VECTORS, "RowConfig"), (VECTORS, PLAIN, "Offer"), (VECTORS, Wrong(), "Offer")],
    ids=["vectors win", "scalars lose", "a wrong one is refused"],
)
def test_beam_takes_only_what_is_right_and_faster(default, other, winner, monkeypatch, capsys):
    monkeypatch.setattr(codegen, "choose", lambda kernel, *_, **__: (kernel, Offer(default, other)))
    array = normal(1 << 18)
    with forgetting_everything(), Context(BEAM=1, DEBUG=1):
        close(Tensor(array).tanh(), np.tanh(array))
    assert f"schedules: {winner}(" in capsys.readouterr().err


def test_beam_remembers_its_winner(tmp_path):
    a = Tensor(normal(150, 150))
    for compiles in (1, 0):
        product = a @ a
        with forgetting_everything(tmp_path), Context(BEAM=1):
            assert counted("compile_count", product) == compiles
        close(product, normal(150, 150) @ normal(150, 150))


@pytest.mark.parametrize("count", [1, 5, 40])
def test_rows_of_a_large_table_are_prefetched_and_right(count):
    table = normal(60_000, 37)
    ids = np.random.default_rng(count).integers(-60_000, 60_000, (3, count))
    rows, expected = Tensor(table)[Tensor(ids)], table[ids]
    with forgetting_everything(), mock.patch.object(Builder, "prefetch", autospec=True) as prefetch:
        (rows * 3).realize()
    assert prefetch.called
    assert np.array_equal((rows * 2).numpy(), expected * 2)
    padded = np.pad(expected, ((1, 0), (2, 3), (0, 0)))
    assert np.array_equal(rows.pad(((1, 0), (2, 3), (0, 0))).numpy(), padded)
    for axis in (1, 2):
        assert np.array_equal(rows.max(axis).numpy(), expected.max(axis))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_vector_meets_a_transposed_matrix_in_the_order_of_its_memory(dtype):
    x, w = Tensor(normal(576)), Tensor(normal(300, 576)).cast(dtype).realize()
    (kernel,) = kernels_of((y := x @ w.T).realize)
    assert kernel.name.endswith("300x576")
    close(y, w.numpy().astype(np.float64) @ x.numpy(), 1e-4)


@pytest.mark.parametrize("rows", [128, 129, 130, 131])
def test_rows_that_are_reduced_in_streams(rows):
    a, b, x, start = normal(rows, 523), normal(2, rows, 523)[1], normal(523), normal(rows)
    total = Tensor(start)
    total += Tensor(a) @ Tensor(x)
    (kernel,) = kernels_of(total.realize)
    assert codegen.choose(kernel, target_of("LLVM"), True)[1].streams == 4
    close(total, start + a.astype(np.float64) @ x, 1e-4)
    close((Tensor(a) * Tensor(b)).sum(1), (a * b).sum(1, np.float64), 1e-4)
    assert np.array_equal(Tensor(a).max(1).numpy(), a.max(1))
    assert np.array_equal(Tensor(a).pad((0, 0, 1, 2)).min(1).numpy(), [0, *a.min(1), 0, 0])
