"""Trains a small convolutional net on MNIST or Fashion-MNIST."""

import argparse

import numpy as np
from arguments import positive, run
from models import CNN

from minitensor import Device, Tensor, TinyJit, nn
from minitensor.helpers import trange


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", action="store_true", help="use Fashion-MNIST")
    parser.add_argument("--root", help="a folder with the data set's four files")
    parser.add_argument("--epochs", type=positive, default=2)
    parser.add_argument("--batch", type=positive, default=128)
    parser.add_argument("--devices", type=positive, default=1, help="split each batch so many ways")
    parser.add_argument("--lr", type=float, default=2e-3, help="it falls from this to zero")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    images, labels, test_images, test_labels = nn.datasets.mnist(args.fashion, args.root)
    devices = [f"{Device.DEFAULT.partition(':')[0]}:{n}" for n in range(args.devices)]
    Tensor.manual_seed(args.seed)
    model = CNN()
    for weight in nn.state.get_parameters(model):
        weight.to_(devices)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), args.lr)

    @TinyJit
    @Tensor.train()
    def train_step(chosen: Tensor) -> Tensor:
        x, y = images[chosen].shard(devices, axis=0), labels[chosen].shard(devices, axis=0)
        optimizer.zero_grad()
        loss = model(x / 255).cross_entropy(y).backward()
        optimizer.step()
        return loss

    @TinyJit
    def count_right(x: Tensor, y: Tensor) -> Tensor:
        return (model(x.shard(devices, axis=0) / 255).argmax(1) == y.shard(devices, axis=0)).sum()

    rng = np.random.default_rng(args.seed)
    for epoch in range(args.epochs):
        order = rng.permutation(len(images)).astype(np.int32)
        for at in (bar := trange(0, len(order), args.batch, desc=f"epoch {epoch + 1}")):
            optimizer.lr = args.lr * (1 - (epoch + at / len(order)) / args.epochs)
            loss = train_step(Tensor(order[at : at + args.batch]))
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    batches = zip(
        np.array_split(test_images.numpy(), 20),
        np.array_split(test_labels.numpy(), 20),
        strict=True,
    )
    right = sum(count_right(Tensor(x), Tensor(y)).item() for x, y in batches)
    print(f"test accuracy: {100 * right / len(test_images):.1f}%")


if __name__ == "__main__":
    run(main)
