"""Programs written for the first release still run, and what they stored still loads."""

import json
import pickle

import numpy as np
import pytest

from minitensor import Context, Tensor, nn
from test.common import run_python
from test.release import listing, programs
from test.release.record import STORED

INTERFACE = json.loads((STORED / "interface.json").read_text())
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def on_the_default_device_of_the_release():
    with Context(DEV="LLVM"):
        yield


def complaint(path, old):
    try:
        new = listing.described(path)
    except (ImportError, AttributeError):
        return "it is gone"
    if isinstance(old, dict):
        return None if set(old["bases"]) <= set(new["bases"]) else "it has lost a base"
    if old is not None and new is None:
        return "it cannot be called"
    return None if old is None else listing.incompatibility(old, new)


def test_every_public_name_is_there_and_takes_the_same_calls():
    complaints = {path: complaint(path, old) for path, old in INTERFACE.items()}
    assert {path: why for path, why in complaints.items() if why} == {}


@pytest.mark.parametrize(
    ("new", "suits"),
    [
        ("a b=1 * c=2 **rest", True),
        ("a=0 b=1 d=3 * e=4 c=2 **more", True),
        ("a b=1 c=2 **rest", True),
        ("b=1 a=0 * c=2 **rest", False),
        ("x b=1 * c=2 **rest", False),
        ("a b=2 * c=2 **rest", False),
        ("a b * c=2 **rest", False),
        ("a * b=1 c=2 **rest", False),
        ("a b=1 * c=3 **rest", False),
        ("a b=1 * c=2 d **rest", False),
        ("a b=1 * c=2", False),
    ],
)
def test_which_changes_of_a_signature_are_allowed(new, suits):
    old = ["a", "b=1", "*", "c=2", "**rest"]
    assert (listing.incompatibility(old, new.split()) is None) == suits


def test_the_settings_keep_their_names_and_defaults(monkeypatch):
    for key in EXPECTED["settings"]:
        monkeypatch.delenv(key, raising=False)
    script = "import json; from test.release import listing; print(json.dumps(listing.settings()))"
    assert EXPECTED["settings"].items() <= json.loads(run_python("-c", script).stdout).items()


@pytest.mark.parametrize("optimizer", programs.OPTIMIZERS)
def test_a_checkpoint_resumes_to_the_same_losses(optimizer):
    run, state = programs.Run(optimizer), nn.state.safe_load(STORED / f"{optimizer}.safetensors")
    assert nn.state.get_state_dict(run).keys() == state.keys() - {"rng"}
    nn.state.load_state_dict(run, state)
    Tensor.set_rng_state(state["rng"])
    losses = [run.step() for _ in range(programs.SAVED_AFTER, programs.STEPS)]
    np.testing.assert_allclose(losses, EXPECTED[optimizer], rtol=1e-5)


def test_pickled_tensors_load_as_they_were():
    tensors = pickle.loads((STORED / "tensors.pickle").read_bytes())
    assert tensors.keys() >= {"bfloat16", "on a mesh"}
    assert {name: programs.facts(x) for name, x in tensors.items()} == {
        name: EXPECTED[name] for name in tensors
    }


@pytest.mark.parametrize("name", ["by hand", "fully"])
def test_a_pickled_sharded_model_trains_on(name):
    training = pickle.loads((STORED / "models.pickle").read_bytes())[name]
    losses = programs.sharded_losses(*training)
    np.testing.assert_allclose(losses, EXPECTED[name]["losses"], rtol=1e-5)
    assert programs.placements(training[0]) == EXPECTED[name]["placements"]
