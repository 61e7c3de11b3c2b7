"""Buffer donation: the one rule for when an output may overwrite an input's memory.

An executable only offers it (`donors`), and is right either way. The offer is taken if the input's
owner is about to drop it and nothing else can reach it, so that no one can read the old value.
Reference counts show that. An extra reference, as under a debugger, costs memory but no value.
"""

from __future__ import annotations

from sys import getrefcount
from typing import Any

from minitensor.runtime.storage import Storage
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_WRAPPERS = frozenset({Ops.LEAF, Ops.UNMARKED, Ops.DETACH, Ops.ANYWHERE})


def _count_when_alone() -> int:
    """Measured, because interpreters differ in the references that a call itself holds."""
    owner = [object()]
    value = owner[0]
    return getrefcount(value)


_ALONE = _count_when_alone()  # for what one owner and one local variable hold


def has_owners(user: UOp, count: int) -> bool:
    """Whether just so many references lead to the node's first source. The caller holds none."""
    source = user.src[0]
    return getrefcount(source) == _ALONE + count - 1


def is_only_owner(owner: Any) -> bool:
    """Whether nothing but `owner.uop` leads to that node, or to the value under its annotations."""
    value = owner.uop
    while getrefcount(value) == _ALONE:
        if value.op not in _WRAPPERS:
            return True
        value = value.src[0]
    return False


def donatable(owner: Any, path: tuple[str, ...]) -> Storage | None:
    """The memory that a path of attributes leads to, if that is the only way to reach it.

    The path ends at a Storage or at a node. The caller must hold nothing along it.
    """
    value = owner
    for name in path:
        value = getattr(value, name)
        if getrefcount(value) != _ALONE:  # which also stops at None, since everyone shares that
            return None
    while type(value) is UOp:
        if not value.src:
            value = value.memory
        elif value.op in _WRAPPERS:
            value = value.src[0]
        else:
            return None
        if getrefcount(value) != _ALONE:
            return None
    return value  # type: ignore[no-any-return]
