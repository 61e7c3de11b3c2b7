"""Element types (`dtypes.float32` and so on), type promotion, and their NumPy equivalents."""

from __future__ import annotations

import builtins
import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from minitensor.base.settings import DEFAULT_FLOAT
from minitensor.errors import DTypeError

Scalar: TypeAlias = bool | int | float


class AddrSpace(enum.Enum):
    """Where a kernel's memory lives."""

    GLOBAL = enum.auto()  # an argument
    LOCAL = enum.auto()  # scratch memory of one thread
    REG = enum.auto()  # registers
    SHARED = enum.auto()  # by the items of a work-group; the kernel families alone use it


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, in `dtypes`."""

    name: str
    itemsize: int
    kind: Literal["bool", "int", "uint", "float"]

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_DTypes, self.name)

    @property
    def base(self) -> DType:
        """The element type of a kernel's placeholder, which is the dtype itself."""
        return self

    @functools.cached_property
    def min(self) -> Scalar:
        """The least value; minus infinity for floats."""
        lowest = -(1 << (8 * self.itemsize - 1))
        return {"bool": False, "uint": 0, "int": lowest, "float": -math.inf}[self.kind]

    @functools.cached_property
    def max(self) -> Scalar:
        """The greatest value; infinity for floats."""
        top = (1 << (8 * self.itemsize)) - 1
        return {"bool": True, "uint": top, "int": top >> 1, "float": math.inf}[self.kind]


class _DTypes:
    """The namespace of dtypes, with tinygrad's aliases, such as `half` and `long`.

    They are `bool`, `int8` to `int64`, `uint8` to `uint64`, `float16`, `bfloat16`, `float32` and
    `float64`. `fp8e4m3` and `fp8e5m2` are for storage: arithmetic on them gives float32.
    """

    bool = DType("bool", 1, "bool")
    int8 = char = DType("int8", 1, "int")
    int16 = short = DType("int16", 2, "int")
    int32 = int = default_int = DType("int32", 4, "int")
    int64 = long = DType("int64", 8, "int")
    uint8 = uchar = DType("uint8", 1, "uint")
    uint16 = ushort = DType("uint16", 2, "uint")
    uint32 = uint = DType("uint32", 4, "uint")
    uint64 = ulong = DType("uint64", 8, "uint")
    fp8e4m3 = DType("fp8e4m3", 1, "float")
    fp8e5m2 = DType("fp8e5m2", 1, "float")
    float16 = half = DType("float16", 2, "float")
    bfloat16 = DType("bfloat16", 2, "float")
    float32 = float = DType("float32", 4, "float")
    float64 = double = DType("float64", 8, "float")
    # Not for tensors: sizes and positions, which never overflow, and nodes that have no value.
    index = DType("index", 8, "int")
    void = DType("void", 0, "bool")

    sints = (int8, int16, int32, int64)
    uints = (uint8, uint16, uint32, uint64)
    ints = sints + uints
    floats = (float16, bfloat16, float32, float64)
    all = (bool, *ints, *floats)
    fp8s = (fp8e4m3, fp8e5m2)  # only for storage: arithmetic on them gives float32

    @property
    def default_float(self) -> DType:
        """The dtype of Python floats and of tensors made without one. It can be assigned."""
        return to_dtype(DEFAULT_FLOAT.value)

    @default_float.setter
    def default_float(self, dtype: DTypeLike) -> None:
        if to_dtype(dtype) not in self.floats:
            raise DTypeError(f"default_float: {dtype} is not a floating-point dtype to compute in")
        DEFAULT_FLOAT.value = to_dtype(dtype).name

    @staticmethod
    def is_float(dtype: DType) -> builtins.bool:
        """Whether it is a floating-point dtype of any size."""
        return dtype.kind == "float"

    @staticmethod
    def is_int(dtype: DType) -> builtins.bool:
        """Whether it is a signed or an unsigned integer. `bool` is neither."""
        return dtype.kind in ("int", "uint")

    @staticmethod
    def is_unsigned(dtype: DType) -> builtins.bool:
        """Whether it is an unsigned integer."""
        return dtype.kind == "uint"

    @staticmethod
    def is_bool(dtype: DType) -> builtins.bool:
        """Whether it is `dtypes.bool`."""
        return dtype is _DTypes.bool

    @staticmethod
    def min(dtype: DType) -> Scalar:
        """The least value; minus infinity for floats."""
        return dtype.min

    @staticmethod
    def max(dtype: DType) -> Scalar:
        """The greatest value; infinity for floats."""
        return dtype.max

    @staticmethod
    def finfo(dtype: DType) -> tuple[builtins.int, builtins.int]:
        """The bits of a float's exponent and of its mantissa."""
        facts = _float_facts(dtype)
        return facts.nexp, facts.nmant

    @staticmethod
    def fields() -> dict[str, DType]:
        """The dtypes that a tensor can have, by their names and aliases."""
        return {name: x for name, x in _BY_NAME.items() if not name.startswith("default")}


