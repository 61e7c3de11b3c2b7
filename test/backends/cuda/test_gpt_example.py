"""Ten steps of the GPT example on CUDA follow those on the processor."""

import re

import pytest

from test.common import BACKENDS, close, run_python

SIZES = "--steps 10 --batch 6 --context 24 --width 64 --heads 2 --layers 2 --sample 4 --lr 0.03"


def losses(settings, *options):
    environment = {name: str(value) for name, value in settings.items()}
    done = run_python("examples/train_gpt.py", *SIZES.split(), "--log", *options, **environment)
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss:? (\d\S+)", done.stdout)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "tolerance"), [("", 2e-4), ("--bf16 --fsdp --devices 2", 5e-3)], ids=["32", "16"]
)
def test_ten_steps(options, tolerance, tmp_path):
    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    ours, expected = (
        losses(BACKENDS[name], "--text", text, *options.split()) for name in ("CUDA", "LLVM")
    )
    assert len(ours) == 11 and ours[9] < 0.8 * ours[0]  # the last is the validation loss
    close(ours, expected, tolerance)
