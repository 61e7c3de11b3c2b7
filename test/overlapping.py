"""A training run whose weights are large enough to travel by themselves, outside any bucket."""

from minitensor import Mesh, Tensor, TinyJit, nn, parallel
from test.common import normal

WIDTH = 132


def split_weights(model, mesh):
    for at, layer in enumerate(model[::2]):
        layer.weight.shard_(mesh, dp=at % 2)


STRATEGIES = {
    "data": lambda model, mesh: None,
    "full": parallel.fully_shard,
    "tensor": split_weights,
}


def mlp(layers, width=WIDTH):
    Tensor.manual_seed(0)
    model = [part for _ in range(layers) for part in (nn.Linear(width, width), Tensor.tanh)]
    weights = nn.state.get_state_dict(model)
    values = {key: normal(*x.shape, seed=at) / 8 for at, (key, x) in enumerate(weights.items())}
    nn.state.load_state_dict(model, values)
    return model


def trained(where, strategy):
    """The losses of three steps, and the weights after them."""
    model, mesh = mlp(4), Mesh(where, dp=len(where))
    weights = [weight.to_(mesh) for weight in nn.state.get_parameters(model)]
    STRATEGIES[strategy](model, mesh)
    optimizer = nn.optim.SGD(weights, 0.1, momentum=0.9)

    @TinyJit
    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = x.sequential(model).square().mean().backward()
        optimizer.step()
        return loss

    batches = (Tensor(normal(8, WIDTH, seed=seed)).shard(mesh, dp=0) for seed in range(3))
    return [*(step(x).numpy() for x in batches), *(weight.numpy() for weight in weights)]
