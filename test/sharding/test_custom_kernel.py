"""Custom kernels, on arguments that are part sharded and part copied."""

import numpy as np
import pytest
from custom_kernel import RULES, gemm, gemm_gradient

from minitensor import Context, Mesh, Replicate, Shard, Tensor, TinyJit, dtypes
from minitensor.dtype import AddrSpace
from minitensor.errors import CompileError, IndexingError, MinitensorError, ShardingError
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import AxisType
from test.common import BACKENDS, close, counted, devices, normal


def test_the_documented_call():
    devs = ("CPU:0", "CPU:1")
    rows = Tensor.randn(16, 16).shard_(devs, axis=0)
    weights = Tensor.randn(16, 16).to(devs)
    out = Tensor(Tensor.empty(8, 16, device=devs).uop.multi(0), device=devs)
    out = Tensor.custom_kernel(out, rows, weights, fxn=gemm)[0]
    assert (counted("bytes_moved", out), out.placement) == (0, (Shard(0),))
    close(out, rows.numpy() @ weights.numpy())


FORMS = {
    "realized": lambda w: w.realize(),
    "lazy": lambda w: w * 2 - w,
    "contiguous": lambda w: (w + 0).contiguous(),
    "transposed": lambda w: w.T.contiguous().T,
}
LAYOUTS = {
    "even": (Mesh(devices(2), dp=2), 6, {}),
    "uneven": (Mesh(devices(3), dp=3), 7, {}),
    "empty": (Mesh(devices(4), dp=4), 3, {}),
    "grid": (Mesh(devices(6), dp=2, tp=3), 5, {"tp": 1}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_forward_backward_and_jitted(form, layout):
    mesh, count, columns = LAYOUTS[layout]
    w = Tensor(normal(4, 5)).shard_(mesh, **columns).requires_grad_()

    @TinyJit
    def step(x):
        w.grad = None
        out = Tensor.empty(count, 5).shard(mesh, dp=0, **columns)
        y = Tensor.custom_kernel(out, x, FORMS[form](w), fxn=gemm, grad_fxn=gemm_gradient)[0]
        y.square().sum().backward()
        return y

    for seed in range(4):
        array = normal(count, 4, seed=seed)
        x, expected = Tensor(array).shard_(mesh, dp=0).requires_grad_(), array @ normal(4, 5)
        close(step(x), expected)
        close(w.grad, 2 * array.T @ expected)
        close(x.grad, 2 * expected @ normal(4, 5).T)


def test_the_kernel_is_built_once_per_shape_and_not_for_empty_outputs():
    seen = []
    out, a = (Tensor.ones(5, 2).shard(devices(4), 0) for _ in range(2))
    result = out.custom_kernel(
        a, Tensor.ones(2, 2), fxn=lambda *p: seen.append(p[0].shape) or gemm(*p)
    )
    assert (result[0].tolist(), seen) == ([[2, 2]] * 5, [(2, 2), (1, 2)])
    assert out.tolist() == [[1, 1]] * 5


@pytest.mark.parametrize("count", [2, 5])
def test_a_split_sum_needs_a_partial_rule(count):
    a, b = (
        Tensor(normal(3, 4)).shard(devices(count), 1),
        Tensor(normal(4, 2)).shard(devices(count), 0),
    )
    out = Tensor.empty(3, 2, device=devices(count))
    with pytest.raises(ShardingError, match=r"rules=\[\(Partial\(\), Shard\(1\), Shard\(0\)\)\]"):
        out.custom_kernel(a, b, fxn=gemm)
    results = out.custom_kernel(a, b, fxn=gemm, rules=RULES)
    close(results[0], normal(3, 4) @ normal(4, 2))
    assert [x.placement for x in results] == [(Replicate(),), (Shard(1),), (Shard(0),)]
    close(out.custom_kernel(a, b, fxn=gemm, rules=RULES[:1])[0], normal(3, 4) @ normal(4, 2))


def test_several_outputs_with_their_gradients(make):
    def kernel(double, root, x):
        i, x = UOp.range(x.size, 0, AxisType.GLOBAL), x.flatten()
        stores = double.flatten()[i].store(2 * x[i]), root.reshape(-1)[i].store(x[i].sqrt())
        return UOp.group(*stores).end(i).sink()

    def gradient(of_double, of_root, call):
        return (
            None,
            None,
            (Tensor(of_double) * 2 + Tensor(of_root) / Tensor(call.src[2]).sqrt() / 2).uop,
        )

    array = abs(normal(301, 3)) + 1
    x = make(array, requires_grad=True)
    double, root, same = x.empty_like().custom_kernel(
        x.empty_like(), x, fxn=kernel, grad_fxn=gradient
    )
    close(root, np.sqrt(array))
    close((double + 3 * root + same).sum().gradient(x)[0], 3 + 1.5 / np.sqrt(array))
    close(double.sum().gradient(x)[0], np.full_like(array, 2))


@pytest.mark.parametrize("space", [AddrSpace.REG, AddrSpace.LOCAL])
def test_the_builders_write_a_softmax(make, space):
    def softmax(out, x):
        row = UOp.range(x.shape[0], 0, AxisType.GLOBAL)
        k, j = UOp.range(x.shape[1], 1, AxisType.REDUCE), UOp.range(x.shape[1], 2, AxisType.UPCAST)
        line = x[row, :]
        top = UOp.placeholder((1,), x.dtype.base, 0, addrspace=space).after(row)[0].set(-1e30)
        top = top[0].set(top.after(k)[0].maximum(line[k]), end=k)
        total = UOp.placeholder((1,), dtypes.float32, 1, addrspace=space).after(row)[0].set(0)
        total = total[0].set(total.after(k)[0] + (line[k] - top[0]).exp2(), end=k)  # k again
        value = (line[j] - top[0] - total[0].log2()).exp2()
        return (
            out[row, j]
            .store(j.eq(0).where(j.cast(dtypes.int32), value))
            .end(row, j)
            .sink()
            .simplify()
        )

    array = normal(9, 21)
    expected = 2**array / (2**array).sum(1, keepdims=True) * (np.arange(21) > 0)
    close(make(array).empty_like().custom_kernel(make(array), fxn=softmax)[0], expected)


def test_a_kernel_updates_in_order_and_the_argument_keeps_its_value():
    def prefix_sums(x):
        i = UOp.range(x.numel() - 1, 0)
        return x[i + 1].set(x.after(i)[i] + x.after(i)[i + 1], end=i).sink()

    x = Tensor([1, 2, 3, 4])
    assert (x.custom_kernel(fxn=prefix_sums)[0].tolist(), x.tolist()) == (
        [1, 3, 6, 10],
        [1, 2, 3, 4],
    )
    assert x.custom_kernel(fxn=lambda x: UOp.sink())[0].tolist() == [1, 2, 3, 4]


def test_mistakes_raise_at_the_call():
    x, i = Tensor.ones(4), UOp.range(4, 0)
    with pytest.raises(IndexingError, match=r"from 1 to 4 .* size 4"):
        x.custom_kernel(fxn=lambda x: x[i + 1].store(0).end(i).sink())
    with pytest.raises(CompileError, match="must return a SINK"):
        x.custom_kernel(fxn=lambda x: x[i].store(0).end(i))
    with pytest.raises(CompileError, match="outside their end"):
        x.custom_kernel(fxn=lambda x: x[i].store(0).sink())
    with pytest.raises(ShardingError, match="a placement for each"):
        x.custom_kernel(fxn=lambda x: UOp.sink(), rules=[(Shard(1),)])
    with pytest.raises(MinitensorError, match="no grad_fxn"):
        x.requires_grad_().custom_kernel(fxn=lambda x: x[0].store(0).sink())[0].sum().backward()


def test_an_index_from_data_is_checked_when_the_kernel_runs():
    def mark(out, index):
        return out[index[0]].store(1).sink()

    assert Tensor.zeros(3).custom_kernel(Tensor([2]), fxn=mark)[0].tolist() == [0, 0, 1]
    with pytest.raises(IndexingError):
        Tensor.zeros(3).custom_kernel(Tensor([3]), fxn=mark)[0].tolist()


@pytest.mark.parametrize(
    "move", [lambda x: x.flip(0), lambda x: x.roll(1, 0), lambda x: x[[3, 1, 0, 2]]]
)
def test_an_argument_that_was_moved_across_its_split_keeps_that_split(move):
    array, out = normal(4, 4), Tensor.empty(4, 4).shard(Mesh(devices(2), dp=2), dp=0)
    result = out.custom_kernel(move(Tensor(array).shard(devices(2), 0)), Tensor.eye(4), fxn=gemm)[0]
    close(result, move(Tensor(array)))


def test_a_list_of_devices_beside_a_mesh_of_them():
    a = Tensor(normal(8, 4)).shard(Mesh(devices(4), a=2, b=2), axis=0)
    out = Tensor.empty(8, 4).shard(a.device, 0)
    close(out.custom_kernel(a, Tensor.eye(4), fxn=gemm)[0], normal(8, 4))


def test_threads_do_not_share_a_loop_whose_output_is_read_before_it():
    def by_first(x):
        i, first = UOp.range(x.size, 0, AxisType.GLOBAL), abs(+x[0])
        return x[i].store(x[i] / first + 2 ** i.cast("float32") * 0).end(i).sink()

    assert Tensor([2.0] * 8).custom_kernel(fxn=by_first)[0].tolist() == [1] * 8


def test_set_on_a_part_returns_the_whole_buffer():
    kernel = Tensor.zeros(2, 2).custom_kernel(fxn=lambda x: x[1, :][0].set(5)[0, 1].store(7).sink())
    assert kernel[0].tolist() == [[0, 7], [5, 0]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shift", [lambda i: 1 << i, lambda i: 1000 >> i, lambda i: i << i])
def test_shifts_by_a_counter_have_64_bits(backend, shift):
    def fill(out):
        i = UOp.range(out.size, 0)
        return out[i].store(shift(i)).end(i).sink()

    with Context(**BACKENDS[backend]):
        (out,) = Tensor.empty(50, dtype=dtypes.int64).custom_kernel(fxn=fill)
        assert out.tolist() == [shift(i) for i in range(50)]
