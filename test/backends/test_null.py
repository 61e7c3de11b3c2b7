"""NULL devices count what the target that they stand for would do."""

import dataclasses

import pytest

from minitensor import Context, GlobalCounters, Tensor, nn, parallel
from minitensor.base.target import GPU_TARGETS, TARGETS
from minitensor.errors import DeviceError
from minitensor.runtime.backend import target_of
from test.common import BACKENDS, devices


def work(device):
    """Processors and GPUs cut these into different kernels."""
    x, long = (Tensor.ones(*shape, device=device).realize() for shape in [(2, 40, 8), (70001,)])
    GlobalCounters.reset()
    Tensor.realize(x.scaled_dot_product_attention(x, x), long.cumsum(), long.sort()[0])
    return GlobalCounters.kernel_count, GlobalCounters.global_ops, GlobalCounters.global_mem


def test_it_counts_what_a_device_with_that_target_does():
    found = set()
    for backend in ("LLVM", "CUDA"):
        with Context(**BACKENDS[backend]):
            found.add(real := work(backend))
            with Context(NULL_TARGET=target_of(backend)):
                assert work("NULL") == real
    assert len(found) == 2


def test_a_prediction_is_for_the_target():
    def prediction(target):
        with Context(DEV="NULL", NULL_TARGET=target):
            layer, x = nn.Linear(8, 8), Tensor.empty(1 << 16, 8).shard(devices(2), axis=0)
            parallel.fully_shard(layer, devices(2))
            return parallel.predict(layer, lambda x: layer(x).sort(0)[0][::2].sum(), x)

    assert prediction("sm_90") == prediction(GPU_TARGETS["sm_90"]) != prediction("generic")
    assert prediction("") == prediction("generic")


@pytest.mark.parametrize(
    ("target", "in_its_code"),
    [
        ("neon", "for neon: RowConfig"),
        ("avx512", "define void"),
        ("sm_80", "nvvm"),
        (dataclasses.replace(TARGETS["generic"], group_size=64, shared_bytes=4096), "kernel void"),
    ],
)
def test_the_page_shows_the_targets_code(target, in_its_code, tmp_path):
    with Context(NULL_TARGET=target, VIZ=tmp_path / "page.html"):
        Tensor.empty(4096, device="NULL").exp().realize()
    assert in_its_code in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("wrong", ["sm_20", 90])
def test_an_unknown_target_is_refused(wrong):
    with Context(NULL_TARGET=wrong), pytest.raises(DeviceError, match=r"no target.*sm_90"):
        Tensor.empty(3, device="NULL").exp().realize()
