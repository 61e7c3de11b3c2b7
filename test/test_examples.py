"""As a new user meets it: each example runs from a fresh install of its extra, outside the clone.

No lock file applies, so these get each dependency's newest allowed version. They need only pytest.
"""

import doctest
import functools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from test.common import ROOT

pytestmark = pytest.mark.long

CHAT = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A test."}]
EXAMPLES = {  # the extra, arguments for a short run, and what it prints
    "custom_kernel": ("", "", "error of the"),
    "diffusion": ("", "--steps 2 --batch 2", "##"),
    "experts": ("", "--steps 2", "kB moved"),
    "gpt2": ("examples", "--prompt One,two,three, --count 3", "four"),
    "llama": ("examples", "--prompt Hello --count 5 --quantize 8", "Hello"),
    "lora": ("examples", "chat.jsonl --steps 1 --batch 1 --targets q_proj", "saved"),
    "pipeline_llama": ("", "--pp 2 --dp 2 --layers 2 --microbatches 2", "textbook"),
    "plan_llama": ("plan", "--dp 2 --tp 2 --layers 1 --batch 4 --length 64", "GB"),
    "resnet": ("examples", "grey.pgm", r"%  class \d+"),
    "train_gpt": ("", "--devices 2 --steps 3 --width 16 --layers 1 --sample 5", "validation loss"),
    "train_mnist": ("", "--root digits --batch 16 --epochs 4", "test accuracy: 100.0%"),
    "translate": ("", "--steps 2 --batch 2 --beams 2", r"right: \d+ of 100"),
}
SCRIPTS = sorted(x.stem for x in ROOT.glob("examples/*.py") if "__main__" in x.read_text())


def run(*command, cwd=None):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python_with(tmp_path_factory):
    """Gives the interpreter of a new environment that has one requirement installed."""

    @functools.cache
    def installed(requirement):
        python = (folder := tmp_path_factory.mktemp("environment")) / "bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
        return python

    return installed


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that nothing left by an earlier build gets in."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "minitensor", folder / "minitensor")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_has_every_file_and_trains(source, python_with, wheel, tmp_path):
    python = python_with(str(wheel) if source == "wheel" else f"git+{ROOT.as_uri()}")
    (package,) = python.parent.parent.glob("lib/*/site-packages/minitensor")
    tracked = run("git", "ls-files", cwd=ROOT / "minitensor").split()
    assert [name for name in tracked if not (package / name).exists()] == []
    examples = doctest.DocTestParser().get_examples((ROOT / "README.md").read_text())
    assert any(".backward()" in x.source for x in examples)
    run(python, "-m", "doctest", shutil.copy(ROOT / "README.md", tmp_path), cwd=tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_runs_with_its_extra_alone(name, python_with, wheel, tmp_path, digits):
    extra, arguments, printed = EXAMPLES[name]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "grey.pgm").write_bytes(b"P5 16 16 255 " + bytes(range(256)))
    python = python_with(f"{wheel}[{extra}]" if extra else str(wheel))
    assert re.search(printed, run(python, f"examples/{name}.py", *arguments.split(), cwd=tmp_path))
