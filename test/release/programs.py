"""Programs that the release ran to write `stored/`, and that the tests carry on from there."""

import numpy as np

from minitensor import Mesh, Tensor, amp, dtypes, nn, parallel

SAVED_AFTER, STEPS = 3, 6
OPTIMIZERS = {
    "adamw": lambda parameters: nn.optim.AdamW(parameters, 0.05),
    "sgd": lambda parameters: nn.optim.SGD(parameters, 0.05, momentum=0.9),
}
DEVICES = tuple(f"LLVM:{n}" for n in range(4))


def values(*shape):
    """The same numbers with every NumPy, which no random generator promises."""
    return np.sin(np.arange(1, 1 + np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


class Net:
    def __init__(self):
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm(8), nn.Linear(8, 3)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)).relu().dropout(0.25))


class Run:
    """Training in which every stored piece of state bears on the next loss."""

    def __init__(self, optimizer):
        self.model = Net()
        optimizer = OPTIMIZERS[optimizer](nn.state.get_parameters(self.model))
        self.schedule = nn.optim.CosineAnnealingLR(optimizer, T_max=STEPS)
        self.scaler = amp.GradScaler()

    @Tensor.train()
    def step(self):
        optimizer, x = self.schedule.optimizer, Tensor(values(12, 6)) + Tensor.randn(12, 6) / 4
        optimizer.zero_grad()
        loss = self.model(x).cross_entropy(Tensor.arange(12) % 3)
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        self.schedule.step()
        return loss.item()


def tensors():
    found = {dtype.name: Tensor(np.abs(values(2, 3)) * 9).cast(dtype) for dtype in dtypes.all}
    leaf, mesh = Tensor(values(3), requires_grad=True), Mesh(DEVICES, dp=2, tp=2)
    (leaf * leaf).sum().backward()
    return found | {
        "scalar": Tensor(2.5),
        "empty": Tensor.zeros(0, 3),
        "on any device": Tensor.arange(4),
        "frozen": Tensor(values(2), requires_grad=False),
        "with a gradient": leaf,
        "on another back end": Tensor(values(2), "CPU:1"),
        "replicated": Tensor(values(3)).to(DEVICES[:2]),
        "uneven shards": Tensor(values(5, 2)).shard(DEVICES[:3], axis=0),
        "on a mesh": Tensor(values(4, 6)).shard(mesh, dp=0, tp=1),
    }


def facts(tensor):
    """All that a program can see of a tensor, as JSON has it."""
    return {
        "values": tensor.tolist(),
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
        "device": str(tensor.device),
        "placement": str(tensor.placement),
        "requires_grad": tensor.requires_grad,
        "grad": None if tensor.grad is None else facts(tensor.grad),
    }


def sharded_models():
    """Each with its optimizer: one split by hand over a mesh, and one fully sharded."""
    by_hand, fully, mesh = Net(), Net(), Mesh(DEVICES, dp=2, tp=2)
    for parameter in nn.state.get_parameters(by_hand):
        parameter.shard_(mesh)
    by_hand.first.weight.shard_(mesh, tp=0)
    by_hand.last.weight.shard_(mesh, tp=1)
    parallel.fully_shard(fully, DEVICES[:2])
    return {
        "by hand": (by_hand, OPTIMIZERS["adamw"](nn.state.get_parameters(by_hand)), mesh),
        "fully": (fully, OPTIMIZERS["adamw"](nn.state.get_parameters(fully)), DEVICES[:2]),
    }


@Tensor.train()
def sharded_losses(model, optimizer, where, steps=2):
    Tensor.manual_seed(5)
    x, losses = Tensor(values(12, 6)), []
    x = x.shard(where, dp=0) if isinstance(where, Mesh) else x.shard(where, axis=0)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(x).cross_entropy(Tensor.arange(12) % 3).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def placements(model):
    return {key: str(x.placement) for key, x in nn.state.get_state_dict(model).items()}
