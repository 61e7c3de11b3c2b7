"""What the examples' command lines share."""

import argparse
import codecs
import math
import sys
from collections.abc import Callable
from pathlib import Path

from minitensor.errors import MinitensorError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def bounded(low: float, high: float = math.inf, kind: type = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high or math.isinf(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not between {low} and {high}")
        return value

    return number


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Any line ends become newlines."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} has another encoding than UTF-8 or UTF-16 ({error}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} has zero bytes, so its encoding is not UTF-8; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
