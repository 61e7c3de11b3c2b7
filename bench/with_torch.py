"""The workloads in PyTorch, eager or compiled. Eager is the reference for every result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from bench import workloads

Weights = dict[str, torch.Tensor]


def _convolution(x: torch.Tensor, w: torch.Tensor, stride: int = 1) -> torch.Tensor:
    return F.conv2d(x, w, None, stride, w.shape[-1] // 2, 1, x.shape[1] // w.shape[1]).relu()


OPS: dict[str, Callable[..., torch.Tensor]] = {
    "matmul": lambda a, b: a @ b,
    "matmul_a_transposed": lambda a, b: a.T @ b,
    "matmul_b_transposed": lambda a, b: a @ b.T,
    "elementwise": lambda a, b: F.gelu(a * b + 1, approximate="tanh") * a.sigmoid(),
    "transposed_sum": lambda a, b: a + b.T,
    "softmax": lambda x, axis: x.softmax(axis),
    "layernorm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "sum": lambda x, axis: x.sum(axis),
    "max": lambda x, axis: x.amax(axis),
    "topk": lambda x, k: x.topk(k).values,
    "convolution": _convolution,
    "attention": lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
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


def unet(w: Weights, x: torch.Tensor) -> torch.Tensor:
    def block(key: str, x: torch.Tensor) -> torch.Tensor:
        for n in (1, 2):
            x = F.conv2d(x, *_pair(w, f"{key}.conv{n}"), padding=1)
            x = F.silu(F.group_norm(x, workloads.UNET_GROUPS, *_pair(w, f"{key}.norm{n}")))
        return x

    skips, x = [], x.contiguous(memory_format=torch.channels_last)  # its faster layout
    for level in range(len(workloads.UNET_CHANNELS)):
        skips.append(x := block(f"down.{level}", F.max_pool2d(x, 2) if level else x))
    for level in reversed(range(len(skips) - 1)):
        larger = F.interpolate(x, scale_factor=2, mode="bilinear")
        x = block(f"up.{level}", torch.cat([larger, skips[level]], 1))
    return F.conv2d(x, *_pair(w, "head")).permute(0, 2, 3, 1)


def resnet(w: Weights, x: torch.Tensor) -> torch.Tensor:
    def layer(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        x = F.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        return F.batch_norm(x, w[f"{norm}.running_mean"], w[f"{norm}.running_var"], *_pair(w, norm))

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        halves = f"{at}.downsample.0.weight" in w
        y = layer(x, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu_()
        y = layer(y, f"{at}.conv2", f"{at}.bn2")
        y += layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x
        x = y.relu_()
    return F.linear(x.mean((2, 3)), *_pair(w, "fc"))


def resnet_weights() -> Weights:
    import safetensors.torch
    from arguments import download

    return safetensors.torch.load_file(download(workloads.RESNET_NAME, "model.safetensors"))


def _decoder() -> Callable[[], list[int]]:
    """The `transformers` model with its cache, in a loop that has less overhead than `generate`."""
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(workloads.GPT2_NAME).eval()

    @torch.inference_mode()
    def decode() -> list[int]:
        tokens, cache, found = torch.tensor([workloads.PROMPT]), None, []
        for _ in range(workloads.NEW_TOKENS):
            result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(-1), result.past_key_values
            found.append(tokens.item())
        return found

    return decode


def weights(name: str, size: dict[str, int] = workloads.GPT) -> Weights:
    arrays = workloads.weights(name, size)
    found = {key: torch.tensor(array, requires_grad=True) for key, array in arrays.items()}
    for key in ("norm1", "norm2") if name == "cnn" else ():
        found[f"{key}.running_mean"] = torch.zeros(len(arrays[f"{key}.bias"]))
        found[f"{key}.running_var"] = torch.ones(len(arrays[f"{key}.bias"]))
    return found


def training_step(
    forward: Callable[..., torch.Tensor],
    w: Weights,
    compiled: bool = False,
    autocast: torch.dtype | None = None,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    optimizer = torch.optim.AdamW(
        [tensor for tensor in w.values() if tensor.requires_grad],
        workloads.LEARNING_RATE,
        weight_decay=workloads.WEIGHT_DECAY,
        fused=True,  # its fastest form
    )

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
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
    if name == "gpt2-decoding":
        return _decoder()
    if compiled:
        torch.compiler.reset()  # or it would take the sizes for dynamic ones
    inputs = [torch.tensor(array) for array in workloads.inputs(name)]
    if name not in workloads.STEPS:
        if name in workloads.OPS:
            kind, _, options = workloads.OPS[name]
            function = functools.partial(OPS[kind], **options)
        else:
            function = functools.partial(resnet, resnet_weights())
        function = torch.compile(function) if compiled else function
    else:
        function = training_step(
            {"mlp": mlp, "cnn": cnn, "gpt": gpt, "unet": unet}[name], weights(name), compiled
        )
    return lambda: function(*inputs)
