"""Operators that the standard defines by other ones, such as `AffineGrid` and `LinearAttention`.

Those that `ops/` lacks run as their definition, which the `onnx` package supplies. It may depend
on the types of the inputs, so it is looked up when the node first runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from minitensor.dtype import DType, to_numpy
from minitensor.helpers import LruCache
from minitensor.nn.onnx.nodes import Defined, Slot
from minitensor.nn.onnx.stored import dtype_of


def standalone(
    proto: NodeProto,
    inputs: list[Slot | None],
    attributes: dict[str, AttributeProto],
    opsets: Mapping[str, int],
) -> Defined:
    """The node on its own, with its defaults. The `onnx` package checks it before it expands it."""
    domain = proto.domain.removesuffix("ai.onnx")
    schema = onnx.defs.get_schema(proto.op_type, opsets[domain], domain)
    names = ["" if slot is None else f"input{n}" for n, slot in enumerate(inputs)]
    results = [name and f"output{n}" for n, name in enumerate(proto.output)]
    node = onnx.helper.make_node(proto.op_type, names, results, domain=domain)
    defaults = {name: x.default_value for name, x in schema.attributes.items()}
    for name, attribute in (defaults | attributes).items():
        if attribute.type:
            node.attribute.append(attribute)
            node.attribute[-1].name = name
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {domain: opsets[domain]}
    context.opset_imports |= {"": opsets[""]} if "" in opsets else {}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    for attribute in node.attribute:
        if attribute.name in ("dtype", "output_datatype"):
            dtype_of(attribute.i)
    return Defined(node.SerializeToString(), opsets[domain], dict(opsets), LruCache(16))


def definition(
    defined: Defined, types: Sequence[tuple[DType, tuple[int, ...]] | None]
) -> tuple[FunctionProto, NodeProto]:
    """The function for such a node with inputs of these dtypes and shapes, and the call of it."""
    node = NodeProto.FromString(defined.node)
    schema: Any = onnx.defs.get_schema(node.op_type, defined.opset, node.domain)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((x for x in versions if x <= defined.opset), default=min(versions))
    if schema.context_dependent_function_opset_versions:
        protos = [onnx.TypeProto() if x is None else _type_proto(*x) for x in types]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, defined.node, [x.SerializeToString() for x in protos]
            )
        except onnx.shape_inference.InferenceError as error:
            raise ValueError(str(error)) from None
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise ValueError("the standard does not define it for these inputs")
    return FunctionProto.FromString(body), node


def _type_proto(dtype: DType, shape: tuple[int, ...]) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(to_numpy(dtype)), shape
    )
