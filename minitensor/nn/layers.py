"""Linear, convolution, embedding, dropout and LSTM layers: callables that hold weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import DTypeLike
from minitensor.errors import DTypeError, OptionError, ShapeError
from minitensor.nn.layer import Layer, TensorOptions, tensor_options
from minitensor.nn.recurrent import lstm_gates
from minitensor.tensor import Tensor
from minitensor.tensor.arguments import per_axis
from minitensor.tensor.ops.conv import Sizes
from minitensor.tensor.options import COUNT, FLAG, FRACTION, POSITIVE_COUNT, require
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.node import capacity


def _uniform_weights(*shape: int, fan_in: int, **options: Unpack[TensorOptions]) -> Tensor:
    bound = max(fan_in, 1) ** -0.5
    return Tensor.uniform(*shape, low=-bound, high=bound, requires_grad=True, **options)


class Linear(Layer):
    """`x @ weight.T + bias`.

    >>> Linear(3, 5)(Tensor.ones(2, 3)).shape
    (2, 5)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, in_features=in_features, out_features=out_features)
        require(self, FLAG, bias=bias)
        self.in_features, self.out_features = in_features, out_features
        options = tensor_options(self, device, dtype)
        self.weight = _uniform_weights(out_features, in_features, fan_in=in_features, **options)
        self.bias = _uniform_weights(out_features, fan_in=in_features, **options) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x._dense(self.weight, self.bias)


class Conv2d(Layer):
    """A convolution over as many axes as `kernel_size` has. `padding` may be "same".

    >>> Conv2d(1, 4, 3, padding="same")(Tensor.ones(1, 1, 8, 8)).shape
    (1, 4, 8, 8)
    """

    _axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        axes = len(kernel_size) if isinstance(kernel_size, Sequence) else self._axes
        self.kernel_size = per_axis(f"{name}: kernel_size", kernel_size, axes)
        strides = per_axis(f"{name}: stride", stride, axes)
        gaps = per_axis(f"{name}: dilation", dilation, axes)
        require(self, COUNT, in_channels=in_channels, out_channels=out_channels)
        require(self, POSITIVE_COUNT, groups=groups)
        require(self, FLAG, bias=bias)
        if in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{name}: {groups} groups do not divide {in_channels} and {out_channels} channels"
            )
        if isinstance(padding, str):
            if padding.lower() != "same" or set(strides) != {1}:
                raise OptionError(
                    f"{name}: padding={padding!r} with stride={stride}; the only named padding is "
                    "'same', which needs stride 1"
                )
            totals = [gap * (size - 1) for gap, size in zip(gaps, self.kernel_size, strict=True)]
            padding = tuple(
                n for total in reversed(totals) for n in (total // 2, total - total // 2)
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        options, fan_in = tensor_options(self, device, dtype), math.prod(shape[1:])
        self.weight = _uniform_weights(*shape, fan_in=fan_in, **options)
        self.bias = _uniform_weights(out_channels, fan_in=fan_in, **options) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class Conv1d(Conv2d):
    """A convolution over one axis."""

    _axes = 1


class Embedding(Layer):
    """A row of `weight` for each index. The row `padding_idx` starts as zeros, and has no gradient.

    `sparse` changes nothing, since the gradient of a lookup always stays rows and indices.

    >>> Embedding(10, 4)(Tensor([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    padding_idx: int | None = None

    def __init__(
        self,
        vocab_size: int,
        embed_size: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        num_embeddings: int = same_as("vocab_size"),
        embedding_dim: int = same_as("embed_size"),
    ) -> None:
        require(self, COUNT, vocab_size=vocab_size, embed_size=embed_size)
        require(self, FLAG, sparse=sparse)
        self.num_embeddings, self.embedding_dim = vocab_size, embed_size
        options = tensor_options(self, device, dtype)
        weight = Tensor.glorot_uniform(vocab_size, embed_size, **options)
        if padding_idx is not None:
            if padding_idx not in range(-vocab_size, vocab_size):
                raise OptionError(
                    f"Embedding: padding_idx={padding_idx!r} is no row of {vocab_size}"
                )
            self.padding_idx = int(padding_idx) % vocab_size
            weight = weight.masked_fill(Tensor.arange(vocab_size)[:, None].eq(self.padding_idx), 0)
        self.weight = Tensor(weight, requires_grad=True)

    def __call__(self, idx: Tensor) -> Tensor:
        count, width = idx.numel(), self.weight.shape[1]
        rows = idx._result(idx.uop.reshape((count, 1)).expand((count, width)))
        found = self.weight.gather(0, rows)
        if self.padding_idx is not None:
            found = rows.eq(self.padding_idx).where(tensors.stop_gradient(found.uop), found)
        return found if idx.ndim == 1 else found.reshape(*idx.shape, width)


class Dropout(Layer):
    """`Tensor.dropout`, which acts in training mode only. It has no weights, and never writes."""

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, FRACTION, p=p)
        self.p = p

    def __call__(self, x: Tensor) -> Tensor:
        return x.dropout(self.p)


class ConvTranspose2d(Conv2d):
    """The adjoint of `Conv2d`. `output_padding` adds to the end of each output axis."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, in_channels=in_channels, out_channels=out_channels)
        require(self, FLAG, bias=bias)
        options = tensor_options(self, device, dtype)
        # Its weight is that of the convolution in the other direction.
        super().__init__(
            out_channels,
            in_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            False,
            **options,
        )
        fan_in = capacity(self.weight.shape[1:])
        self.bias = _uniform_weights(out_channels, fan_in=fan_in, **options) if bias else None
        self.in_channels, self.out_channels = in_channels, out_channels
        self.output_padding = output_padding

    def __call__(self, x: Tensor) -> Tensor:
        options = (self.groups, self.stride, self.dilation, self.padding, self.output_padding)
        return x.conv_transpose2d(self.weight, self.bias, *options)


class ConvTranspose1d(ConvTranspose2d):
    """The adjoint of `Conv1d`."""

    _axes = 1


class LSTMCell(Layer):
    """One step of an LSTM. It takes the input and (h, c), and returns the next (h, c)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, input_size=input_size, hidden_size=hidden_size)
        require(self, FLAG, bias=bias)
        self.input_size, self.hidden_size = input_size, hidden_size
        options, gates = tensor_options(self, device, dtype), 4 * hidden_size
        self.weight_ih = _uniform_weights(gates, input_size, fan_in=hidden_size, **options)
        self.weight_hh = _uniform_weights(gates, hidden_size, fan_in=hidden_size, **options)
        self.bias_ih = Tensor.zeros(gates, requires_grad=True, **options) if bias else None
        self.bias_hh = Tensor.zeros(gates, requires_grad=True, **options) if bias else None

    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hc is not None and not (isinstance(hc, tuple | list) and len(hc) in (0, 2)):
            raise DTypeError(f"LSTMCell: the state is a pair of tensors (h, c), got {hc!r:.80}")
        h, c = hc or (Tensor.zeros(*x.shape[:-1], self.weight_hh.shape[1], dtype=x.dtype),) * 2
        gates = x.linear(self.weight_ih.T, self.bias_ih) + h.linear(self.weight_hh.T, self.bias_hh)
        return lstm_gates(gates, c)
