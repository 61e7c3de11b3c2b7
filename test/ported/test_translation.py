"""The translation example: its encoder-decoder and its beam search."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import translate
from torch import nn
from translate import ALPHABET, END, PAD, START

from minitensor import Tensor
from test.common import close, run_python
from test.ported.twins import as_twins, train_both


class Layer(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(16, 4, batch_first=True) for _ in range(count)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(count + 1))
        self.widen, self.narrow = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x, padding, memory=None):
        h = self.norms[0](x)
        if memory is None:
            x = x + self.attentions[0](h, h, h, key_padding_mask=padding)[0]
        else:
            later = nn.Transformer.generate_square_subsequent_mask(x.size(1))
            x = x + self.attentions[0](h, h, h, attn_mask=later)[0]
            x = (
                x
                + self.attentions[1](self.norms[1](x), memory, memory, key_padding_mask=padding)[0]
            )
        return x + self.narrow(F.relu(self.widen(self.norms[-1](x))))


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(len(ALPHABET), 16, padding_idx=PAD)
        self.positions = nn.Embedding(translate.SOURCE_LENGTH, 16)
        self.encoder, self.decoder = nn.ModuleList([Layer(1)]), nn.ModuleList([Layer(2)])
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, len(ALPHABET))

    def forward(self, source, target):
        x, y = (self.tokens(t) + self.positions.weight[: t.size(1)] for t in (source, target))
        return self.head(
            self.norm(self.decoder[0](y, source == PAD, self.encoder[0](x, source == PAD)))
        )


def their_loss(model, source, target):
    logits = model(source, target[:, :-1]).flatten(0, 1)
    return F.cross_entropy(logits, target[:, 1:].flatten(), ignore_index=PAD, label_smoothing=0.05)


def searched(model, source, width):
    """Beam search on Python lists, for one source."""
    beams = [(0.0, [START])]
    for _ in range(translate.TARGET_LENGTH - 1):
        longer = [(score, [*target, PAD]) for score, target in beams if END in target]
        for score, target in (beam for beam in beams if END not in beam[1]):
            logs = model(torch.tensor([source]), torch.tensor([target]))[0, -1].log_softmax(-1)
            longer += [(score + x, [*target, token]) for token, x in enumerate(logs.tolist())]
        beams = sorted(longer, reverse=True)[:width]
    return beams[0]


def test_it_follows_its_twin_and_finds_the_same_beams():
    ours, theirs = models = as_twins(translate.Translator(16, 1), Twin)
    batches = [tuple(map(np.array, translate.dates(random.Random(n), 8))) for n in range(20)]
    train_both(models, (translate.Translator.loss, their_loss), "AdamW", batches, 1.0, lr=2e-2)
    sources = batches[0][0][:2].tolist()
    scores, targets = zip(*(searched(theirs, source, 4) for source in sources), strict=True)
    our_targets, our_scores = translate.beam_search(ours, Tensor(sources), 4)
    assert our_targets.tolist() == list(targets)
    close(our_scores, scores, 1e-3)


@pytest.mark.long
def test_the_example_learns_its_dates():
    assert int(run_python("examples/translate.py").stdout.split()[-3]) >= 95
