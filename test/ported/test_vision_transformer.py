"""A vision transformer, fine-tuned at another resolution than its position table's."""

import numpy as np
import torch
import torch.nn.functional as F

from minitensor import Tensor, nn
from test.common import normal
from test.ported.twins import as_twins, train_both


class ViT:
    def __init__(self, dim=16, heads=2):
        self.heads = heads
        self.cls = Tensor.zeros(1, 1, dim, requires_grad=True)
        self.pos = Tensor.zeros(1, dim, 2, 2, requires_grad=True)
        self.patches = nn.Conv2d(3, dim, kernel_size=4, stride=4)
        self.norm1, self.qkv, self.proj = (
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, dim),
        )
        self.norm2, self.fc1, self.fc2 = nn.LayerNorm(dim), nn.Linear(dim, 32), nn.Linear(32, dim)
        self.head = nn.Linear(dim, 4)

    def __call__(self, x):
        x = self.patches(x)
        x = x + self.pos.interpolate(size=x.shape[-2:], mode="bicubic", align_corners=False)
        x = Tensor.cat((self.cls.expand(x.size(0), -1, -1), x.flatten(2).transpose(1, 2)), 1)
        B, N, C = x.shape
        q, k, v = (
            self.qkv(self.norm1(x))
            .reshape(B, N, 3, self.heads, -1)
            .permute(2, 0, 3, 1, 4)
            .unbind(0)
        )
        h = q.scaled_dot_product_attention(k, v, scale=0.5)
        x = x + self.proj(h.transpose(1, 2).contiguous().view(B, N, C))
        x = x + self.fc2(self.fc1(self.norm2(x)).gelu("none").dropout(0.1, training=False))
        return self.head(x[:, 0] / x[:, 0].norm(dim=-1, keepdim=True).clamp(min=1e-6))


class Twin(torch.nn.Module):
    def __init__(self, dim=16, heads=2):
        super().__init__()
        layers, self.heads = torch.nn, heads
        self.cls = layers.Parameter(torch.randn(1, 1, dim))
        self.pos = layers.Parameter(torch.randn(1, dim, 2, 2))
        self.patches = layers.Conv2d(3, dim, kernel_size=4, stride=4)
        self.norm1, self.norm2 = layers.LayerNorm(dim), layers.LayerNorm(dim)
        self.qkv, self.proj = layers.Linear(dim, 3 * dim), layers.Linear(dim, dim)
        self.fc1, self.fc2 = layers.Linear(dim, 32), layers.Linear(32, dim)
        self.head = layers.Linear(dim, 4)

    def forward(self, x):
        x = self.patches(x)
        x = x + F.interpolate(self.pos, size=x.shape[-2:], mode="bicubic", align_corners=False)
        x = torch.cat((self.cls.expand(x.size(0), -1, -1), x.flatten(2).transpose(1, 2)), 1)
        B, N, C = x.shape
        q, k, v = (
            self.qkv(self.norm1(x))
            .reshape(B, N, 3, self.heads, -1)
            .permute(2, 0, 3, 1, 4)
            .unbind(0)
        )
        h = F.scaled_dot_product_attention(q, k, v, scale=0.5)
        x = x + self.proj(h.transpose(1, 2).contiguous().view(B, N, C))
        x = x + self.fc2(F.gelu(self.fc1(self.norm2(x))))
        return self.head(x[:, 0] / x[:, 0].norm(dim=-1, keepdim=True).clamp(min=1e-6))


def test_it_follows_its_twin():
    batch = normal(6, 3, 12, 12), np.array([0, 1, 2, 3, 1, 1]), np.float32([1, 0.3, 1, 2])
    losses = (
        lambda model, x, y, w: model(x).cross_entropy(y, weight=w, label_smoothing=0.1),
        lambda model, x, y, w: F.cross_entropy(model(x), y, weight=w, label_smoothing=0.1),
    )
    train_both(as_twins(ViT(), Twin), losses, "AdamW", [batch] * 12, lr=3e-3, betas=(0.9, 0.95))
