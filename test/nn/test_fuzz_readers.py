"""Damaged copies of small valid files. Each loads or is refused, quickly and in little memory.

`PROGRAMS` is the number of copies of each kind of file.
"""

import collections
import contextlib
import copy
import gzip
import io
import json
import os
import pickle
import random
import re
import struct
import tarfile
import time
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from arguments import read_text

from minitensor import Tensor
from minitensor.errors import CheckpointError, MinitensorError
from minitensor.nn import datasets
from minitensor.nn.onnx import OnnxRunner
from minitensor.nn.state import (
    get_parameters,
    gguf_load,
    safe_load,
    safe_load_metadata,
    safe_save,
    torch_load,
)
from test.nn.quantized import packed as packed_weight
from test.nn.quantized import random_blocks, write_gguf
from test.onnx.graphs import parsed

COPIES = int(os.environ.get("PROGRAMS", 80))
MOST_BYTES, MOST_SECONDS = 16 << 20, 1.0
EDGES = [0, 1, 2, 65, 255, 1 << 16, 1 << 26, (1 << 31) - 1, 1 << 32, 1 << 60, (1 << 63) - 1, -1]
TENSORS = {
    "matrix": torch.arange(15.0).reshape(5, 3),
    "brain": torch.ones(2, dtype=torch.bfloat16),
    "mask": torch.tensor([True, False]),
    "count": torch.tensor(7),
    "empty": torch.zeros(2, 0),
}


def mutated(rng, data):
    """With one to three faults: a wrong bit, byte or number, or a piece lost, added or repeated."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at, size, edge = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8]), rng.choice(EDGES)
        match rng.randrange(8):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + size] = rng.randbytes(size)
            case 2:
                order = rng.choice(["little", "big"])
                data[at : at + size] = (edge % 256**size).to_bytes(size, order)
            case 3:
                del data[at : rng.choice([at + size, at + 64, len(data)])]
            case 4:
                data[at:at] = rng.randbytes(size)
            case 5:
                start = rng.randrange(len(data) + 1)
                data[at:at] = data[start : start + 4 * size]
            case 6 if numerals := list(re.finditer(rb"\d+", bytes(data))):
                data[slice(*rng.choice(numerals).span())] = b"%d" % edge
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


@contextlib.contextmanager
def cheaply():
    tracemalloc.start()
    start = time.thread_time()
    try:
        yield
    finally:
        seconds, peak = time.thread_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MOST_BYTES and seconds < MOST_SECONDS


def values(loaded):
    """The bytes of each tensor. A view that repeats its storage may be too large to read."""
    tensors = get_parameters([loaded])
    return [x.numpy().tobytes() for x in tensors if x.nbytes() < MOST_BYTES // 8]


def fuzz(path, valid, read, damage=None, has_checksum=False, refusal=CheckpointError):
    """`damage(rng)` gives a damaged file. One that has a checksum never loads with other values."""
    path.write_bytes(valid)
    expected = values(read())
    for seed in range(COPIES):
        rng = random.Random(seed)
        path.write_bytes(damage(rng) if damage else mutated(rng, valid))
        try:
            with cheaply():
                found = values(read())
            assert found == expected or not has_checksum
        except refusal as error:
            assert path.name in str(error) or "images but" in str(error), f"seed {seed}"
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(datasets, "fetch", lambda *_, **__: pytest.fail("it tried to download"))


@pytest.mark.parametrize("load", [safe_load, safe_load_metadata])
@pytest.mark.parametrize("part", ["file", "header"])
def test_safetensors(tmp_path, part, load):
    path, valid = tmp_path / "model", safetensors.torch.save(TENSORS, {"minitensor_format": "1"})
    end = 8 + int.from_bytes(valid[:8], "little")

    def in_header(rng):
        header = mutated(rng, valid[8:end])
        return len(header).to_bytes(8, "little") + header + valid[end:]

    fuzz(path, valid, lambda: load(path), in_header if part == "header" else None)


def test_packed_safetensors(tmp_path):
    safe_save({"w": packed_weight("Q4_0", 2, 32)[0]}, path := tmp_path / "model")
    valid = path.read_bytes()
    end = 8 + int.from_bytes(valid[:8], "little")

    def in_header(rng):
        header = mutated(rng, valid[8:end])
        return len(header).to_bytes(8, "little") + header + valid[end:]

    fuzz(path, valid, lambda: safe_load(path), in_header)


def test_the_index_of_a_checkpoint(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "model.part")
    valid = json.dumps({"weight_map": dict.fromkeys(TENSORS, "model.part")}).encode()
    (path := tmp_path / "model").write_bytes(valid)
    for seed in range(COPIES):
        path.write_bytes(mutated(random.Random(seed), valid))
        with contextlib.suppress(CheckpointError), cheaply():
            assert safe_load(path).keys() <= TENSORS.keys()


def gguf_file(folder):
    tensors = {"q": ("Q4_0", random_blocks("Q4_0", (2, 32))), "f": np.ones((2, 3), np.float16)}
    metadata = {"words": ["a", "bc"], "rows": [[1], [2, 3]], "rate": 0.5, "split.count": 1}
    return write_gguf(folder / "valid", tensors, metadata, alignment=8).read_bytes()


def test_gguf(tmp_path):
    path = tmp_path / "model"
    fuzz(path, gguf_file(tmp_path), lambda: gguf_load(path)[1])


def onnx_file(folder):
    """With a function, a branch, a standard operator's definition, and weights of each kind."""
    text = """(float[N, 4] x, bool c) => (float[N, 4] y) {
        a = local.Scaled <by = 2.0> (x)
        w = DequantizeLinear(codes, scale)
        b = Gemm <transB = 1> (a, w, bias)
        y = If(c) <
            then_branch = t () => (float[N, 4] r) { r = Shrink <lambd = 0.1> (b) },
            else_branch = e () => (float[N, 4] s) { s = Reshape(b, sizes) }
        >
    }
    <domain: "local", opset_import: ["": 21]>
    Scaled <by> (x) => (y) { k = Constant <value_float: float = @by> () y = Mul(x, k) }"""
    stored = {"codes": np.ones((4, 4), ml_dtypes.int4), "scale": np.float32(2), "sizes": [-1, 4]}
    model = parsed(text, **stored, bias=np.ones(4, "f"))
    (folder / "data").write_bytes(np.ones(4, "f").tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[-1], "data", 0, 16)
    model.graph.initializer[-1].ClearField("raw_data")
    return model


