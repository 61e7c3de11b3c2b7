"""One framework in a process of its own, which prepares and times workloads when it is asked."""

import importlib
import os
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np

# For each contender: its module, and the arguments of that module's `prepare`.
CONTENDERS = {
    "minitensor": ("with_minitensor", {}),
    "2 devices": ("with_minitensor", {"devices": 2}),
    "CPU": ("with_minitensor", {"kind": "CPU"}),
    "CL": ("with_minitensor", {"kind": "CL"}),
    "PyTorch": ("with_torch", {}),
    "torch.compile": ("with_torch", {"compiled": True}),
    "JAX": ("with_jax", {}),
    **{x: ("with_engines", {"engine": x}) for x in ("OpenVINO", "ONNX Runtime", "llama.cpp")},
    "tinygrad": ("with_tinygrad", {}),
    "tinygrad CL": ("with_tinygrad", {}),
}
WARM_UP_CALLS = 3


def serve(contender: str, pipe: Connection) -> None:
    """A workload's name is answered with its first results, and seconds with a median time."""
    module, options = CONTENDERS[contender]
    if module == "with_tinygrad":  # it reads this when it is imported
        os.environ["DEV"] = "CL" if contender.endswith("CL") else "CPU"
    while (request := pipe.recv()) is not None:
        try:
            if isinstance(request, str):
                run, seconds = None, 0.0  # its memory is free before the next workload takes any
                run = importlib.import_module(f"bench.{module}").prepare(request, **options)
                pipe.send([_to_numpy(run()) for _ in range(WARM_UP_CALLS)])
                continue
            if seconds < request:
                run()  # wakes the threads and fills the caches
            times, end = [], time.perf_counter() + request
            while (start := time.perf_counter()) < end or not times:
                run()
                times.append(time.perf_counter() - start)
            pipe.send(seconds := statistics.median(times))
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


def _to_numpy(result: object) -> np.ndarray:
    return np.array(result.numpy() if hasattr(result, "numpy") else result)