dtypes = _DTypes()
DTypeLike: TypeAlias = DType | str

_BY_NAME: dict[str, DType] = {
    name: dtype for name, dtype in vars(_DTypes).items() if dtype in dtypes.all + dtypes.fp8s
}
# The dtypes that NumPy lacks, by their names in ml_dtypes, which are PyTorch's too.
_FOREIGN_NAMES = {
    dtypes.bfloat16: "bfloat16",
    dtypes.fp8e4m3: "float8_e4m3fn",
    dtypes.fp8e5m2: "float8_e5m2",
}
_BY_NAME |= {name: dtype for dtype, name in _FOREIGN_NAMES.items()}
FP8E4M3_MAX = 448.0  # it has no infinity, and larger values become this


def to_dtype(dtype: DTypeLike) -> DType:
    """Accepts a dtype or its name."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype.lower() in _BY_NAME:
        return _BY_NAME[dtype.lower()]
    names = ", ".join(known.name for known in dtypes.all + dtypes.fp8s)
    raise DTypeError(f"{dtype!r} is not a dtype; there are {names}")


def integer_of(itemsize: int, signed: bool = True) -> DType:
    """The integer dtype of this many bytes."""
    return _BY_NAME[f"{'' if signed else 'u'}int{8 * itemsize}"]


def scalar_dtype(value: Scalar) -> DType:
    """The dtype that a Python scalar has on its own."""
    if isinstance(value, bool):
        return dtypes.bool
    return dtypes.default_int if isinstance(value, int) else dtypes.default_float


def arithmetic_dtype(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` gives."""
    return dtypes.float32 if dtype in dtypes.fp8s else dtype


def promote(a: DType, b: DType) -> DType:
    """The smallest dtype that both operands convert to. Any float outranks any integer."""
    if a is b:
        return a
    a, b = arithmetic_dtype(a), arithmetic_dtype(b)
    if a is b or b is dtypes.bool:
        return a
    if a is dtypes.bool:
        return b
    if a.kind == b.kind:
        if a.itemsize == b.itemsize:  # float16 with bfloat16
            return dtypes.float32
        return a if a.itemsize > b.itemsize else b
    if "float" in (a.kind, b.kind):
        return a if a.kind == "float" else b
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned is dtypes.uint64:
        return unsigned
    return integer_of(max(signed.itemsize, 2 * unsigned.itemsize))


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are summed: at least 32 bits wide."""
    if dtype.itemsize >= 4:
        return dtype
    return {"float": dtypes.float32, "uint": dtypes.uint32}.get(dtype.kind, dtypes.int32)


@functools.cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    """The NumPy dtype with the same bits."""
    if dtype in _FOREIGN_NAMES:
        import ml_dtypes

        foreign: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _FOREIGN_NAMES[dtype]))
        return foreign
    return np.dtype(f"u{dtype.itemsize}" if dtype.kind == "uint" else dtype.name)


def _float_facts(dtype: DType) -> Any:
    if dtype.kind != "float":
        raise DTypeError(f"finfo: {dtype} is not a floating-point dtype")
    import ml_dtypes

    return ml_dtypes.finfo(to_numpy(dtype))


def largest_finite(dtype: DType) -> float:
    return float(_float_facts(dtype).max)


@functools.lru_cache(maxsize=64)  # a dtype's name is slow to make
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Our dtype for a NumPy dtype of either byte order."""
    if dtype.name not in _BY_NAME:
        raise DTypeError(f"a tensor holds numbers or bools, not NumPy's {dtype}")
    return _BY_NAME[dtype.name]


def as_scalar(value: Scalar, dtype: DType) -> Scalar:
    """The Python scalar nearest to `value` that `dtype` holds. Integers wrap round."""
    if dtype is dtypes.index:
        return int(value)
    if dtype.kind == "bool":
        return bool(value)
    if dtype is dtypes.fp8e4m3 and abs(value) > FP8E4M3_MAX:
        return math.copysign(FP8E4M3_MAX, value)
    if dtype.kind == "float" and (value == 0 or dtype is dtypes.float64):
        return float(value)
    if dtype is dtypes.float32 and abs(value) < 3e38:
        return float(np.float32(float(value)))
    if dtype.kind == "float":
        if value == 0:  # which every gradient of a lookup or a slice asks for
            return float(value)
        with np.errstate(over="ignore"):
            return float(to_numpy(dtype).type(float(value)))
    if isinstance(value, float) and not math.isfinite(value):
        raise DTypeError(f"{value} does not fit {dtype}")
    return (int(value) - int(dtype.min)) % (1 << 8 * dtype.itemsize) + int(dtype.min)
