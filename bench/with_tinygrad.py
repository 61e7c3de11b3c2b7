"""The workloads in tinygrad, untuned, on its CPU back end, which needs clang, or on OpenCL.

The two share an API, so this runs the very models of the examples with the other import.
"""

import sys
from collections.abc import Callable
from typing import Any

import tinygrad
from tinygrad import Context, Device, Tensor, TinyJit, nn

sys.modules["minitensor"] = tinygrad

from bench import workloads  # noqa: E402
from bench.with_minitensor import operation  # noqa: E402
from examples import models  # noqa: E402


def prepare(name: str) -> Callable[[], Any]:
    inputs = [Tensor(array).realize() for array in workloads.inputs(name)]
    function = TinyJit(operation(name) if name in workloads.OPS else _training_step(name))

    def run() -> Tensor:
        result = function(*inputs).realize()
        Device[Device.DEFAULT].synchronize()
        return result

    return run


def _training_step(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    net = models.GPT(**workloads.GPT) if name == "gpt" else getattr(models, name.upper())()
    weights = {key: Tensor(array) for key, array in workloads.weights(name).items()}
    nn.state.load_state_dict(net, weights, strict=False, verbose=False)
    optimizer = nn.optim.AdamW(
        nn.state.get_parameters(net), workloads.LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY
    )

    def step(x: Tensor, y: Tensor) -> Tensor:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss = net(x).sparse_categorical_crossentropy(y).backward()
            return loss.realize(*optimizer.schedule_step())

    return step
