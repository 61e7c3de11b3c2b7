"""Trains a small diffusion U-Net on pictures of boxes, and prints some that it draws (DDIM)."""

import argparse
import itertools
import math

from arguments import positive, run

from minitensor import Tensor, TinyJit, nn
from minitensor.helpers import trange

LEVELS, SIDE = 200, 12  # of noise; of a picture


class Block:
    """Two convolutions, told of the noise level, beside a skip connection."""

    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        self.norm1, self.conv1 = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.level = nn.Linear(embedding, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(4, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def __call__(self, x: Tensor, level: Tensor) -> Tensor:
        h = self.conv1(self.norm1(x).silu()) + self.level(level)[:, :, None, None]
        return self.conv2(self.norm2(h).silu()) + self.skip(x)


class UNet:
    """Predicts the noise in a picture."""

    def __init__(self, width: int) -> None:
        self.width, self.embed = width, nn.Linear(width, width)
        self.first, self.down = nn.Conv2d(1, width, 3, padding=1), Block(width, width, width)
        self.middle = Block(width, 2 * width, width)
        self.attention = nn.MultiheadAttention(2 * width, 2, batch_first=True)
        self.up, self.last = Block(3 * width, width, width), nn.Conv2d(width, 1, 3, padding=1)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        half = self.width // 2
        angles = t.float().outer((Tensor.arange(half) * (-math.log(1000) / half)).exp())
        level = self.embed(Tensor.cat([angles.sin(), angles.cos()], dim=-1)).silu()
        fine = self.down(self.first(x), level)
        coarse = self.middle(fine.avg_pool2d(2), level)
        pixels = coarse.flatten(2).transpose(1, 2)
        coarse = coarse + self.attention(pixels, pixels, pixels)[0].transpose(1, 2).view(
            coarse.shape
        )
        # PyTorch's default mode is "nearest", and ours is "linear".
        coarse = coarse.interpolate(scale_factor=2, mode="nearest")
        return self.last(self.up(Tensor.cat([coarse, fine], dim=1), level))


def signal_share(t: Tensor) -> Tensor:
    """How much of the variance at each noise level is the picture's."""
    shares = (1 - Tensor.linspace(5e-4, 0.06, LEVELS)).cumprod(dim=0)
    return shares[t].view(-1, 1, 1, 1)


def noise_loss(model: UNet, pictures: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    share = signal_share(t)
    return model(share.sqrt() * pictures + (1 - share).sqrt() * noise, t).mse_loss(noise)


def sample(model: UNet, x: Tensor, steps: int) -> Tensor:
    """Takes noise to pictures. The level is a tensor, so that one recording serves all steps."""

    @TinyJit
    def denoise(x: Tensor, t: Tensor, then: Tensor) -> tuple[Tensor, Tensor]:
        share, next_share = signal_share(t), signal_share(then)
        noise = model(x, t.expand(x.size(0)))
        picture = ((x - (1 - share).sqrt() * noise) / share.sqrt()).clamp(min=-1, max=1)
        return next_share.sqrt() * picture + (1 - next_share).sqrt() * noise, picture

    levels = [(LEVELS - 1) * n // steps for n in range(steps, -1, -1)]
    for t, then in itertools.pairwise(levels):
        x, picture = denoise(x, Tensor([t]), Tensor([then]))
    return picture


def boxes(count: int) -> Tensor:
    """Pictures that are 1 inside a random box and -1 outside."""
    starts = Tensor.randint(2, count, 1, high=SIDE // 2)
    ends = starts + Tensor.randint(2, count, 1, low=3, high=SIDE // 2 + 1)
    rows, columns = ((starts <= Tensor.arange(SIDE)) & (Tensor.arange(SIDE) < ends)).unbind()
    return (rows[:, None, :, None] & columns[:, None, None, :]).where(1.0, -1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=3000)
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    Tensor.manual_seed(args.seed)
    model = UNet(width=16)
    optimizer = nn.optim.Adam(nn.state.get_parameters(model), lr=4e-3, betas=(0.9, 0.99))
    schedule = nn.optim.CosineAnnealingLR(optimizer, args.steps)

    @TinyJit
    def train_step() -> Tensor:
        pictures, t = boxes(args.batch), Tensor.randint(args.batch, high=LEVELS)
        optimizer.zero_grad()
        loss = noise_loss(model, pictures, t, pictures.randn_like()).backward()
        optimizer.step()
        schedule.step()
        return loss

    for _ in (bar := trange(args.steps)):
        bar.set_postfix(loss=f"{train_step().item():.4f}", refresh=False)
    drawn = sample(model, Tensor.randn(3, 1, SIDE, SIDE), steps=25)
    for row in (drawn[:, 0] > 0).transpose(0, 1).tolist():
        print("    ".join("".join("##" if lit else ". " for lit in line) for line in row))


if __name__ == "__main__":
    run(main)
