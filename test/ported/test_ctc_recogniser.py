"""A speech recogniser: a convolution, a bidirectional GRU on padded batches, and the CTC loss."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from minitensor import Tensor, nn
from test.common import close, normal
from test.ported.twins import as_twins, train_both


class Recogniser:
    def __init__(self):
        self.conv = nn.Conv1d(5, 8, kernel_size=3, stride=2, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(8, momentum=0.3)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.out = nn.Linear(16, 6)

    def __call__(self, power, lengths):
        x = power.log1p()
        x = (x - x.mean(dim=-1, keepdim=True)) / x.std(dim=-1, keepdim=True, unbiased=False)
        x = self.norm(self.conv(x)).hardtanh(0, 20).permute(0, 2, 1)
        lengths = (lengths + 1).div(2, rounding_mode="floor")
        return self.out(self.rnn(x, lengths=lengths)[0]).log_softmax(dim=-1).transpose(
            0, 1
        ), lengths


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(5, 8, kernel_size=3, stride=2, padding=1, bias=False)
        self.norm = torch.nn.BatchNorm1d(8, momentum=0.3)
        self.rnn = torch.nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.out = torch.nn.Linear(16, 6)

    def forward(self, power, lengths):
        x = power.log1p()
        x = (x - x.mean(dim=-1, keepdim=True)) / x.std(dim=-1, keepdim=True, unbiased=False)
        x = F.hardtanh(self.norm(self.conv(x)), 0, 20).permute(0, 2, 1)
        lengths = (lengths + 1).div(2, rounding_mode="floor")
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        x = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        return self.out(x).log_softmax(dim=-1).transpose(0, 1), lengths


def loss_with(ctc_loss):
    def loss(model, power, frames, labels, label_lengths):
        log_probs, lengths = model(power, frames)
        return ctc_loss(log_probs, labels, lengths, label_lengths, zero_infinity=True)

    return loss


def test_it_follows_its_twin():
    ours, theirs = models = as_twins(Recogniser(), Twin)
    heard = normal(3, 5, 24) ** 2, np.array([17, 24, 9])
    batch = *heard, np.array([1, 2, 2, 5, 4, 3, 1, 1, 2]), np.array([3, 4, 2])
    losses = loss_with(Tensor.ctc_loss), loss_with(F.ctc_loss)
    train_both(models, losses, "RMSprop", [batch] * 12, 5.0, lr=3e-3, momentum=0.5)
    close(ours(*map(Tensor, heard))[0], theirs(*map(torch.tensor, heard))[0], 1e-3)
