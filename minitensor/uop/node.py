"""`UOp`, the node of every graph, with the operators and builders that make more of them."""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, TypeAlias, Union

import numpy as np

from minitensor.base.mesh import Mesh, Shard, Sharding
from minitensor.base.origins import Origin, current_origin
from minitensor.base.settings import Switch, this_thread
from minitensor.dtype import (
    AddrSpace,
    DType,
    DTypeLike,
    Scalar,
    as_scalar,
    dtypes,
    promote,
    scalar_dtype,
    to_dtype,
)
from minitensor.errors import DTypeError, IndexingError, JitError, ShapeError, ShardingError
from minitensor.uop.bounds import bounds_of
from minitensor.uop.opcodes import AxisType, Ops
from minitensor.uop.opinfo import COMPARISONS, infer
from minitensor.uop.records import KernelInfo, PointerArg, RangeArg, Symbol, ViewArg

Dim: TypeAlias = Union[int, "UOp"]
Shape: TypeAlias = tuple[Dim, ...]
Operand: TypeAlias = Union[Scalar, "UOp"]

# The index algebra registers here a constructor for each op that it keeps in normal form. Each
# takes the sources and the arg, and applies where the last source is an index.
SIMPLIFYING: dict[Ops, Callable[[tuple[UOp, ...], Any], UOp]] = {}


