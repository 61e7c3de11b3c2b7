"""The diffusion example: its U-Net and its sampler."""

import itertools
import math

import diffusion
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from minitensor import Tensor
from test.common import close, normal, run_python
from test.ported.twins import as_twins, train_both

SHARES = torch.cumprod(1 - torch.linspace(5e-4, 0.06, 200), dim=0).view(-1, 1, 1, 1)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(4, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.level, self.skip = nn.Linear(8, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, level):
        h = self.conv1(F.silu(self.norm1(x))) + self.level(level)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + self.skip(x)


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(16, 2, batch_first=True)
        self.first, self.last = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 1, 3, padding=1)
        self.down, self.middle, self.up = Block(8, 8), Block(8, 16), Block(24, 8)

    def forward(self, x, t):
        angles = torch.outer(t.float(), torch.exp(-math.log(1000) * torch.arange(4) / 4))
        level = F.silu(self.embed(torch.cat([angles.sin(), angles.cos()], dim=-1)))
        fine = self.down(self.first(x), level)
        coarse = self.middle(F.avg_pool2d(fine, 2), level)
        pixels = coarse.flatten(2).mT
        coarse = coarse + self.attention(pixels, pixels, pixels)[0].mT.reshape(coarse.shape)
        return self.last(
            self.up(torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1), level)
        )


def their_loss(model, pictures, t, noise):
    return F.mse_loss(model(SHARES[t].sqrt() * pictures + (1 - SHARES[t]).sqrt() * noise, t), noise)


def test_it_follows_its_twin_and_draws_the_same():
    ours, theirs = models = as_twins(diffusion.UNet(8), Twin)
    t, pictures = np.array([0, 60, 130, 199]), diffusion.boxes(4).numpy()
    batches = [(pictures, t, normal(4, 1, 12, 12, seed=n)) for n in range(10)]
    train_both(models, (diffusion.noise_loss, their_loss), "Adam", batches, lr=2e-3, eps=1e-5)
    x = torch.tensor(noise := normal(4, 1, 12, 12))
    for t, then in itertools.pairwise([199, 149, 99, 49, 0]):
        predicted = theirs(x, torch.full((4,), t))
        picture = ((x - (1 - SHARES[t]).sqrt() * predicted) / SHARES[t].sqrt()).clamp(-1, 1)
        x = SHARES[then].sqrt() * picture + (1 - SHARES[then]).sqrt() * predicted
    close(diffusion.sample(ours, Tensor(noise), 4), picture, 1e-3)


@pytest.mark.long
def test_the_example_draws_boxes():
    lines = run_python("examples/diffusion.py").stdout.splitlines()
    lit = np.array([[c == "#" for c in line.ljust(84)[::2]] for line in lines])
    for picture in np.split(lit, 3, axis=1):
        box = picture.any(1)[:, None] & picture.any(0)
        assert picture.sum() >= 9 and picture.sum() >= 0.9 * box.sum()
