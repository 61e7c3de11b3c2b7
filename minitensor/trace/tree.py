"""The tree walker: finds and replaces the tensors in nested Python containers, as JAX's pytrees do.

`children` alone says what a container is: a list, tuple, named tuple, deque or mapping, or an
object with attributes in `__dict__` or `__slots__`. Classes, modules and functions are not.

    walk({"a": [x], "b": layer})     gives x and layer.weight, by the keys "a", 0 and "b", "weight"
    flatten({"a": [x, 3]}, leaves)   appends x to leaves, and gives the structure {"a": [_, 3]}
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from minitensor.tensor import Tensor
from minitensor.uop.node import UOp

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, UOp)
_SCALARS = frozenset({bool, int, float, str, type(None)})  # skipped early, for speed
_BUILT_IN = (list, tuple, dict)  # these are passed by value; any other container has an identity


class Wrapper:
    """A base for decorators that the walker looks through, to their `__wrapped__`."""

    __wrapped__: Any


class Recomputed:
    """The base of what `parallel.recompute` returns, by which `scan` knows it."""

    __slots__ = ()
    __wrapped__: Any


class Link(NamedTuple):
    """One step down a tree."""

    container: Any
    key: Any
    child: Any


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    names = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    return [name for name in names if not name.startswith("__")]


def children(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, position or attribute. State dicts have this order."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple, deque)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    attributes, slots = getattr(value, "__dict__", {}), _slots(type(value))  # type: ignore[arg-type]
    return {**{x: getattr(value, x, None) for x in slots}, **attributes} if slots else attributes


def _put(container: Any, key: Any, child: Any) -> None:
    if isinstance(container, MutableMapping | list | deque):
        container[key] = child
    elif not isinstance(container, Mapping | tuple):
        # Around `__setattr__`, which a frozen dataclass refuses.
        (setattr if isinstance(container, type) else object.__setattr__)(container, key, child)


def unwrapped(value: Any) -> Any:
    while isinstance(value, Wrapper) or "__wrapped__" in getattr(type(value), "__slots__", ()):
        value = value.__wrapped__
    return value


def is_searched(value: Any) -> bool:
    """Whether tensors are looked for in it."""
    return type(value) not in _SCALARS and not isinstance(value, _OPAQUE)


def walk(
    root: Any, objects: bool = True, aliases: bool = False
) -> Iterator[tuple[tuple[Link, ...], Tensor]]:
    """Each tensor, with the links that lead to it.

    Without `objects`, only lists, tuples and dicts are searched. An object that can be reached in
    several ways is searched once, or with `aliases` once for each way.
    """
    return _walk(root, (), {}, objects, aliases)


def _walk(
    value: Any, path: tuple[Link, ...], seen: dict[int, Any], objects: bool, aliases: bool
) -> Iterator[tuple[tuple[Link, ...], Tensor]]:
    value = unwrapped(value)
    if isinstance(value, Tensor):
        yield path, value
    elif id(value) not in seen and not (path and isinstance(value, _OPAQUE)):
        is_built_in, seen[id(value)] = isinstance(value, _BUILT_IN), value
        for key, child in children(value).items() if objects or is_built_in else ():
            if type(child) not in _SCALARS:
                yield from _walk(child, (*path, Link(value, key, child)), seen, objects, aliases)
        if aliases or is_built_in:
            del seen[id(value)]


def tensors_in(root: Any, objects: bool = True) -> list[Tensor]:
    return [tensor for _, tensor in walk(root, objects)]


def map_tensors(
    change: Callable[[Tensor], Tensor],
    root: Any,
    undo: contextlib.ExitStack | None = None,
    objects: bool = True,
) -> Any:
    """The tree with each tensor changed.

    Lists, tuples and dicts are copied. An object keeps its identity, so it and all below it are
    edited in place. When `undo` closes, those edits are taken back.
    """
    new: dict[tuple[Any, ...], Any] = {}  # what replaces a child, by the keys that lead to it
    for path, tensor in list(walk([root], objects)):
        child: Any = change(tensor)
        if child is tensor:
            continue
        keys = tuple(link.key for link in path)
        while path:
            container, key, old = path[-1]
            keys, path = keys[:-1], path[:-1]
            if isinstance(container, tuple):
                items = {**children(new.get(keys, container)), key: child}.values()
                child = new[keys] = getattr(container, "_make", type(container))(items)
            elif all(isinstance(x, _BUILT_IN) for x in (container, *(up[0] for up in path))):
                if keys not in new:
                    new[keys] = copy.copy(container)
                new[keys][key], child = child, new[keys]
            else:
                _put(container, key, child)
                if undo is not None:
                    undo.callback(_take_back, container, key, child, old)
                break
    return new.get((), [root])[0]


def _take_back(container: Any, key: Any, new: Any, old: Any) -> None:
    if children(container).get(key) is new:
        _put(container, key, old)


@contextlib.contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """Undoes a block's rebinding, such as `self.state = ...`, of tensors and of their holders."""
    paths = (path for root in roots for path, _ in walk(root))
    links = {(id(link.container), link.key): link for path in paths for link in path}.values()
    try:
        yield
    finally:
        containers = {id(link.container): link.container for link in links}
        now = {number: children(container) for number, container in containers.items()}
        for container, key, child in links:
            if now[id(container)].get(key, child) is not child:
                _put(container, key, child)


