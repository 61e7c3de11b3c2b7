"""`einsum` and `rearrange`: the ops that name axes in a formula."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, Self

from minitensor.dtype import DTypeLike, accumulator_dtype, dtypes, promote, to_dtype
from minitensor.errors import DTypeError, ShapeError
from minitensor.tensor.arguments import unpack_varargs
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.int8_products import with_rounded_operand
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop import tensors
from minitensor.uop.node import Dim, capacity, upper, volume


def _expand_ellipsis(asked: str, names: Sequence[str], rank: int) -> list[str]:
    """The names, with `...` as one per axis that it stands for, numbered from the last."""
    extra = rank - len(names) + 1
    if names.count("...") != 1 or extra < 0:
        if len(names) != rank or "..." in names:
            raise ShapeError(f"{asked}: {len(names)} names for {rank} axes")
        return list(names)
    at = names.index("...")
    return [*names[:at], *(f".{n}" for n in reversed(range(extra))), *names[at + 1 :]]


def _cheapest_pair(terms: Sequence[list[str]], sizes: dict[str, Dim]) -> tuple[int, int]:
    """The two operands whose product takes the fewest multiplications; of equals, the first."""

    def multiplications(pair: tuple[int, int]) -> int:
        return capacity([sizes[name] for name in {*terms[pair[0]], *terms[pair[1]]}])

    return min(itertools.combinations(range(len(terms)), 2), key=multiplications)


class Einsum(OpsMixin):
    @classmethod
    def einsum(cls, formula: str, *operands: Any, dtype: DTypeLike | None = None) -> Self:
        """Sums of products in Einstein's notation. The cheapest pair is contracted first.

        >>> Tensor.einsum("ij,j->i", Tensor([[1, 2], [3, 4]]), Tensor([1, 10])).tolist()
        [21, 43]
        """
        given: Sequence[Self] = unpack_varargs(operands)
        if not isinstance(formula, str) or not all(isinstance(x, Core) for x in given):
            raise DTypeError(f"einsum: needs a formula and tensors, got {formula!r:.40}")
        asked = f"einsum: {formula!r} of {', '.join(str(x.shape) for x in given)}"
        left, arrow, right = formula.replace(" ", "").partition("->")
        *terms, out = (re.findall(r"\.\.\.|.", term) for term in (*left.split(","), right))
        if len(terms) != len(given) or not all(
            n.isalpha() or n == "..." for t in (*terms, out) for n in t
        ):
            raise ShapeError(f"{asked}: needs a term of letters for each operand")
        terms = [
            _expand_ellipsis(asked, term, x.ndim) for term, x in zip(terms, given, strict=True)
        ]
        names = [name for term in terms for name in term]
        if not arrow:
            out = [
                "...",
                *sorted(name for name in names if names.count(name) == 1 and name.isalpha()),
            ]
        hidden = len({name for name in names if not name.isalpha()})
        out = _expand_ellipsis(asked, out, len(out) + (hidden - 1) * ("..." in out))
        sizes: dict[str, Dim] = {}
        for name, size in zip(names, (size for x in given for size in x.shape), strict=True):
            if size != 1 and sizes.get(name, 1) not in (1, size):
                raise ShapeError(f"{asked}: {name} has the sizes {sizes[name]} and {size}")
            sizes[name] = sizes.get(name, 1) if size == 1 else size
        if len(set(out)) != len(out) or not set(out) <= sizes.keys():
            raise ShapeError(f"{asked}: each name of the result must stand once, and in an operand")

        check_devices("einsum", *(x.uop for x in given))
        wanted = to_dtype(dtype or functools.reduce(promote, (x.dtype for x in given), dtypes.bool))
        wide = accumulator_dtype(wanted)
        pending = [
            x.cast(wide)._distinct(term, sizes) for x, term in zip(given, terms, strict=True)
        ]
        number = list(sizes).index
        while len(pending) > 1:
            first, second = _cheapest_pair([term for _, term in pending], sizes)
            (other, its), (result, held) = pending.pop(second), pending.pop(first)
            later = {*out, *(name for _, term in pending for name in term)}
            result, held = result._summed(held, later | set(its))
            other, its = other._summed(its, later | set(held))
            kept = [
                name for name in dict.fromkeys([*out, *held, *its]) if name in later & {*held, *its}
            ]
            labels = ([number(name) for name in term] for term in (held, its, kept))
            dot = with_rounded_operand(tensors.dot(result.uop, other.uop, *labels))
            product = result._result(dot, other)
            pending.insert(first, (product, kept))
        result, held = pending[0]
        result, held = result._summed(held, set(out))
        return result.permute([held.index(name) for name in out]).cast(wanted)

    def _distinct(self, names: list[str], sizes: dict[str, Dim]) -> tuple[Self, list[str]]:
        """Drops the axes that are broadcast, and takes the diagonal where a name repeats."""
        kept = [name for name, size in zip(names, self.shape, strict=True) if size == sizes[name]]
        x = self.reshape([sizes[name] for name in kept])
        while repeated := next((name for name in kept if kept.count(name) > 1), None):
            first, second = [at for at, name in enumerate(kept) if name == repeated][:2]
            x = x.diagonal(0, first, second)
            kept = [*(name for at, name in enumerate(kept) if at not in (first, second)), repeated]
        return x, kept

    def _summed(self, names: list[str], needed: set[str]) -> tuple[Self, list[str]]:
        axes = [at for at, name in enumerate(names) if name not in needed]
        return self.sum(axes), [name for name in names if name in needed]

    def rearrange(self, formula: str, **sizes: int) -> Self:
        """Splits, reorders and merges axes, in the notation of einops.

        >>> Tensor.ones(2, 12).rearrange("b (h w) -> w b h", h=3).shape
        (4, 2, 3)
        """
        asked = f"rearrange: {formula!r} of {self.shape}"
        item = r"\([\w\s.]*\)|\.\.\.|\w+"
        sides = str(formula).replace("…", "...").split("->")
        if len(sides) != 2 or any(re.sub(item, "", side).strip() for side in sides):
            raise ShapeError(f"{asked}: needs a form like 'b (h w) -> b h w'")
        before = _expand_ellipsis(asked, re.findall(item, sides[0]), self.ndim)
        hidden = " ".join(name for name in before if name.startswith("."))
        after = re.findall(r"\([\w\s.]*\)|[\w.]+", sides[1].replace("...", f" {hidden} "))
        old, new = (
            [[n for n in x.strip("()").split() if n != "1"] for x in side]
            for side in (before, after)
        )
        names, order = ([name for group in side for name in group] for side in (old, new))
        if (
            len(set(names)) != len(names)
            or sorted(names) != sorted(order)
            or sizes.keys() - set(names)
        ):
            raise ShapeError(f"{asked}: each name must stand once on each side")
        known: dict[str, Dim] = dict(sizes)
        for group, size in zip(old, self.shape, strict=True):
            unknown = [name for name in group if name not in known]
            if len(unknown) == 1:
                known[unknown[0]] = size // max(
                    upper(volume(known.get(name, 1) for name in group)), 1
                )
            if len(unknown) > 1 or volume(known[name] for name in group) != size:
                raise ShapeError(
                    f"{asked}: the sizes {sizes} do not settle ({' '.join(group)}) = {size}"
                )
        split = self.reshape([known[name] for name in names]).permute(
            [names.index(name) for name in order]
        )
        return split.reshape([volume(known[name] for name in group) for group in new])
