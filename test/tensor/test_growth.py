"""Every public op costs what its order says: at ten times the size, no counter grows faster.

An entry names an op, says how to call it at size `n`, and states the order of its operations and
of its memory. The size is put on the axis that the op works along. Ops that read no value run on
the NULL device, which counts work and compiles nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from minitensor import Context, GlobalCounters, Tensor, UOp
from minitensor.uop.ops import KernelInfo
from test.common import devices

# Room for another choice of kernels at the larger size. One more order would take a factor of 10.
SLACK = 2


def linear(n):
    return n


def searching(n):
    return n * math.log2(n)


def sorting(n):
    return n * math.log2(n) ** 2


def square(n):
    return n**2


def cube(n):
    return n**3


class Entry(NamedTuple):
    call: Callable  # of the inputs, after the size if `sized`
    inputs: Callable  # of the size: a shape, or a shape and a dtype, for each input
    work: Callable = linear  # operations, and bytes read and written
    memory: Callable = linear  # the peak, and bytes sent between devices
    size: int = 40_000  # past the rows that a kernel keeps in its cache, so both sizes fuse alike
    sized: bool = False
    reads: bool = False  # whether it needs values


ENTRIES = {}


def entry(names, call=None, inputs=lambda n: [(3, n)], **options):
    """`call` gets the op first. After a slash, a name tells one use of an op from another."""
    for name in names.split():
        op = getattr(Tensor, name.partition("/")[0])
        op = op.fget if isinstance(op, property) else op
        bound = op if call is None else lambda *args, op=op: call(op, *args)
        assert name not in ENTRIES
        ENTRIES[name] = Entry(bound, inputs, **options)


def given(*args, **kwargs):
    return lambda op, *inputs: op(*inputs, *args, **kwargs)


def integers(*shape):
    return shape, "int32"


def pair(n):
    return [(3, n), (3, n)]


def nothing(n):
    return []


def written(x, key, value):
    x = x * 2
    x[key] = value
    return x


def doubled(out, x):
    i = UOp.range(x.shape[0], 0)
    return out[i].store(x[i] * 2).end(i).sink(arg=KernelInfo(name="doubled"))


# Elementwise.
entry(
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 floor isfinite isinf isnan "
    "log log10 log1p log2 expm1 nan_to_num "
    "logical_not neg reciprocal round rsqrt sign sin sinh sqrt square tan tanh "
    "trunc celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish quick_gelu relu "
    "relu6 selu sigmoid silu softplus softsign swish bfloat16 bool double float half int long "
    "short clone contiguous contiguous_backward detach dropout"
)
entry("add sub mul div idiv mod fmod pow maximum minimum eq ne copysign logaddexp", inputs=pair)
entry("atan2 isclose allclose", inputs=pair)
entry("bitwise_and bitwise_or bitwise_xor lshift rshift", inputs=lambda n: [integers(n)] * 2)
entry("pow/integers", inputs=lambda n: [((n,), "int8")] * 2)
entry("bitwise_not", inputs=lambda n: [integers(n)])
entry("cast bitcast", given("float16"))
entry("clamp clip", given(0, 1))
entry("lerp", given(0.3), pair)
entry("where", lambda op, x, y: op(x > 0, x, y), pair)
entry("masked_fill", lambda op, x: op(x, x > 0, 1.0))

# Creation.
entry(
    "empty zeros ones arange rand randn randint normal uniform scaled_uniform glorot_uniform "
    "kaiming_uniform kaiming_normal",
    inputs=nothing,
    sized=True,
)
entry("full", lambda op, n: op((n,), 2.0), nothing, sized=True)
entry("linspace", lambda op, n: op(0, 1, n), nothing, sized=True)
entry("eye", inputs=nothing, sized=True, work=square, memory=square)
entry("randperm", inputs=nothing, sized=True, work=sorting)
entry("empty_like zeros_like ones_like rand_like randn_like")
entry("full_like", given(2.0))

# Movement.
entry("T transpose flatten squeeze")
entry("reshape view", given(-1, 3))
entry("permute", given(1, 0))
entry("unsqueeze flip", given(1))
entry("expand", given(2, -1, -1))
entry("unflatten", given(1, (4, -1)))
entry("rearrange", given("a (b c) -> c a b", c=4))
entry("repeat", lambda op, n, x: op(x, 1, n), lambda n: [(3, 5)], sized=True)
entry("repeat_interleave", lambda op, n, x: op(x, n, 1), lambda n: [(3, 5)], sized=True)
entry("roll", lambda op, n, x: op(x, n // 3, 1), sized=True)
entry("shrink", lambda op, n, x: op(x, (None, (1, n // 2))), sized=True)
entry("shrink_to", lambda op, n, x: op(x, None, n // 2), sized=True)
entry("pad_to", lambda op, n, x: op(x, None, 2 * n), sized=True)
for mode in ("constant", "reflect", "replicate", "circular"):
    entry(f"pad/{mode}", lambda op, n, x, mode=mode: op(x, (n // 2, n // 3), mode), sized=True)
entry("cat stack", given(dim=1), pair)
entry("cat/many stack/many", inputs=lambda n: [(64,)] * n, size=4)
entry("chunk", given(3, 1))
entry("split", lambda op, n, x: op(x, n // 3, 1), sized=True)
entry("unfold", given(1, 4, 2))
entry("unfold/long", lambda op, n, x: op(x, 1, n // 4, n // 8), sized=True)
entry("tril triu unbind")
entry("unbind/many", inputs=lambda n: [(n, 64)], size=8)
entry("narrow", lambda op, n, x: op(x, 1, 1, n // 2), sized=True)
entry("diagonal diag/matrix", inputs=lambda n: [(n, n)], work=square, memory=square)
entry("diag", inputs=lambda n: [(n,)], work=square, memory=square)
entry("meshgrid outer", inputs=lambda n: [(n,), (3,)])

# Reductions, scans and sorting.
entry(
    "sum prod max min mean var std var_mean std_mean any all argmax argmin logsumexp softmax "
    "softmin log_softmax layernorm cumsum cumprod cummax cummin logcumsumexp",
    given(1),
)
entry("normalize norm median")
entry("median/rows", given(1))
entry("searchsorted", inputs=pair, work=searching)
entry(
    "bincount",
    lambda op, n, x: op((x.detach() * n).int(), x),
    lambda n: [(n,)],
    sized=True,
    reads=True,
    size=1000,
)
entry("sort argsort", work=sorting)
entry("topk", lambda op, n, x: op(x, n // 2), sized=True, work=sorting)
entry("multinomial/one")
entry("multinomial", lambda op, n, x: op(x, n // 2), sized=True, work=sorting)
entry("multinomial/replacement", lambda op, n, x: op(x, n, True), sized=True, work=searching)
entry("nonzero", lambda op, n, x: op(x, size=n), sized=True)
entry("masked_select", lambda op, n, x: op(x, x > 0, size=n), sized=True)
entry("unique", given(True, True, True), lambda n: [(n,)], work=sorting, reads=True, size=1000)


# Indexing.
def indexed(n):
    return [(3, n), integers(3, n)]


entry("__getitem__/slice", given(np.s_[::2, ::-3]))
entry("__getitem__/rows", inputs=lambda n: [(n, 8), integers(n)])
entry("__getitem__/pairs", lambda op, x, at: op(x, (at, at)), indexed)
entry("__setitem__/slice", lambda _, x, y: written(x, np.s_[:, ::2], y[:, ::2]), pair)
entry("__setitem__/mask", lambda _, x: written(x, x > 0, 1.0))
entry("__setitem__/rows", lambda _, *args: written(*args), lambda n: [(n, 8), integers(n), (n, 8)])
entry("__setitem__/pairs", lambda _, x, at: written(x, (at, at), x), indexed)
entry("assign replace", lambda op, x, y: op(x.detach(), y * 2), pair)
entry("gather", lambda op, x, at: op(x, 1, at), indexed)
entry("scatter", lambda op, x, at: op(x, 1, at, x * 2), indexed)
for how in ("sum", "prod", "mean", "amax"):
    entry(f"scatter_reduce/{how}", lambda op, x, at, how=how: op(x, 1, at, x, how, False), indexed)
entry("index_select", lambda op, x, at: op(x, 1, at[0]), indexed)
entry("index_add", lambda op, x, at: op(x, 1, at[0], x * 2), indexed)
entry("one_hot", lambda op, n, at: op(at, n), lambda n: [integers(3)], sized=True)

# Products and decompositions.
entry("matmul dot", inputs=lambda n: [(n, n)] * 2, work=cube, memory=square, size=96)
entry("matmul/inner", inputs=lambda n: [(8, n), (n, 8)])
entry("linear", inputs=lambda n: [(n, 8), (8, 8), (8,)])
entry("einsum", lambda op, *xs: op("ij,jk,k->i", *xs), lambda n: [(3, n), (n, 4), (4,)])
entry("einsum/sums", lambda op, *xs: op("i,j->", *xs), lambda n: [(n,), (n,)])
entry("einsum/chain", lambda op, *xs: op("ia,ja,j->i", *xs), lambda n: [(n, 4), (n, 4), (n,)])
entry("conv2d conv_transpose2d", inputs=lambda n: [(2, 4, 6, n), (4, 4, 3, 3)])
entry(
    "conv2d/long conv_transpose2d/long",
    inputs=lambda n: [(1, 2, 2 * n), (2, 2, n)],
    work=square,
)
entry("scaled_dot_product_attention", inputs=lambda n: [(1, 2, n, 16)] * 3, work=square)
entry("rotary", given(0), lambda n: [(2, n, 8)])
entry("newton_schulz", given(2, (1.5, -0.5)), lambda n: [(n, 4)])
MATRICES = {"work": cube, "memory": square, "size": 96}
entry("cholesky inverse qr/square svd/square", inputs=lambda n: [(n, n)], **MATRICES)
entry("solve", inputs=lambda n: [(n, n)] * 2, **MATRICES)
entry("solve/many", inputs=lambda n: [(4, 4), (n, 4, 2)])
entry("qr/thin", given("reduced"), lambda n: [(n, 3)])
entry("svd/thin", given(False), lambda n: [(n, 2)])
entry("svd/wide", given(False), lambda n: [(2, n)])
entry("qr svd", inputs=lambda n: [(n, 2)], work=square, memory=square)


# Layers and losses.
def images(n):
    return [(1, 2, 8, n)]


entry("avg_pool2d max_pool2d", given(3, 2, padding=1), images)
entry("max_pool2d/indices", given(return_indices=True), images)
entry("avg_pool2d/whole max_pool2d/whole", lambda op, n, x: op(x, (8, n)), images, sized=True)
ADAPTIVE = "adaptive_avg_pool2d adaptive_max_pool2d"
entry(ADAPTIVE, lambda op, n, x: op(x, (3, n // 3)), images, sized=True)
entry(ADAPTIVE.replace(" ", "/few ") + "/few", given(3), images)
entry("mse_loss l1_loss huber_loss kl_div", inputs=pair)
entry("max_unpool2d", inputs=lambda n: [(1, 2, 8, n), integers(1, 2, 8, n)])
entry("grid_sample", inputs=lambda n: [(1, 2, 8, n), (1, 4, n, 2)])
entry("pixel_shuffle", given(2), lambda n: [(8, 2, n)])
for mode in ("linear", "nearest", "bicubic"):
    entry(f"interpolate/{mode}", lambda op, n, x, m=mode: op(x, (5, 2 * n), m), images, sized=True)
entry("ctc_loss", inputs=lambda n: [(n, 2, 5), integers(2, 7), integers(2), integers(2)])
entry("batchnorm", inputs=lambda n: [(n, 4), *[(4,)] * 4])
entry("binary_crossentropy binary_crossentropy_logits cross_entropy/probabilities", inputs=pair)
LABELLED = "cross_entropy nll_loss sparse_categorical_crossentropy"
entry(LABELLED, inputs=lambda n: [(3, n), integers(3)])
entry(LABELLED.replace(" ", "/rows ") + "/rows", inputs=lambda n: [(n, 5), integers(n)])

# Devices, and the user's own code.
entry("to", lambda op, x: op(x, devices(2)[1]))
entry("to_", lambda op, x: op(x.detach(), devices(2)[1]))
entry("shard", lambda op, x: op(x, devices(2), 1))
entry("shard_", lambda op, x: op(x.detach(), devices(2), 1))
entry("shard_like", lambda op, x, y: op(x, y.shard(devices(2), 1)), pair)
entry("shards", lambda op, x: op(x.shard(devices(2), 1)))
entry("sequential", given([Tensor.relu, Tensor.exp]))
entry(
    "custom_kernel",
    lambda op, x: op(x.empty_like(), x.detach(), fxn=doubled)[0],
    lambda n: [(n,)],
)

# Every entry goes through these.
MEASURING = "realize gradient backward"
# These compute nothing, or only copy a value from or to the host.
NO_KERNELS = (
    "data device dtype element_size from_dlpack from_shards from_url get_rng_state grad "
    "is_floating_point is_param is_param_ item manual_seed nbytes ndim no_grad numel numpy "
    "placement requires_grad requires_grad_ set_rng_state shape size tolist train training uop"
)


def counters(results, inputs):
    """What computing the tensors costs. The peak includes the inputs."""
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device.copy()
    Tensor.realize(*results)
    peaks = GlobalCounters.mem_peak_per_device
    rise = sum(peak - before.get(device, 0) for device, peak in peaks.items())
    return {
        "operations": GlobalCounters.global_ops,
        "bytes": GlobalCounters.global_mem,
        "peak": rise + sum(x.nbytes() for x in inputs),
        "sent": GlobalCounters.bytes_moved,
    }


def made(spec, reads):
    shape, dtype = spec if isinstance(spec[-1], str) else (spec, "float32")
    x = Tensor.rand(shape) if reads else Tensor.empty(shape, dtype=dtype)
    return x.realize().requires_grad_(dtype == "float32")


def measured(case, n):
    """The counters of the forward pass, and of the gradients together with what they need of it."""

    def results():
        returned = case.call(*[n] * case.sized, *inputs)
        return list(returned) if isinstance(returned, tuple | list) else [returned]

    with Context(**({} if case.reads else {"DEV": "NULL"})), Tensor.train():
        inputs = [made(spec, case.reads) for spec in case.inputs(n)]
        costs = {"forward": counters(results(), inputs)}
        # Squared, so that the gradient that comes back is no constant.
        losses = [y.square().sum().to(None) for y in results() if y.uop.needs_grad]
        if losses:
            sum(losses).backward()
            costs["backward"] = counters([x.grad for x in inputs if x.grad is not None], inputs)
    return costs


def excesses(case):
    small, large = measured(case, case.size), measured(case, 10 * case.size)
    found = []
    for direction, costs in large.items():
        for counter, cost in costs.items():
            order = case.work if counter in ("operations", "bytes") else case.memory
            before = small[direction][counter]
            # An op that is free at one size may take a pass over its elements at another.
            if cost > SLACK * max(before, case.size) * order(10 * case.size) / order(case.size):
                found.append(f"{direction} {counter}: from {before} to {cost}")
    return found


@pytest.mark.parametrize("name", ENTRIES)
def test_cost_grows_no_faster_than_the_stated_order(name):
    assert not excesses(ENTRIES[name])


def test_every_public_op_has_an_entry():
    public = {name for name in dir(Tensor) if not name.startswith("_")}
    listed = {name.partition("/")[0] for name in ENTRIES} | {*f"{MEASURING} {NO_KERNELS}".split()}
    assert public <= listed, f"state the order of {sorted(public - listed)}"


def test_a_quadratic_op_is_caught_by_each_counter_in_each_direction():
    outer = Entry(lambda x: (x.T @ x).contiguous().exp(), lambda n: [(3, n)])
    assert {line.partition(":")[0] for line in excesses(outer)} == {
        f"{direction} {counter}"
        for direction in ("forward", "backward")
        for counter in ("operations", "bytes", "peak")
    }
