"""Attention that is split along the sequence: PyTorch's values, in memory linear in the length."""

import gc
import math

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Mesh, Shard, Tensor, TinyJit, dtypes, parallel
from test.common import BACKENDS, close, devices, normal

long = pytest.mark.long


def by_torch(query, key, value, causal, mask=None, scale=None):
    leaves = [torch.tensor(x, requires_grad=True) for x in (query, key, value)]
    q, k, v = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in leaves)
    scores = q @ k.transpose(-1, -2) * (scale or q.shape[-1] ** -0.5)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    seen = seen.tril(k.shape[2] - q.shape[2] if causal == "bottom_right" else 0) if causal else seen
    seen = seen if mask is None else seen & torch.tensor(mask)
    out = scores.masked_fill(~seen, -math.inf).softmax(-1) @ v
    return out, torch.autograd.grad((out * torch.tensor(normal(*out.shape, seed=3))).sum(), leaves)


def check(shapes, causal, place, mask=None, scale=None, dtype=dtypes.float32, tolerance=1e-5):
    arrays = [normal(*shapes[min(at, 1)], seed=at) for at in range(3)]
    expected, gradients = by_torch(*arrays, causal, mask, scale)
    q, k, v = (place(Tensor(x, dtype=dtype)).requires_grad_() for x in arrays)
    hidden = None if mask is None else Tensor(mask).shard(q.uop.device, -1)
    with Context(VERIFY=1):
        out = q.scaled_dot_product_attention(k, v, hidden, 0, causal, True, scale)
        found = (out * place(Tensor(normal(*out.shape, seed=3)))).sum().gradient(q, k, v)
        out.realize(*found)
    for ours, theirs in zip((out, *found), (expected, *gradients), strict=True):
        assert ours.placement == q.placement
        close(ours.float(), theirs, tolerance)


@pytest.mark.parametrize(
    ("count", "heads", "queries", "keys", "causal"),
    [
        (3, (1, 1), 50, 50, True),
        (2, (4, 2), 21, 21, True),  # each device gets two whole heads
        pytest.param(3, (4, 2), 50, 37, False, marks=long),
        pytest.param(2, (1, 1), 40, 75, "bottom_right", marks=long),
        pytest.param(4, (1, 1), 200, 60, True, marks=long),
        pytest.param(4, (3, 3), 25, 25, True, marks=long),  # the last has too few for the kernel
        pytest.param(4, (1, 1), 3, 3, True, marks=long),  # and here it has none
    ],
)
def test_values_and_gradients(count, heads, queries, keys, causal):
    shapes = (1, heads[0], queries, 8), (1, heads[1], keys, 8)
    check(shapes, causal, lambda x: x.shard(devices(count), 2))


@long
@pytest.mark.parametrize("backend", ["gcc", "CL-gpu", "CUDA"])
def test_on_other_back_ends(backend):
    with Context(**BACKENDS[backend]):
        check([(1, 1, 150, 8)] * 2, True, lambda x: x.shard(devices(2), 2))


@long
@pytest.mark.parametrize("rows", [1, 30])
def test_with_a_mask_and_a_large_scale(rows):
    mask = normal(1, 1, rows, 30) > -1
    mask[..., 0] = True
    check([(1, 2, 30, 8)] * 2, True, lambda x: x.shard(devices(2), 2), mask, scale=1.5)


@long
@pytest.mark.parametrize("heads", [2, 4])
def test_in_bfloat16_beside_split_heads(heads):
    mesh, options = Mesh(devices(4), cp=2, tp=2), {"dtype": dtypes.bfloat16, "tolerance": 3e-2}
    check([(1, heads, 31, 8)] * 2, True, lambda x: x.shard(mesh, cp=2, tp=1), **options)


def peak(length, heads=1, count=4, layers=1, wrap=lambda f: f, jit=False, **options):
    """The most memory on a device for a forward and a backward pass."""
    names = Mesh(devices(count, "NULL")).devices

    def layer(x):
        return x.scaled_dot_product_attention(x.sin(), x.cos(), **options)

    def step(x):
        out = x.sequential([wrap(layer)] * layers)
        return out, *out.square().sum().gradient(x)

    gc.collect()
    before = GlobalCounters.mem_used_per_device.copy()
    x = Tensor.empty(1, heads, length, 32).shard(names, 2).realize().requires_grad_()
    GlobalCounters.reset()
    results = (TinyJit(step) if jit else step)(x)
    Tensor.realize(*results)
    assert [x.placement for x in results] == [(Shard(2),)] * 2
    return max(GlobalCounters.mem_peak_per_device[name] - before.get(name, 0) for name in names)


@pytest.mark.parametrize("target", ["generic", "sm_90"])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "jit": True, "scale": 2.0}, {"heads": 4, "is_causal": True}]
)
def test_four_times_the_sequence_takes_under_five_times_the_memory(options, target):
    with Context(NULL_TARGET=target):
        assert peak(4 * 2047, **options) < 4.2 * peak(2047, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, parallel.recompute])
def test_gathered_keys_are_not_kept_for_the_backward_pass(wrap):
    part = 8192 * 32 * 4 / 16
    each = (peak(8192, 1, 16, 6, wrap) - peak(8192, 1, 16, 2, wrap)) / 4
    assert each < (1.5 if wrap is parallel.recompute else 5) * part


def test_whole_heads_need_less_memory_on_more_devices():
    assert peak(4096, heads=8, count=8) < 0.3 * peak(4096, heads=8, count=2)


def test_a_few_queries_leave_split_keys_where_they_are():
    q, k = normal(1, 1, 1, 8), normal(1, 1, 64, 8)
    keys = Tensor(k).shard(devices(2), 2).realize()
    query = Tensor(q).to(devices(2)).realize()
    GlobalCounters.reset()
    close(query.scaled_dot_product_attention(keys, keys), by_torch(q, k, k, False)[0])
    assert GlobalCounters.bytes_moved < np.prod(k.shape)
