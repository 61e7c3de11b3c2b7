"""Recurrent layers. Each direction of each layer is one `scan`.

The input's product with its weight is taken for all steps at once, before the loop.
"""

from __future__ import annotations

from typing import Any, ClassVar

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import DTypeLike, dtypes, promote
from minitensor.errors import DTypeError, ShapeError
from minitensor.nn.layer import Layer, TensorOptions, tensor_options
from minitensor.tensor import Tensor
from minitensor.tensor.options import COUNT, FLAG, FRACTION, POSITIVE_COUNT, require
from minitensor.tensor.subscripts import bounds_checked
from minitensor.trace.loops import scan

_State = tuple[Tensor, ...]  # the output comes first

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def lstm_gates(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's next `(h, c)`, from the sum of its two products."""
    admit, keep, candidate, show = gates.chunk(4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * c.tanh(), c


def _gru_gates(from_input: Tensor, from_state: Tensor, h: Tensor) -> Tensor:
    ours, theirs = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, keep = ((a + b).sigmoid() for a, b in zip(ours[:2], theirs, strict=False))
    candidate = (ours[2] + reset * theirs[2]).tanh()
    return candidate + keep * (h - candidate)


def _weights(
    gates: int, inputs: int, hidden: int, bias: bool, options: TensorOptions
) -> list[Tensor | None]:
    """In the order of `_NAMES`."""
    rows, bound = gates * hidden, hidden**-0.5
    return [
        Tensor.uniform(*shape, low=-bound, high=bound, requires_grad=True, **options)
        if bias or len(shape) == 2
        else None
        for shape in ((rows, inputs), (rows, hidden), (rows,), (rows,))
    ]


class GRUCell(Layer):
    """One step of a GRU. It takes the input and `h`, and returns the next `h`.

    >>> GRUCell(3, 5)(Tensor.ones(2, 3)).shape
    (2, 5)
    """

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, input_size=input_size)
        require(self, POSITIVE_COUNT, hidden_size=hidden_size)
        require(self, FLAG, bias=bias)
        self.input_size, self.hidden_size = input_size, hidden_size
        made = _weights(3, input_size, hidden_size, bias, tensor_options(self, device, dtype))
        vars(self).update(zip(_NAMES, made, strict=True))

    def __call__(self, x: Tensor, h: Tensor | None = None) -> Tensor:
        if h is None:
            h = Tensor.zeros(*x.shape[:-1], self.weight_hh.shape[1], dtype=x.dtype)
        from_input = x.linear(self.weight_ih.T, self.bias_ih)
        return _gru_gates(from_input, h.linear(self.weight_hh.T, self.bias_hh), h)


class _Recurrent(Layer):
    _gates: ClassVar[int]
    _states: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, input_size=input_size)
        require(self, POSITIVE_COUNT, hidden_size=hidden_size, num_layers=num_layers)
        require(self, FLAG, bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        require(self, FRACTION, dropout=dropout)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        options = tensor_options(self, device, dtype)
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            for reverse in self._directions:
                made = _weights(self._gates, inputs, hidden_size, bias, options)
                vars(self).update(zip(self._keys(layer, reverse), made, strict=True))

    @property
    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    @staticmethod
    def _keys(layer: int, reverse: bool) -> list[str]:
        return [f"{name}_l{layer}{'_reverse' * reverse}" for name in _NAMES]

    def _step(self, state: _State, from_input: Tensor, from_state: Tensor) -> _State:
        raise NotImplementedError

    def _run(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, _State]:
        name = type(self).__name__
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise DTypeError(f"{name}: the input must be a tensor of floats, got {x!r:.80}")
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{name}: the input needs axes for time, the batch if there is one, and "
                f"{self.input_size} features, but its shape is {x.shape}"
            )
        swaps = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if swaps else x
        initial = self._initial(x, state)
        is_real = None if lengths is None else self._within(x, lengths)
        x = x if is_real is None else is_real.where(x, 0)  # padding may hold anything
        finals: list[_State] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer else x, []
            for reverse in self._directions:
                start = tuple(part[len(finals)] for part in initial)
                final, output = self._direction(x, start, is_real, layer, reverse)
                finals.append(final)
                outputs.append(output)
            x = Tensor.cat(*outputs, dim=-1)
        stacks = tuple(Tensor.stack(*parts) for parts in zip(*finals, strict=True))
        return x.transpose(0, 1) if swaps else x, stacks

    def _initial(self, x: Tensor, state: Any) -> _State:
        name, dtype = type(self).__name__, promote(x.dtype, vars(self)["weight_hh_l0"].dtype)
        shape = (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size)
        if state is None:
            return (Tensor.zeros(*shape, dtype=dtype),) * self._states
        parts = tuple(state) if isinstance(state, tuple | list) and self._states > 1 else (state,)
        if len(parts) != self._states or not all(isinstance(part, Tensor) for part in parts):
            wanted = "a pair of tensors (h, c)" if self._states > 1 else "one tensor"
            raise DTypeError(f"{name}: the state is {wanted}, got {state!r:.80}")
        for part in parts:
            if part.shape != shape:
                raise ShapeError(f"{name}: the state needs the shape {shape}, not {part.shape}")
        return tuple(part.cast(promote(part.dtype, dtype)) for part in parts)

    def _within(self, x: Tensor, lengths: Any) -> Tensor:
        """For each step of each sequence, whether it lies before that sequence's end."""
        name, lengths = type(self).__name__, x._as_tensor("lengths", lengths)
        if not dtypes.is_int(lengths.dtype):
            raise DTypeError(f"{name}: lengths must be integers, not {lengths.dtype}")
        if lengths.shape != x.shape[1:-1]:
            raise ShapeError(
                f"{name}: lengths needs the shape {x.shape[1:-1]}, not {lengths.shape}"
            )
        checked = Tensor(bounds_checked(f"{name}'s lengths", lengths.uop, x.shape[0] + 1))
        home = x.uop.device or vars(self)["weight_hh_l0"].uop.device
        if home and checked.uop.device is not None and checked.uop.device.devices != home.devices:
            checked = checked.to(home)  # PyTorch wants them on the CPU
        steps = Tensor.arange(x.shape[0]).reshape(x.shape[0], *[1] * lengths.ndim)
        return (steps < checked).unsqueeze(-1)

    def _direction(
        self, x: Tensor, start: _State, is_real: Tensor | None, layer: int, reverse: bool
    ) -> tuple[_State, Tensor]:
        weight_ih, weight_hh, bias_ih, bias_hh = (vars(self)[x] for x in self._keys(layer, reverse))

        def step(state: _State, given: tuple[Tensor, Tensor | None]) -> tuple[_State, Tensor]:
            from_input, counts = given
            new = self._step(state, from_input, state[0].linear(weight_hh.T, bias_hh))
            if counts is None:
                return new, new[0]
            kept = tuple(counts.where(a, b) for a, b in zip(new, state, strict=True))
            return kept, counts.where(new[0], 0)

        return scan(step, start, (x.linear(weight_ih.T, bias_ih), is_real), reverse=reverse)


