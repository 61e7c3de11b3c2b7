"""Layers, optimizers, state dicts and data sets."""

from minitensor.nn import datasets, optim, state
from minitensor.nn.attention import MultiheadAttention
from minitensor.nn.hints import NN as _HINTS
from minitensor.nn.layers import (
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    Dropout,
    Embedding,
    Linear,
    LSTMCell,
)
from minitensor.nn.norms import (
    BatchNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from minitensor.nn.quantization import quantize
from minitensor.nn.recurrent import GRU, LSTM, GRUCell
from minitensor.nn.summaries import summary
from minitensor.tensor.hints import hint_module as _hint_module

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "LayerNorm",
    "LayerNorm2d",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "datasets",
    "optim",
    "quantize",
    "state",
    "summary",
]

_hint_module(__name__, _HINTS)
