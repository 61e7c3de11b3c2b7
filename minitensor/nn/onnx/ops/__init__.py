"""The operators, a file for each family. `registry.py` says how one is written."""

from minitensor.nn.onnx.ops import (
    attention,
    control,
    conv,
    creation,
    detection,
    elementwise,
    indexing,
    linalg,
    movement,
    norms,
    quantized,
    recurrent,
    reduce,
    resize,
    signal,
    sorting,
)

__all__ = [
    "attention",
    "control",
    "conv",
    "creation",
    "detection",
    "elementwise",
    "indexing",
    "linalg",
    "movement",
    "norms",
    "quantized",
    "recurrent",
    "reduce",
    "resize",
    "signal",
    "sorting",
]
