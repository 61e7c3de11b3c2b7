"""Tensors keep the protocols of Python, NumPy and DLPack."""

import ctypes
import operator
import textwrap

import numpy as np
import pytest
import torch

from minitensor import Tensor, Variable, dtypes
from test.common import normal, run_python


@pytest.mark.parametrize(
    "call",
    [
        *(np.mean, np.sum, np.prod, np.max, np.min, np.std, np.var, np.any, np.all, np.argmax),
        *(np.cumsum, np.argsort, np.round, np.transpose, np.squeeze, np.ravel, np.diagonal),
        *(np.exp, np.isnan, np.add.reduce, np.linalg.norm, np.shape, np.size, np.zeros_like),
        lambda x: np.mean(x, 0, np.float64, keepdims=True),
        lambda x: np.sum(x, where=x > 0),
        lambda x: np.clip(x, -0.5, 0.5),
        lambda x: np.reshape(x, (3, 2), order="F"),
        lambda x: np.concatenate([x, np.ones((1, 3), np.float32), x]),
        lambda x: np.maximum(np.zeros(3), x),
        lambda x: operator.iadd(np.ones((2, 3)), x),
    ],
)
def test_numpys_functions_treat_a_tensor_as_an_array(call):
    got, expected = call(Tensor(normal(2, 3))), call(normal(2, 3))
    assert type(got) is type(expected)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert not isinstance(got, np.ndarray) or got.flags.writeable


def test_numpy_asks_for_a_shape_without_computing():
    failing = Tensor.ones(4, 2)[Tensor([9, 9, 9])][: Variable("n", 1, 3).bind(2)]
    assert (np.shape(failing), np.ndim(failing), np.size(failing, 1)) == ((2, 2), 2, 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x, 0),
        lambda x: np.fill_diagonal(x, 0),
        lambda x: np.cumsum(np.ones((2, 2)), 0, out=x),
        lambda x: np.exp(x, out=x),
        lambda x: np.add.at(x, 0, 1),
    ],
)
def test_numpy_cannot_lose_a_write_to_a_tensor(write):
    with pytest.raises((TypeError, ValueError), match=r"read-only|cannot write|not acceptable"):
        write(Tensor.ones(2, 2))


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


def test_an_operator_with_numpy_on_the_left_gives_a_tensor():
    left, right = np.array([7, 2, 3], np.int32), np.array([2, 5, 3], np.int32)
    ops = [getattr(operator, name) for name in OPERATORS.split()]
    cases = [(operator.matmul, left), *((op, x) for op in ops for x in (left, left[2]))]
    results = [op(x, Tensor(right)) for op, x in cases]
    Tensor.realize(*results)
    for result, (op, x) in zip(results, cases, strict=True):
        np.testing.assert_allclose(result.numpy(), op(x, right), rtol=1e-6)
    tenth = Tensor([0.1], dtype="float16")
    assert (np.float64(2) * tenth).dtype is dtypes.float16 and (np.float64(0.1) == tenth).item()


def test_an_integer_with_no_axes_is_an_index():
    two, x = Tensor([1, 1]).sum(), Tensor.arange(6)
    assert ("abc"[two], list(range(two)), hex(two.cast("uint8"))) == ("c", [0, 1], "0x2")
    assert x[two::two].tolist() == [2, 4]
    assert (x.reshape(two, -1).shape, Tensor.arange(two).tolist()) == ((2, 3), [0, 1])
    assert np.arange(6)[Tensor([2])].shape == (1,)
    for other in (Tensor(1.0), Tensor(True), Tensor([1]), Tensor([1, 2])):
        with pytest.raises(TypeError):
            operator.index(other)


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_a_tensor_is_made_from_pytorchs_of_any_dtype(dtype):
    source = torch.tensor([[0, 1.5, 3], [100, 7, 0]]).to(getattr(torch, dtype.name)).T
    for x in (source, source[1, 0], source[:0]):
        ours = Tensor(x)
        assert (ours.dtype, ours.shape, ours.tolist()) == (dtype, x.shape, x.tolist())


@pytest.mark.parametrize("make", [Tensor, Tensor.from_dlpack])
def test_pytorchs_history_and_lazy_negation(make):
    assert make(torch.nn.Parameter(torch.tensor([1.5]))).tolist() == [1.5]
    assert make(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    with pytest.raises(TypeError, match="complex"):
        make(torch.tensor([1j]))


@pytest.mark.parametrize("copy", [None, True])
def test_dlpack_copies_in_both_directions(copy):
    x, array = Tensor([1.0, 2.0]), np.ones(2)
    np.from_dlpack(x, copy=copy)[0] = 9
    torch.from_dlpack(x, copy=copy)[0] = 9
    y = Tensor.from_dlpack(array, copy=copy)
    array[0] = 9
    assert (x.tolist(), y.tolist()) == ([1, 2], [1, 1])

    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
    )
    capsule = x.__dlpack__(max_version=(1, 0), copy=copy)
    words = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert words[3] == 2  # after the version, the context and the deleter: IS_COPIED alone


@pytest.mark.parametrize("consume", [np.from_dlpack, torch.from_dlpack, np.asarray])
def test_sharing_memory_is_refused(consume):
    with pytest.raises(BufferError):
        consume(Tensor([1.0]), copy=False)
    with pytest.raises(BufferError):
        Tensor.from_dlpack(np.ones(1), copy=False)


def test_ctrl_c_in_a_finalizer_arrives_once_and_disturbs_nothing_else():
    script = """
        import signal, sys, weakref
        dropped, handled, finished = [], [], []
        sys.unraisablehook = lambda unraisable: dropped.append(unraisable.exc_type.__name__)
        import minitensor

        def handler(*details):
            handled.append(None)
            raise KeyboardInterrupt("mine")

        def ctrl_c(*ignored): signal.raise_signal(signal.SIGINT)
        class Interrupted: __del__ = ctrl_c
        class Broken:
            def __del__(self): 1 / 0
        class Tidy:
            def __del__(self): finished.append(None)

        def watched():
            weakref.finalize(target := set(), ctrl_c)
            return target

        def suspended():
            def generator():
                try: yield
                finally: ctrl_c()
            next(started := generator())
            return started

        signal.signal(signal.SIGINT, handler)
        for make in (Interrupted, watched, suspended):
            try:
                doomed = [Tidy(), Tidy(), make(), Tidy(), Tidy()]
                del doomed
                for _ in range(3): pass
            except KeyboardInterrupt as error:
                print(error)
        Broken()
        print(len(handled), len(finished), dropped, signal.getsignal(signal.SIGINT) is handler)
    """
    done = run_python("-c", textwrap.dedent(script))
    assert (done.stdout, done.stderr) == ("mine\n" * 3 + "3 12 ['ZeroDivisionError'] True\n", "")


def test_ctrl_c_at_any_moment_ends_an_eager_loop():
    script = """
        import random, signal
        from minitensor import Tensor

        def ctrl_c(*details):
            sent.append(None)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, ctrl_c)
        x, arrived = Tensor([3.0, 4.0]), 0
        x.square().sum().item()
        for _ in range(600):
            sent, steps_since = [], 0
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                while steps_since < 2:
                    x.square().sum().item()
                    steps_since += len(sent)
            except KeyboardInterrupt:
                arrived += 1
        print(arrived, x.square().sum().item())
    """
    done = run_python("-c", textwrap.dedent(script))
    assert (done.stdout, done.stderr) == ("600 25.0\n", "")