class _Entry(weakref.ref["UOp"]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# What a WeakValueDictionary does, in a third of the time: every op of an eager step comes here.
_interned: dict[tuple[Any, ...], _Entry] = {}
_serials = count()
_BUFFER, _INDEX, _inspecting = Ops.BUFFER, dtypes.index, Switch.on
_BIND, _CONST, _VAR, _WHERE = (
    Ops.BIND,
    Ops.CONST,
    Ops.VAR,
    Ops.WHERE,
)  # an enum is slow to look into
_MEMORY = frozenset({Ops.POINTER, Ops.VIEW, Ops.AFTER})


def _forget(entry: _Entry, remove: Any = _remove_dead_weakref, table: Any = _interned) -> None:
    remove(table, entry.key)  # atomic, in case another thread has made the node again


def _operator(op: Ops, reverse: bool = False) -> Callable[[UOp, Operand], UOp]:
    def apply(self: UOp, other: Operand) -> UOp:
        if type(other) is UOp and other.dtype is self.dtype:
            a, b = self, other
        elif type(other) is float and self.dtype.kind == "float":
            a, b = self, UOp.const(other, self.dtype)
        elif isinstance(other, (UOp, int, float, np.number)):
            a, b = _agree(self, other)
        else:
            return NotImplemented
        return b.alu(op, a) if reverse else a.alu(op, b)

    return apply


class UOp:
    """An immutable node. Equal nodes are the same object, so `is` compares graphs in O(1).

    In a user's code, `==` and `!=` of sizes and of a kernel's values compare values, as `<` does.
    Inside this package they compare nodes, so that shapes and sources can be plain tuples.
    """

    __slots__ = (
        *("op", "dtype", "src", "arg", "shape", "device", "needs_grad"),
        *("vmin", "vmax", "serial", "memory", "origin", "__weakref__"),
    )
    __array_ufunc__ = None  # a NumPy scalar on the left defers to our reflected operators

    op: Ops
    dtype: DType
    src: tuple[UOp, ...]
    arg: Any
    shape: Shape
    device: Mesh | None  # None until the value meets one that has devices
    needs_grad: bool
    vmin: int  # index nodes only
    vmax: int
    serial: int  # the order of creation
    origin: Origin | None  # the user's op and line, while something inspects. No key has it
    memory: Any  # the one thing that changes: None until the engine has computed the value

    def __new__(
        cls, op: Ops, dtype: DType = dtypes.void, src: tuple[UOp, ...] = (), arg: Any = None
    ) -> UOp:
        # As keys, 0.0 and -0.0 would be equal and NaN would equal nothing.
        key = (op, dtype, src, arg.hex() if type(arg) is float else arg)
        entry = None if (unique := op is _BUFFER) else _interned.get(key)
        if entry is not None and (node := entry()) is not None:
            if _inspecting:
                node.origin = current_origin(node.origin)
            return node
        node = object.__new__(cls)
        node.op, node.dtype, node.src = op, dtype, src
        node.arg, node.serial, node.memory = arg, next(_serials), None
        node.origin = current_origin() if _inspecting else None
        node.shape, node.device, node.needs_grad = infer(op, dtype, src, arg)
        if dtype is _INDEX:
            node.vmin, node.vmax = bounds_of(op, src, arg)
        if unique:
            return node
        entry = _Entry(node, _forget)
        entry.key = key
        if (first := _interned.setdefault(key, entry)()) is None:
            _interned[key] = entry
        return node if first is None else first

    def __reduce__(self) -> tuple[Any, ...]:
        return UOp, (self.op, self.dtype, self.src, self.arg)

    def __repr__(self) -> str:
        if self.op is Ops.BIND:
            return f"{self.src[0]!r}={self.arg}"
        if self.op is Ops.VAR:
            return str(self.arg.name)
        if self.op is Ops.AFFINE:
            pairs = zip(self.src, self.arg.coefficients, strict=True)
            return f"({' + '.join(f'{k}*{term!r}' for term, k in pairs)} + {self.arg.constant})"
        arg = "" if self.arg is None else f", arg={self.arg!r}"
        return f"UOp({self.op!r}, {self.dtype!r}, <{len(self.src)} sources>{arg})"

    def __bool__(self) -> bool:
        """What the bounds prove, or else what the variables' present values give.

        A jitted function then notes the answer, and is traced again for values that give another.
        """
        if self.op is Ops.CONST:
            return bool(self.arg)
        if self.op in (Ops.CMPEQ, Ops.CMPNE) and not any(map(_is_symbolic, self.src)):
            return (self.src[0] is self.src[1]) == (self.op is Ops.CMPEQ)
        if (answer := self.at_values({})).op is not Ops.CONST:
            raise ShapeError(
                f"whether {self!r} is true is not known here. Give each Variable a value with "
                "bind(); in a custom kernel, use where() in place of `if`."
            )
        if this_thread.tracer is not None:
            this_thread.tracer.decided(self, bool(answer.arg))
        return bool(answer.arg)

    def __eq__(self, other: object) -> Any:
        if self is other and (self.device is not None or self.dtype.kind != "float"):
            return True
        if self.shape or self.device is not None or _caller_is_ours():
            return self is other or NotImplemented
        return self.eq(other)  # type: ignore[arg-type]

    def __ne__(self, other: object) -> Any:
        return self is not other if _caller_is_ours() else self.ne(other)  # type: ignore[arg-type]

    __hash__ = object.__hash__

    def at_values(self, values: Mapping[UOp, int]) -> UOp:
        """An index expression with each bound variable's value put in, or that in `values`."""
        if self.op is Ops.BIND:
            return as_index(values.get(self, self.arg))
        if not self.src or self.op not in SIMPLIFYING:
            return self
        return self.with_src(*(source.at_values(values) for source in self.src))

    def rebuilt(self, src: tuple[UOp, ...], arg: Any) -> UOp:
        """This node with other sources and arg. Index arithmetic simplifies again."""
        if src and src[-1].dtype is _INDEX and self.op in SIMPLIFYING:
            return SIMPLIFYING[self.op](src, arg)
        return UOp(self.op, self.dtype, src, arg)

    def with_src(self, *src: UOp) -> UOp:
        is_same = len(src) == len(self.src) and all(map(operator.is_, src, self.src))
        return self if is_same else self.rebuilt(src, self.arg)

    # Scalars.

    @staticmethod
    def const(value: Scalar, dtype: DType | None = None) -> UOp:
        dtype = dtype or scalar_dtype(value)
        if value:
            return _constant(value, dtype)
        return UOp(Ops.CONST, dtype, (), as_scalar(value, dtype))

    @staticmethod
    def variable(name: str, min_val: int, max_val: int) -> UOp:
        """An integer in `[min_val, max_val]` that kernels take as an argument.

        >>> position = UOp.variable("position", 0, 1023).bind(5)
        >>> position.val, bool(position < 1024)
        (5, True)
        """
        if min_val > max_val:
            raise ShapeError(f"Variable {name}: the bounds [{min_val}, {max_val}] are empty")
        return UOp(Ops.VAR, dtypes.index, (), Symbol(name, int(min_val), int(max_val)))

    def bind(self, value: int) -> UOp:
        """This variable with a value. One compiled kernel serves every value."""
        if self.op is not _VAR:
            raise DTypeError(f"bind: {self!r} is not an unbound Variable")
        if not self.arg.low <= value <= self.arg.high:
            raise IndexingError(f"bind: {value} is outside {self!r}'s bounds {self.arg[1:3]}")
        return UOp(_BIND, self.dtype, (self,), int(value))

    @property
    def val(self) -> int:
        """The value of an expression of bound variables."""
        if this_thread.tracer is not None and _is_symbolic(self):
            raise JitError(
                f"the value of {self!r} is read inside a jitted function, so a replay would keep "
                "it. Use the Variable itself, not its val, with bounds that make each slice fit."
            )
        if (value := self.at_values({})).op is not Ops.CONST:
            raise ShapeError(f"{self!r} has no value; give it one with bind()")
        return int(value.arg)

    def simplify(self) -> UOp:
        """The node itself: index arithmetic is simplified as it is built."""
        return self

    # Elementwise arithmetic.

    def alu(self, op: Ops, *others: UOp) -> UOp:
        """Applies `op` to operands whose dtypes and shapes already agree."""
        src = (self, *others)
        if src[-1].dtype is _INDEX and op in SIMPLIFYING:
            return SIMPLIFYING[op](src, None)
        dtype = dtypes.bool if op in COMPARISONS else src[op is _WHERE].dtype
        return UOp(op, dtype, src)

    __add__, __radd__ = _operator(Ops.ADD), _operator(Ops.ADD, True)
    __sub__, __rsub__ = _operator(Ops.SUB), _operator(Ops.SUB, True)
    __mul__, __rmul__ = _operator(Ops.MUL), _operator(Ops.MUL, True)
    __floordiv__, __rfloordiv__ = _operator(Ops.FLOORDIV), _operator(Ops.FLOORDIV, True)
    __mod__, __rmod__ = _operator(Ops.MOD), _operator(Ops.MOD, True)
    __and__, __rand__ = _operator(Ops.AND), _operator(Ops.AND, True)
    __or__, __ror__ = _operator(Ops.OR), _operator(Ops.OR, True)
    __xor__, __rxor__ = _operator(Ops.XOR), _operator(Ops.XOR, True)
    __lshift__, __rlshift__ = _operator(Ops.SHL), _operator(Ops.SHL, True)
    __rshift__, __rrshift__ = _operator(Ops.SHR), _operator(Ops.SHR, True)
    __lt__, __gt__ = _operator(Ops.CMPLT), _operator(Ops.CMPLT, True)
    __le__, __ge__ = _operator(Ops.CMPLE), _operator(Ops.CMPLE, True)
    eq, ne = _operator(Ops.CMPEQ), _operator(Ops.CMPNE)
    maximum, minimum = _operator(Ops.MAX), _operator(Ops.MIN)

    def __truediv__(self, other: Operand) -> UOp:
        a, b = _agree(self._floating(), other)
        return a.alu(Ops.DIV, b)

    def __rtruediv__(self, other: Operand) -> UOp:
        b, a = _agree(self._floating(), other)
        return a.alu(Ops.DIV, b)

    def __pow__(self, other: Operand) -> UOp:
        a, b = _agree(self._floating(), other)
        return a.alu(Ops.POW, b)

    def __rpow__(self, other: Scalar) -> UOp:
        return UOp.const(other, self._floating().dtype) ** self

    def __pos__(self) -> UOp:
        return self

    def __neg__(self) -> UOp:
        return self.alu(Ops.NEG)

    def __invert__(self) -> UOp:
        return self ^ (True if self.dtype is dtypes.bool else -1)

    def _floating(self) -> UOp:
        return self if self.dtype.kind == "float" else self.cast(dtypes.default_float)

    def exp(self) -> UOp:
        return self._floating().alu(Ops.EXP)

    def exp2(self) -> UOp:
        return self._floating().alu(Ops.EXP2)

    def log(self) -> UOp:
        return self._floating().alu(Ops.LOG)

    def log2(self) -> UOp:
        return self._floating().alu(Ops.LOG2)

    def sqrt(self) -> UOp:
        return self._floating().alu(Ops.SQRT)

    def abs(self) -> UOp:
        return self.alu(Ops.ABS) if self.dtype.kind == "float" else (self < 0).where(-self, self)

    __abs__ = abs

    def fma(self, factor: Operand, addend: Operand) -> UOp:
        """`self * factor + addend`, fused where the processor can."""
        if self.dtype.kind != "float":
            return self * factor + addend
        return self.alu(Ops.FMA, _agree(self, factor)[1], _agree(self, addend)[1])

    def where(self, yes: Operand, no: Operand) -> UOp:
        if isinstance(yes, UOp):
            yes, no = _agree(yes, no)
        else:
            no, yes = _agree(no if isinstance(no, UOp) else UOp.const(no), yes)
        return self.cast(dtypes.bool).alu(Ops.WHERE, yes, no)

    def cast(self, dtype: DTypeLike) -> UOp:
        wanted = dtype if type(dtype) is DType else to_dtype(dtype)
        if wanted is self.dtype:
            return self
        # A size that is computed with becomes a plain number, which a template can vary.
        if self.dtype is _INDEX and self.op is Ops.CONST:
            return UOp.const(self.arg, wanted)
        return UOp(Ops.CAST, wanted, (self,))

    def bitcast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Ops.BITCAST, dtype, (self,))

    # Shapes, of tensors and of a kernel's placeholders.

    def numel(self) -> Dim:
        return volume(self.shape)

    @property
    def size(self) -> Dim:
        return self.numel()

    def reshape(self, *shape: Any) -> UOp:
        """The same elements in another shape. One size may be -1."""
        is_packed = len(shape) == 1 and isinstance(shape[0], (tuple, Sequence))
        sizes = tuple(shape[0]) if is_packed else shape
        if -1 in sizes and (rest := -math.prod(sizes)) != 0:
            sizes = tuple(as_dim(self.size // rest) if s == -1 else s for s in sizes)
        if sizes == self.shape:
            return self
        negative = [size for size in sizes if isinstance(size, int) and size < 0]
        if negative or volume(sizes) != volume(self.shape):
            raise ShapeError(f"reshape: cannot make {self.shape} into {sizes}")
        if self.op in _MEMORY:
            offset, strides = self._layout()
            if strides != row_major(self.shape):
                raise ShapeError("reshape: this part of a placeholder is not contiguous")
            return UOp(Ops.VIEW, self.dtype, (self, offset), ViewArg(sizes, row_major(sizes)))
        source = self.src[0] if self.op is Ops.RESHAPE else self
        return source if source.shape == sizes else UOp(Ops.RESHAPE, self.dtype, (source,), sizes)

    def flatten(self) -> UOp:
        return self.reshape((self.size,))

    def expand(self, shape: Shape) -> UOp:
        """Repeats axes of size 1, or a scalar, to fill `shape`."""
        if shape == self.shape:
            return self
        source = self.src[0] if self.op is Ops.EXPAND else self
        return UOp(Ops.EXPAND, self.dtype, (source,), shape)

    def contiguous(self) -> UOp:
        done = self.op in (Ops.BUFFER, Ops.CONTIGUOUS)
        return self if done else UOp(Ops.CONTIGUOUS, self.dtype, (self,))

    def detach(self) -> UOp:
        return UOp(Ops.DETACH, self.dtype, (self,)) if self.needs_grad else self

    def multi(self, axis: int) -> UOp:
        """Takes each device's copy of this tensor as its shard along `axis` of a larger one."""
        if self.device is None or not 0 <= axis < len(self.shape):
            raise ShardingError(f"multi: needs a tensor on devices that has an axis {axis}")
        before, size, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        copies = len(self.device)
        repeated = self.reshape((*before, 1, size, *after)).expand((*before, copies, size, *after))
        whole = repeated.reshape((*before, copies * size, *after))
        sharding = Sharding.even(self.device, [Shard(axis)] * len(self.device.shape), whole.shape)
        return UOp(Ops.RESHARD, self.dtype, (whole,), sharding)

    # Loops and memory, for kernel families and custom kernels alike.

    @staticmethod
    def range(
        end: Dim, axis_id: int, axis_type: AxisType = AxisType.LOOP, dtype: DType = _INDEX
    ) -> UOp:
        """The counter of a loop from 0 to `end`. Loops that are open together need distinct ids.

        It is an index, which never overflows, whichever integer `dtype` is asked for.
        """
        if dtype is not _INDEX and not dtypes.is_int(to_dtype(dtype)):
            raise DTypeError(f"range: a loop counts in integers, not in {dtype}")
        return UOp(Ops.RANGE, dtypes.index, (as_index(end),), RangeArg(axis_id, axis_type))

    @staticmethod
    def placeholder(
        shape: Sequence[Dim], dtype: DType, slot: int, addrspace: AddrSpace = AddrSpace.GLOBAL
    ) -> UOp:
        """Row-major memory: a kernel's argument number `slot`, or its own scratch or registers."""
        return UOp(Ops.POINTER, dtype, (), PointerArg(slot, tuple(shape), addrspace))

    @property
    def pointer(self) -> UOp:
        """The POINTER behind any views and orderings."""
        node = self
        while node.op in (Ops.VIEW, Ops.AFTER):
            node = node.src[0]
        return node

    def _layout(self) -> tuple[UOp, tuple[int, ...]]:
        node = self
        while node.op is Ops.AFTER:
            node = node.src[0]
        if node.op is Ops.VIEW:
            return node.src[1], node.arg.strides
        if node.op is not Ops.POINTER:
            raise DTypeError(f"only a placeholder can be indexed, not {self!r}")
        return as_index(0), row_major(node.shape)

    def __getitem__(self, key: Any) -> UOp:
        """An element, to read or to `store` into; with `:` or fewer indices, a part."""
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) > len(self.shape):
            raise IndexingError(f"{len(indices)} indices for a placeholder of shape {self.shape}")
        offset, strides = self._layout()
        kept = []
        for axis, (size, stride) in enumerate(zip(self.shape, strides, strict=True)):
            index = indices[axis] if axis < len(indices) else slice(None)
            if not isinstance(index, slice):
                offset = offset + _within(as_index(index), size, axis) * stride
            elif index == slice(None):
                kept.append((size, stride))
            else:
                raise IndexingError(f"a placeholder takes only ':' as a slice, not {index}")
        if kept:
            return UOp(Ops.VIEW, self.dtype, (self, offset), ViewArg(*zip(*kept, strict=True)))
        return UOp(Ops.LOAD, self.dtype, (self, offset), ())

    def __iter__(self) -> Any:
        raise DTypeError("a UOp is not a sequence")

    def store(self, value: Operand) -> UOp:
        """The effect of writing `value` into this element."""
        if self.op is not Ops.LOAD:
            raise DTypeError("store: write into one element of a placeholder, as in out[i, j]")
        value = value.cast(self.dtype) if isinstance(value, UOp) else UOp.const(value, self.dtype)
        return UOp(Ops.STORE, dtypes.void, (*self.src[:2], value))

    def set(self, value: Operand, end: UOp | Sequence[UOp] = ()) -> UOp:
        """The whole buffer once `value` is stored in this element and the loops `end` are done."""
        written = self.store(value).end(*((end,) if isinstance(end, UOp) else end))
        memory = self.src[0]
        while memory.op is Ops.VIEW and memory.size != memory.pointer.size:
            memory = memory.src[0]
        return memory.after(written)

    def after(self, *effects: UOp) -> UOp:
        """This memory as it is after the effects, or within the loops, that are given."""
        return UOp(Ops.AFTER, self.dtype, (self, *effects)) if effects else self

    def end(self, *ranges: UOp) -> UOp:
        """Closes loops around this effect. The first is the outermost."""
        effect = self
        for counter in reversed(ranges):
            if not isinstance(counter, UOp) or counter.op is not Ops.RANGE:
                raise DTypeError(f"end: {counter!r} was not made by UOp.range")
            if counter in effect._closed():
                raise DTypeError(f"end: two of the loops have the id {counter.arg.id}")
            effect = UOp(Ops.END, dtypes.void, (effect, counter))
        return effect

    def _closed(self) -> list[UOp]:
        """The loops that end directly around this effect."""
        return [self.src[1], *self.src[0]._closed()] if self.op is Ops.END else []

    def group(*effects: UOp) -> UOp:
        """All of the effects."""
        return effects[0] if len(effects) == 1 else UOp(Ops.GROUP, dtypes.void, effects)

    def sink(*roots: UOp, arg: KernelInfo | None = None) -> UOp:
        """The root of a kernel, or of several tensors that are computed together."""
        return UOp(Ops.SINK, dtypes.void, roots, arg)


def _caller_is_ours() -> bool:
    """Whether the code that called the calling method is part of this package."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("minitensor.")  # type: ignore[no-any-return]


def _is_symbolic(node: UOp) -> bool:
    """Whether it is a scalar that depends on a variable, or on a kernel's loops or memory."""
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()).op in (Ops.VAR, Ops.RANGE, Ops.LOAD):
            return True
        sources = set() if node.shape or node.device is not None else set(node.src) - seen
        seen |= sources
        pending += sources
    return False


