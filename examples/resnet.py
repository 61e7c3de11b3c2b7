"""Classifies an image with ResNet-18, from timm's ImageNet weights on huggingface.co.

Needs `pip install '.[examples]'`.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from arguments import download, read_text, run
from PIL import Image, ImageOps

from minitensor import Tensor, nn


class Block:
    def __init__(self, inputs: int, channels: int) -> None:
        stride = channels // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, channels, 3, stride, 1, bias=False),
            nn.BatchNorm(channels),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
            nn.BatchNorm(channels),
        )
        self.downsample = []
        if stride > 1:
            self.downsample = [
                nn.Conv2d(inputs, channels, 1, stride, bias=False),
                nn.BatchNorm(channels),
            ]

    def __call__(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + x.sequential(self.downsample)).relu()


class ResNet18:
    def __init__(self, name: str) -> None:
        self.config = json.loads(Path(download(name, "config.json")).read_text())
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            [Block(max(channels // 2, 64), channels), Block(channels, channels)]
            for channels in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, self.config["num_classes"])
        nn.state.load_state_dict(self, nn.state.safe_load(download(name, "model.safetensors")))

    def __call__(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu().max_pool2d(3, stride=2, padding=1)
        return self.fc(
            x.sequential(self.layer1 + self.layer2 + self.layer3 + self.layer4).mean((2, 3))
        )


def read_image(path: Path, settings: dict) -> Tensor:
    """The middle of the upright image, in the size and scale that the model was trained on."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        sys.exit(f"cannot read the image {path}: {error}")
    size, side = settings["input_size"][-1], min(image.size) * settings["crop_pct"]
    left, top = ((length - side) / 2 for length in image.size)
    image = image.resize(
        (size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    pixels = (Tensor(np.asarray(image)) / 255 - settings["mean"]) / settings["std"]
    return pixels.permute(2, 0, 1).unsqueeze(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name, or a folder")
    parser.add_argument("--labels", type=Path, help="a text file with a line per class")
    args = parser.parse_args()

    model = ResNet18(args.model)
    names = read_text(args.labels).splitlines() if args.labels else model.config.get("label_names")
    chances, classes = (
        model(read_image(args.image, model.config["pretrained_cfg"]))[0].softmax().topk(5)
    )
    chances.realize(classes)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  class {number} {names[number] if names else ''}".rstrip())


if __name__ == "__main__":
    run(main)
