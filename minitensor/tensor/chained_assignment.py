"""Chained assignment: tells `x[0][1] = v`, which writes into `x`, from a write to a kept view.

Both call `__setitem__` on the result of `x[0]`. So a view notes where in the program it was made,
and a write reads the caller's bytecode to see whether its own target is that place:

    x[0][1] = v                 chained: the target's last step made the view
    first_row(x)[1] = v         chained too, if the function ends in `return x[0]`
    row = x[0]; row[1] = v      not chained: an earlier statement made the view
    list(x)[0][1] = v           an error: the target made the view, but something may have kept it

Reference counts cannot tell: subclasses, debuggers and Python's own versions all change them.
"""

from __future__ import annotations

import bisect
import dis
import functools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType

from minitensor.base.origins import user_line
from minitensor.errors import IndexingError

# Each function that is running, and the offset of its present instruction. The innermost is first.
CallStack = Sequence[tuple[CodeType, int]]

# For each instruction that stores into a container, how many operands lie above that on the stack.
_STORES = {"STORE_SUBSCR": 1, "STORE_SLICE": 2}
_JUMPS = frozenset(dis.hasjrel)
_PUSH_NOTHING = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP")
_NEVER_FALL_THROUGH = (  # how their names begin
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RAISE",
    "RERAISE",
    "RETURN_CONST",
)


class _Bytecode:
    """A function's instructions, known by their positions, and the ways to reach each."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))
        self._offsets = [x.offset for x in self._instructions]
        # By position: each instruction that can run just before, and whether it jumps there.
        self._before: list[list[tuple[int, bool]]] = [[] for _ in self._instructions]
        for at, x in enumerate(self._instructions):
            if x.opcode in _JUMPS:
                self._before[self.position(x.argval)].append((at, True))
            if at + 1 < len(self._before) and not x.opname.startswith(_NEVER_FALL_THROUGH):
                self._before[at + 1].append((at, False))

    def position(self, offset: int) -> int:
        """During a call, a frame's offset may lie in the cache that follows its instruction."""
        return bisect.bisect_right(self._offsets, offset) - 1

    def is_subscript(self, offset: int) -> bool:
        x = self._instructions[self.position(offset)]
        return x.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or x.argrepr == "[]"

    def returns_result(self, offset: int) -> bool:
        """Whether the function returns what this instruction computes, with no step between."""
        following = self._instructions[self.position(offset) + 1]
        if following.opname == "JUMP_FORWARD":
            following = self._instructions[self.position(following.argval)]
        return following.opname == "RETURN_VALUE"

    def target(self, offset: int) -> dict[int, bool] | None:
        """The instructions that compute `c` in `c[i] = v`, and whether each is the last to run.

        It follows the place of `c` on the stack back from the store, until the place is empty.
        None if the instruction at `offset` is no such store.
        """
        store = self.position(offset)
        if self._instructions[store].opname not in _STORES:
            return None
        found: dict[int, bool] = {}
        # An instruction, how many values lie above the place before it, and whether `c` is there.
        todo, seen = [(store, _STORES[self._instructions[store].opname], True)], {store}
        while todo:
            later, above, is_ready = todo.pop()
            for at, jumps in self._before[later]:
                x = self._instructions[at]
                earlier = above - dis.stack_effect(x.opcode, x.arg, jump=jumps)
                only_moves = x.opcode in _JUMPS or x.opname in (*_PUSH_NOTHING, "SWAP")
                is_last = is_ready and above == 0 and not only_moves
                if is_ready and x.opname == "SWAP":  # as in `c[i] += v`
                    earlier = {0: x.argval - 1, x.argval - 1: 0}.get(above, above)
                if is_last or not is_ready:
                    found[at] = is_last
                is_named = is_last and x.opname.startswith("STORE_")  # as in `(c := x[0])[i] = v`
                if earlier >= 0 and at not in seen and not is_named:
                    seen.add(at)
                    todo.append((at, earlier, is_ready and not is_last))
        return found


_bytecode = functools.lru_cache(64)(_Bytecode)


def _caller(method: object) -> FrameType | None:
    """The frame that called an indexing method. A subclass's `method` may stand in between."""
    code, ours = getattr(method, "__code__", None), sys._getframe(2)
    frame: FrameType | None = ours
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return (frame or ours).f_back


def call_stack(getitem: object) -> CallStack:
    """Where a view is being made. `getitem` is the `__getitem__` of the tensor's own class."""
    stack, frame = [], _caller(getitem)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def is_chained(made_at: CallStack, setitem: object) -> bool:
    """Whether the assignment that is running has a view, made at `made_at`, as its own target."""
    frame = _caller(setitem)
    target = None if frame is None else _bytecode(frame.f_code).target(frame.f_lasti)
    if frame is None or target is None:
        raise _cannot_tell("is written by a call and not by an assignment")
    storing = _bytecode(frame.f_code)
    for depth, (code, offset) in enumerate(made_at):
        if code is frame.f_code and storing.position(offset) in target:
            returned = all(_bytecode(x).returns_result(at) for x, at in made_at[:depth])
            # A defaultdict keeps what its function returns, and has no frame that would show it.
            is_default = (
                depth > 0
                and storing.is_subscript(offset)
                and made_at[depth - 1][0].co_name != "__getitem__"
            )
            if target[storing.position(offset)] and returned and not is_default:
                return True
            raise _cannot_tell("has passed through code that may have kept it")
    return False


def _cannot_tell(reason: str) -> IndexingError:
    return IndexingError(
        f"{user_line()}: cannot tell whether this write to a view x[i] should reach x, because the "
        f"view {reason}. Write x[i, j] = v to change x, or row = x[i].clone() to leave x alone."
    )
