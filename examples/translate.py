"""Trains an encoder-decoder transformer to write dates as 2024-03-09, with beam search."""

import argparse
import datetime
import math
import random
import string
from collections.abc import Sequence

from arguments import positive, run

from minitensor import Tensor, TinyJit, dtypes, nn
from minitensor.helpers import trange

PAD, START, END = range(3)
ALPHABET = "_^$ ,-./" + string.digits + string.ascii_lowercase
SOURCE_LENGTH, TARGET_LENGTH = 20, 12
FORMATS = ("%d %B %Y", "%B %d, %Y", "%d %b %Y", "%d.%m.%Y", "%m/%d/%Y")


class Layer:
    """Self-attention, attention to the encoder's result if there is one, and a feed-forward net."""

    def __init__(self, width: int, dropout: float, decodes: bool) -> None:
        count = 1 + decodes
        self.attentions = [nn.MultiheadAttention(width, 4, batch_first=True) for _ in range(count)]
        self.norms = [nn.LayerNorm(width) for _ in range(count + 1)]
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def __call__(self, x: Tensor, padding: Tensor, memory: Tensor | None = None) -> Tensor:
        h = self.norms[0](x)
        if memory is None:
            x = x + self.attentions[0](h, h, h, key_padding_mask=padding)[0]
        else:
            x = x + self.attentions[0](h, h, h, is_causal=True)[0]
            h = self.norms[1](x)
            x = x + self.attentions[1](h, memory, memory, key_padding_mask=padding)[0]
        return x + self.dropout(self.narrow(self.widen(self.norms[-1](x)).relu()))


class Translator:
    def __init__(self, width: int, depth: int, dropout: float = 0.0) -> None:
        self.tokens = nn.Embedding(len(ALPHABET), width, padding_idx=PAD)
        self.positions = nn.Embedding(SOURCE_LENGTH, width)
        self.encoder = [Layer(width, dropout, decodes=False) for _ in range(depth)]
        self.decoder = [Layer(width, dropout, decodes=True) for _ in range(depth)]
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, len(ALPHABET))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions(Tensor.arange(tokens.size(1)))

    def encode(self, source: Tensor) -> Tensor:
        x = self.embed(source)
        for layer in self.encoder:
            x = layer(x, source == PAD)
        return x

    def decode(self, target: Tensor, source: Tensor, memory: Tensor) -> Tensor:
        x = self.embed(target)
        for layer in self.decoder:
            x = layer(x, source == PAD, memory)
        return self.head(self.norm(x))

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        logits = self.decode(target[:, :-1], source, self.encode(source)).transpose(1, 2)
        return logits.cross_entropy(target[:, 1:], ignore_index=PAD, label_smoothing=0.05)


@Tensor.no_grad()
def beam_search(model: Translator, source: Tensor, beams: int) -> tuple[Tensor, Tensor]:
    """The likeliest target for each source, and its log-probability.

    Where PyTorch's habit is to `cat` a token to the targets, they have their full length from the
    start. The decoder is causal, so the padding does no harm, and one recording serves every step.
    """
    batch, size = source.size(0), len(ALPHABET)
    memory = model.encode(source).repeat_interleave(beams, dim=0).realize()
    source = source.repeat_interleave(beams, dim=0).realize()

    @TinyJit
    def extend(targets: Tensor, scores: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        logs = model.decode(targets, source, memory)[:, last].log_softmax(dim=-1)
        has_ended = (targets == END).any(dim=1, keepdim=True)
        logs = has_ended.where((Tensor.arange(size) == PAD).where(0.0, -math.inf), logs)
        best = (scores.view(-1, 1) + logs).view(batch, beams * size).topk(beams, dim=1)
        parents = best.indices // size + Tensor.arange(batch).unsqueeze(1) * beams
        targets = targets.index_select(0, parents.flatten())
        targets[:, last + 1] = best.indices.flatten() % size
        return targets, best.values

    targets = Tensor.full((batch * beams, TARGET_LENGTH), PAD, dtype=dtypes.int32)
    scores = Tensor.full((batch, beams), -math.inf)
    targets[:, 0], scores[:, 0] = START, 0.0
    for last in range(TARGET_LENGTH - 1):
        targets, scores = extend(targets, scores, Tensor(last))
    return targets.view(batch, beams, -1)[:, 0], scores[:, 0]


def tokens(texts: Sequence[str], length: int) -> list[list[int]]:
    return [[ALPHABET.index(c) for c in text.lower().ljust(length, "_")] for text in texts]


def dates(rng: random.Random, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """Random dates in any of the formats, and in ISO's between a start and an end."""
    days = [
        datetime.date(1950, 1, 1) + datetime.timedelta(rng.randrange(36_500)) for _ in range(count)
    ]
    sources = tokens([day.strftime(rng.choice(FORMATS)) for day in days], SOURCE_LENGTH)
    return sources, tokens([f"^{day.isoformat()}$" for day in days], TARGET_LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=800)
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--beams", type=positive, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    Tensor.manual_seed(args.seed)
    rng, model = random.Random(args.seed), Translator(width=64, depth=2, dropout=0.05)
    weights = nn.state.get_parameters(model)
    optimizer = nn.optim.AdamW(weights, lr=4e-3, betas=(0.9, 0.98))
    schedule = nn.optim.LambdaLR(optimizer, lambda n: min((n + 1) / 50, 1 - n / args.steps))

    @TinyJit
    @Tensor.train()
    def train_step(source: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model.loss(source, target).backward()
        nn.optim.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss

    for _ in (bar := trange(args.steps)):
        loss = train_step(*map(Tensor, dates(rng, args.batch)))
        schedule.step()  # it calls Python, so it stays outside the jitted function
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    sources, targets = dates(rng, 100)
    found = beam_search(model, Tensor(sources), args.beams)[0].tolist()
    for pair in list(zip(sources, found, strict=True))[:5]:
        print("{:20} {}".format(*("".join(ALPHABET[n] for n in x if n > END) for x in pair)))
    print(f"right: {sum(a == b for a, b in zip(found, targets, strict=True))} of 100")


if __name__ == "__main__":
    run(main)
