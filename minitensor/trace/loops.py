"""`scan` and `while_loop`: trace a Python function once, as the body of a native loop.

The function gets stand-ins for the carries and for a slice of each of `xs`. What it returns, with
them, is a LOOP node (`uop/loops.py`).
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from minitensor.base.mesh import Sharding, describe
from minitensor.base.origins import user_line
from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.engine.last_carries import note_last_carries
from minitensor.errors import DeviceError, DTypeError, JitError, ShapeError
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, with_sharding
from minitensor.tensor.ops.random import generator
from minitensor.trace import tree
from minitensor.trace.tracer import Tracer
from minitensor.uop import loops, tensors
from minitensor.uop.hoisting import with_idle_checks, with_products_before, without_constant_carries
from minitensor.uop.loops import Loop
from minitensor.uop.node import Dim, UOp, as_dim
from minitensor.uop.records import Collect

Carry = TypeVar("Carry")

_MOST_TRACES = 3  # the function is traced again when a carry turns out to need another placement
_KEY_STEP = 0x2545F4914F6CDD1D  # odd, so that no two iterations of nested loops share a key
_NUMBERS = (bool, int, float)


def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: Dim | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Runs `carry, y = fn(carry, x)` for each `x` along the first axis of `xs`, in native code.

    It gives the last carry, and the `y`s stacked. `init`, `xs` and `y` are tensors, or tuples,
    lists and dicts of them. Without `xs`, it runs `length` times and `x` is None. With `reverse`
    it starts at the end, and `ys[i]` still belongs to `xs[i]`. Gradients reach `init`, `xs` and
    the tensors that `fn` closes over.

    >>> total, running = scan(lambda c, x: (c + x, c + x), Tensor(0), Tensor([1, 2, 3]))
    >>> total.item(), running.tolist()
    (6, [1, 3, 6])
    """
    _check_callable("scan", fn=fn)
    structure, stacks = _flattened("scan", "xs", xs)
    counter = loops.new_counter(_length(stacks, length), bool(reverse))

    if recomputes := isinstance(fn, tree.Recomputed):
        fn = fn.__wrapped__

    def step(carry: Any) -> tuple[Any, Any]:
        slices = (_stand_in(loops.slice_at(x.uop, counter), x) for x in stacks.values())
        result = fn(carry, tree.unflatten(structure, slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DTypeError(f"scan: fn must return a pair (carry, y), got {result!r:.80}")
        return result[0], result[1]

    body = _Body("scan", counter, init, step)
    return body.results(list(stacks.values()), recomputes)


def while_loop(
    cond: Callable[[Carry], Tensor], body: Callable[[Carry], Carry], init: Carry
) -> Carry:
    """Runs `state = body(state)` for as long as `cond(state)` is true, in native code.

    The state is a tensor, or tuples, lists and dicts of them. The result has no gradient.

    >>> while_loop(lambda x: x < 100, lambda x: x * 2, Tensor(3)).item()
    192
    """
    _check_callable("while_loop", cond=cond, body=body)

    def test(state: Any) -> Tensor:
        answer = cond(state)
        if not isinstance(answer, Tensor) or answer.dtype is not dtypes.bool:
            raise DTypeError(f"while_loop: cond must return a bool tensor, got {answer!r:.80}")
        if answer.numel() != 1:
            raise ShapeError(f"while_loop: cond must return one element, not shape {answer.shape}")
        return answer.reshape(())

    structure, given = _flattened("while_loop", "state", init)
    with BodyTracer("while_loop", None) as tracer:
        first = test(tree.unflatten(structure, (x.clone() for x in given.values())))
    tracer.keep()
    traced = _Body(
        "while_loop", loops.new_counter(None), init, lambda x: (body(x), None), test, first
    )
    state: Carry = traced.results([], recomputes=False)[0]
    return state


def _check_callable(name: str, **functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise DTypeError(f"{name}: {role} must be a function, got {function!r:.60}")


def _length(stacks: dict[str, Tensor], length: Any) -> Dim:
    sizes: dict[str, Dim] = {}
    if isinstance(length, UOp) and length.dtype is dtypes.index:
        sizes["length"] = as_dim(length)
    elif isinstance(length, int | np.integer) and not isinstance(length, bool):
        sizes["length"] = operator.index(length)
    elif length is not None:
        raise DTypeError(f"scan: length must be an int or a Variable, got {length!r:.60}")
    if sizes and sizes["length"] < 0:
        raise ShapeError(f"scan: length={length} is negative")
    for path, x in stacks.items():
        if not x.shape:
            hint = ". To run along a list, make it one tensor" if path != "xs" else ""
            raise ShapeError(f"scan: {path} is a scalar, and has no first axis to run along{hint}")
        sizes[path] = x.shape[0]
    if not sizes:
        raise ShapeError("scan: give xs, or a length")
    (first, size), *others = sizes.items()
    for path, other in others:
        if other != size:
            raise ShapeError(f"scan: the length is {size} by {first}, but {other} by {path}")
    return size


def _leaves(name: str, path: str, structure: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of `value` in the order of a structure, which it must have, each with its path."""
    if type(structure) is tree.TreeDef:
        keys = structure.keys or range(len(structure.children))
        is_sequence = structure.keys is None
        found = dict(enumerate(value)) if isinstance(value, list | tuple) else {}
        found = found if is_sequence or isinstance(value, Tensor) else dict(tree.children(value))
        if found.keys() != set(keys) or isinstance(value, list | tuple) != is_sequence:
            expected = f"{len(keys)} items" if is_sequence else f"the keys {list(keys)}"
            raise DTypeError(f"{name}: {path} has {expected}, but becomes {value!r:.80}")
        for key, child in zip(keys, structure.children, strict=True):
            yield from _leaves(name, f"{path}[{key!r}]", child, found[key])
    elif structure is None and isinstance(value, (Tensor, UOp, np.ndarray, np.generic, *_NUMBERS)):
        yield path, value
    elif structure is None or value is not None:
        expected = "a tensor" if structure is None else "None"
        raise DTypeError(f"{name}: {path} must be {expected}, got {value!r:.80}")


def _structure(value: Any) -> Any:
    """Anything but a container or None counts as a leaf."""

    def static(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and tree.can_rebuild(item):
            return None
        return tree.Static(item is not None or None)

    def with_leaves(part: Any) -> Any:
        if type(part) is tree.TreeDef:
            return part._replace(children=tuple(map(with_leaves, part.children)))
        return None if part is None or part.value else part

    return with_leaves(tree.flatten(value, [], static))


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def _flattened(name: str, path: str, value: Any) -> tuple[Any, dict[str, Tensor]]:
    structure = _structure(value)
    return structure, {at: _as_tensor(x) for at, x in _leaves(name, path, structure, value)}


def _stand_in(node: UOp, like: Tensor) -> Tensor:
    """It is a leaf, so the function can take a gradient with respect to it."""
    tensor = Tensor._from_cell(Cell(node))
    tensor._own.as_leaf()
    tensor._mesh = like._mesh
    return tensor


class BodyTracer(Tracer):
    """Tensors from outside stand for themselves. A tracer further out is told of them too."""

    def __init__(self, name: str, counter: UOp | None) -> None:
        super().__init__()
        self._name, self._counter, self._outer = name, counter, this_thread.tracer

    def __exit__(self, *error: object) -> None:
        self._random_state = generator.state
        super().__exit__(*error)
        written = [x.cell for x in self.externals.values() if x.new_value or x.sets_grad]
        if written and error[0] is None:
            raise JitError(
                f"{user_line()}: the function of a {self._name} writes to a tensor from outside "
                f"it, of shape {written[0].uop.shape}, or to its grad. Make that part of the carry."
            )

    def keep(self) -> None:
        """This trace is the one that counts, so its random keys are used up."""
        generator.state = self._random_state
        for draw in self.draws if self._outer is not None else ():
            self._outer.drew(draw)

    @contextlib.contextmanager
    def _telling_outer(self) -> Iterator[Any]:
        try:
            yield self._outer
        finally:
            this_thread.tracer = self

    def created(self, cell: Cell) -> None:
        super().created(cell)
        if self._outer is not None:
            self._outer.created(cell)

    def touched(self, tensor: Any, cell: Cell) -> None:
        if self._outer is not None and not self._is_local(tensor):
            with self._telling_outer() as outer:
                outer.touched(tensor, cell)
        super().touched(tensor, cell)

    def grad_touched(self, cell: Cell, writing: bool) -> None:
        if writing and cell in self.externals:
            self.externals[cell].sets_grad = True
        elif self._outer is not None:
            with self._telling_outer() as outer:
                outer.grad_touched(cell, writing)

    def decided(self, condition: UOp, answer: bool) -> None:
        if self._outer is not None:
            self._outer.decided(condition, answer)

    def drew(self, key: UOp | int) -> None:
        if isinstance(key, int):
            raise JitError(f"{user_line()}: manual_seed is called inside a {self._name}")
        super().drew(key)

    def key_here(self, key: UOp) -> UOp:
        key = key if self._outer is None else self._outer.key_here(key)
        return key if self._counter is None else key * _KEY_STEP + self._counter.cast(key.dtype)


class _Body:
    """The traced function of one loop. That of a `while_loop` has the condition as first carry."""

    def __init__(
        self,
        name: str,
        counter: UOp,
        init: Any,
        step: Callable[[Any], tuple[Any, Any]],
        test: Callable[[Any], Tensor] | None = None,
        first_test: Tensor | None = None,
    ) -> None:
        self._name, self._counter, self._step, self._test = name, counter, step, test
        self._root, self._structure = "carry" if test is None else "state", _structure(init)
        given = dict(_leaves(name, self._root, self._structure, init))
        given = given if first_test is None else {"the condition": first_test, **given}
        self._paths, self._initial = list(given), list(map(_as_tensor, given.values()))
        self._numbers = {at: x for at, x in enumerate(given.values()) if type(x) in _NUMBERS}
        # None for one that has no devices, and so can be used beside a tensor on any.
        self._shardings = [_sharding(x.uop) for x in self._initial]
        for remaining in reversed(range(_MOST_TRACES)):
            with BodyTracer(name, counter) as tracer:
                self._trace()
            if not remaining or not self._adapt():
                break
        self._check()
        tracer.keep()

    def _carry(self, position: int, sharding: Sharding) -> UOp:
        initial = with_sharding(self._initial[position].uop, sharding)
        return loops.carry(initial, self._counter, position, sharding)

    def _trace(self) -> None:
        self._carries, stand_ins = [], []
        for at, (initial, sharding) in enumerate(zip(self._initial, self._shardings, strict=True)):
            self._carries.append(node := self._carry(at, sharding or initial._sharding()))
            stand_ins.append(_stand_in(node if sharding else tensors.anywhere(node), initial))
        first = 0 if self._test is None else 1
        carry, y = self._step(tree.unflatten(self._structure, iter(stand_ins[first:])))
        leaves = _leaves(self._name, self._root, self._structure, carry)
        self._nexts = [self._conformed(at, x) for at, (_, x) in enumerate(leaves, first)]
        if self._test is not None:
            state = tree.unflatten(self._structure, (x.clone() for x in self._nexts))
            self._nexts.insert(0, self._test(state))
        self._y_structure, ys = _flattened(self._name, "y", y)
        self._ys = list(ys.values())
        # Now, since a tensor from outside that is returned as it is must be reached in the trace.
        self._roots = [x.uop for x in (*self._nexts, *self._ys)]

    def _conformed(self, position: int, value: Any) -> Tensor:
        dtype = self._initial[position].dtype
        if type(value) in _NUMBERS and (dtype.kind == "float" or type(value) is not float):
            return Tensor.full((), value, dtype=dtype)
        tensor = _as_tensor(value)
        are_floats = tensor.dtype.kind == dtype.kind == "float"
        return tensor.cast(dtype) if are_floats and this_thread.autocast is not None else tensor

    def _adapt(self) -> bool:
        """Gives carries the placement of their next values, and Python numbers the dtype."""
        changed = False
        for at, (held, value) in enumerate(zip(self._shardings, self._roots, strict=False)):
            number, wanted = self._numbers.get(at), _sharding(value)
            if number is not None and value.dtype is not self._initial[at].dtype:
                is_kept = value.dtype.kind == "float" and this_thread.autocast is not None
                if value.dtype.kind == "float" or type(number) is not float:
                    dtype = dtypes.default_float if is_kept else value.dtype
                    self._initial[at], changed = Tensor(number, dtype=dtype), True
            is_free = held is None or (
                held == Sharding.replicated(held.mesh) and _same_devices(held, wanted)
            )
            if is_free and wanted not in (None, held):
                self._shardings[at], changed = wanted, True
        return changed

    def _check(self) -> None:
        rows = zip(self._paths, self._carries, self._roots, self._shardings, strict=False)
        for path, before, after, held in rows:
            start = f"{user_line()}: {self._name}: {path}"
            if before.shape != after.shape:
                raise ShapeError(f"{start} has shape {before.shape}, but becomes {after.shape}")
            if before.dtype is not after.dtype:
                raise DTypeError(f"{start} is {before.dtype}, but becomes {after.dtype}")
            if held and after.device and not _same_devices(held, _sharding(after)):
                was, now = describe(held.mesh), describe(after.device)
                raise DeviceError(f"{start} is on {was!r}, but its next value is on {now!r}")

    def results(self, stacks: Sequence[Tensor], recomputes: bool) -> tuple[Any, Any]:
        """The last carry and the stacked `y`s."""
        count, roots = len(self._carries), self._roots
        if not roots:
            empty = iter(())
            return tree.unflatten(self._structure, empty), tree.unflatten(self._y_structure, empty)
        # What has no devices is kept on those of the rest, and its result again has none.
        placed = [x for x, held in zip(self._carries, self._shardings, strict=True) if held]
        home = Sharding.replicated(Loop(self._counter, tuple(placed), tuple(roots)).mesh)
        carries = [
            x if held else self._carry(at, home)
            for at, (x, held) in enumerate(zip(self._carries, self._shardings, strict=True))
        ]
        moved = {
            old: new for old, new in zip(self._carries, carries, strict=True) if old is not new
        }
        if moved:
            roots = loops.substitute_inside(roots, moved, loops.inside(self._counter, roots))
        outputs = tuple((Collect.STACK, y) for y in roots[count:])
        loop = Loop(self._counter, tuple(carries), tuple(roots[:count]), outputs, recomputes)
        nodes = with_products_before(with_idle_checks(without_constant_carries(loop))).results()
        if this_thread.tracer is None:
            note_last_carries(nodes[:count])

        first, *parents = (*self._initial, *self._nexts, *self._ys, *stacks)
        is_placed = [*self._shardings, *[None] * len(self._ys)]
        results = [
            first._result(
                node if held or root.device or node.needs_grad else tensors.anywhere(node), *parents
            )
            for node, root, held in zip(nodes, roots, is_placed, strict=True)
        ]
        last = iter(results[self._test is not None : count])
        ys = tree.unflatten(self._y_structure, iter(results[count:]))
        return tree.unflatten(self._structure, last), ys


def _sharding(node: UOp) -> Sharding | None:
    return None if node.device is None else sharding_of(node).without_partial()


def _same_devices(held: Sharding, other: Sharding | None) -> bool:
    return other is not None and held.mesh.devices == other.mesh.devices