@pytest.mark.parametrize("part", ["file", "fields"])
def test_onnx(tmp_path, part):
    path, valid = tmp_path / "model", onnx_file(tmp_path)

    def in_fields(rng):
        """Most damage to bytes stops the parser. This gets past it."""
        model = copy.deepcopy(valid)
        message, field = rng.choice(list(fields_of(model)))
        value = getattr(message, field.name)
        others = [x for m, f in fields_of(model) if f is field for x in values_of(m, f)]
        new = rng.choice(EDGES if type(others[0]) is int else others)
        with contextlib.suppress(ValueError):  # the number does not fit the field
            if rng.random() < 0.3 or (field.message_type and not field.is_repeated):
                message.ClearField(field.name)
            elif field.is_repeated:
                at = rng.randrange(len(value))
                value.insert(at, new)
                del value[at + 1 : at + 1 + rng.randrange(2)]
            else:
                setattr(message, field.name, new)
        return model.SerializeToString()

    def read():
        model = OnnxRunner(path)
        with contextlib.suppress(MinitensorError):  # it may no longer take these inputs
            for condition in (True, False):
                model({"x": np.ones((2, 4), "f"), "c": condition})
        return model

    fuzz(path, valid.SerializeToString(), read, in_fields if part == "fields" else None)


def values_of(message, field):
    value = getattr(message, field.name)
    return list(value) if field.is_repeated else [value]


def fields_of(message):
    for field, _ in message.ListFields():
        yield message, field
        for inner in values_of(message, field) if field.message_type else ():
            yield from fields_of(inner)