@functools.lru_cache(maxsize=1024, typed=True)
def _constant(value: Scalar, dtype: DType) -> UOp:
    """Keeps a step's constants for the next step. Not for zeros, whose signs compare equal."""
    return UOp(Ops.CONST, dtype, (), as_scalar(value, dtype))


def as_index(value: Dim) -> UOp:
    if isinstance(value, UOp):
        if value.dtype.kind == "float":
            raise DTypeError(f"an index must be an integer, not {value.dtype}")
        return value.cast(dtypes.index)
    if not isinstance(value, (int, np.integer)):
        raise DTypeError(f"an index must be an integer, not {value!r}")
    return UOp(_CONST, _INDEX, (), int(value))


def as_dim(size: Dim) -> Dim:
    """A plain int where the size is known, so that equal shapes compare equal."""
    return size if isinstance(size, int) or size.op is not _CONST else int(size.arg)


def upper(size: Dim) -> int:
    """The greatest value of a size."""
    return size if isinstance(size, int) else size.vmax


def volume(shape: Iterable[Dim]) -> Dim:
    """The number of elements."""
    total = math.prod(shape)
    return total if type(total) is int else as_dim(total)


def capacity(shape: Sequence[Dim]) -> int:
    """The elements to allocate for a shape: enough for every value of its variables."""
    return math.prod(map(upper, shape))


