"""Times published ONNX files beside ONNX Runtime: `python -m bench.onnx_models [--cpu-time]`.

It downloads them. Both sides use `THREADS` threads, and take turns.
"""

import argparse
import functools
import os
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from minitensor import Tensor, TinyJit
from minitensor.nn.onnx import OnnxRunner

rng = np.random.default_rng(0)
IDS = rng.integers(1000, 5000, (4, 128))
TEXT = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": np.zeros_like(IDS)}
SPEECH = {
    "input_ids": rng.integers(43, 120, (1, 20)),
    "style": rng.standard_normal((1, 256), np.float32) / 10,
    "speed": np.ones(1, np.float32),
}
# Each with whether it can be jitted: the length of Kokoro's output depends on values.
MODELS = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", TEXT, True),
    ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", TEXT, True),
    ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", SPEECH, False),
]


def ours(path, inputs, is_jitted):
    model, tensors = OnnxRunner(path), {name: Tensor(x) for name, x in inputs.items()}
    call = TinyJit(model.__call__) if is_jitted else model
    return Tensor.no_grad()(lambda: [x.numpy() for x in call(tensors).values()])


def theirs(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("THREADS", 0))
    # Threads that spin after a call would slow the other side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None, inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    print(f"{'model':62}{'ours':>10}{'ONNX Runtime':>14}")
    for repository, file, inputs, is_jitted in MODELS:
        path = hf_hub_download(repository, file)
        best = dict.fromkeys((ours(path, inputs, is_jitted), theirs(path, inputs)), float("inf"))
        for call in list(best) * 6:
            start = clock()
            call()
            best[call] = min(best[call], clock() - start)
        first, second = (f"{seconds * 1e3:.0f} ms" for seconds in best.values())
        print(f"{f'{repository}/{file}':62}{first:>10}{second:>14}", flush=True)


if __name__ == "__main__":
    main()
