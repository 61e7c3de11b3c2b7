"""Writes `stored/` with the code of the release: `python -m test.release.record`."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import minitensor
from minitensor import Tensor, nn
from test.release import listing, programs

RELEASE = "25414d1"
STORED, ROOT = Path(__file__).with_name("stored"), Path(__file__).parents[2]


def write_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record():
    assert Path(minitensor.__file__).is_relative_to(Path.cwd()) and Path.cwd() != ROOT
    STORED.mkdir(exist_ok=True)
    write_json("interface.json", {path: listing.described(path) for path in listing.public_paths()})
    expected = {"settings": listing.settings()}
    for name in programs.OPTIMIZERS:
        Tensor.manual_seed(1)
        run = programs.Run(name)
        for _ in range(programs.SAVED_AFTER):
            run.step()
        state = {**nn.state.get_state_dict(run), "rng": Tensor.get_rng_state()}
        nn.state.safe_save(state, STORED / f"{name}.safetensors")
        expected[name] = [run.step() for _ in range(programs.SAVED_AFTER, programs.STEPS)]

    (STORED / "tensors.pickle").write_bytes(pickle.dumps(tensors := programs.tensors()))
    expected |= {name: programs.facts(tensor) for name, tensor in tensors.items()}

    models = programs.sharded_models()
    for training in models.values():
        programs.sharded_losses(*training)
    (STORED / "models.pickle").write_bytes(pickle.dumps(models))
    for name, training in models.items():
        losses = programs.sharded_losses(*training)
        expected[name] = {"losses": losses, "placements": programs.placements(training[0])}
    write_json("expected.json", expected)


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", RELEASE, "minitensor"]
        archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        # The working folder comes first on the path. No setting is inherited.
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": ROOT, "XDG_CACHE_HOME": folder}
        command = [sys.executable, "-c", "from test.release.record import record; record()"]
        subprocess.run(command, cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
