"""Graphs as text, for people and for cache keys."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort


def format_nodes(nodes: Iterable[UOp]) -> str:
    """A line per node. Sources are named by their line, so they must come first."""
    lines: dict[UOp, int] = {}
    text = []
    for node in nodes:
        line = lines.setdefault(node, len(lines))
        sources = " ".join(f"%{lines.get(source, '?')}" for source in node.src)
        kind = node.dtype.name + (str(list(node.shape)) if node.shape else "")
        arg = "" if node.arg is None else repr(node.arg)
        text.append(f"%{line:<4} {node.op.name:<12} {kind:<20} {sources} {arg}".rstrip())
    return "\n".join(text)


def fingerprint(roots: Iterable[UOp]) -> str:
    """A hash of a kernel's graph that is the same in every process."""
    roots = tuple(roots)
    digests: dict[UOp, bytes] = {}
    for node in toposort(roots):
        sources, arg = [digests[source] for source in node.src], node.arg
        if node.op is Ops.AFFINE:  # its terms stand in the order in which they were made
            arg, sources = (sorted(zip(sources, arg.coefficients, strict=True)), arg.constant), []
        text = f"{node.op.name} {node.dtype.name} {arg!r}".encode()
        digests[node] = hashlib.blake2b(b"".join([text, *sources]), digest_size=16).digest()
    return hashlib.blake2b(b"".join(digests[root] for root in roots), digest_size=16).hexdigest()
