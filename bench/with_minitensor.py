"""The workloads in minitensor, on one device or data parallel on several."""

import functools
from collections.abc import Callable
from typing import Any

from bench import workloads
from examples import models
from minitensor import Device, Tensor, TinyJit, nn


def _convolution(x: Tensor, w: Tensor, stride: int = 1) -> Tensor:
    groups, padding = x.shape[1] // w.shape[1], w.shape[-1] // 2
    return x.conv2d(w, groups=groups, stride=stride, padding=padding).relu()


OPS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "matmul_a_transposed": lambda a, b: a.T @ b,
    "matmul_b_transposed": lambda a, b: a @ b.T,
    "elementwise": lambda a, b: (a * b + 1).gelu() * a.sigmoid(),
    "transposed_sum": lambda a, b: a + b.T,
    "softmax": lambda x, axis: x.softmax(axis),
    "layernorm": lambda x: x.layernorm(-1),
    "sum": lambda x, axis: x.sum(axis),
    "max": lambda x, axis: x.max(axis),
    "convolution": _convolution,
    "attention": lambda q, k, v, causal: q.scaled_dot_product_attention(k, v, is_causal=causal),
}


def operation(name: str) -> Callable[..., Any]:
    return functools.partial(OPS[workloads.OPS[name].function], **workloads.OPS[name].options)


def model(name: str, gpt: dict[str, int] = workloads.GPT) -> Any:
    built = models.GPT(**gpt) if name == "gpt" else {"mlp": models.MLP, "cnn": models.CNN}[name]()
    nn.state.load_state_dict(built, workloads.weights(name, gpt), strict=False)
    return built


def training_step(net: Any) -> Callable[[Tensor, Tensor], Tensor]:
    parameters = nn.state.get_parameters(net)
    optimizer = nn.optim.AdamW(
        parameters, workloads.LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY
    )

    @Tensor.train()
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = net(x).sparse_categorical_crossentropy(y).backward()
        optimizer.step()
        return loss

    return step


def prepare(name: str, devices: int = 1, kind: str = "LLVM") -> Callable[[], Any]:
    """A function that does the work once and returns when it is finished."""
    Device.DEFAULT = kind
    if name == "gpt2-decoding":
        from gpt2 import GPT2

        gpt2 = GPT2(workloads.GPT2_NAME)
        return lambda: list(gpt2.generate(workloads.PROMPT, workloads.NEW_TOKENS))
    names = [f"{kind}:{at}" for at in range(devices)]
    inputs = [Tensor(array).shard(names, axis=0).realize() for array in workloads.inputs(name)]
    if name in workloads.OPS:
        function = TinyJit(operation(name))
    elif name in workloads.PRETRAINED:
        from resnet import ResNet18

        function = TinyJit(ResNet18(workloads.RESNET_NAME))
    else:
        net = model(name)
        for parameter in nn.state.get_parameters(net):
            parameter.to_(names)
        function = TinyJit(training_step(net))

    def run() -> Tensor:
        result = function(*inputs).realize()
        for device in names * (kind == "CL"):
            Device[device].synchronize()
        return result

    return run
