"""The `onnx` package's own node tests. `python -m test.onnx.node_cases` prints how they fare."""

import collections
import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from minitensor.dtype import dtypes, to_numpy
from minitensor.errors import CheckpointError
from minitensor.nn.onnx import OnnxRunner

OUR_DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(to_numpy(x)) for x in dtypes.all + dtypes.fp8s}
RANDOM = ("test_bernoulli", "test_training_dropout")
# These expect 1.9e-7 within 1e-7 where the answer is 0: the rounding of NumPy's float32 FFT. They
# are compared with its float64 FFT instead.
INEXACT = ("test_dft_inverse", "test_dft_inverse_opset19")


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in (x for x in cases if x.name in INEXACT):
        ((inputs, _),) = case.data_sets
        exact = np.fft.ifft(inputs[0].astype(np.float64).view(np.complex128), axis=1)
        case.data_sets = [(inputs, [exact.view(np.float64).astype(np.float32)])]
    return [x for x in cases if not x.name.startswith(RANDOM) or "zero_ratio" in x.name]


def is_plain(case):
    """Whether all its inputs and outputs are tensors of our dtypes."""
    ends = (*case.model.graph.input, *case.model.graph.output)
    return all(x.type.tensor_type.elem_type in OUR_DTYPES for x in ends)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_array(item) for item in value]
    if hasattr(value, "numpy"):
        return value.numpy().astype(to_numpy(value.dtype))
    return value if value is None else np.asarray(value)


def refusal(case):
    """Why the file is refused, or None if it passes at the suite's tolerance. Else it raises."""
    try:
        model = OnnxRunner(case.model)
    except CheckpointError as error:
        return error.args[0].partition(": ")[2]
    for inputs, expected in case.data_sets:
        given = {x.name: _array(value) for x, value in zip(model.inputs, inputs, strict=True)}
        found = model(given)
        for declared, wanted in zip(model.outputs, map(_array, expected), strict=True):
            _compare(_array(found[declared.name]), wanted, case)
    return None


def _compare(found, wanted, case):
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            _compare(*pair, case)
    elif wanted is None or wanted.dtype.name.startswith("float8"):
        assert found is wanted or found.dtype == wanted.dtype
        np.testing.assert_equal(*(x if x is None else x.astype("f") for x in (found, wanted)))
    else:
        Runner.assert_similar_outputs([wanted], [found], case.rtol, case.atol)


if __name__ == "__main__":
    plain = list(filter(is_plain, all_cases()))
    refused = collections.Counter(filter(None, map(refusal, plain)))
    for cause, count in refused.most_common():
        print(f"{count:4} refused: {cause}")
    print(f"{len(plain) - refused.total()} of {len(plain)} pass, with onnx {onnx.__version__}")
