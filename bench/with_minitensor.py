"""The workloads in minitensor, on one device or data parallel on several."""

import functools
from collections.abc import Callable
from typing import Any

from bench import by_hand, files, workloads
from examples import models
from minitensor import Device, Tensor, TinyJit, autocast, dtypes, nn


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
    "topk": lambda x, k: x.topk(k).values,
    "convolution": _convolution,
    "attention": lambda q, k, v, causal: q.scaled_dot_product_attention(k, v, is_causal=causal),
}


def operation(name: str) -> Callable[..., Any]:
    return functools.partial(OPS[workloads.OPS[name].function], **workloads.OPS[name].options)


class _UNet:
    def __init__(self) -> None:
        arrays = workloads.weights("unet").items()
        self.weights = {key: Tensor(array, requires_grad=True) for key, array in arrays}

    def __call__(self, x: Tensor) -> Tensor:
        return by_hand.unet(self.weights, x)


def model(name: str, gpt: dict[str, int] = workloads.GPT) -> Any:
    if name == "unet":
        return _UNet()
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


def _network(name: str) -> Callable[[Tensor], Tensor]:
    network, path = workloads.NETWORKS[name], files.path_of(name)
    if network.by_hand:
        weights = nn.state.safe_load(path.with_suffix(".safetensors"))
        return functools.partial(getattr(by_hand, network.network), weights)
    from minitensor.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    return lambda x: next(iter(runner({"x": x}).values()))


def _llama(name: str) -> Callable[[], Tensor]:
    from llama_files import read_checkpoint
    from llama_model import Llama, sample

    text, (start, pieces) = workloads.LLAMAS[name], workloads.tokens(name)
    llama = Llama(read_checkpoint(files.path_of(name)), context=text.context)
    llama.feed(start, is_prompt=len(start) > 1)

    def run() -> Tensor:
        del llama.cached[len(start) :]
        with autocast(dtypes.int8, enabled=text.int8):
            for piece in pieces:
                sample(logits := llama.feed(piece, text.is_prompt), 0.0, 0, 1.0).item()
        return logits

    return run


def prepare(name: str, devices: int = 1, kind: str = "LLVM") -> Callable[[], Any]:
    """A function that does the work once and returns when it is finished."""
    Device.DEFAULT = kind
    if name == "gpt2-decoding":
        from gpt2 import GPT2

        gpt2 = GPT2(workloads.GPT2_NAME)
        return lambda: list(gpt2.generate(workloads.PROMPT, workloads.NEW_TOKENS))
    if name in workloads.LLAMAS:
        return _llama(name)
    names = [f"{kind}:{at}" for at in range(devices)]
    inputs = [Tensor(array).shard(names, axis=0).realize() for array in workloads.inputs(name)]
    if name in workloads.OPS:
        function = TinyJit(operation(name))
    elif name in workloads.NETWORKS:
        function = TinyJit(_network(name))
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
