"""A stand-in for NVIDIA's driver, which the real cuda-bindings loads. See libcuda.c.

    python -m test.backends.cuda.stand_in -m pytest test/jit

runs Python with those arguments on it, with DEV=CUDA. These variables say what it pretends to be:
STAND_IN_GPUS, STAND_IN_VERSION (12.4 is 12040), STAND_IN_CAPABILITY (90) and STAND_IN_MEGABYTES.
"""

import functools
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

from minitensor.base.folders import atomic_write, cache_folder

HERE = Path(__file__).parent


@functools.cache
def built():
    """The folder that has the library."""
    (header,) = (x for x in importlib.metadata.files("nvidia-cuda-runtime") if x.name == "cuda.h")
    source, header = HERE / "libcuda.c", Path(header.locate())
    digest = hashlib.sha256(source.read_bytes() + header.read_bytes() + bytes(HERE)).hexdigest()
    folder = cache_folder("stand_in") / digest[:16]
    if not (library := folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        flags = ["-O1", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        flags += [f"-I{header.parent}", f'-DKERNELS_PY="{HERE / "kernels.py"}"']
        with atomic_write(library, durable=False) as temporary:
            subprocess.run(["gcc", *flags, source, "-o", temporary], check=True)
    return folder


def environment(**pretended):
    """The variables that put a process on the stand-in, such as `environment(gpus=0)`."""
    folders = [str(built()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    settings = {f"STAND_IN_{name.upper()}": str(value) for name, value in pretended.items()}
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(folders),
        "DEV": "CUDA",
        "CUDA_EMULATE": "0",
        **settings,
    }
