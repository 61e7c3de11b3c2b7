"""`TinyJit`: records what a function computes, then replays it in one native call.

A call's arguments give a cache key (`keys.py`). On a miss the function is traced and compiled
(`capture.py`). Either way, the recording is then replayed (`recording.py`).
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from minitensor.base.settings import DEFAULT_FLOAT, DEV, JIT, NO_GRAD, TRAINING, this_thread
from minitensor.engine.compile import settings
from minitensor.engine.templates import Templates
from minitensor.helpers import LruCache
from minitensor.jit.capture import Capture, renamed
from minitensor.jit.keys import static_unless_batch
from minitensor.jit.recording import Recording
from minitensor.runtime.allocator import LOCK
from minitensor.tensor import Tensor, autocast
from minitensor.tensor.cell import all_realized, realize
from minitensor.trace.tree import Wrapper, flatten
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort

__all__ = ["TinyJit"]

T = TypeVar("T")

_MOST_KEYS = 32
_MOST_RECORDINGS = 8  # per key
_TRACES_BEFORE_WARNING = 8  # in a row


@dataclass
class _Recordings:
    """Those for one key. They differ in the state of the tensors that the function captures."""

    is_warm: bool = False  # there has been a call, and it left its arguments as they were
    kept: list[Recording] = field(default_factory=list)
    recipes: Sequence[object] = ()  # of the last call's packed weights, which live as long as these


class TinyJit(Wrapper, Generic[T]):
    """Wraps a function or a method so that repeated calls skip its Python code.

    The first call with given shapes and Python arguments may set things up, the second is
    recorded, and later ones are replayed. Like every tracing JIT, it cannot see a changed Python
    global or attribute: pass what changes as an argument, or keep it in a tensor. tinygrad's
    `prune` changes nothing.

    >>> @TinyJit
    ... def scale(x, factor):
    ...     return x * factor
    >>> [scale(Tensor([float(n)]), 2).item() for n in range(4)]
    [0.0, 2.0, 4.0, 6.0]
    """

    def __init__(self, fxn: Callable[..., T], prune: bool = False) -> None:
        functools.update_wrapper(self, fxn, updated=())
        self.fxn = fxn
        self._by_instance: dict[int, TinyJit[T]] = {}
        self._recordings: LruCache[object, _Recordings] = LruCache(_MOST_KEYS)
        self._latest: tuple[object, _Recordings] = None, _Recordings()
        self._templates = Templates()
        self._traces = 0
        self._last_arguments: dict[str, Any] = {}

    def reset(self) -> None:
        """Drops the recordings."""
        self._recordings.clear()
        self._latest = None, _Recordings()
        self._templates.clear()
        self._traces = 0
        for bound in self._by_instance.values():
            bound.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model must record for its own weights.
        return TinyJit, (self.fxn,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        if id(instance) not in self._by_instance and type(instance).__weakrefoffset__:
            self._by_instance[id(instance)] = TinyJit(self.fxn)
            weakref.finalize(instance, self._by_instance.pop, id(instance))
        return types.MethodType(self._by_instance.get(id(instance), self), instance)

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        if not JIT.value or this_thread.tracer is not None:
            return self.fxn(*args, **kwargs)
        leaves: list[Any] = []
        structure = tuple([flatten(x, leaves, static_unless_batch) for x in args])
        keywords = flatten(kwargs, leaves, static_unless_batch) if kwargs else None
        tensors, cells, kinds = [], [], []
        symbols: list[UOp] = []
        for leaf in leaves:
            if type(leaf) is UOp:
                symbols.append(leaf)
                continue
            shape = leaf._own.uop.shape
            if UOp in map(type, shape):
                symbols += [size for size in shape if type(size) is UOp]
                shape = tuple(None if type(size) is UOp else size for size in shape)
            kinds.append((shape, leaf._own.uop.dtype, leaf._write_back is None))
            tensors.append(leaf)
            cells.append(leaf._own)
        given, forms = _variables(symbols) if symbols else ([], ())
        mode = (
            TRAINING.value,
            NO_GRAD.value,
            DEFAULT_FLOAT.value,
            DEV.value,
            settings(),
            autocast.mode(),
        )
        with LOCK:
            if not all_realized(cells):
                realize(cells)
            key = (structure, keywords, *kinds, forms, mode)
            if key != self._latest[0]:  # comparing is several times quicker than hashing
                self._latest = key, self._recordings.get(key, _Recordings)
            recordings = self._latest[1]
            for recording in recordings.kept:
                if recording.holder and not recording.holder.is_unchanged((args, kwargs)):
                    continue
                if (match := recording.match(tensors, given)) is not None:
                    self._traces = 0
                    return recording.replay(match, given)  # type: ignore[no-any-return]

            capture = Capture(given, self._templates, recordings.is_warm)
            recording, match = capture.record(self.fxn, (args, kwargs))
            leaked = capture.leaked or capture.changed_object
            keeps = recordings.is_warm and not leaked
            if recordings.kept or not keeps:
                self._count_trace(args, kwargs, leaked)
            if keeps:
                recordings.kept = [recording, *recordings.kept][:_MOST_RECORDINGS]
            recordings.recipes = [x for x in recording.inputs if isinstance(x, tuple)]
            recordings.is_warm = not capture.changed_object
            del capture  # it holds the old values, whose memory could then not be donated
            return recording.replay(match, given)  # type: ignore[no-any-return]

    def _count_trace(self, args: Sequence[Any], kwargs: dict[str, Any], leaked: bool) -> None:
        """Warns once a function has had to be recorded on every one of many calls."""
        self._traces += 1
        if self._traces not in (_TRACES_BEFORE_WARNING - 1, _TRACES_BEFORE_WARNING):
            return
        names = [*_parameter_names(self.fxn), *(f"number {n + 1}" for n in range(len(args)))]
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        now = {name: _summary(argument) for name, argument in named.items()}
        before, self._last_arguments = self._last_arguments, now
        if self._traces < _TRACES_BEFORE_WARNING:
            return
        if changed := [name for name in now if before.get(name) != now[name]]:
            cause = f"the argument {changed[0]} keeps changing. Pass it as a Tensor of one shape"
        elif leaked:
            cause = "it stores a new tensor outside itself. Return that, or use assign()"
        else:
            cause = (
                f"a tensor that it captures is replaced, or it has over {_MOST_KEYS} kinds of call"
            )
        name = getattr(self.fxn, "__name__", "a function")
        warnings.warn(f"TinyJit records {name} again on every call, because {cause}.", stacklevel=3)


def _variables(expressions: Sequence[UOp]) -> tuple[list[UOp], tuple[UOp, ...]]:
    """The bound variables in the arguments, and the arguments with those numbered instead."""
    given = [node for node in toposort(expressions) if node.op is Ops.BIND]
    numbered = {bound: renamed(bound.src[0], number) for number, bound in enumerate(given)}
    return given, substitute(expressions, numbered)


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _summary(argument: Any) -> object:
    leaves: list[Any] = []
    structure = flatten(argument, leaves, static_unless_batch)
    return structure, [(x.shape, x.dtype, x.device) for x in leaves if isinstance(x, Tensor)]