def row_major(shape: Sequence[Dim]) -> tuple[int, ...]:
    """Strides in elements. They leave room for the greatest sizes, so they are plain ints."""
    return tuple(capacity(shape[axis + 1 :]) for axis in range(len(shape)))


def _agree(a: UOp, b: Operand) -> tuple[UOp, UOp]:
    """Both operands in one dtype. A Python scalar takes the node's, unless it outranks it."""
    if isinstance(b, UOp):
        if a.dtype is b.dtype:
            return a, b
        if dtypes.index in (a.dtype, b.dtype):
            other = b.dtype if a.dtype is dtypes.index else a.dtype
            dtype = other if other.kind == "float" else dtypes.index
        else:
            dtype = promote(a.dtype, b.dtype)
        return a.cast(dtype), b.cast(dtype)
    if isinstance(b, (float, np.floating)):
        a = a._floating()
    elif a.dtype is dtypes.bool and not isinstance(b, bool):
        a = a.cast(dtypes.default_int)
    return a, UOp.const(b, a.dtype)


def _within(index: UOp, size: Dim, axis: int) -> UOp:
    """An index that is safe for an axis: proved so, or checked when the kernel runs."""
    if (index.vmin >= 0 and index.vmax < upper(size)) or index.vmin > index.vmax:
        return index
    # Sums of plain loop counters reach their bounds; other expressions may not.
    terms = index.src if index.op is Ops.AFFINE else (index,)
    exact = all(term.op is Ops.RANGE and term.src[0].op is Ops.CONST for term in terms)
    if exact or index.vmax < 0 or index.vmin >= upper(size):
        raise IndexingError(
            f"an index from {index.vmin} to {index.vmax} is out of bounds for axis {axis} of a "
            f"placeholder, which has size {size} on this device"
        )
    return index.alu(Ops.CHECK, as_index(size))