def pytorch_file(zipped=True, protocol=2):
    view, file = TENSORS["matrix"][1:, ::2].T, io.BytesIO()
    contents = {**TENSORS, "more": [torch.nn.Parameter(view), ("text", 2.5, view.shape)]}
    contents["data"] = [np.arange(3), {b"\xff"}, range(9), collections.deque([torch.device("cpu")])]
    torch.save(contents, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def rezipped(valid, ending, change):
    """With one member changed, and the right checksum for it."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(valid)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return file.getvalue()


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch(tmp_path, zipped):
    path = tmp_path / "model"
    fuzz(path, pytorch_file(zipped), lambda: torch_load(path), has_checksum=zipped)


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_members_of_a_pytorch_archive(tmp_path, protocol):
    path, valid = tmp_path / "model", pytorch_file(protocol=protocol)

    def in_member(rng):
        ending = rng.choice(["data.pkl"] * 6 + ["data/0", "data/1", "byteorder"])
        return rezipped(valid, ending, lambda data: mutated(rng, data))

    fuzz(path, valid, lambda: torch_load(path), in_member)


def gzipped(data):
    return gzip.compress(data, mtime=0)


@pytest.mark.parametrize("name", ["images-idx3", "labels-idx1"])
@pytest.mark.parametrize("form", ["plain", "gzipped", "gzipped afterwards"])
def test_mnist(tmp_path, form, name):
    files = {}
    for kind, shape in (("images-idx3", (2, 3, 3)), ("labels-idx1", (2,))):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        files[kind] = header + bytes(range(np.prod(shape)))
        for split in ("train", "t10k"):
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(files[kind])
    fuzz(
        tmp_path / f"train-{name}-ubyte",
        files[name] if form == "plain" else gzipped(files[name]),
        lambda: datasets.mnist(root=tmp_path),
        (lambda rng: gzipped(mutated(rng, files[name]))) if form == "gzipped afterwards" else None,
        has_checksum=form == "gzipped",
    )


CIFAR_RECORD = bytes([3]) + random.Random(0).randbytes(256) * 12


def cifar_archive(format=tarfile.GNU_FORMAT):
    """The folder's name is long, so that each member has an extended header too."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name in datasets._CIFAR_PARTS:
            member = tarfile.TarInfo(f"{'folder' * 20}/{name}")
            member.size = len(CIFAR_RECORD)
            archive.addfile(member, io.BytesIO(CIFAR_RECORD))
    return file.getvalue()


def tar_headers(archive):
    return [found.start() - 257 for found in re.finditer(b"ustar", archive)]


def with_tar_header(archive, at, header):
    """With the block at `at` replaced, and the right checksum for it."""
    header = bytearray(header[:512].ljust(512, b"\0"))
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return archive[:at] + header + archive[at + 512 :]


def with_tar_size(archive, at, size):
    field = (b"\xff" if size < 0 else b"\x80") + (size % 256**11).to_bytes(11, "big")
    return with_tar_header(archive, at, archive[at : at + 124] + field + archive[at + 136 :])


@pytest.mark.parametrize("packed", [False, True])
def test_cifar_files(tmp_path, packed):
    for name in datasets._CIFAR_PARTS:
        (tmp_path / name).write_bytes(CIFAR_RECORD)
    valid = gzipped(CIFAR_RECORD) if packed else CIFAR_RECORD
    fuzz(tmp_path / "test_batch.bin", valid, lambda: datasets.cifar(tmp_path), has_checksum=packed)


@pytest.mark.parametrize("packed", [False, True])
def test_cifar_archives(tmp_path, packed):
    path, valid = tmp_path / "cifar-10-binary.tar", cifar_archive()
    valid = gzipped(valid) if packed else valid
    fuzz(path, valid, lambda: datasets.cifar(tmp_path), has_checksum=packed)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_headers_of_a_cifar_archive(tmp_path, format):
    path, valid = tmp_path / "cifar-10-binary.tar", cifar_archive(format)

    def in_header(rng):
        at = rng.choice(tar_headers(valid))
        if rng.random() < 0.3:
            return with_tar_size(valid, at, rng.choice([*EDGES, -512, -1536]))
        # Up to the member's type, after which a header has only names.
        fields = mutated(rng, valid[at : at + 157])
        return with_tar_header(valid, at, fields + valid[at + 157 :])

    fuzz(path, valid, lambda: datasets.cifar(tmp_path), in_header)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_text_to_train_on(tmp_path, encoding):
    path = tmp_path / "text"

    def read():
        text = read_text(path)
        assert not {"\0", "\r"} & set(text)
        return Tensor(text.encode())

    fuzz(path, "Año 1,\r\n数据 \N{SNAKE}\rend\n".encode(encoding), read, refusal=SystemExit)


# Faults that take many copies to meet.


def refused(path, contents, read, words):
    path.write_bytes(contents)
    with pytest.raises(CheckpointError, match=f"{path.name}.*{words}"), cheaply():
        read(path)


@pytest.mark.parametrize("opcode", [pickle.BINUNICODE8, pickle.BINBYTES8, pickle.BYTEARRAY8])
def test_a_length_in_a_pickle_must_fit_the_file(tmp_path, opcode):
    pickled = opcode + (1 << 28).to_bytes(8, "little") + pickle.STOP
    for contents in (pickled, rezipped(pytorch_file(), "data.pkl", lambda _: pickled)):
        refused(tmp_path / "model", contents, torch_load, "cut off")


def test_a_large_index_of_a_pickles_memo_takes_no_memory(tmp_path):
    pickled = pickle.EMPTY_DICT + pickle.LONG_BINPUT + (1 << 24).to_bytes(4, "little") + pickle.STOP
    (path := tmp_path / "model").write_bytes(rezipped(pytorch_file(), ".pkl", lambda _: pickled))
    with cheaply():
        assert torch_load(path) == {}


@pytest.mark.parametrize(
    ("offset", "field", "words"),
    [(20, (1 << 30).to_bytes(4, "little"), "more bytes"), (10, b"\x0e\x00", "compressed")],
    ids=["compressed size", "method"],
)
def test_a_damaged_entry_of_an_archives_directory(tmp_path, offset, field, words):
    valid = pytorch_file()
    at = valid.index(b"PK\x01\x02") + offset
    refused(tmp_path / "model", valid[:at] + field + valid[at + len(field) :], torch_load, words)


def test_a_tensor_may_not_lie_in_an_empty_storage(tmp_path):
    contents = rezipped(pytorch_file(), "data/0", lambda _: b"")
    refused(tmp_path / "model", contents, torch_load, "outside its storage")


def test_strides_may_not_wrap_round_into_the_storage(tmp_path):
    torch.save(torch.zeros(5), valid := io.BytesIO())
    one = pickle.BININT1 + b"\x01" + pickle.TUPLE1
    huge = pickle.LONG1 + b"\x08" + (1 << 60).to_bytes(8, "little") + pickle.TUPLE1
    contents = rezipped(valid.getvalue(), "data.pkl", lambda data: data.replace(one, huge))
    refused(tmp_path / "model", contents, torch_load, "outside its storage")


@pytest.mark.parametrize(
    "call",
    [
        (bytes, (1 << 28,)),
        (bytearray, (1 << 28,)),
        *((kind, (range(1 << 24),)) for kind in (set, frozenset, torch.Size, collections.deque)),
        (collections.Counter, (range(1 << 24),)),
    ],
    ids=lambda call: call[0].__name__,
)
def test_a_small_pickle_cannot_ask_for_a_large_container(tmp_path, call):
    class Asks:
        def __reduce__(self):
            return call

    torch.save(Asks(), file := io.BytesIO())
    refused(tmp_path / "model", file.getvalue(), torch_load, "damaged")


def test_a_storage_without_a_tensor_is_refused(tmp_path):
    torch.save([torch.zeros(5).untyped_storage()], file := io.BytesIO())
    refused(tmp_path / "model", file.getvalue(), torch_load, "bare storage")


@pytest.mark.parametrize("shape", [[(1 << 63) - 1, 0], [0, 1 << 63], [0] * 70])
def test_a_safetensors_shape_must_be_one_that_an_array_can_have(tmp_path, shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    refused(tmp_path / "model", len(header).to_bytes(8, "little") + header, safe_load, "")


def refused_archive(folder, contents, words):
    refused(folder / "cifar-10-binary.tar", contents, lambda _: datasets.cifar(folder), words)


def test_the_checksum_of_a_gzipped_archive_is_tested(tmp_path):
    stored = gzip.compress(cifar_archive(), compresslevel=0)
    refused_archive(tmp_path, stored.replace(CIFAR_RECORD, CIFAR_RECORD[::-1], 1), "CRC")


@pytest.mark.parametrize("size", [1 << 28, 1 << 70, -1536])
@pytest.mark.parametrize("header", [2, 3], ids=["of a name", "of a file"])
def test_a_size_in_a_tar_header_must_fit_the_file(tmp_path, header, size):
    valid = cifar_archive()
    refused_archive(tmp_path, with_tar_size(valid, tar_headers(valid)[header], size), "")


def test_a_gguf_file_that_is_cut_off_anywhere(tmp_path):
    valid = gguf_file(tmp_path).rstrip(b"\0")
    for length in range(len(valid)):
        refused(tmp_path / "model", valid[:length], gguf_load, "(empty|cut off|text)")


def gguf_header(tensors, keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


_KEY, _ARRAY = struct.pack("<Q", 1) + b"k", 9


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (gguf_header(1 << 60, 0, b""), "cut off"),
        (gguf_header(0, 1 << 17, bytes(1 << 18)), "limit"),
        (gguf_header(0, 1, struct.pack("<Q", 1 << 40)), "cut off"),
        (gguf_header(0, 1, _KEY + struct.pack("<IIQ", _ARRAY, 0, 1 << 62)), "cut off"),
        (
            gguf_header(
                0, 1, _KEY + struct.pack("<I", _ARRAY) + struct.pack("<IQ", _ARRAY, 1) * 5000
            ),
            "limit",
        ),
        (gguf_header(1, 0, _KEY + struct.pack("<I", 1 << 30)), "axes"),
        (gguf_header(1, 0, _KEY + struct.pack("<IQQIQ", 2, 1 << 20, 1 << 20, 2, 0)), "more bytes"),
        (gguf_header(1, 0, _KEY + struct.pack("<IQQIQ", 2, 1 << 63, 2, 0, 0)), ""),
        (gguf_header(1, 0, _KEY + struct.pack("<IQIQ", 1, 33, 2, 0) + bytes(99)), "Q4_0"),
        (gguf_header(0, 2, (_KEY + struct.pack("<IB", 0, 1)) * 2), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_counts_in_a_gguf_file_are_not_trusted(tmp_path, contents, words):
    refused(tmp_path / "model", contents, gguf_load, words)
