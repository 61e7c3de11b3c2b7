"""Every primitive has its rule in every pass. A failure names the pass that lacks one."""

import pytest

from minitensor import codegen, dtypes
from minitensor.autodiff import rules as gradients
from minitensor.base.target import GPU_TARGETS, TARGETS
from minitensor.codegen import families
from minitensor.codegen.loops import legalize
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render import c, llvm, opencl, ptx
from minitensor.schedule import elements, stages
from minitensor.schedule.canonicalize import cat_as_writes
from minitensor.schedule.loops import slice_as_view
from minitensor.sharding import rules as sharding
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE, INFO, PRIMITIVES
from minitensor.uop.verify import check

RENDERERS = [(llvm, TARGETS["avx2"]), (c, TARGETS["neon"])]
RENDERERS += [(opencl, TARGETS["generic"]), (ptx, GPU_TARGETS["sm_80"])]
# An op that the scheduler has no loops for must be rewritten into others.
REWRITTEN = {Ops.CAT: cat_as_writes, Ops.UPDATE: stages.Stage.define, Ops.SLICE: slice_as_view}


def applied(op):
    """An elementwise op on loaded values, as the first operands that the verifier accepts."""
    counter = UOp.range(8, 0)
    x, y, z, n, m = (
        UOp.placeholder((8,), dtype, slot)[counter]
        for slot, dtype in enumerate([dtypes.float32] * 3 + [dtypes.uint32] * 2, 1)
    )
    special = {
        Ops.CAST: lambda: x.cast(dtypes.int32),
        Ops.BITCAST: lambda: x.bitcast(dtypes.int32),
        Ops.WHERE: lambda: (x < y).where(y, z),
        Ops.FMA: lambda: x.fma(y, z),
        Ops.CHECK: lambda: n.cast(dtypes.index).alu(op, as_index(8)).cast(dtypes.int32),
        Ops.THREEFRY: lambda: UOp(op, n.dtype, (n.cast(dtypes.uint64), m.cast(dtypes.uint64))),
    }
    if op in special:
        return counter, special[op]()
    if op in (Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR):
        return counter, n.alu(op, m)
    return counter, x.alu(op) if op < Ops.ADD else x.alu(op, y)


def unprintable(op):
    counter, value = applied(op)
    store = UOp.placeholder((8,), value.dtype, 0)[counter].store(value)
    kernel = Kernel("one_op", KernelKind.MAP, (counter,), (), (store,))
    for renderer, target in RENDERERS:
        try:
            loops = codegen.lower(*codegen.choose(kernel, target, optimise=False), target)
            check([loops.sink], "loops")
            renderer.render("one_op", linearize(loops.sink), target)
        except Exception as error:
            yield f"lowering (codegen/loops/legalize.py, or {renderer.__name__}): {error!r}"


def missing_rules(op):
    if op not in INFO or (op not in ELEMENTWISE and INFO[op].shape is None):
        yield "shape (uop/opinfo.py)"
    if op not in PRIMITIVES:
        return
    if op not in gradients.RULES and op not in gradients.NOT_DIFFERENTIABLE:
        yield "gradient (autodiff/rules.py)"
    if op not in sharding.ROWS:
        yield "sharding (sharding/rules.py)"
    if op not in {*elements.LOWERINGS, *stages.KERNEL_KINDS, *REWRITTEN}:
        yield "lowering (schedule/elements.py or stages.py)"
    if op in ELEMENTWISE:
        yield from unprintable(op)


@pytest.mark.parametrize("op", Ops, ids=lambda op: op.name)
def test_no_pass_lacks_a_rule(op):
    missing = list(missing_rules(op))
    assert not missing, f"{op.name} has no rule for: {'; '.join(missing)}"


@pytest.mark.parametrize(
    ("table", "op", "named"),
    [
        (INFO, Ops.FLIP, "shape"),
        (gradients.RULES, Ops.FLIP, "gradient"),
        (sharding.ROWS, Ops.FLIP, "sharding"),
        (elements.LOWERINGS, Ops.FLIP, "lowering (schedule"),
        (legalize._FUNCTIONS, Ops.ERF, "lowering (codegen"),
        (llvm.PRINTERS, Ops.NEG, "lowering (codegen"),
    ],
)
def test_a_rule_that_is_taken_away_is_named(monkeypatch, table, op, named):
    monkeypatch.delitem(table, op)
    assert next(missing_rules(op)).startswith(named)


@pytest.mark.parametrize("target", [*TARGETS.values(), *GPU_TARGETS.values()], ids=lambda x: x.name)
def test_a_family_covers_each_kind_of_kernel(target):
    covered = {kind for x in families.FAMILIES if x.runs_on(target) for kind in x.covers}
    assert covered == set(KernelKind)