class TreeDef(NamedTuple):
    """A container without its leaves. It can be compared and hashed if its children can."""

    kind: Any  # the type; in a pair with the `default_factory` or `maxlen`, if it has one
    keys: tuple[Any, ...] | None
    children: tuple[Any, ...]  # each a TreeDef, a static value, or None for a leaf
    original: weakref.ref[Any] | None = None  # an object that need not be rebuilt while it lives


class Static(NamedTuple):
    """A part of a tree that is kept as it is. Anything else with a `value` will do too."""

    value: Any


def can_rebuild(value: Any) -> bool:
    """Whether `flatten` may take an object apart, since it has no state that Python hides."""
    kind: Any = type(value)
    return kind.__new__ is object.__new__ or kind in (types.SimpleNamespace, deque)


def flatten(
    value: Any, leaves: list[Any], static: Callable[[Any], Any], remember: bool = False
) -> Any:
    """The structure of a tree. Its tensors and symbolic variables are appended to `leaves`.

    `static` gets all but those and lists, tuples and dicts. It returns a static value, or None to
    have an object taken apart. With `remember`, `unflatten` gives that very object while it lives.
    """
    if isinstance(value, (Tensor, UOp)):
        leaves.append(value)
        return None
    kind: Any = type(value)
    items: Iterable[Any] = value
    keys = original = None
    if isinstance(value, dict):
        kind = (kind, value.default_factory) if isinstance(value, defaultdict) else kind
        keys, items = tuple(value), value.values()
    elif not isinstance(value, (list, tuple)):
        if (kept := static(value)) is not None:
            return kept
        original = weakref.ref(value) if remember and kind.__weakrefoffset__ else None
        if kind is deque:
            kind = (kind, value.maxlen)
        else:
            state: Any = object.__getstate__(value)  # unlike `children`, it has private slots
            parts = state if isinstance(state, tuple) else [state]
            attributes = {name: x for part in parts if part for name, x in part.items()}
            keys, items = tuple(attributes), attributes.values()
    inner = tuple([flatten(item, leaves, static, remember) for item in items])
    return TreeDef(kind, keys, inner, original)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    """The tree that has this structure and these leaves."""
    if structure is None:
        return next(leaves)
    if type(structure) is not TreeDef:
        return structure.value
    kind, keys, inner, original = structure
    values = [unflatten(item, leaves) for item in inner]
    if original is not None and (alive := original()) is not None:
        return alive
    if keys is None:
        if type(kind) is tuple:
            return deque(values, kind[1])
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    pairs = dict(zip(keys, values, strict=True))
    if type(kind) is tuple:
        return kind[0](kind[1], pairs)
    if issubclass(kind, dict):
        return kind(pairs)
    made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    for name, value in pairs.items():
        object.__setattr__(made, name, value)
    return made
