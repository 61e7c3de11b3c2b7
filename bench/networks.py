"""The networks that inference engines are timed on, as ONNX files with random weights.

Each is written once into the user's cache, with its weights beside it under PyTorch's names.
"""

import contextlib
import io
import warnings
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn

from bench import workloads

# MobileNetV3-Large's blocks: kernel, inner channels, outputs, squeezes, uses hardswish, stride.
_MOBILE_BLOCKS = [
    *[(3, 16, 16, 0, 0, 1), (3, 64, 24, 0, 0, 2), (3, 72, 24, 0, 0, 1)],
    *[(5, 72, 40, 1, 0, 2), (5, 120, 40, 1, 0, 1), (5, 120, 40, 1, 0, 1)],
    *[(3, 240, 80, 0, 1, 2), (3, 200, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1)],
    *[(3, 480, 112, 1, 1, 1), (3, 672, 112, 1, 1, 1)],
    *[(5, 672, 160, 1, 1, 2), (5, 960, 160, 1, 1, 1), (5, 960, 160, 1, 1, 1)],
]


def _convolution(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return [layer, nn.BatchNorm2d(outputs)]


class _InvertedResidual(nn.Module):
    def __init__(self, inputs, size, inner, outputs, squeezes, is_hard, stride):
        super().__init__()
        activation, few = nn.Hardswish if is_hard else nn.ReLU, -(-inner // 32) * 8
        wider = [*_convolution(inputs, inner, 1), activation()] if inner != inputs else []
        spatial = _convolution(inner, inner, size, stride, inner)
        gate = [nn.Conv2d(inner, few, 1), nn.ReLU(), nn.Conv2d(few, inner, 1), nn.Hardsigmoid()]
        self.first = nn.Sequential(*wider, *spatial, activation())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate) if squeezes else None
        self.last = nn.Sequential(*_convolution(inner, outputs, 1))

    def forward(self, x):
        y = self.first(x)
        y = self.last(y if self.gate is None else y * self.gate(y))
        return x + y if x.shape == y.shape else y


def _mobilenet():
    layers, channels = [*_convolution(3, 16, 3, 2), nn.Hardswish()], 16
    for block in _MOBILE_BLOCKS:
        layers.append(_InvertedResidual(channels, *block))
        channels = block[2]
    layers += [*_convolution(channels, 960, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)]
    head = [nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)


def _network(name):
    if name == "resnet50":
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    if name == "bert":
        config = transformers.BertConfig(**workloads.BERT)
        return transformers.BertModel(config, add_pooling_layer=False)
    if name == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    if name == "whisper":
        return transformers.WhisperModel(transformers.WhisperConfig(vocab_size=51865)).encoder
    return _mobilenet()


class _FirstResult(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        result = self.network(x)
        return result if isinstance(result, torch.Tensor) else result[0]


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    network = _network(workloads.NETWORKS[name].network).eval()
    for vector in (x for x in network.parameters() if x.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)  # an exporter merges those that are equal
    weights = {key: x.contiguous() for key, x in network.state_dict().items()}
    safetensors.torch.save_file(weights, path.with_suffix(".safetensors"))
    inputs = tuple(map(torch.from_numpy, workloads.inputs(name)))
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _FirstResult(network).eval(), inputs, path, input_names=["x"], dynamo=False
        )
