"""Runs ONNX models. It needs the `onnx` extra, whose package parses the files.

    file -> `graph` (checked, sorted, with functions inlined) -> `interpreter` -> Tensor calls

Each operator is a function of tensors in `ops/`, so a call only builds an ordinary lazy graph.
Gradients, sharding, fusion and `TinyJit` know nothing of ONNX.
"""

from minitensor.nn.onnx.runner import OnnxRunner

__all__ = ["OnnxRunner"]
