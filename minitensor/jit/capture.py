"""Graph capture: traces one call of a jitted function, and compiles it into a `Recording`.

    before:  def step(x): w.assign(w - x); return w.sum()
    after:   inputs: argument 0, captured w;  outputs: the sum (returned), w - x (written to w)

This packs weights, and computes or writes nothing else. The first replay does that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base.origins import user_line
from minitensor.engine.graph import Graph
from minitensor.engine.index_checks import IndexChecks
from minitensor.engine.packed_weights import PackedWeights
from minitensor.engine.templates import Templates
from minitensor.engine.values import node_for
from minitensor.errors import JitError
from minitensor.helpers import without_collections
from minitensor.jit.holders import Holder, snapshot
from minitensor.jit.keys import StaticArgument, static_unless_batch, without_state
from minitensor.jit.recording import (
    Match,
    Output,
    RecordedExternal,
    Recording,
    Signature,
    SparseOutput,
    rebound,
)
from minitensor.runtime.storage import Storage
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.tensor.ops.autograd import history_outside_jit
from minitensor.tensor.sparse import is_constant, kept_sparse
from minitensor.trace.tracer import External, Traced, Tracer
from minitensor.trace.tree import flatten, unflatten
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort
from minitensor.uop.sparse import Sparse


def renamed(variable: UOp, name: str | int) -> UOp:
    return variable.rebuilt((), variable.arg._replace(name=name))


def _refuse_write_back(*details: object) -> None:
    raise JitError(
        f"{user_line()}: a jitted function assigns to an argument of the form x[i], which a replay "
        "could not write back. Pass x itself, and index it inside."
    )


def _is_only_read(external: External) -> bool:
    """Whether it is captured, and neither written nor given a gradient, which an update follows."""
    is_captured = all(isinstance(path, weakref.ref) for path in external.paths)
    return is_captured and external.new_value is None and not external.sets_grad


def _sparse_grads(externals: list[External], others: list[Any]) -> dict[Any, Sparse]:
    """The new gradients that can stay rows and indices, because nothing else has their value."""
    dense = {x.node for x in (*others, *(x.new_value for x in externals)) if isinstance(x, Traced)}
    grads = (x.new_grad for x in externals if isinstance(x.new_grad, Traced))
    plain = (grad for grad in grads if grad.requires_grad is False and grad.node not in dense)
    return {grad: form for grad in plain if (form := kept_sparse(grad.node)) is not None}


def roots_of(
    externals: list[External], results: Sequence[Any], escaped: Sequence[Traced] = ()
) -> tuple[list[UOp], dict[Any, Sparse]]:
    """What a replay of a trace computes, in order, and the gradients that it leaves sparse."""
    sparse = _sparse_grads(externals, [*results, *escaped])
    written = (v for x in externals for v in (x.new_value, x.new_grad) if v not in sparse)
    roots = [x.node for x in (*results, *written, *escaped) if isinstance(x, Traced)]
    return roots + [x for f in sparse.values() for x in f.parts if not is_constant(x)], sparse


class Capture(Tracer):
    """A tracer whose stand-ins are the tensors' real memory."""

    def __init__(self, given: Sequence[UOp], templates: Templates, is_warm: bool) -> None:
        """`given` are the bound variables in the arguments.

        Unless an earlier call has made it warm, it gets dataclasses themselves and may change them.
        """
        super().__init__()
        self._templates, self._is_warm = templates, is_warm
        # The function gets its variables under other names, in case it also captures their like.
        self._renamed = {
            bound: renamed(bound.src[0], f"{bound.src[0]!r}'").bind(bound.arg) for bound in given
        }
        self._static = static_unless_batch if is_warm else StaticArgument
        self._seen: list[tuple[Signature, Storage]] = []  # for each external
        # After either of these, the recording is right for this call only.
        self.changed_object = False  # the function rebound an attribute of an argument
        self.leaked = False  # it stored a tensor outside itself

    def stand_in(self, external: External) -> None:
        cell = external.cell
        signature, storage = Signature.of(cell)
        external.before = cell.state  # what that has computed stays computed
        if isinstance(external.paths[0], int):
            signature = signature._replace(shape=rebound(signature.shape, self._renamed))
        # A node of its own, even if two tensors share their memory just now.
        external.set_detached(node_for(storage, signature.shape, signature.anywhere))
        if signature.has_history:
            cell.uop = UOp(Ops.LEAF, cell.uop.dtype, (cell.uop,), history_outside_jit)
        self._seen.append((signature, storage))

    def record(self, function: Callable[..., Any], arguments: Any) -> tuple[Recording, Match]:
        """The recording of a call with `(args, kwargs)`, and the inputs to replay it on."""
        found = snapshot(arguments)
        with self:
            structure, results = self._call(function, arguments)
        captured = {cell for cell, x in self.externals.items() if weakref.ref(cell) in x.paths}
        holder = Holder(found, captured)
        self.changed_object |= not holder.is_unchanged(arguments)
        recording = self._compile(structure, results, holder if holder.nodes else None)
        match = recording.completed(list(self.externals), [x.blocks for _, x in self._seen])
        assert match is not None
        return recording, match

    def _call(self, function: Callable[..., Any], arguments: Any) -> tuple[Any, list[Any]]:
        leaves: list[Any] = []
        structure = flatten(arguments, leaves, self._static)
        first: dict[Cell, Tensor] = {}  # a tensor that is passed twice is one object inside too
        for position, tensor in enumerate(x for x in leaves if isinstance(x, Tensor)):
            handle = self.handle(tensor._own, position)
            handle._write_back = tensor._write_back and _refuse_write_back
            first.setdefault(tensor._own, handle)
        given = [
            first[x._own] if isinstance(x, Tensor) else substitute([x], self._renamed)[0]
            for x in leaves
        ]
        args, kwargs = unflatten(structure, iter(given))
        returned = self.returned(function(*args, **kwargs), (*args, *kwargs.values()))
        after: list[Any] = []
        now = flatten((args, kwargs), after, self._static)
        self.changed_object = now != structure
        if without_state(now) != without_state(structure) or [*map(id, after)] != [*map(id, given)]:
            raise JitError(
                "a jitted function changed a container that it was given, which a replay could "
                "not repeat. Return the new values, or write into the tensors with assign()."
            )
        return returned

    def _compile(
        self, structure: Any, results: list[Traced | UOp], holder: Holder | None
    ) -> Recording:
        externals = list(zip(self.externals.values(), self._seen, strict=True))
        if any(x.new_value and signature.has_history for x, (signature, _) in externals):
            raise JitError(
                "a jitted function writes into a tensor whose history lies outside it, which "
                "would cut that history. Return the new value instead."
            )
        cells, self.leaked = self.escaped()
        escaped = {cell: Traced.of(cell) for cell in cells}
        roots, sparse = roots_of([x for x, _ in externals], results, list(escaped.values()))
        buffers = {toposort([x.stand_in])[0]: x for x, _ in externals}
        weights = {node for node, external in buffers.items() if _is_only_read(external)}
        packed = PackedWeights(roots, weights.__contains__, is_first=not self._is_warm)
        graph = Graph(packed.roots)
        places = dict(zip(roots, graph.results, strict=True))

        def output(x: Any) -> Any:
            if not isinstance(x, Traced):
                return x
            return Output(places[x.node], x.node.shape, x.node.device is None, x.requires_grad)

        def gradient(x: Any) -> Any:
            if x not in sparse:
                return output(x)
            parts = (y if is_constant(y) else output(Traced(y, False)) for y in sparse[x].parts)
            return SparseOutput(sparse[x].formula, list(parts))

        sources = [
            RecordedExternal(
                x.paths,
                signature,
                x.had_no_grad,
                output(x.new_value),
                x.requires_grad,
                x.gathered,
                x.sets_grad,
                gradient(x.new_grad),
            )
            for x, (signature, _) in externals
        ]
        inputs: dict[UOp, Any] = {node: external.position for node, external in buffers.items()}
        inputs |= {copy: (inputs[x], recipe) for (x, recipe), copy in packed.copies.items()}
        with without_collections():
            call = self._templates.executable_for(graph)
        return Recording(
            sources,
            holder,
            call.executable,
            IndexChecks(graph),
            [inputs.get(node, node.memory) for node in graph.inputs],
            list(graph.variables),
            call.values,
            list(self._renamed.values()),
            self.decisions,
            self.draws,
            structure,
            [output(x) for x in results],
            self.training,
            [(cell, output(value)) for cell, value in escaped.items()],
        )
