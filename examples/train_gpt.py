"""Trains a character-level GPT, on the Python language reference unless given another text."""

import argparse
import codecs
import math
import sys
from pathlib import Path

import numpy as np
from arguments import positive, run
from models import GPT

from minitensor import Device, Mesh, Tensor, TinyJit, nn
from minitensor.helpers import trange


def read_text(path: Path | None) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Any line ends become newlines."""
    if path is None:
        from pydoc_data.topics import topics

        return "".join(topics.values())
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} has another encoding than UTF-8 or UTF-16 ({error}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} has zero bytes, so its encoding is not UTF-8; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def mesh_axes(text: str) -> dict[str, int]:
    pairs = [item.partition("=")[::2] for item in text.split(",")]
    if not {name for name, _ in pairs} <= {"dp", "tp"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not like dp=2,tp=2")
    return {name: positive(size) for name, size in pairs}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="a text file to train on")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", type=positive, default=1, help="split each batch so many ways")
    where.add_argument("--mesh", type=mesh_axes, help="data and tensor parallelism: dp=2,tp=2")
    sizes = {"steps": 600, "batch": 32, "context": 64, "width": 128, "heads": 4, "layers": 3}
    for name, default in {**sizes, "sample": 300}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--lr", type=float, default=4e-3, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"{args.heads} heads do not divide the width {args.width}")
    return args


def main() -> None:
    args = parse_arguments()
    alphabet, tokens = np.unique(list(read_text(args.text)), return_inverse=True)
    training, held_out = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    if len(held_out) <= args.context:
        sys.exit(f"the text needs over {10 * (args.context + 1)} characters; it has {len(tokens)}")

    axes = {"dp": 1, "tp": 1, **(args.mesh or {"dp": args.devices})}
    kind = Device.DEFAULT.partition(":")[0]
    mesh = Mesh([f"{kind}:{n}" for n in range(axes["dp"] * axes["tp"])], **axes)
    Tensor.manual_seed(args.seed)
    model = GPT(len(alphabet), args.context, args.width, args.heads, args.layers)
    for weight in nn.state.get_parameters(model):
        weight.to_(mesh)
    if axes["tp"] > 1:
        model.split_weights(mesh, "tp")
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), args.lr)

    def windows(text: np.ndarray, starts: np.ndarray) -> Tensor:
        return Tensor(text[starts[:, None] + np.arange(args.context + 1)]).shard(mesh, dp=0)

    def loss_of(batch: Tensor) -> Tensor:
        return model(batch[:, :-1]).sparse_categorical_crossentropy(batch[:, 1:])

    @TinyJit
    @Tensor.train()
    def train_step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(batch).backward()
        optimizer.step()
        return loss

    rng = np.random.default_rng(args.seed)
    for step in (bar := trange(args.steps, desc="training")):
        warm_up = min(1.0, (step + 1) / 30)
        optimizer.lr = args.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))
        starts = rng.integers(len(training) - args.context, size=args.batch)
        bar.set_postfix(loss=f"{train_step(windows(training, starts)).item():.3f}", refresh=False)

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
