"""Trains a character-level GPT, on the Python language reference unless given another text."""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from arguments import positive, read_text, run
from models import GPT

from minitensor import Device, Mesh, Tensor, TinyJit, amp, autocast, dtypes, nn, parallel
from minitensor.helpers import trange


def mesh_axes(text: str) -> dict[str, int]:
    pairs = [item.partition("=")[::2] for item in text.split(",")]
    if not {name for name, _ in pairs} <= {"dp", "tp"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not like dp=2,tp=2")
    return {name: positive(size) for name, size in pairs}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="a text file to train on")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", type=positive, help="split each batch so many ways")
    where.add_argument("--mesh", type=mesh_axes, help="data and tensor parallelism: dp=2,tp=2")
    parser.add_argument("--workers", action="store_true", help="use the launcher's processes")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--fsdp", action="store_true", help="split the weights between the batch's devices"
    )
    how.add_argument("--auto", action="store_true", help="let the planner place everything")
    low = parser.add_mutually_exclusive_group()
    low.add_argument("--bf16", action="store_true", help="compute products in bfloat16")
    low.add_argument("--fp16", action="store_true", help="in float16, with a scaled loss")
    parser.add_argument("--checkpoint", type=Path, metavar="PATH", help="save here, and resume")
    sizes = {"steps": 600, "batch": 32, "context": 64, "width": 128, "heads": 4, "layers": 3}
    for name, default in {**sizes, "sample": 300, "save-every": 100}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--lr", type=float, default=4e-3, help="the peak learning rate")
    parser.add_argument("--log", action="store_true", help="print each step's loss")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"{args.heads} heads do not divide the width {args.width}")
    return args


def make_mesh(args: argparse.Namespace) -> Mesh:
    kind = "WORKER" if args.workers else Device.DEFAULT.partition(":")[0]
    count = args.devices or (len(Device.workers()) if args.workers else 1)
    axes = {"dp": 1, "tp": 1, **(args.mesh or {"dp": count})}
    return Mesh([f"{kind}:{n}" for n in range(axes["dp"] * axes["tp"])], **axes)


def resume(path: Path | None, state: dict[str, object]) -> int:
    """Loads the checkpoint, if there is one, and gives the number of the next step."""
    if path is None or not path.exists():
        return 0
    saved = nn.state.safe_load(path)
    nn.state.load_state_dict(state, saved)
    if "step" not in saved:
        sys.exit(f"{path} is no checkpoint of this script: it has no step")
    Tensor.set_rng_state(saved["rng"])
    print(f"resuming at step {saved['step'].item()}")
    return saved["step"].item()


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text) if args.text else "".join(topics.values())
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    training, held_out = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    if len(held_out) <= args.context:
        sys.exit(f"the text needs over {10 * (args.context + 1)} characters; it has {len(tokens)}")

    mesh, low = make_mesh(args), dtypes.float16 if args.fp16 else dtypes.bfloat16
    Tensor.manual_seed(args.seed)
    model = GPT(len(alphabet), args.context, args.width, args.heads, args.layers)
    for weight in nn.state.get_parameters(model):
        weight.to_(mesh)
    if mesh.shape[1] > 1 and not args.auto:
        model.split_weights(mesh, "tp")
    if args.fsdp:
        parallel.fully_shard(model, mesh, "dp", low if args.bf16 or args.fp16 else None)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), args.lr)
    scaler = amp.GradScaler(enabled=args.fp16)

    def windows(part: np.ndarray, starts: np.ndarray) -> Tensor:
        batch = Tensor(part[starts[:, None] + np.arange(args.context + 1)])
        return batch if args.auto else batch.shard(mesh, dp=0)

    @autocast(low, enabled=args.bf16 or args.fp16)
    def loss_of(batch: Tensor) -> Tensor:
        return model(batch[:, :-1]).sparse_categorical_crossentropy(batch[:, 1:])

    if args.auto:
        example = windows(training, np.zeros(args.batch, int))
        machine = parallel.Machine.measure(mesh)
        plan = parallel.auto_shard(
            model, loss_of, example, mesh=mesh, optimizer=optimizer, machine=machine
        )
        print(plan)
        loss_of = plan.apply()

    @TinyJit
    @Tensor.train()
    def train_step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        scaler.scale(loss := loss_of(batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    # The optimizer holds the weights too.
    state = {"optimizer": optimizer, "scaler": scaler if args.fp16 else None}
    bar = trange(resume(args.checkpoint, state), args.steps, desc="training", disable=args.log)
    for step in bar:
        warm_up = min(1.0, (step + 1) / 30)
        optimizer.lr = args.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))
        rng = np.random.default_rng([args.seed, step])
        starts = rng.integers(len(training) - args.context, size=args.batch)
        loss = train_step(windows(training, starts)).item()
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if args.log:
            print(f"step {step}: loss {loss:.6f}")
        if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            extras = {"step": Tensor(step + 1), "rng": Tensor.get_rng_state()}
            nn.state.safe_save(nn.state.get_state_dict(state) | extras, args.checkpoint)

    evaluate, total = TinyJit(loss_of), 0.0
    starts = np.arange(0, len(held_out) - args.context, args.context)
    for at in range(0, len(starts), args.batch):
        chosen = starts[at : at + args.batch]
        total += evaluate(windows(held_out, chosen)).item() * len(chosen)
    print(f"validation loss: {total / len(starts):.3f}")

    @TinyJit
    def next_token(context: Tensor) -> Tensor:
        # Adding Gumbel noise and taking the largest draws from the softmax.
        logits = model(context)[0, -1] / 0.8
        return (logits - (-Tensor.rand(len(alphabet)).log()).log()).argmax()

    sample = held_out[: args.context].tolist()
    for _ in range(args.sample):
        sample.append(next_token(Tensor([sample[-args.context :]]).to(mesh)).item())
    print("sample:\n" + "".join(alphabet[sample[args.context :]]))


if __name__ == "__main__":
    run(main)
