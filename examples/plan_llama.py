"""Plans a training step of a model shaped like Llama 3 8B for 256 devices, and runs nothing."""

import argparse
import time
from collections.abc import Callable

from arguments import positive, run

from minitensor import Context, Mesh, Tensor, autocast, dtypes, nn, parallel

VOCABULARY, WIDTH, HIDDEN, HEADS, KEY_HEADS = 128256, 4096, 14336, 32, 8
# Roughly a server with eight H100s on fast links, and a slower network between servers.
TARGET = "sm_90"
MACHINE = parallel.Machine(
    flops=6e14,
    memory_bandwidth=2.5e12,
    link_bandwidth={"dp": 4e10, "tp": 3.5e11},
    latency={"dp": 3e-5, "tp": 1e-5},
)


def rotated(x: Tensor) -> Tensor:
    """Rotary position embedding of (batch, heads, length, size)."""
    length, half = x.shape[2], x.shape[3] // 2
    angles = Tensor.arange(length).reshape(-1, 1) * 500000.0 ** (Tensor.arange(half) / -half)
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return (a * cos - b * sin).cast(x.dtype).cat((a * sin + b * cos).cast(x.dtype), dim=-1)


class Block:
    def __init__(self) -> None:
        keys = WIDTH // HEADS * KEY_HEADS
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, size, bias=False) for size in (WIDTH, keys, keys, WIDTH)
        )
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.attention_norm(x)
        q, k, v = (
            layer(y).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        y = rotated(q).scaled_dot_product_attention(rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(self.gate(y).silu() * self.up(y))


class Llama:
    def __init__(self, layers: int) -> None:
        self.tokens, self.blocks = nn.Embedding(VOCABULARY, WIDTH), [Block() for _ in range(layers)]
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    @autocast(dtypes.bfloat16)
    def loss(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(self.tokens(tokens[:, :-1]).sequential(self.blocks)))
        return logits.sparse_categorical_crossentropy(tokens[:, 1:])


def plain(model: Llama, mesh: Mesh, tokens: Tensor) -> Tensor:
    parallel.fully_shard(model, mesh, param_dtype=dtypes.bfloat16)
    return tokens.shard(mesh, axis=0)


def with_tensor_parallelism(model: Llama, mesh: Mesh, tokens: Tensor) -> Tensor:
    for block in model.blocks:
        for layer in (block.query, block.key, block.value, block.gate, block.up):
            layer.weight.shard_(mesh, tp=0)
        for layer in (block.out, block.down):
            layer.weight.shard_(mesh, tp=1)
    model.head.weight.shard_(mesh, tp=0)
    parallel.fully_shard(model, mesh, "dp", param_dtype=dtypes.bfloat16)
    return tokens.shard(mesh, dp=0)


BY_HAND: dict[str, Callable[[Llama, Mesh, Tensor], Tensor]] = {
    "fully_shard": plain,
    "fully_shard with tensor parallelism": with_tensor_parallelism,
}


@Context(DEV="NULL", NULL_TARGET=TARGET)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"dp": 32, "tp": 8, "layers": 32, "batch": 256, "length": 2048}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--memory", type=positive, default=80, help="GB a device; default 80")
    parser.add_argument("--recompute", action="store_true", help="allow it, to fit the memory")
    parser.add_argument("--compare", action="store_true", help="also predict two plans by hand")
    args = parser.parse_args()

    mesh = Mesh([f"NULL:{n}" for n in range(args.dp * args.tp)], dp=args.dp, tp=args.tp)
    tokens = Tensor.empty(args.batch, args.length + 1, dtype=dtypes.int32)

    def fresh() -> tuple[Llama, dict[str, object]]:
        model = Llama(args.layers)
        optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
        return model, {"optimizer": optimizer, "machine": MACHINE}

    start, (model, options) = time.process_time(), fresh()
    options |= {"memory_limit": args.memory * 10**9, "recompute": args.recompute}
    print(parallel.auto_shard(model, model.loss, tokens, mesh=mesh, **options))
    print(f"planned in {time.process_time() - start:.1f} s of processor time")
    for name, shard in BY_HAND.items() if args.compare else ():
        model, options = fresh()
        cost = parallel.predict(model, model.loss, shard(model, mesh, tokens), **options)
        print(f"\n{name}\n{cost}")


if __name__ == "__main__":
    run(main)
