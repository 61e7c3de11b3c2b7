"""Chats with a model of the Llama family, from huggingface.co, a folder or a GGUF file.

Without --prompt it reads a message from each line of its input. Needs `pip install '.[examples]'`.
"""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from arguments import bounded, positive, run
from llama_files import locate, read_checkpoint
from llama_model import Llama
from llama_text import Text

from minitensor import Tensor, autocast, dtypes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(model: Llama, text: Text, prompt: list[int], args: argparse.Namespace) -> str:
    """Prints the answer as it comes, and returns it. Ctrl-C cuts it short."""
    if not 0 < len(prompt) <= model.context:
        sys.exit(f"the prompt has {len(prompt)} tokens, and the context holds 1 to {model.context}")
    pieces, times = [], []
    tokens = model.generate(prompt, args.temperature, args.top_k, args.top_p)
    with contextlib.suppress(KeyboardInterrupt), autocast(dtypes.int8, enabled=args.int8):
        for piece in text.stream(itertools.islice(tokens, args.count)):
            print(piece, end="", flush=True)
            pieces.append(piece)
            times.append(time.perf_counter())
    print(flush=True)
    if len(model.cached) == model.context:
        print(f"the context of {model.context} tokens is full", file=sys.stderr)
    if len(times) > 5:  # the first tokens include compiling, and the last piece is none
        print(f"{(len(times) - 5) / (times[-2] - times[3]):.1f} tokens a second", file=sys.stderr)
    return "".join(pieces)


def lines() -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="OWNER/NAME, OWNER/NAME/FILE.gguf, a folder or a GGUF file")
    add("--prompt", help="answer this message, and stop")
    add("--system", help="the system message, in place of the template's own")
    add("--plain", action="store_true", help="continue the text, without the chat template")
    add("--count", type=positive, default=512, help="the most tokens in an answer")
    add("--temperature", type=bounded(0), default=0.0, help="0 takes the likeliest token")
    add("--top-k", type=bounded(0, kind=int), default=0, help="sample among so many; 0 for all")
    add("--top-p", type=bounded(1e-9, 1), default=1.0, help="sample within this much probability")
    add("--quantize", type=int, choices=(8, 4), help="the bits to round float weights to")
    add("--int8", action="store_true", help="also round what quantized weights are multiplied by")
    add("--adapter", type=Path, help="the folder of a LoRA adapter, from lora.py or peft")
    add("--devices", type=positive, default=1, help="split the weights so many ways")
    add("--context", type=positive, default=4096, help="the most tokens in a conversation")
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    Tensor.manual_seed(args.seed)
    sys.stdout.reconfigure(errors="replace")
    source = read_checkpoint(locate(args.model))
    text, model = Text(source), Llama(source, args.devices, args.quantize, args.context)
    if args.adapter:
        model.load_adapters(args.adapter)
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for line in lines() if args.prompt is None else [args.prompt]:
        line = line.encode(errors="surrogateescape").decode(errors="replace")
        if args.plain or not text.template:
            answer(model, text, text.plain_tokens(line), args)
            continue
        messages.append({"role": "user", "content": line})
        reply = answer(model, text, text.chat_tokens(messages), args)
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    run(main)
