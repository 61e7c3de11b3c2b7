"""The workloads in the inference engines: OpenVINO, ONNX Runtime and llama.cpp."""

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench import files, workloads

_THREADS = int(os.environ.get("THREADS", 0)) or os.cpu_count()


def _openvino(name: str) -> list[Callable[[], Any]]:
    import openvino

    def variant(shares_cores: bool) -> Callable[[], Any]:
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        options |= {"INFERENCE_NUM_THREADS": _THREADS, "ENABLE_HYPER_THREADING": shares_cores}
        model = openvino.Core().compile_model(files.path_of(name), "CPU", options)
        request, inputs = model.create_infer_request(), workloads.inputs(name)
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    return [variant(True), variant(False)]


def _onnx_runtime(name: str) -> list[Callable[[], Any]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    session = onnxruntime.InferenceSession(files.path_of(name), options)
    (x,) = workloads.inputs(name)
    return [lambda: session.run(None, {"x": x})[0]]


def _llama_cpp(name: str) -> list[Callable[[], Any]]:
    import llama_cpp

    work = workloads.LLAMAS[name]
    start, pieces = workloads.tokens(name)

    def variant(flash_attention: bool) -> Callable[[], Any]:
        model = llama_cpp.Llama(
            str(files.path_of(name)),
            n_ctx=work.context,
            n_threads=_THREADS,
            n_threads_batch=_THREADS,
            flash_attn=flash_attention,
            verbose=False,
        )
        model.eval(start)

        def run() -> np.ndarray:
            model.n_tokens = len(start)  # `eval` then forgets what follows
            for piece in pieces:
                model.eval(piece)
                last = llama_cpp.llama_get_logits_ith(model.ctx, -1)
                (logits := np.ctypeslib.as_array(last, (model.n_vocab(),))).argmax()
            return logits

        return run

    return [variant(True), variant(False)]


_ENGINES = {"OpenVINO": _openvino, "ONNX Runtime": _onnx_runtime, "llama.cpp": _llama_cpp}


def _seconds(run: Callable[[], Any]) -> float:
    times, end = [], time.perf_counter() + 0.5
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def prepare(name: str, engine: str) -> Callable[[], Any]:
    """With the faster of the engine's settings, where it has several."""
    variants = _ENGINES[engine](name)
    return variants[0] if len(variants) == 1 else min(variants, key=_seconds)
