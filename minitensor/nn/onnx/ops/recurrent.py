"""`RNN`, `GRU` and `LSTM`. All inputs are projected at once, and a `scan` does the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from minitensor.nn.onnx.ops.quantized import dynamic_quantize_matmul
from minitensor.nn.onnx.registry import MICROSOFT, operator
from minitensor.nn.onnx.values import sizes_of
from minitensor.tensor import Tensor
from minitensor.trace.loops import scan

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = list[float] | None
Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # the output comes first
Cell = Callable[[State, Tensor], State]  # a step, from the state and the projected input

# Each with the defaults of its alpha and beta, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (Tensor.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (Tensor.sigmoid, ()),
    "softsign": (Tensor.softsign, ()),
    "softplus": (Tensor.softplus, ()),
    "elu": (Tensor.elu, (1.0,)),
    "leakyrelu": (Tensor.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
    "hardsigmoid": (Tensor.hardsigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """Alphas and betas go, in order, to those that take them."""
    given, found = (iter(alphas or ()), iter(betas or ())), []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(values, x) for values, x in zip(given, defaults, strict=False)]
        found.append(functools.partial(lambda f, args, x: f(x, *args), function, numbers))
    return list(found)


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clamp(-clip, clip)


class _Layer(NamedTuple):
    """What the three operators share."""

    x: Tensor
    lengths: Tensor | None
    starts: Sequence[Tensor | None]
    hidden: int
    direction: Direction
    layout: int  # 1 puts the batch first

    def run(self, one_way: Callable[[int, Tensor], tuple[Tensor, Cell]]) -> tuple[Tensor, ...]:
        """`one_way` gives a direction's projected inputs and its cell."""
        x = self.x.transpose() if self.layout else self.x
        zeros = Tensor.zeros(x.shape[1], self.hidden, dtype=x.dtype)
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        results = []
        for n, is_back in enumerate(ways[self.direction]):
            start = tuple(
                zeros if s is None else s[:, n] if self.layout else s[n] for s in self.starts
            )
            results.append(self._scanned(*one_way(n, x), start, is_back))
        y, *last = (Tensor.stack(*parts, dim=-3) for parts in zip(*results, strict=True))
        return (
            (y.permute(2, 0, 1, 3), *(s.transpose() for s in last)) if self.layout else (y, *last)
        )

    def _scanned(self, inputs: Tensor, cell: Cell, start: State, is_back: bool) -> State:
        """The outputs and the last state. Past its length, a row keeps its state and gives 0."""

        def step(state: State, item: tuple[Tensor, ...]) -> tuple[State, Tensor]:
            new = tuple(
                x.cast(old.dtype) for x, old in zip(cell(state, item[0]), state, strict=True)
            )
            if len(item) == 1:
                return new, new[0]
            return tuple(map(item[1].where, new, state)), item[1].where(new[0], 0)

        if self.lengths is None:
            last, y = scan(step, start, (inputs,), reverse=is_back)
            return y, *last
        is_within = (Tensor.arange(len(inputs)).unsqueeze(1) < self.lengths).unsqueeze(-1)
        last, y = scan(step, start, (inputs, is_within), reverse=is_back)
        return y, *((self.lengths > 0).unsqueeze(1).where(s, 0) for s in last)


def _both_biases(bias: Tensor | None, n: int) -> Tensor | None:
    return None if bias is None else bias[n].reshape(2, -1).sum(0)


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    functions = _activations(activations or ["tanh"] * 2, activation_alpha, activation_beta)

    def one_way(n: int, x: Tensor) -> tuple[Tensor, Cell]:
        def cell(state: State, given: Tensor) -> State:
            return (functions[n](_clipped(given + state[0] @ r[n].T, clip)),)

        return x.linear(w[n].T, _both_biases(bias, n)), cell

    return _Layer(x, lengths, [initial_h], sizes_of(r)[-1], direction, layout).run(one_way)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: bool = False,
) -> tuple[Tensor, ...]:
    names, size = activations or ["sigmoid", "tanh"] * 2, sizes_of(r)[-1]
    functions = _activations(names, activation_alpha, activation_beta)

    def one_way(n: int, x: Tensor) -> tuple[Tensor, Cell]:
        f, g = functions[2 * n : 2 * n + 2]
        input_bias, own_bias = (None, None) if bias is None else bias[n].chunk(2)

        def cell(state: State, given: Tensor) -> State:
            (h,), gates, rest = state, slice(2 * size), slice(2 * size, None)
            own = h.linear(r[n].T, own_bias) if linear_before_reset else recurrent(h, gates)
            update, reset = f(_clipped(given[:, gates] + own[:, gates], clip)).chunk(2, 1)
            memory = reset * own[:, rest] if linear_before_reset else recurrent(reset * h, rest)
            return ((1 - update) * g(_clipped(given[:, rest] + memory, clip)) + update * h,)

        def recurrent(h: Tensor, rows: slice) -> Tensor:
            return h.linear(r[n, rows].T, None if own_bias is None else own_bias[rows])

        return x.linear(w[n].T, input_bias), cell

    return _Layer(x, lengths, [initial_h], size, direction, layout).run(one_way)


class _LstmCell(NamedTuple):
    recurrent: Callable[[Tensor], Tensor]
    functions: Sequence[Activation]
    peepholes: Tensor | None
    clip: float | None
    is_coupled: bool  # it forgets what it does not take in

    def step(self, state: State, given: Tensor) -> State:
        (h, c), (f, g, squash) = state, self.functions
        enter, leave, forget, candidate = (given + self.recurrent(h)).chunk(4, 1)

        def gate(total: Tensor, cell: Tensor, number: int) -> Tensor:
            if self.peepholes is not None:
                total = total + self.peepholes.chunk(3)[number] * cell
            return f(_clipped(total, self.clip))

        enter = gate(enter, c, 0)
        forget = 1 - enter if self.is_coupled else gate(forget, c, 2)
        c = forget * c + enter * g(_clipped(candidate, self.clip))
        return gate(leave, c, 1) * squash(c), c


@operator("LSTM")
@operator("DynamicQuantizeLSTM", domain=MICROSOFT, frozen=(8, 10))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *quantization: Tensor,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: bool = False,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    """In ONNX Runtime's quantized form, the weights are transposed, and have scales and zeros."""
    names = activations or ["sigmoid", "tanh", "tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)

    def product(n: int, which: int, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not quantization:
            return x.linear((w, r)[which][n].T, bias)
        scale, zero = (v[n] for v in quantization[2 * which : 2 * which + 2])
        return dynamic_quantize_matmul(x, (w, r)[which][n], scale, zero, bias)

    def one_way(n: int, x: Tensor) -> tuple[Tensor, Cell]:
        looks = None if peepholes is None else peepholes[n]
        recurrent, own = functools.partial(product, n, 1), functions[3 * n : 3 * n + 3]
        cell = _LstmCell(recurrent, own, looks, clip, input_forget)
        return product(n, 0, x, _both_biases(bias, n)), cell.step

    hidden = sizes_of(r)[1 if quantization else 2]
    return _Layer(x, lengths, [initial_h, initial_c], hidden, direction, layout).run(one_way)
