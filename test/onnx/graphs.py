"""Makes small ONNX models, and compares what we give for them with ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from minitensor.nn.onnx import OnnxRunner
from test.common import close


def parsed(text, opset=21, **initializers):
    """A model from the text of its graph and its functions."""
    opsets = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g {text}")
    for name, values in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def single(op_type, inputs, opset=21, outputs=1, stored=(), **attributes):
    """A model of one node, and its inputs by name. Those at the `stored` positions are in it."""
    domain, _, op_type = op_type.rpartition(".")
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(inputs)]
    results = [f"y{n}" for n in range(outputs)]
    model = parsed(
        "() => () {}", opset, **{f"x{n}": arrays.pop(f"x{n}") for n in stored if names[n]}
    )
    model.graph.node.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
    for name, x in arrays.items():
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model, arrays


def runtime(model, inputs, optimized=False):
    """What ONNX Runtime gives for a path or a ModelProto."""
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def agrees(model, inputs, tolerance=1e-5, runner=None):
    found, expected = (runner or OnnxRunner(model))(inputs), runtime(model, inputs)
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        assert found[name].numpy().dtype == wanted.dtype
        close(found[name].numpy().astype(float), wanted.astype(float), tolerance)


def run(model, **inputs):
    """The outputs as lists, or the only one."""
    results = [x.tolist() for x in OnnxRunner(model)(inputs).values()]
    return results[0] if len(results) == 1 else results
