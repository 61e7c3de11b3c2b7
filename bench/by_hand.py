"""Networks as a user would write them in minitensor, over weights with PyTorch's names."""

from bench import workloads
from minitensor import Tensor

Weights = dict[str, Tensor]


def resnet50(w: Weights, x: Tensor) -> Tensor:
    def layer(key: str, x: Tensor, stride: int = 1) -> Tensor:
        kernel = w[f"resnet.{key}.convolution.weight"]
        names = "weight", "bias", "running_mean", "running_var"
        *others, variance = (w[f"resnet.{key}.normalization.{name}"] for name in names)
        x = x.conv2d(kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return x.batchnorm(*others, (variance + 1e-5).rsqrt())

    x = layer("embedder.embedder", x, 2).relu().max_pool2d(3, stride=2, padding=1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            key, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = layer(f"{key}.layer.1", layer(f"{key}.layer.0", x).relu(), stride).relu()
            shortcut = x if block else layer(f"{key}.shortcut", x, stride)
            x = (layer(f"{key}.layer.2", y) + shortcut).relu()
    return x.mean((2, 3)).linear(w["classifier.1.weight"].T, w["classifier.1.bias"])


def bert(w: Weights, tokens: Tensor) -> Tensor:
    def linear(key: str, x: Tensor) -> Tensor:
        return x.linear(w[f"{key}.weight"].T, w[f"{key}.bias"])

    def norm(key: str, x: Tensor) -> Tensor:
        return x.layernorm(eps=1e-12) * w[f"{key}.LayerNorm.weight"] + w[f"{key}.LayerNorm.bias"]

    words, positions, kinds = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + kinds[0] + positions[: tokens.shape[1]])
    heads = workloads.BERT["num_attention_heads"]
    for key in (f"encoder.layer.{n}" for n in range(workloads.BERT["num_hidden_layers"])):
        q, k, v = (
            linear(f"{key}.attention.self.{name}", x).unflatten(2, (heads, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        attended = q.scaled_dot_product_attention(k, v).transpose(1, 2).flatten(2)
        x = norm(f"{key}.attention.output", x + linear(f"{key}.attention.output.dense", attended))
        hidden = linear(f"{key}.intermediate.dense", x).gelu("none")
        x = norm(f"{key}.output", x + linear(f"{key}.output.dense", hidden))
    return x


def unet(w: Weights, x: Tensor) -> Tensor:
    """It gives each pixel's logits, on the last axis."""

    def block(key: str, x: Tensor) -> Tensor:
        for n in (1, 2):
            x = x.conv2d(w[f"{key}.conv{n}.weight"], w[f"{key}.conv{n}.bias"], padding=1)
            groups = x.unflatten(1, (workloads.UNET_GROUPS, -1)).layernorm((2, 3, 4))
            scale, shift = (
                w[f"{key}.norm{n}.{name}"][:, None, None] for name in ("weight", "bias")
            )
            x = (groups.reshape(x.shape) * scale + shift).silu()
        return x

    skips = []
    for level in range(len(workloads.UNET_CHANNELS)):
        skips.append(x := block(f"down.{level}", x.max_pool2d() if level else x))
    for level in reversed(range(len(skips) - 1)):
        x = block(f"up.{level}", x.interpolate(scale_factor=2).cat(skips[level], dim=1))
    return x.conv2d(w["head.weight"], w["head.bias"]).permute(0, 2, 3, 1)
