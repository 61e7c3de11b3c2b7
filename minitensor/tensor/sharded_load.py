"""`Tensor.from_shards`: loads each shard in the process that will hold it, and never the whole."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from minitensor.base.mesh import Sharding
from minitensor.dtype import DType, dtypes, promote
from minitensor.errors import ShapeError
from minitensor.runtime.backend import on_each
from minitensor.runtime.storage import Slices, Storage, TensorSpec
from minitensor.tensor.arguments import as_array

# The dtype is known only when all parts are there. Until then they wait here, in each process.
_loaded: dict[int, dict[str, tuple[NDArray[Any], DType]]] = {}
_numbers = itertools.count()


def _load(
    position: int, number: int, load: Callable[[Slices], Any], spec: TensorSpec, dtype: DType | None
) -> DType | None:
    where, parts = spec.where(position), _loaded.setdefault(number, {})
    if 0 in (shape := spec.sharding.local_shape(spec.shape, position)):
        return None
    if str(where) not in parts:
        parts[str(where)] = as_array(load(where), dtype)
    if (values := parts[str(where)][0]).shape != shape:
        raise ShapeError(f"load{where} gave shape {values.shape}, not {shape}")
    return parts[str(where)][1]


def _take(number: int, where: Slices) -> NDArray[Any]:
    return _loaded[number][str(where)][0]


def _forget(position: int, number: int) -> None:
    _loaded.pop(number, None)


def load_shards(
    load: Callable[[Slices], Any], shape: tuple[int, ...], sharding: Sharding, dtype: DType | None
) -> Storage:
    number, spec = next(_numbers), TensorSpec(shape, dtype or dtypes.default_float, sharding)
    try:
        answers = on_each(sharding.mesh, (), _load, number, load, spec, dtype)
        found = [own for own in answers.values() if own is not None]
        spec = spec._replace(dtype=functools.reduce(promote, found or [spec.dtype]))
        return Storage.read_from(functools.partial(_take, number), spec)
    finally:
        on_each(sharding.mesh, (), _forget, number)
