"""`safe_load` of folders, and of checkpoints in several files."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from minitensor.errors import CheckpointError
from minitensor.nn.state import safe_load

PARTS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
EXPECTED = {"a": [0], "b": [1]}


def contents(path):
    return {key: tensor.tolist() for key, tensor in safe_load(path).items()}


@pytest.fixture
def index(tmp_path):
    """As in Hugging Face's cache, where each file is a link into another folder."""
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, (key, name) in enumerate(PARTS.items()):
        save_file({key: np.array([number])}, blobs / key)
        (folder / name).symlink_to(f"../../blobs/{key}")
    (blobs / "index").write_text(json.dumps({"weight_map": PARTS}), "utf-8-sig")
    (folder / "model.safetensors.index.json").symlink_to("../../blobs/index")
    return folder / "model.safetensors.index.json"


def test_an_index_its_folder_and_the_parts_alone(index):
    save_file({"other": np.zeros(1)}, index.parent / "consolidated.safetensors")
    assert contents(index) == contents(index.parent) == contents(str(index.parent)) == EXPECTED
    index.unlink()
    with pytest.raises(CheckpointError, match=r"several checkpoints.*consolidated"):
        safe_load(index.parent)
    (index.parent / "consolidated.safetensors").unlink()
    assert contents(index.parent) == EXPECTED


def test_a_folder_with_one_file(tmp_path):
    save_file({"a": np.array([0])}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "._adapter_model.safetensors").write_bytes(b"what macOS leaves in archives")
    assert contents(tmp_path) == {"a": [0]}


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_part_is_named(index, has_index):
    (index.parent / PARTS["b"]).unlink()
    if not has_index:
        index.unlink()
    with pytest.raises(CheckpointError, match=PARTS["b"]):
        safe_load(index.parent)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"a": "../../blobs/a"}, "outside its folder"),
        ({"a": "/a"}, "outside its folder"),
        ({"a": 1}, "outside its folder"),
        ({"c": PARTS["a"]}, "lacks 'c'"),
        ({"a": "model.safetensors.index.json"}, "index"),
        ([], "weight_map"),
    ],
)
def test_a_wrong_index(index, places, cause):
    index.write_text(json.dumps({"weight_map": places}))
    with pytest.raises(CheckpointError, match=cause):
        safe_load(index)
