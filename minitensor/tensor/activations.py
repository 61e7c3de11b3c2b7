"""Activation functions. Each stays finite, with its gradient, far from zero."""

from __future__ import annotations

import math
from typing import Self

from minitensor.errors import DTypeError
from minitensor.tensor.elementwise import Elementwise, floating
from minitensor.uop import tensors
from minitensor.uop.node import UOp


def _sigmoid_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    return (g * (y * (1.0 - y)),)


class Activations(Elementwise):
    def relu(self) -> Self:
        return (self <= 0).where(0, self)

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        return (self > 0).where(self, self * neg_slope)

    def sigmoid(self) -> Self:
        x = self.uop.cast(floating(self.dtype))
        return self._result(tensors.with_gradient(1.0 / (1.0 + (-x).exp()), [x], _sigmoid_gradient))

    def silu(self) -> Self:
        return self * self.sigmoid()

    swish = silu

    def gelu(self, approximate: str = "tanh") -> Self:
        """The tanh form, or with `approximate="none"` the exact one."""
        if approximate not in ("tanh", "none"):
            raise DTypeError(f"gelu: approximate is 'tanh' or 'none', not {approximate!r}")
        if approximate == "none":
            return self * 0.5 * ((self * math.sqrt(0.5)).erf() + 1)
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses no digits below zero.
        x, scale = self.cast(floating(self.dtype)), math.sqrt(8 / math.pi)
        wide = x.float() if x.dtype.itemsize < 4 else x
        return (wide * (wide * (wide * wide * (0.044715 * scale) + scale)).sigmoid()).cast(x.dtype)

    def quick_gelu(self) -> Self:
        return self * (self * 1.702).sigmoid()

    def softplus(self, beta: float = 1.0) -> Self:
        x = self * float(beta)
        positive = x > 0
        small = positive.where(-x, x).exp()
        # log(1 + small), with the rounding of that sum divided out again.
        rounded = small + 1
        exact = rounded.eq(1)
        tail = exact.where(small, rounded.log() * small / exact.where(1, rounded - 1))
        value = (positive.where(x, 0) + tail).uop
        smooth = tensors.with_gradient(value, [x.uop, x.sigmoid().uop], _softplus_gradient)
        return self._result(smooth) / beta

    def logsigmoid(self) -> Self:
        return -(-self.cast(floating(self.dtype))).softplus()


def _softplus_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    return g * y.src[2], None
