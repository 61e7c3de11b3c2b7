"""What the examples' command lines share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from minitensor.errors import MinitensorError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def download(model: str, file: str) -> str:
    """The path of a file of a model, which is a folder or a name on huggingface.co."""
    if Path(model, file).is_file():
        return str(Path(model, file))
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, file)
    except Exception as error:  # the hub's client raises those of several libraries
        sys.exit(f"cannot get {file} of {model}: {error}")


def run(main: Callable[[], None]) -> None:
    """Shows minitensor's errors as messages, without a traceback."""
    try:
        main()
    except MinitensorError as error:
        sys.exit(f"{type(error).__name__}: {error}")
