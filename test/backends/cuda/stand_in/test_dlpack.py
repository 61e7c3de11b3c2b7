"""DLPack for a GPU's memory. Only for the stand-in, whose memory NumPy can read and write."""

import ctypes
import gc

import numpy as np
import pytest
import torch

from minitensor import Tensor, dtypes
from minitensor.backends.cuda.gpu import gpu_for
from minitensor.runtime.allocator import host_array
from minitensor.runtime.block import Block
from test.common import normal

CUDA = 2
driver = ctypes.CDLL("libcuda.so.1")


def device_field(capsule):
    """The type and the number of the device, which follow the address in a DLTensor."""
    is_versioned = "versioned" in repr(capsule)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor" + b"_versioned" * is_versioned)
    return (ctypes.c_int32 * 2).from_address(pointer + 32 * is_versioned + 8)


def consumed(tensor, ordinal=0, **options):
    """What PyTorch makes of our capsule, once that is seen to name the GPU."""
    capsule = tensor.__dlpack__(**options)
    assert tuple(device_field(capsule)) == tensor.__dlpack_device__() == (CUDA, ordinal)
    device_field(capsule)[:] = 1, 0
    return torch.from_dlpack(capsule)


class Foreign:
    """Another library's array on a GPU: a view of `values` that `pick` takes."""

    def __init__(self, values, pick=lambda x: x, ordinal=0):
        self._block, self._ordinal = Block(f"CUDA:{ordinal}", values.nbytes), ordinal
        self.memory = host_array(self._block.address, values.shape, values.dtype)
        self.memory[...] = values
        self.view = pick(self.memory)

    def __dlpack_device__(self):
        return CUDA, self._ordinal

    def __dlpack__(self, *, stream, **options):
        self.stream, capsule = stream, self.view.__dlpack__(**options)
        device_field(capsule)[:] = self.__dlpack_device__()
        return capsule


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}, {"dl_device": (CUDA, 1)}])
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_export(name, options):
    values = normal(3, 4) * 3
    ours = Tensor(values, "CUDA:1").T.cast(getattr(dtypes, name))
    expected = torch.tensor(values).T.to(getattr(torch, name))
    theirs = consumed(ours, 1, **options)
    assert torch.equal(theirs, expected)
    theirs.zero_()
    assert torch.equal(consumed(ours, 1), expected)
    assert torch.equal(consumed(Tensor.from_dlpack(ours), 1), expected)


@pytest.mark.parametrize("stream", [None, 1, 2, "own", -1])
def test_the_consumers_stream_waits_for_the_copy(stream):
    x, stream = Tensor([1, 2]), int(gpu_for("CUDA").peer_stream) if stream == "own" else stream
    call = b"cuStreamSynchronize" if stream == -1 else b"cuStreamWaitEvent"
    before = driver.stand_in_calls(call)
    assert consumed(x, stream=stream).tolist() == [1, 2]
    assert driver.stand_in_calls(call) == before + 1


def test_lent_memory_is_reused_only_after_the_borrowers_work():
    x = Tensor(np.arange(777))
    theirs = consumed(x)
    address, others = theirs.data_ptr(), [Tensor(np.zeros(777, int)) for _ in range(3)]
    assert theirs.tolist() == list(range(777)) and others
    before = driver.stand_in_calls(b"cuCtxSynchronize")
    del theirs
    gc.collect()
    assert Block("CUDA", 777 * 8).address == address
    assert driver.stand_in_calls(b"cuCtxSynchronize") == before + 1


def test_the_host_gets_what_it_asks_for_and_what_is_sharded():
    assert np.from_dlpack(Tensor([1, 2]), device="cpu").tolist() == [1, 2]
    assert torch.from_dlpack(Tensor([1, 2]).shard(("CUDA", "CUDA:1"), 0)).tolist() == [1, 2]
    assert Tensor.from_dlpack(torch.arange(2)).tolist() == [0, 1]
    with pytest.raises(BufferError, match="cannot go"):
        Tensor([1]).__dlpack__(dl_device=(CUDA, 1))


VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[1:3],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "stepped": lambda x: x[::2, 1, 1::3],
    "reversed": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.lib.stride_tricks.as_strided(x, (3, 4), (0, 8)),
    "scalar": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_import(view):
    source = Foreign(normal(4, 5, 6), VIEWS[view], ordinal=1)
    expected, ours = source.view.copy(), Tensor.from_dlpack(source)
    source.memory[...] = 0
    assert (ours.device, source.stream) == ("CUDA:1", int(gpu_for("CUDA:1").stream))
    np.testing.assert_array_equal(ours.numpy(), expected, strict=True)


def test_import_takes_a_tensors_options():
    source = Foreign(np.arange(3, dtype=np.int16))
    ours = Tensor.from_dlpack(source, device="LLVM", dtype=dtypes.float32, requires_grad=True)
    (ours * ours).sum().backward()
    assert (ours.device, ours.dtype, ours.grad.tolist()) == ("LLVM", dtypes.float32, [0, 2, 4])
