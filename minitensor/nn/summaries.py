"""`summary`: what a model holds, as a table."""

from __future__ import annotations

from typing import Any

from minitensor.engine.values import storage_of
from minitensor.nn.state import get_state_dict
from minitensor.tensor import Tensor
from minitensor.uop.node import capacity
from minitensor.uop.packing import Packing

_HEADER = ("Tensor", "Shape", "Dtype", "Elements", "Bytes", "Placement")
_NUMBERS = (3, 4)  # these columns are aligned to the right


def _placement(x: Tensor) -> str:
    device = x.device
    if isinstance(device, str):
        return device
    names = ", ".join(device if len(device) <= 4 else (device[0], "...", device[-1]))
    return f"{x._sharding()} on {names}"


def _packing(x: Tensor) -> Packing | None:
    storage = storage_of(x._stored)
    held = None if storage is None else storage.spec.dtype
    return held if isinstance(held, Packing) else None


def _size(x: Tensor) -> tuple[int, int]:
    """Its elements and its bytes."""
    count, packed = capacity(x.shape), _packing(x)
    nbytes = capacity(packed.tiles.grid(packed.shape)) if packed else count * x.element_size()
    return count, nbytes


def summary(model: Any) -> str:
    """A table of a model's tensors, with their sizes and placements. It computes nothing.

    A tensor that has several names counts once. A quantized one shows its format and packed bytes.

    >>> print(nn.summary(nn.Linear(300, 5, device="LLVM")))
    Tensor     Shape     Dtype    Elements  Bytes  Placement
    weight     (5, 300)  float32     1,500  6,000  LLVM
    bias       (5,)      float32         5     20  LLVM
    Total                            1,505  6,020
    Trainable                        1,505  6,020
    """
    rows: list[tuple[str, ...]] = [_HEADER]
    names: dict[Tensor, str] = {}
    for name, x in get_state_dict(model).items():
        is_first = names.setdefault(x, name) == name
        numbers = [f"{n:,}" if is_first else "" for n in _size(x)]
        place = _placement(x) if is_first else f"the same tensor as {names[x]}"
        dtype = packed.tiles.format.name if (packed := _packing(x)) else x.dtype.name
        rows.append((name, str(x.shape), dtype, *numbers, place))
    trainable = [x for x in names if x.is_param and x.is_floating_point()]
    for title, group in (("Total", list(names)), ("Trainable", trainable)):
        totals = (f"{sum(_size(x)[n] for x in group):,}" for n in (0, 1))
        rows.append((title, "", "", *totals, ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{{:{'>' if at in _NUMBERS else '<'}{n}}}" for at, n in enumerate(widths)]
    return "\n".join("  ".join(formats).format(*row).rstrip() for row in rows)
