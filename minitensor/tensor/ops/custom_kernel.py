"""`Tensor.custom_kernel`: a user's own loops, run on each device's part of the arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from minitensor.base.mesh import Mesh, Partial, Placement, Replicate, Shard, Sharding, to_mesh
from minitensor.codegen.custom import one_end_per_loop
from minitensor.codegen.loops.linearize import linearize
from minitensor.dtype import AddrSpace, dtypes
from minitensor.errors import CompileError, DTypeError, ShardingError
from minitensor.sharding.placement import cheapest, sharding_of
from minitensor.sharding.rules import Row
from minitensor.tensor.arguments import static_size
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop import tensors
from minitensor.uop.kernel import CustomKernel, Kernel, KernelKind
from minitensor.uop.node import Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import KernelInfo
from minitensor.uop.rewrite import toposort
from minitensor.uop.verify import check


class CustomKernels(OpsMixin):
    def custom_kernel(
        self,
        *lst: Self,
        fxn: Callable[..., UOp],
        grad_fxn: Callable[..., Any] | None = None,
        rules: Sequence[Sequence[Placement]] | None = None,
    ) -> list[Self]:
        """Runs the kernel that `fxn` builds. Returns each argument as the kernel leaves it.

        `fxn` gets a placeholder per argument, shaped like the part that a device holds, and
        returns a SINK. `rules` lists the placements that the kernel is right for.

        >>> def double(out, x):
        ...     i = UOp.range(x.size, 0)
        ...     return out[i].store(x[i] * 2).end(i).sink()
        >>> Tensor.empty(2).custom_kernel(Tensor([1.0, 2.0]), fxn=double)[0].tolist()
        [2.0, 4.0]
        """
        given = (self, *lst)
        if not all(isinstance(tensor, Core) for tensor in given):
            raise DTypeError("custom_kernel: every argument must be a tensor")
        nodes = [tensor.uop for tensor in given]
        check_devices("custom_kernel", *nodes)
        call = _call(fxn, grad_fxn, rules, nodes)
        results, mesh = [tensor.clone() for tensor in given], to_mesh(call.device)
        for slot in call.arg.written:
            node = nodes[slot]
            own = (
                Sharding.replicated(mesh)
                if node.device is None
                else sharding_of(node).without_partial()
            )
            results[slot] = self._result(
                tensors.reshard(tensors.result(call, slot, node, mesh), own), *lst
            )
        return results


def _call(
    fxn: Callable[..., UOp],
    grad_fxn: Callable[..., Any] | None,
    rules: Sequence[Sequence[Placement]] | None,
    nodes: Sequence[UOp],
    placed: Sequence[Sharding] | None = None,
) -> UOp:
    mesh = UOp(Ops.CUSTOM_KERNEL, dtypes.void, tuple(nodes)).device or to_mesh(None)
    placed = placed or _placements(nodes, [_held_on(mesh, node) for node in nodes], rules)
    variants, written, read = _variants(fxn, nodes, placed)
    if rules is None:
        _refuse_diverging_copies(placed, written, read)
    remake = functools.partial(_call, fxn, grad_fxn, rules)
    kernel = CustomKernel(variants, written, grad_fxn, tuple(map(tuple, rules or ())), remake)
    return UOp(Ops.CUSTOM_KERNEL, dtypes.void, tuple(map(tensors.reshard, nodes, placed)), kernel)


def _held_on(mesh: Mesh, node: UOp) -> Sharding:
    """An argument's sharding, in terms of the mesh that the kernel runs on."""
    if node.device is None:
        return Sharding.replicated(mesh)
    if node.device == mesh:
        return sharding_of(node)
    placements = set(sharding_of(node).without_partial().placements)
    if len(placements) > 1:
        raise ShardingError(
            f"custom_kernel: arguments are split over both {mesh} and {node.device}"
        )
    return Sharding.even(mesh, [placements.pop()] * len(mesh.shape), node.shape)


