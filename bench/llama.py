"""Measures `examples/llama.py`: time to the first token, tokens a second, and memory for weights.

`python -m bench.llama` takes SmolLM2-135M as it is published, and as GGUF files that it writes as
llama.cpp would. `--models` takes any others. Each figure comes from a process of its own.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.append(str(EXAMPLES))

PROMPT_TOKENS, DECODED = 256, 64


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024


def measure(model: str, int8: bool) -> dict[str, float]:
    """The memory that loading adds to a process that has run a kernel, and the speed after that."""
    import gguf  # noqa: F401
    from llama_files import locate, read_checkpoint
    from llama_model import Llama

    from minitensor import Tensor, autocast, dtypes

    path, _ = locate(model), (Tensor([1.0]) + 1).item()
    size = sum(x.stat().st_size for x in (path.glob("*.safetensors") if path.is_dir() else [path]))
    before = resident("VmRSS")
    llama = Llama(read_checkpoint(path))
    found = {"held": resident("VmRSS"), "peak": resident("VmHWM")}
    found = {key: (value - before) / size for key, value in found.items()}
    with autocast(dtypes.int8, enabled=int8):
        for key, count in (("prompt", PROMPT_TOKENS), ("decode", DECODED)) * 3:
            llama.cached.clear()
            started = time.perf_counter()
            llama.feed(list(range(count)), is_prompt=key == "prompt").argmax().item()
            found[key] = min(found.get(key, 1e9), time.perf_counter() - started)
    return found


def first_token(model: str, cache: str) -> float:
    """Seconds from the start of the process, for a prompt of 256 tokens."""
    command = [sys.executable, EXAMPLES / "llama.py", "--model", model, "--count", "1", "--plain"]
    started, environment = time.perf_counter(), os.environ | {"MINITENSOR_CACHE": cache}
    prompt = ("--prompt", " the" * PROMPT_TOKENS)
    with subprocess.Popen([*command, *prompt], stdout=subprocess.PIPE, env=environment) as process:
        if not process.stdout.read(1):
            sys.exit(f"llama.py printed nothing for {model}")
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def in_own_process(model: str, int8: bool = False) -> dict[str, float]:
    code = f"import json, bench.llama as x; print(json.dumps(x.measure({model!r}, {int8})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=EXAMPLES.parent))


def usual_models(folder: str) -> list[str]:
    import transformers
    from llama import MODEL

    from test.llamas import as_gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    paths = {kind: Path(folder, f"{kind}.gguf") for kind in ("Q8_0", "Q4_0")}
    return [
        MODEL,
        *(str(as_gguf(x, model, tokenizer, k, "Q8_0", "smollm")) for k, x in paths.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--int8", action="store_true", help="the speeds under autocast(int8)")
    args = parser.parse_args()
    print(
        f"| Model | First token: empty cache, warm | Memory over the file: loaded, peak "
        f"| Prompt of {PROMPT_TOKENS} | {DECODED} tokens decoded |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for model in args.models or usual_models(folder):
            with tempfile.TemporaryDirectory() as cache:
                cold, *warm = (first_token(model, cache) for _ in range(3))
            found = in_own_process(
                os.path.abspath(model) if os.path.exists(model) else model, args.int8
            )
            print(
                f"| {Path(model).name} | {cold:.1f} s, {min(warm):.2f} s "
                f"| {found['held']:.2f}, {found['peak']:.2f} "
                f"| {found['prompt'] * 1e3:.0f} ms | {found['decode'] * 1e3:.0f} ms |"
            )


if __name__ == "__main__":
    main()
