"""Interning, patterns, rewriting and the verifier."""

import gc
import weakref

import pytest

from minitensor import Tensor, dtypes
from minitensor.errors import CompileError
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.rewrite import graph_rewrite
from minitensor.uop.verify import check


def test_nodes_are_interned_weakly_and_tell_zeros_apart():
    assert UOp.const(1.5) + 2 is UOp.const(1.5) + 2
    assert UOp.const(float("nan")) is UOp.const(float("nan"))
    assert len({UOp.const(value) for value in (0.0, -0.0, 0, False)}) == 4
    reference = weakref.ref(UOp.const(12.25).exp())
    gc.collect()
    assert reference() is None


def test_a_name_that_stands_twice_matches_one_node():
    twice = UPat(Ops.ADD, dtypes.float32, (UPat(name="x"), UPat(name="x")))
    matcher = PatternMatcher([(twice, lambda ctx, x: x * ctx)])
    a, b, n = UOp.const(1.0), UOp.const(3.0), UOp.const(1)
    assert graph_rewrite((a + a) + (a + b), matcher, 2.0) is a * 2.0 + (a + b)
    assert matcher.rewrite(n + n) is None


def test_rules_apply_to_their_own_results_in_a_deep_graph():
    minus = UPat(Ops.SUB, src=(UPat(name="a"), UPat(name="b")))
    twice_negated = UPat(Ops.NEG, src=(UPat(Ops.NEG, src=(UPat(name="x"),)),))
    matcher = PatternMatcher([(minus, lambda a, b: a + -b), (twice_negated, lambda x: x)])
    deep = expected = one = UOp.const(1.0)
    for _ in range(100_000):
        deep, expected = deep - -one, expected + one
    assert graph_rewrite(deep, matcher) is expected


def test_rules_that_never_finish_raise():
    swap = PatternMatcher([(UPat(Ops.ADD, name="x"), lambda x: x.src[1] + x.src[0])])
    with pytest.raises(CompileError, match="circle"):
        graph_rewrite(UOp.const(1.0) + 2.0, swap)


def test_the_verifier_finds_malformed_nodes():
    a, b, whole = Tensor([1.0, 2.0]).uop, Tensor([1.0, 2.0, 3.0]).uop, Tensor([1, 2]).uop
    for node, words in [
        (a.alu(Ops.ADD, b), "differ in shape"),
        (a.alu(Ops.ADD, whole), "differ in dtype"),
        (whole.alu(Ops.EXP), "needs floats"),
        (a.expand((4,)), "size 1"),
        (a + Tensor([1.0, 2.0], device="LLVM:1").uop, "different devices"),
        (UOp.range(3, 0), "does not belong"),
    ]:
        with pytest.raises(CompileError, match=words):
            check([node], "global")
