"""`@function`: a custom gradient for a Python function, like `torch.autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minitensor.autodiff.rules import checked_gradients
from minitensor.errors import DTypeError
from minitensor.tensor import Tensor
from minitensor.trace.tree import tensors_in
from minitensor.uop import tensors
from minitensor.uop.node import UOp


@dataclass(frozen=True)
class _Gradient:
    """Calls the user's rule for one result, with zeros for the gradients of the others."""

    grad_fxn: Callable[..., Any]
    position: int
    zeros: tuple[UOp, ...]

    def __call__(self, gradient: UOp, call: UOp) -> Any:
        given = tensors.replaced(self.zeros, self.position, gradient)
        return checked_gradients(self.grad_fxn(*given, call), call.src[1:])


def function(
    fxn: Callable[..., Any] | None = None,
    *,
    precompile: bool = False,
    precompile_backward: bool = False,
    allow_implicit: bool = False,
    grad_fxn: Callable[..., Any] | None = None,
) -> Any:
    """A decorator that leaves results unchanged. With `grad_fxn`, it replaces their gradient.

    `grad_fxn(gradient, call)` gets UOps, a gradient per result if there are several, and returns
    a UOp or None per tensor argument. `call.src` is the result, then those arguments. The other
    options only tune tinygrad's compiler, and change nothing here.

    >>> @function(grad_fxn=lambda gradient, call: (gradient,))
    ... def round_through(x):
    ...     return x.round()
    >>> x = Tensor([0.3, 1.6], requires_grad=True)
    >>> round_through(x).sum().gradient(x)[0].tolist()
    [1.0, 1.0]
    """
    if fxn is None:
        return functools.partial(function, grad_fxn=grad_fxn)
    if grad_fxn is None:
        return fxn

    @functools.wraps(fxn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # `grad_fxn` has no gradients for the tensors in an object, such as a method's `self`.
        inputs = tensors_in((args, kwargs), objects=False)
        nodes, result = [x.uop for x in inputs], fxn(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(x, Tensor) for x in results):
            raise DTypeError("function: with grad_fxn, it must return a tensor or a tuple of them")
        zeros = tuple(tensors.zeros_like(x.uop) for x in results)
        marked = tuple(
            x._result(tensors.with_gradient(x.uop, nodes, _Gradient(grad_fxn, at, zeros)), *inputs)
            for at, x in enumerate(results)
        )
        return marked if results is result else marked[0]

    return wrapped
