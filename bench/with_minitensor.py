"""The workloads in minitensor, on one device or data parallel on several."""

from collections.abc import Callable
from typing import Any

from bench import workloads
from examples import models
from minitensor import Tensor, TinyJit, nn

OPS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "elementwise": lambda a, b: (a * b + 1).gelu() * a.sigmoid(),
    "softmax": lambda x: x.softmax(-1),
    "layernorm": lambda x: x.layernorm(-1),
    "convolution": lambda x, w: x.conv2d(w, padding=1).relu(),
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
}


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


def prepare(name: str, devices: int = 1) -> Callable[[], Any]:
    """A function that does the work once and returns when it is finished."""
    names = [f"LLVM:{at}" for at in range(devices)]
    inputs = [Tensor(array).shard(names, axis=0).realize() for array in workloads.inputs(name)]
    if name in OPS:
        function = TinyJit(OPS[name])
    else:
        net = model(name)
        for parameter in nn.state.get_parameters(net):
            parameter.to_(names)
        function = TinyJit(training_step(net))
    return lambda: function(*inputs).realize()