class LSTM(_Recurrent):
    """Layers of LSTMs over a sequence `(time, batch, features)`, with PyTorch's weights.

    `layer(x, state=None, lengths=None)` gives the last layer's outputs and the final `(h, c)`. With
    `lengths`, each sequence ends there, and its outputs after that are zeros.

    >>> output, (h, c) = LSTM(3, 5, bidirectional=True)(Tensor.ones(7, 2, 3))
    >>> output.shape, h.shape
    ((7, 2, 10), (2, 2, 5))
    """

    _gates, _states = 4, 2

    def __call__(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, (h, c) = self._run(x, state, lengths)
        return output, (h, c)

    def _step(self, state: _State, from_input: Tensor, from_state: Tensor) -> _State:
        return lstm_gates(from_input + from_state, state[1])


class GRU(_Recurrent):
    """Like `LSTM`, with GRUs, whose state is one tensor `h`.

    >>> output, h = GRU(3, 5, batch_first=True)(Tensor.ones(2, 7, 3), lengths=Tensor([7, 4]))
    >>> output.shape, h.shape
    ((2, 7, 5), (1, 2, 5))
    """

    _gates, _states = 3, 1

    def __call__(
        self, x: Tensor, state: Tensor | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        output, (h,) = self._run(x, state, lengths)
        return output, h

    def _step(self, state: _State, from_input: Tensor, from_state: Tensor) -> _State:
        return (_gru_gates(from_input, from_state, state[0]),)
