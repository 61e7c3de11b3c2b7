"""Activation functions. Each stays finite, with its gradient, far from zero."""

from __future__ import annotations

import math
from typing import Self

from minitensor.dtype import dtypes
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.special import expm1, log1p, with_derivative
from minitensor.tensor.options import require_choice
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


def _sigmoid_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    return (g * (y * (1.0 - y)),)


@composite
def _sigmoid(x: UOp) -> UOp:
    return tensors.with_gradient(1.0 / (1.0 + (-x).exp()), [x], _sigmoid_gradient)


@composite
def _softplus(x: UOp) -> UOp:
    return with_derivative(x, x.maximum(0.0) + log1p((-x.abs()).exp()), _sigmoid(x))


@composite
def _relu(x: UOp) -> UOp:
    return (x <= 0.0).where(0.0, x)


@composite
def _silu(x: UOp) -> UOp:
    return x * _sigmoid(x)


@composite
def _gelu(x: UOp) -> UOp:
    return x * 0.5 * ((x * math.sqrt(0.5)).alu(Ops.ERF) + 1.0)


@composite
def _tanh_gelu(x: UOp) -> UOp:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses no digits below zero."""
    scale = math.sqrt(8 / math.pi)
    return x * _sigmoid(x * (x * x * (0.044715 * scale) + scale))


def _between(x: UOp, low: float, high: float) -> UOp:
    """Like `clamp`, but with no gradient at the limits themselves."""
    return (x <= low).where(low, (x >= high).where(high, x))


class Activations(OpsMixin):
    def relu(self) -> Self:
        """`max(x, 0)`. NaN stays NaN."""
        if (x := self.uop).dtype is not dtypes.float32:
            return (self <= 0).where(0, self)
        return self._result(_relu(x))

    def relu6(self) -> Self:
        """`relu`, capped at 6."""
        return self.hardtanh(0, 6)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        """The values, limited to a range."""
        if not self.is_floating_point():
            return self.maximum(min_val).minimum(max_val)
        return self._result(_between(self.uop, min_val, max_val))

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * x + beta`, limited to [0, 1]."""
        return self._function(lambda x: _between(x * alpha + beta, 0, 1))

    def hardswish(self) -> Self:
        """`x * hardsigmoid(x)`."""
        return self._function(lambda x: x * (_between(x + 3.0, 0, 6) / 6.0))

    def leaky_relu(
        self, neg_slope: float = 0.01, *, negative_slope: float = same_as("neg_slope")
    ) -> Self:
        """`x` above zero, and `neg_slope * x` below."""
        return (self > 0).where(self, self * neg_slope)

    def elu(self, alpha: float = 1.0) -> Self:
        """`x` above zero, and `alpha * (exp(x) - 1)` below."""
        return self._function(lambda x: (x > 0.0).where(x, expm1(x) * alpha))

    def celu(self, alpha: float = 1.0) -> Self:
        """`x` above zero, and `alpha * (exp(x / alpha) - 1)` below."""
        return self._function(lambda x: (x > 0.0).where(x, expm1(x / alpha) * alpha))

    def selu(self, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Self:
        """`gamma * elu(alpha)`, with the constants that keep the variance."""
        return self.elu(alpha) * gamma

    def sigmoid(self) -> Self:
        """`1 / (1 + exp(-x))`."""
        return self._function(_sigmoid)

    def logsigmoid(self) -> Self:
        """`log(sigmoid(x))`."""
        return self._function(lambda x: -_softplus(-x))

    def silu(self) -> Self:
        """`x * sigmoid(x)`."""
        return self._function(_silu)

    swish = silu

    def gelu(self, approximate: str = "tanh") -> Self:
        """The tanh form, or with `approximate="none"` the exact one."""
        require_choice("gelu", ("tanh", "none"), approximate=approximate)
        return self._function(_gelu if approximate == "none" else _tanh_gelu)

    def quick_gelu(self) -> Self:
        """`x * sigmoid(1.702 * x)`."""
        return self._function(lambda x: x * _sigmoid(x * 1.702))

    def softplus(self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * x)) / beta`."""
        if abs(beta) <= 1:
            return self._function(lambda x: _softplus(x * beta) / beta)
        return self._function(
            lambda x: (x * beta).eq(math.inf).where(x, _softplus(x * beta) / beta)
        )

    def mish(self) -> Self:
        """`x * tanh(softplus(x))`."""
        return self._function(lambda x: x * _softplus(x).alu(Ops.TANH))

    def softsign(self) -> Self:
        """`x / (1 + |x|)`."""
        return self._function(lambda x: x / (x.abs() + 1.0))
