"""The workloads in PyTorch, eager or compiled. Eager is the reference for every result."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from bench import workloads

Weights = dict[str, torch.Tensor]

OPS: dict[str, Callable[..., torch.Tensor]] = {
    "matmul": lambda a, b: a @ b,
    "elementwise": lambda a, b: F.gelu(a * b + 1, approximate="tanh") * a.sigmoid(),
    "softmax": lambda x: x.softmax(-1),
    "layernorm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "convolution": lambda x, w: F.conv2d(x, w, padding=1).relu(),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
}


def _pair(w: Weights, key: str) -> tuple[torch.Tensor, torch.Tensor]:
    return w[f"{key}.weight"], w[f"{key}.bias"]


def mlp(w: Weights, x: torch.Tensor) -> torch.Tensor:
    for at in range(2):
        x = F.linear(x, *_pair(w, f"layers.{at}")).relu()
    return F.linear(x, *_pair(w, "layers.2"))


def cnn(w: Weights, x: torch.Tensor) -> torch.Tensor:
    for at in (1, 2):
        x = F.conv2d(x, *_pair(w, f"conv{at}"), padding=1)
        running = w[f"norm{at}.running_mean"], w[f"norm{at}.running_var"]
        x = F.max_pool2d(F.batch_norm(x, *running, *_pair(w, f"norm{at}"), training=True).relu(), 2)
    return F.linear(x.flatten(1), *_pair(w, "head"))


def gpt(w: Weights, tokens: torch.Tensor, size: dict[str, int] = workloads.GPT) -> torch.Tensor:
    (batch, length), width = tokens.shape, size["width"]
    x = F.embedding(tokens, w["tokens.weight"]) + w["positions.weight"][:length]
    for key in (f"blocks.{at}" for at in range(size["layers"])):
        qkv = F.linear(
            F.layer_norm(x, (width,), *_pair(w, f"{key}.norm1")), *_pair(w, f"{key}.qkv")
        )
        q, k, v = qkv.view(batch, length, size["heads"], 3, -1).transpose(1, 2).unbind(3)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        x = x + F.linear(attended.reshape(batch, length, width), *_pair(w, f"{key}.out"))
        up = F.linear(F.layer_norm(x, (width,), *_pair(w, f"{key}.norm2")), *_pair(w, f"{key}.up"))
        x = x + F.linear(F.gelu(up, approximate="tanh"), *_pair(w, f"{key}.down"))
    return F.linear(F.layer_norm(x, (width,), *_pair(w, "norm")), *_pair(w, "head"))


def weights(name: str, size: dict[str, int] = workloads.GPT) -> Weights:
    arrays = workloads.weights(name, size)
    found = {key: torch.tensor(array, requires_grad=True) for key, array in arrays.items()}
    for key in ("norm1", "norm2") if name == "cnn" else ():
        found[f"{key}.running_mean"] = torch.zeros(len(arrays[f"{key}.bias"]))
        found[f"{key}.running_var"] = torch.ones(len(arrays[f"{key}.bias"]))
    return found


def training_step(
    forward: Callable[..., torch.Tensor], w: Weights, compiled: bool = False
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    optimizer = torch.optim.AdamW(
        [tensor for tensor in w.values() if tensor.requires_grad],
        workloads.LEARNING_RATE,
        weight_decay=workloads.WEIGHT_DECAY,
        fused=True,  # its fastest form on a CPU
    )

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(forward(w, x).flatten(0, -2), y.flatten().long())

    loss_function = torch.compile(loss_of) if compiled else loss_of

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_function(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def prepare(name: str, compiled: bool = False) -> Callable[[], Any]:
    inputs = [torch.tensor(array) for array in workloads.inputs(name)]
    if name in OPS:
        function = torch.compile(OPS[name]) if compiled else OPS[name]
    else:
        function = training_step(
            {"mlp": mlp, "cnn": cnn, "gpt": gpt}[name], weights(name), compiled
        )
    return lambda: function(*inputs)
