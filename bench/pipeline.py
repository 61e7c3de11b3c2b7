"""Times a GPT's training step as a pipeline on two MPI workers, beside one worker.

Each worker has one thread. The lone worker takes the whole batch at once, or the same microbatches
if that is faster.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORDS, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 65, 128, 256, 4, 4, 32
ROUNDS, STEPS = 2, 5


def step_seconds(microbatches: int) -> float:
    """On all the workers of this job. With no microbatches, it is a plain step."""
    sys.path.append(str(ROOT / "examples"))
    from models import GPT

    from minitensor import Device, Tensor, TinyJit, nn, parallel

    workers, model = Device.workers(), GPT(WORDS, LENGTH, WIDTH, HEADS, LAYERS)
    weights = [weight.to_(workers[0]) for weight in nn.state.get_parameters(model)]
    optimizer, loss_fn = nn.optim.AdamW(weights), Tensor.sparse_categorical_crossentropy

    def first(tokens: Tensor) -> Tensor:
        x = model.tokens(tokens) + model.positions(Tensor.arange(LENGTH))
        return x.sequential(model.blocks[: LAYERS // 2])

    def second(x: Tensor) -> Tensor:
        return model.head(model.norm(x.sequential(model.blocks[LAYERS // 2 :])))

    stages = [first, second] if len(workers) == 2 else [model]
    run = parallel.pipeline(stages, loss_fn, workers, microbatches=microbatches or 1)

    @TinyJit
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = run(x, y) if microbatches else loss_fn(model(x), y).backward()
        optimizer.step()
        return loss

    x, y = (Tensor.randint(BATCH, LENGTH, high=WORDS).to(at) for at in (workers[0], workers[-1]))
    times = []
    for _ in range(3 + STEPS):
        start = time.perf_counter()
        step(x, y).item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def timed(workers: int, microbatches: int) -> float:
    job = ["-m", "minitensor.launch", "-n", str(workers), __file__, "--job", str(microbatches)]
    environment = {**os.environ, "THREADS": "1", "PYTHONPATH": str(ROOT)}
    return float(subprocess.check_output([sys.executable, *job], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pipeline", description=__doc__)
    parser.add_argument("--microbatches", type=int, default=8, help="default 8")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help=f"default {ROUNDS}")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job is not None:
        return print(step_seconds(args.job))
    jobs = (1, 0), (1, args.microbatches), (2, args.microbatches)
    rounds = [[timed(*job) for job in jobs] for _ in range(args.rounds)]
    whole, cut, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"1 worker {whole * 1e3:.0f} ms, and {cut * 1e3:.0f} ms in microbatches")
    print(f"2 stages on 2 workers {two * 1e3:.0f} ms, {min(whole, cut) / two:.2f} times as fast")


if __name__ == "__main__":
    main()
