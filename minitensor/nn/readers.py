"""What the readers of checkpoints and data sets share: lazy tensors, and errors for bad files."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from typing import TypeAlias

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.dtype import DType
from minitensor.engine.values import node_for
from minitensor.errors import CheckpointError
from minitensor.runtime.backend import remote_of
from minitensor.runtime.storage import LazyStorage, Reader, TensorSpec
from minitensor.tensor import Tensor

File: TypeAlias = str | os.PathLike[str]

_WRONG_CONTENTS = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype": "it is an HTML page, which a server may have sent in place of the file",
    b"<html": "it is an HTML page, which a server may have sent in place of the file",
}


def lazy_tensor(
    shape: tuple[int, ...], dtype: DType, read: Reader, is_portable: bool = False
) -> Tensor:
    """A tensor on the default device, whose parts `read` gives when they are first needed."""
    home = to_mesh(None)
    remote = remote_of(home.devices[0])
    here = to_mesh(remote.local_device()) if remote and not is_portable else home
    node = node_for(
        LazyStorage(TensorSpec(shape, dtype, Sharding.replicated(here)), read, is_portable)
    )
    return Tensor(node, home)


@contextlib.contextmanager
def checking_file(path: File, *damage: type[Exception]) -> Iterator[None]:
    """Turns what goes wrong while a file is read into a CheckpointError with the cause.

    A reader states a cause of its own as a ValueError. `damage` is what its library raises.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"needs the path of a file, got {path!r:.60}")
    failures: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, zlib.error, *damage)
    try:
        yield
    except failures as error:
        start = b""
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start = file.read(200).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        cause = (
            str(error)
            if isinstance(error, OSError | ValueError)
            else f"it is cut off or damaged ({error})"
        )
        cause = next(
            (text for mark, text in _WRONG_CONTENTS.items() if start.startswith(mark)), cause
        )
        raise CheckpointError(f"cannot read {os.fspath(path)}: {cause}") from error
