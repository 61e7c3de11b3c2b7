"""Trains a mixture of experts. Each device keeps some experts, and tokens travel by all-to-all.

The tokens come from clusters, and each cluster has a linear map of its own to be learnt.
"""

import argparse
import math

from arguments import bounded, positive, run

from minitensor import Device, GlobalCounters, Tensor, TinyJit, nn


class Experts:
    """Each token goes to its `top` likeliest experts, as in GShard.

    An expert has a fixed number of seats for each group of tokens, so no shape depends on the
    routing. A token that finds them taken gets nothing from that expert.
    """

    def __init__(
        self, width: int, hidden: int, count: int, top: int, spare: float, devices: list[str]
    ) -> None:
        self.top, self.spare, self.devices = top, spare, devices
        self.router = Tensor.randn(width, count).div(width**0.5).to_(devices)
        self.up = Tensor.randn(count, width, hidden).div(width**0.5).shard_(devices, 0)
        self.down = Tensor.randn(count, hidden, width).div(hidden**0.5).shard_(devices, 0)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For (groups, tokens, width) split by groups: the outputs, and a loss for uneven loads."""
        (groups, tokens, width), count = x.shape, len(self.up)
        seats = math.ceil(self.spare * self.top * tokens / count)
        chances = (x @ self.router).softmax()
        # All first choices are seated before any second choice.
        gates, experts = (y.transpose(1, 2).flatten(1) for y in chances.topk(self.top))
        chosen = experts.one_hot(count)
        place = (chosen.cumsum(1) * chosen).sum(2) - 1
        is_seated = (place < seats).unsqueeze(2)
        seat = (experts * seats + place.minimum(seats - 1)).unsqueeze(2).expand(-1, -1, width)

        sent = is_seated.where(x.repeat(1, self.top, 1), 0)
        sent = Tensor.zeros(groups, count * seats, width).scatter_reduce(1, seat, sent, "sum")
        arrived = self.all_to_all(sent.unflatten(1, (count, seats)), 0, 1)
        hidden = Tensor.einsum("gesw,ewh->gesh", arrived, self.up).gelu()
        answers = self.all_to_all(Tensor.einsum("gesh,ehw->gesw", hidden, self.down), 1, 0)

        mixed = is_seated.where(answers.flatten(1, 2).gather(1, seat) * gates.unsqueeze(2), 0)
        imbalance = (chosen.mean(1) * chances.mean(1)).sum(1).mean() * count
        return mixed.unflatten(1, (self.top, tokens)).sum(1), imbalance

    def all_to_all(self, x: Tensor, before: int, after: int) -> Tensor:
        """A gradient is placed like each `shard` that it passes, so it returns the same way."""
        return x.shard(self.devices, before).shard(self.devices, after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"devices": 2, "experts": 8, "top": 2, "width": 32, "hidden": 128, "steps": 300}
    for name, default in {**sizes, "groups": 8, "tokens": 64}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--spare", type=bounded(0.01), default=1.25, help="seats for each choice")
    args = parser.parse_args()
    if args.top > args.experts:
        parser.error(f"a token cannot go to {args.top} of {args.experts} experts")

    devices = [f"{Device.DEFAULT.partition(':')[0]}:{n}" for n in range(args.devices)]
    Tensor.manual_seed(0)
    model = Experts(args.width, args.hidden, args.experts, args.top, args.spare, devices)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 1e-2)
    centres = Tensor.randn(args.experts, args.width).to(devices)
    maps = Tensor.randn(args.experts, args.width, args.width).div(args.width**0.5).to(devices)

    @TinyJit
    def step() -> Tensor:
        cluster = Tensor.randint(args.groups, args.tokens, high=args.experts).shard(devices, 0)
        noise = Tensor.randn(args.groups, args.tokens, args.width).shard(devices, 0)
        optimizer.zero_grad()
        y, imbalance = model(centres[cluster] + noise / 2)
        loss = y.mse_loss((noise.unsqueeze(2) @ maps[cluster]).squeeze(2))
        (loss + 0.01 * imbalance).backward()
        optimizer.step()
        return loss

    for number in range(1, args.steps + 1):
        GlobalCounters.reset()
        loss = step().item()
        if number in (1, args.steps) or number % 50 == 0:
            print(
                f"step {number}: loss {loss:.4f}, {GlobalCounters.bytes_moved / 1e3:.0f} kB moved"
            )


if __name__ == "__main__":
    run(main)
