"""What the readers of checkpoints and data sets share: lazy tensors, and errors for bad files."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minitensor.base.formats import Format, identify
from minitensor.base.mesh import Sharding, to_mesh
from minitensor.dtype import DType, dtypes
from minitensor.engine.values import node_for
from minitensor.errors import CheckpointError
from minitensor.runtime.backend import remote_of
from minitensor.runtime.storage import LazyStorage, Reader, Slices, TensorSpec
from minitensor.tensor import Tensor

File: TypeAlias = str | os.PathLike[str]


class OpenFile:
    """A checkpoint that is read a piece at a time. It outlives a save that replaces its path."""

    def __init__(self, path: File, stamp: tuple[int, int] | None = None) -> None:
        self.path, self._location = path, os.path.abspath(path)
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = stamp or self._now()
        self.size = self._stamp[0]

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker opens the file for itself, and notices if it has been replaced.
        return OpenFile, (self._location, self._stamp)

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def head(self, nbytes: int) -> bytes:
        return os.pread(self._descriptor, min(nbytes, self.size), 0)

    def box(
        self, key: str, start: int, shape: tuple[int, ...], dtype: DType, where: Slices
    ) -> NDArray[Any]:
        """The bits of part of the array at `start`, which stays mapped while the result lives."""
        if self._now() != self._stamp:
            raise CheckpointError(f"{self.path} was overwritten in place before {key!r} was read")
        skipped, count = start % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
        length, first = skipped + count * dtype.itemsize, start - skipped
        pages = mmap.mmap(self._descriptor, length, access=mmap.ACCESS_READ, offset=first)
        return np.frombuffer(pages, f"V{dtype.itemsize}", count, skipped).reshape(shape)[where]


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


def unreadable(path: File, key: str, shape: tuple[int, ...], cause: str) -> Tensor:
    """Stands for a stored tensor of a kind that we lack, so that the rest of its file opens.

    It has the right shape and counts as float32. Whatever needs its values raises.
    """
    np.broadcast_to(np.float32(0), shape)  # raises for a shape that no array can have
    message = f"cannot read {repr(key) if key else 'the tensor'} from {os.fspath(path)}: {cause}"
    return lazy_tensor(shape, dtypes.float32, functools.partial(_refuse, message), is_portable=True)


def _refuse(message: str, where: Slices) -> NoReturn:
    raise CheckpointError(message)


@contextlib.contextmanager
def checking_file(
    path: File, *damage: type[Exception], expected: Collection[Format] = ()
) -> Iterator[None]:
    """Turns what goes wrong while a file is read into a CheckpointError with the cause.

    A reader states a cause of its own as a ValueError. `damage` is what its library raises. If the
    file has a known format other than the `expected` ones, that is the cause.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"needs the path of a file, got {path!r:.60}")
    failures: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, zlib.error, *damage)
    try:
        yield
    except failures as error:
        if (found := identify(path)) is not None and found not in expected:
            cause = f"it is {found.value}"
        elif isinstance(error, OSError | ValueError):
            cause = str(error)
        else:
            cause = f"it is cut off or damaged ({error})"
        raise CheckpointError(f"cannot read {os.fspath(path)}: {cause}") from error
