"""A file of another format is named for what it is, whatever it is called."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from minitensor.errors import CheckpointError
from minitensor.nn.state import gguf_load, safe_load, safe_load_metadata, torch_load

STATE = {"w": torch.ones(3)}
PAGE = "<!-- proxy -->\r\n<!DOCTYPE html>\r\n<title>Anmeldung nötig</title>"


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file, *names):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, bytes(5000))


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def traced(file):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), file)


OTHERS = {
    "npy": (lambda: written(lambda file: np.save(file, np.ones(3))), "NumPy array"),
    "npz": (lambda: written(lambda file: np.savez_compressed(file, np.ones(999))), "NumPy archive"),
    "pickle": (lambda: pickle.dumps({"w": np.ones(3)}), "plain pickle"),
    "pickled tensors": (lambda: pickle.dumps(STATE), "plain pickle"),
    "TorchScript": (lambda: written(traced), "TorchScript"),
    "zip": (lambda: written(lambda file: zipped(file, "run/model.pt")), "zip archive"),
    "keras": (lambda: written(lambda file: zipped(file, "model.weights.h5")), "Keras"),
    "tar": (lambda: written(tarred), "tar archive"),
    "gzip": (lambda: gzip.compress(safetensors.torch.save(STATE)), "gzip"),
    "bzip2": (lambda: bz2.compress(b"weights"), "bzip2"),
    "xz": (lambda: lzma.compress(b"weights"), "xz"),
    "gguf": (lambda: b"GGUF\x03\0\0\0" + bytes(16), "GGUF"),
    "hdf5": (lambda: b"\x89HDF\r\n\x1a\n" + bytes(16), "HDF5"),
    "onnx": (lambda: b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
    "flax": (lambda: b"\x81\xa6params\x80", "Flax"),
    "index": (lambda: json.dumps({"metadata": {}, "weight_map": {}}, indent=2).encode(), "index"),
    "config": (lambda: b'{"hidden_size": 8}', "JSON"),
    "S3 error": (lambda: b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "XML"),
    "message": (lambda: b"Entry not found", "plain text"),
    **{
        f"page in {encoding}": (lambda encoding=encoding: PAGE.encode(encoding), "HTML")
        for encoding in ("utf-8-sig", "utf-16", "cp1252")
    },
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", OTHERS)
def test_another_format_is_named(tmp_path, kind):
    contents, words = OTHERS[kind]
    (path := tmp_path / "weights").write_bytes(contents())
    for load in (safe_load, safe_load_metadata, torch_load, *[gguf_load] * (kind != "gguf")):
        with pytest.raises(CheckpointError, match=f"weights: it is [^;]*{words}"):
            load(path)


def test_each_loader_points_to_the_other(tmp_path):
    path = tmp_path / "weights"
    for is_zip in (True, False):
        torch.save(STATE, path, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(CheckpointError, match="PyTorch file; open it with torch_load"):
            safe_load(path)
    for length in (0x100, 0x4B50, 0x280):  # the last two start as a zip archive and a pickle do
        path.write_bytes(length.to_bytes(8, "little") + b"{}".ljust(length))
        assert safe_load(path) == {}
        with pytest.raises(CheckpointError, match="safetensors file; open it with safe_load"):
            torch_load(path)


@pytest.mark.parametrize("load", [safe_load, torch_load])
def test_a_folder_is_named(tmp_path, load):
    with pytest.raises(CheckpointError, match="it is a folder"):
        load(tmp_path)
