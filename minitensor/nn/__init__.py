"""Layers, optimizers, state dicts and data sets."""

from minitensor.nn import datasets, optim, state
from minitensor.nn.layers import (
    BatchNorm,
    BatchNorm2d,
    BatchNorm3d,
    Conv1d,
    Conv2d,
    Embedding,
    LayerNorm,
    Linear,
)

__all__ = [
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "LayerNorm",
    "Linear",
    "datasets",
    "optim",
    "state",
]
