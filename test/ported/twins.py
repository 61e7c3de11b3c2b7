"""Trains a model of ours beside its twin in PyTorch, from the same weights and on the same data."""

import numpy as np
import torch

from minitensor import Tensor, TinyJit, nn


def as_twins(ours, make_theirs):
    torch.manual_seed(0)
    theirs = make_theirs()
    assert nn.state.get_state_dict(ours).keys() == theirs.state_dict().keys()
    nn.state.load_state_dict(ours, theirs.state_dict())
    return ours, theirs


def train_both(models, losses, optimizer, batches, clip=None, **options):
    """Each loss takes its model and a batch. Ours must follow PyTorch's, and both must fall."""
    (ours, theirs), weights = models, nn.state.get_parameters(models[0])
    our_optimizer = getattr(nn.optim, optimizer)(weights, **options)
    their_optimizer = getattr(torch.optim, optimizer)(theirs.parameters(), **options)

    @TinyJit
    @Tensor.train()
    def our_step(*batch):
        our_optimizer.zero_grad()
        loss = losses[0](ours, *batch).backward()
        if clip:
            nn.optim.clip_grad_norm_(weights, clip)
        our_optimizer.step()
        return loss

    def their_step(*batch):
        their_optimizer.zero_grad()
        (loss := losses[1](theirs, *batch)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip)
        their_optimizer.step()
        return loss

    pairs = [(our_step(*map(Tensor, x)), their_step(*map(torch.tensor, x))) for x in batches]
    actual, expected = ([x.item() for x in side] for side in zip(*pairs, strict=True))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert expected[-1] < expected[0]
    theirs.eval()
