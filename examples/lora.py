"""Fine-tunes a Llama on conversations, by LoRA over 4-bit weights.

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}, and the model
learns the assistant's part. `llama.py --adapter` and the `peft` package both load the result.
Needs `pip install '.[examples]'`.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

from arguments import bounded, positive, read_text, run
from llama import MODEL
from llama_files import locate, read_checkpoint
from llama_model import Llama
from llama_text import Message, Text

from minitensor import Tensor, TinyJit, UOp, Variable, nn

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IGNORED = -1

Example = tuple[list[int], list[int]]  # tokens, and the one to learn after each


def read_conversations(path: Path) -> list[list[Message]]:
    conversations = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            sys.exit(f"{path}:{number}: the line is no JSON ({error})")
        messages = record.get("messages") if isinstance(record, dict) else record
        if not isinstance(messages, list) or not all(map(is_message, messages)):
            sys.exit(
                f'{path}:{number}: needs "messages", each with a "role" and a "content" string'
            )
        if not any(message["role"] == "assistant" for message in messages[1:]):
            sys.exit(
                f"{path}:{number}: the assistant answers nothing, so there is nothing to learn"
            )
        conversations.append(messages)
    return conversations


def is_message(x: object) -> bool:
    return isinstance(x, dict) and all(isinstance(x.get(key), str) for key in ("role", "content"))


def example_of(messages: list[Message], text: Text, length: int) -> Example:
    """An answer is what the template adds for it, so the token that ends it is learnt too."""
    whole = text.render(messages, opens_answer=False).encode(errors="replace").decode()

    def reach(count: int, opens_answer: bool) -> int:
        start = text.render(messages[:count], opens_answer)
        return next((n for n, x in enumerate(start) if whole[n : n + 1] != x), len(start))

    answers = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    spans = [(reach(n, True), reach(n + 1, False)) for n in answers]
    encoded = text.tokenizer.encode(whole, add_special_tokens=False)
    labels = [
        token if any(first < end and start < last for first, last in spans) else IGNORED
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True)
    ]
    return encoded.ids[:-1][:length], labels[1:][:length]


class Trainer:
    """A step adds up the gradients of its conversations, so none is padded."""

    def __init__(self, model: Llama, length: int, lr: float) -> None:
        self.model, self.length = model, length
        self.optimizer = nn.optim.AdamW(nn.state.get_parameters(model.adapters), lr, weight_decay=0)
        self.clear()

    def clear(self) -> None:
        for weight in self.optimizer.params:
            weight.grad = weight.zeros_like()

    @TinyJit
    def add_gradient(self, example: Tensor, count: UOp, share: Tensor) -> Tensor:
        logits, labels = self.model(example[0, :count]), example[1, :count]
        loss = logits.cross_entropy(labels, reduction="sum", ignore_index=IGNORED) * share
        return loss.backward()

    @TinyJit
    def update(self) -> None:
        nn.optim.clip_grad_norm_(self.optimizer.params, 1.0)
        self.optimizer.step()
        self.clear()

    @Tensor.train()
    def step(self, batch: list[Example]) -> float:
        """Gives the mean loss of the tokens that are learnt."""
        share = Tensor(1 / sum(label != IGNORED for _, labels in batch for label in labels))
        loss = 0.0
        for example in batch:
            padded = Tensor(
                [row + [0] * (self.length - len(row)) for row in example], self.model.devices
            )
            count = Variable("count", 1, self.length).bind(len(example[0]))
            loss += self.add_gradient(padded, count, share).item()
        self.update()
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a JSON-lines file of conversations")
    add("--model", default=MODEL, help="OWNER/NAME, OWNER/NAME/FILE.gguf, a folder or a GGUF file")
    add("--output", type=Path, default=Path("adapter"), help="the folder for the adapter")
    add("--steps", type=positive, default=100)
    add("--batch", type=positive, default=4, help="conversations in a step")
    add("--length", type=positive, default=512, help="the most tokens of a conversation")
    add("--lr", type=bounded(0), default=5e-4)
    add("--rank", type=positive, default=8)
    add("--alpha", type=bounded(0), default=16.0, help="the adapter is scaled by alpha / rank")
    add("--targets", nargs="+", choices=TARGETS, default=TARGETS, help="the layers to adapt")
    add("--quantize", type=int, choices=(8, 4, 0), default=4, help="bits; 0 keeps the file's")
    add("--devices", type=positive, default=1, help="split the weights so many ways")
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    Tensor.manual_seed(args.seed)
    conversations, source = read_conversations(args.data), read_checkpoint(locate(args.model))
    text, length = Text(source), min(args.length, source.context)
    examples = [example_of(messages, text, length) for messages in conversations]
    if long := sum(len(tokens) == length for tokens, _ in examples):
        print(f"{long} conversations are cut off at {length} tokens", file=sys.stderr)
    if not (examples := [x for x in examples if set(x[1]) - {IGNORED}]):
        sys.exit(f"{args.data} has no answer within the first {length} tokens of a conversation")
    try:  # now, so that no training is lost
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder {args.output}: {error.strerror}")

    model = Llama(source, args.devices, args.quantize)
    model.add_adapters(args.targets, args.rank, args.alpha / args.rank)
    trainer = Trainer(model, max(len(tokens) for tokens, _ in examples), args.lr)
    rng, queue = random.Random(args.seed), []
    try:
        for step in range(1, args.steps + 1):
            while len(queue) < args.batch:
                queue += rng.sample(examples, len(examples))
            started, batch, queue = time.perf_counter(), queue[: args.batch], queue[args.batch :]
            loss = trainer.step(batch)
            print(
                f"step {step}: loss {loss:.4f}, {time.perf_counter() - started:.1f} s", flush=True
            )
    except KeyboardInterrupt:
        print("stopped early", file=sys.stderr)
    model.save_adapters(args.output, args.model, args.alpha)
    print(f"saved the adapter in {args.output}")


if __name__ == "__main__":
    run(main)
