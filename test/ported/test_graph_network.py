"""A graph network: a GCN layer, a layer of attention over edges, and a mean over each graph."""

import numpy as np
import torch
import torch.nn.functional as F

from minitensor import Tensor, nn
from test.common import normal
from test.ported.twins import as_twins, train_both

GRAPHS = 3


class Network:
    def __init__(self):
        self.gcn, self.score, self.out = nn.Linear(4, 8), nn.Linear(16, 1), nn.Linear(8, 1)

    def __call__(self, x, edge_index, graph):
        row, col = edge_index
        nodes = Tensor.zeros(x.size(0))
        scale = nodes.index_add(0, col, Tensor.ones(col.size(0))).pow(-0.5).nan_to_num(posinf=0)
        h = self.gcn(x)
        messages = (scale[row] * scale[col]).view(-1, 1) * h.index_select(0, row)
        h = (h + Tensor.zeros_like(h).index_add(0, col, messages)).elu()
        e = (
            self.score(Tensor.cat([h[row], h[col]], dim=-1))
            .leaky_relu(negative_slope=0.2)
            .squeeze(-1)
        )
        e = (e - nodes.scatter_reduce(0, col, e.detach(), "amax", include_self=False)[col]).exp()
        alpha = e / nodes.scatter_reduce(0, col, e, "sum")[col]
        h = h.index_add(0, col, alpha.unsqueeze(-1) * h[row])
        index = graph.unsqueeze(1).expand(h.shape)
        pooled = Tensor.zeros(GRAPHS, 8).scatter_reduce(0, index, h, "mean", include_self=False)
        return self.out(pooled).flatten()


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn, self.score = torch.nn.Linear(4, 8), torch.nn.Linear(16, 1)
        self.out = torch.nn.Linear(8, 1)

    def forward(self, x, edge_index, graph):
        row, col = edge_index
        nodes = x.new_zeros(x.size(0))
        scale = torch.bincount(col, minlength=x.size(0)).pow(-0.5).nan_to_num(posinf=0)
        h = self.gcn(x)
        messages = (scale[row] * scale[col]).view(-1, 1) * h.index_select(0, row)
        h = F.elu(h + torch.zeros_like(h).index_add_(0, col, messages))
        e = F.leaky_relu(self.score(torch.cat([h[row], h[col]], dim=-1)), 0.2).squeeze(-1)
        e = (e - nodes.scatter_reduce(0, col, e.detach(), "amax", include_self=False)[col]).exp()
        h = h.index_add(0, col, (e / nodes.scatter_add(0, col, e)[col]).unsqueeze(-1) * h[row])
        pooled = h.new_zeros(GRAPHS, 8).index_add_(0, graph, h) / graph.bincount().unsqueeze(1)
        return self.out(pooled).flatten()


def batch(seed):
    """The numbers of nodes and edges change from batch to batch, and some nodes have no edge."""
    rng = np.random.default_rng(seed)
    nodes = 12 + seed
    graph = np.arange(nodes) % GRAPHS
    row = rng.integers(0, nodes, 15 + 2 * seed)
    edges = np.stack([row, graph[row] + GRAPHS * rng.integers(0, 3, len(row))])
    return normal(nodes, 4), edges, graph, np.float32([2, 3, 1])


def test_it_follows_its_twin():
    losses = (
        lambda model, *x: model(*x[:3]).huber_loss(x[3], delta=1.5),
        lambda model, *x: F.huber_loss(model(*x[:3]), x[3], delta=1.5),
    )
    batches = [batch(n) for n in range(7)]
    train_both(as_twins(Network(), Twin), losses, "Adam", batches, lr=0.02, weight_decay=5e-4)
