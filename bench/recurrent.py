"""Times training steps of recurrent layers beside PyTorch's: 128 steps, batch 32, width 256.

Each figure comes from fresh processes, ours with an empty cache, and is the median of their
medians. "Ready" is the time of our first step. Give the names of some models to run only those.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from bench.overheads import in_process, median_seconds

STEPS, BATCH, WIDTH = 128, 32, 256
ROUNDS, WARM_UP = 3, 3
# The layer, its options, and whether the sequences have lengths.
MODELS = {
    "lstm": ("LSTM", {}, False),
    "gru": ("GRU", {}, False),
    "bidirectional": ("LSTM", {"num_layers": 2, "bidirectional": True}, True),
}


def data() -> tuple[np.ndarray, np.ndarray]:
    """The lengths are sorted, which is the quickest for PyTorch's packed sequences."""
    random = np.random.default_rng(0)
    lengths = [STEPS, *sorted(random.integers(STEPS // 2, STEPS + 1, BATCH - 1), reverse=True)]
    return random.standard_normal((STEPS, BATCH, WIDTH), np.float32), np.array(lengths)


def with_torch(model: str) -> Callable[[], float]:
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence

    (kind, options, is_packed), (x, lengths) = MODELS[model], map(torch.from_numpy, data())
    layer = getattr(torch.nn, kind)(WIDTH, WIDTH, **options)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

    def step() -> float:
        optimizer.zero_grad()
        output = layer(pack_padded_sequence(x, lengths))[0].data if is_packed else layer(x)[0]
        (loss := output.square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def with_minitensor(model: str, jitted: bool = False) -> Callable[[], float]:
    from minitensor import Tensor, TinyJit, nn

    (kind, options, is_packed), (x, lengths) = MODELS[model], map(Tensor, data())
    layer = getattr(nn, kind)(WIDTH, WIDTH, **options)
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer), lr=0.01)

    @Tensor.train()
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = layer(x, lengths=lengths if is_packed else None)[0].square().mean().backward()
        optimizer.step()
        return loss

    run = TinyJit(step) if jitted else step
    return lambda: run().item()


def with_jit(model: str) -> Callable[[], float]:
    return with_minitensor(model, jitted=True)


def measure(step: Callable[[], float]) -> tuple[float, float]:
    """The seconds of the first step, and of a later one."""
    start = time.perf_counter()
    step()
    first = time.perf_counter() - start
    for _ in range(WARM_UP):
        step()
    return first, median_seconds(step)


def figures(maker: str, model: str) -> list[float]:
    code = f"from bench.recurrent import *; print(*measure({maker}({model!r})))"
    with tempfile.TemporaryDirectory() as folder:
        return [float(word) for word in in_process(code, MINITENSOR_CACHE=folder)[1].split()]


def main() -> None:
    for model in sys.argv[1:] or MODELS:
        makers = ("with_torch", "with_minitensor", "with_jit")
        rounds = [[figures(maker, model) for maker in makers] for _ in range(ROUNDS)]
        (_, theirs), *ours = (
            [statistics.median(column) for column in zip(*samples, strict=True)]
            for samples in zip(*rounds, strict=True)
        )
        print(f"{model}: PyTorch {theirs * 1e3:.1f} ms")
        for label, (ready, step) in zip(("plain", "TinyJit"), ours, strict=True):
            print(
                f"  {label}: {step * 1e3:.1f} ms, ratio {theirs / step:.2f}, ready in {ready:.1f} s"
            )


if __name__ == "__main__":
    main()