def _placements(
    nodes: Sequence[UOp], held: Sequence[Sharding], rules: Sequence[Sequence[Placement]] | None
) -> Sequence[Sharding]:
    mesh = held[0].mesh
    if rules is None:
        pairs = zip(held, nodes, strict=True)
        return [
            Sharding.even(mesh, own.without_partial().placements, node.shape) for own, node in pairs
        ]
    for rule in rules:
        fits = isinstance(rule, Sequence) and len(rule) == len(nodes)
        if not fits or not all(map(_suits, rule, nodes)):
            shapes = ", ".join(str(node.shape) for node in nodes)
            raise ShardingError(
                f"custom_kernel: the rule {rule} needs a placement for each of {shapes}"
            )
    # Whole copies are always right, and on one device they are all that there is.
    rows = [Row(tuple(rule), Replicate()) for rule in (rules if len(mesh) > 1 else ())]
    copies = Row((Replicate(),) * len(nodes), Replicate())
    return cheapest(nodes, held, [*rows, copies]).inputs


def _suits(placement: object, node: UOp) -> bool:
    if isinstance(placement, Shard):
        return 0 <= placement.dim < len(node.shape)
    return isinstance(placement, Replicate) or placement == Partial()


def _variants(
    fxn: Callable[..., UOp], nodes: Sequence[UOp], placed: Sequence[Sharding]
) -> tuple[tuple[tuple[tuple[Shape, ...], Kernel], ...], tuple[int, ...], set[int]]:
    """The kernel for each set of local shapes; the arguments that it writes, and that it reads."""
    variants: dict[tuple[Shape, ...], Kernel] = {}
    used: dict[Ops, set[int]] = {Ops.STORE: set(), Ops.LOAD: set()}
    # The first device holds the most, so it shows which arguments are outputs.
    for rank in range(len(placed[0].mesh)):
        shapes = tuple(
            tuple(
                static_size("custom_kernel", size)
                for size in sharding.local_shape(node.shape, rank)
            )
            for node, sharding in zip(nodes, placed, strict=True)
        )
        outputs = used[Ops.STORE] if variants else range(len(nodes))
        if shapes in variants or all(0 in shapes[slot] for slot in outputs):
            continue
        placeholders = [
            UOp.placeholder(s, n.dtype, at)
            for at, (s, n) in enumerate(zip(shapes, nodes, strict=True))
        ]
        variants[shapes] = kernel = _kernel(fxn(*placeholders), placeholders)
        for access in toposort(kernel.stores):
            if access.op in used and access.src[0].pointer in placeholders:
                used[access.op].add(access.src[0].pointer.arg.slot)
    return tuple(variants.items()), tuple(sorted(used[Ops.STORE])), used[Ops.LOAD]


def _kernel(sink: object, placeholders: Sequence[UOp]) -> Kernel:
    if not isinstance(sink, UOp) or sink.op is not Ops.SINK:
        raise CompileError(
            f"custom_kernel: fxn must return a SINK, as .sink() makes; got {sink!r:.80}"
        )
    check([sink], "custom")
    linearize(one_end_per_loop(sink))  # raises if the loops do not nest
    for node in toposort([sink]):
        foreign = (
            node.op is Ops.POINTER
            and node.arg.space is AddrSpace.GLOBAL
            and node not in placeholders
        )
        if foreign or node.op is Ops.VAR:
            raise CompileError(f"custom_kernel: {node!r} is not one of the kernel's arguments")
    name = (sink.arg or KernelInfo()).name
    return Kernel(str(name), KernelKind.CUSTOM, (), (), (UOp.sink(*sink.src),))


def _refuse_diverging_copies(
    placed: Sequence[Sharding], written: Sequence[int], read: set[int]
) -> None:
    mesh: Mesh = placed[0].mesh
    for axis, devices in enumerate(mesh.shape):
        rule = [sharding.placements[axis] for sharding in placed]
        copied = [slot for slot in written if rule[slot] == Replicate()]
        split = [slot for slot in sorted(read) if isinstance(rule[slot], Shard)]
        if devices > 1 and copied and split:
            written_as = [f"Shard({p.dim})" if isinstance(p, Shard) else repr(p) for p in rule]
            proposal = ", ".join(
                "Partial()" if slot in copied else text for slot, text in enumerate(written_as)
            )
            raise ShardingError(
                f"custom_kernel: argument {copied[0]} is copied to each device and written, while "
                f"argument {split[0]} is split, so the copies would differ. If they add up to the "
                f"result, pass rules=[({proposal})]; otherwise split argument {copied[0]} too."
            )
