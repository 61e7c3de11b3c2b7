"""Schedules a training step of a model shaped like Llama 3 70B for 1,024 devices, and runs nothing.

The memory and the traffic that it prints are predictions: the counts of `NULL` devices.
"""

import argparse
import time
from collections.abc import Callable

from arguments import positive, run

from minitensor import (
    Context,
    GlobalCounters,
    Mesh,
    Tensor,
    autocast,
    dtypes,
    nn,
    parallel,
)

VOCABULARY, WIDTH, HIDDEN, HEAD_WIDTH, KEY_WIDTH = 128256, 8192, 28672, 128, 1024


class Block:
    """Megatron's tensor parallelism: each pair of products ends in one all-reduce."""

    def __init__(self, mesh: Mesh) -> None:
        def linear(inputs: int, outputs: int, split: int) -> nn.Linear:
            layer = nn.Linear(inputs, outputs, bias=False)
            layer.weight.shard_(mesh, tp=split)
            return layer

        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.out = linear(WIDTH, WIDTH, 0), linear(WIDTH, WIDTH, 1)
        self.key, self.value = linear(WIDTH, KEY_WIDTH, 0), linear(WIDTH, KEY_WIDTH, 0)
        self.gate, self.up = linear(WIDTH, HIDDEN, 0), linear(WIDTH, HIDDEN, 0)
        self.down = linear(HIDDEN, WIDTH, 1)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.attention_norm(x)
        q, k, v = (
            layer(y).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        q, k = q.rotary(0, 500000.0), k.rotary(0, 500000.0)
        y = q.scaled_dot_product_attention(k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(self.gate(y).silu() * self.up(y))


class Stage:
    def __init__(self, layers: list[Callable[[Tensor], Tensor]]) -> None:
        self.layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        return x.sequential(self.layers)


def stages_of(mesh: Mesh, count: int, layers: int) -> list[Stage]:
    tokens, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    tokens.weight.shard_(mesh, tp=0)
    head.weight.shard_(mesh, tp=0)
    stages = [[parallel.recompute(Block(mesh)) for _ in range(layers)] for _ in range(count)]
    stages[0].insert(0, tokens)
    stages[-1] += nn.RMSNorm(WIDTH), head
    return [Stage(stage) for stage in stages]


def textbook(args: argparse.Namespace) -> tuple[list[float], float]:
    """The bytes on a device of each stage, and those that all devices send in a step."""
    pp, dp, tp, layers = args.pp, args.dp, args.tp, args.layers // args.pp
    block, table = WIDTH * (2 * WIDTH + 2 * KEY_WIDTH + 3 * HIDDEN), VOCABULARY * WIDTH
    weights = [layers * block + table * ((at == 0) + (at == pp - 1)) for at in range(pp)]
    activation = 4 * args.length * WIDTH  # between two blocks, for a microbatch of one sequence
    # A weight, its gradient and Adam's two averages have four bytes each, and its rounded copy two.
    memory = [
        18 * count / tp + min(pp - at, args.microbatches) * layers * activation
        for at, count in enumerate(weights)
    ]
    # A block has two all-reduces forward, one when it is computed again, and two backward.
    inside = (5 * args.layers + 2) * 2 * (tp - 1) * activation
    between = 2 * (pp - 1) * tp * activation
    return memory, (inside + between) * dp * args.microbatches + 2 * (dp - 1) * 4 * sum(weights)


@Context(DEV="NULL", NULL_TARGET="sm_90")
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"pp": 8, "dp": 16, "tp": 8, "layers": 80, "microbatches": 16, "length": 8192}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    args = parser.parse_args()
    if args.layers % args.pp:
        parser.error(f"{args.layers} layers do not fall into {args.pp} equal stages")

    start = time.process_time()
    devices = [f"NULL:{n}" for n in range(args.pp * args.dp * args.tp)]
    mesh = Mesh(devices, pp=args.pp, dp=args.dp, tp=args.tp)
    stages = stages_of(mesh, args.pp, args.layers // args.pp)
    loss_fn = Tensor.sparse_categorical_crossentropy
    pipeline = parallel.pipeline(stages, loss_fn, mesh, "pp", args.microbatches, batch_axis="dp")
    optimizer = nn.optim.AdamW(nn.state.get_parameters(stages))
    tokens = Tensor.empty(args.dp * args.microbatches, args.length + 1, dtype=dtypes.int32)
    tokens.realize(*nn.state.get_parameters(optimizer))

    GlobalCounters.reset()
    with autocast(dtypes.bfloat16):
        pipeline(tokens[:, :-1], tokens[:, 1:])
    optimizer.step()

    memory, moved = textbook(args)
    print(f"{'':<16}{'predicted':>12}{'textbook':>12}")
    for at, (stage, size) in enumerate(zip(pipeline.meshes, memory, strict=True)):
        peak = max(GlobalCounters.mem_peak_per_device[name] for name in stage.devices)
        print(f"{f'stage {at}, GB':<16}{peak / 1e9:>12.1f}{size / 1e9:>12.1f}")
    print(f"{'moved, TB':<16}{GlobalCounters.bytes_moved / 1e12:>12.1f}{moved / 1e12:>12.1f}")
    print(f"scheduled for {len(devices)} devices in {time.process_time() - start:.0f} CPU seconds")


if __name__ == "__main__":
    run(main)
