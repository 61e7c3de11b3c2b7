"""Gives a graph's executable. What keeps changing between graphs becomes a run-time argument.

Every number, offset and size starts as a constant. Graphs that differ only in those share a
skeleton (`skeleton.py`). Once a skeleton has been seen with a second number, or with a third set of
sizes, it is compiled as a *template*, with variables in the places that have changed:

    x[0:4] * 0.9    is compiled as it stands
    x[1:5] * 0.8    is compiled as  x[i : i + 4] * a
    x[2:6] * 0.7    compiles nothing

Numbers reach the kernels through the run's table. For each new set of sizes, the template's
schedule is linked again, so its memory and its counts are those of a graph with just these sizes.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor.base.settings import CHECK_NAN, NOOPT
from minitensor.dtype import dtypes
from minitensor.engine.compile import Compiled, load_or_compile, settings
from minitensor.engine.executable import Executable
from minitensor.engine.graph import Graph, Structure, input_specs, nodes_of
from minitensor.engine.size_inference import SymbolicSizes
from minitensor.engine.skeleton import Filling, Skeleton, filling_for, join, kinds_of_offsets, split
from minitensor.helpers import LruCache, power_of_two
from minitensor.runtime.backend import target_of
from minitensor.uop.node import Dim, UOp, upper
from minitensor.uop.numbers import bits_of, number_variable
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Symbol

_SIZES_BEFORE_TEMPLATE = 3
# While a skeleton has had fewer sets of sizes than this, they may be a model's few layers and not
# data that changes. One that has come this often is then compiled for itself.
_FEW_SIZES, _RUNS_OF_FIXED_SIZES = 8, 32
_NEAR = 16  # inputs whose sizes differ by more than this factor would want other tiles
_MOST_FILLINGS, _MOST_TEMPLATES = 12, 4  # for one skeleton

# Keys are large, and a dict would hash them several times. So these go by the hash, and compare.
_executables: LruCache[int, tuple[object, Call]] = LruCache(64)


class Call(NamedTuple):
    executable: Executable
    values: Sequence[int] = ()  # of the variables that it has after the graph's own
    is_resized: bool = False  # whether its kernels were written for sizes that vary


def _is_given_at_run_time(number: Dim) -> bool:
    """Whether it is an offset that the user has made a Variable."""
    return isinstance(number, UOp) and number.op is not Ops.CONST


def _with_alike_offsets(changing: set[int], structure: Structure) -> set[int]:
    """In `p[action]` for each step of an episode, some of the actions have been equal by chance."""
    kinds = kinds_of_offsets(structure)
    counts = Counter(kinds[at] for at in changing if at in kinds)
    return changing | {at for at, kind in kinds.items() if counts[kind] > 1}


class _Template:
    """A skeleton, compiled with variables for all that differs between some of its fillings."""

    def __init__(
        self, skeleton: Skeleton, seen: Sequence[Filling], changing: set[int], graph: Graph
    ) -> None:
        latest, origins = seen[-1], graph.origins
        self._changing = sorted(changing)
        self._stays = [at not in changing for at in range(len(latest.numbers))]
        self._constants = list(itertools.compress(latest.numbers, self._stays))
        self._symbolic, sizes = None, latest.sizes
        if len({filling.sizes for filling in seen}) > 1:
            guesses = (SymbolicSizes(skeleton, seen, reach) for reach in (8, 2))
            self._symbolic = next((x for x in guesses if x.is_positive), None)
            self._symbolic = self._symbolic or SymbolicSizes(skeleton, seen, 1)
            sizes = self._symbolic.expressions
        axes = (size for node in nodes_of(graph.structure) for size in node.shape)
        self._farthest = power_of_two(max(map(upper, (1, *sizes, *axes))))  # for an offset
        numbers = list(latest.numbers)
        for name, at in enumerate(self._changing, len(graph.variables)):
            if isinstance(number := numbers[at], int):
                numbers[at] = UOp(Ops.VAR, dtypes.index, (), Symbol(name, 0, self._farthest))
            else:
                numbers[at] = number_variable(name, number.dtype)
        structure = join(skeleton, Filling(sizes, tuple(numbers)))
        self._by_sizes: LruCache[object, Executable] = LruCache(128)
        if self._symbolic is None:
            self._by_sizes.put(sizes, load_or_compile(structure, origins))
        else:
            sink = self._symbolic.build(structure, origins)
            self._compiled = Compiled(sink, input_specs(structure))

    def call(self, filling: Filling) -> Call | None:
        """None if the template does not cover this filling."""
        sizes, numbers = filling
        if list(itertools.compress(numbers, self._stays)) != self._constants:
            return None
        values = []
        for number in map(numbers.__getitem__, self._changing):
            if isinstance(number, int) and 0 <= number <= self._farthest:
                values.append(number)
            elif isinstance(number, UOp) and number.op is Ops.CONST:
                values.append(bits_of(number))
            else:
                return None
        if (executable := self._by_sizes.find(sizes)) is None:
            if self._symbolic is None or (value_of := self._symbolic.evaluate(sizes)) is None:
                return None
            executable = self._compiled.executable(self._compiled.linked(value_of))
            self._by_sizes.put(sizes, executable)
        return Call(executable, values, self._symbolic is not None)


class _Family:
    """What has been seen of one skeleton, and its templates."""

    def __init__(self, skeleton: Skeleton, context: object) -> None:
        self.skeleton, self.context = skeleton, context
        self.templates: list[_Template] = []
        self._seen: list[Filling] = []  # those that had to be compiled
        self._changing: set[int] = set()  # numbers that have changed while the sizes have not
        self._runs = Counter[object]()  # by sizes, while those are few

    def call(self, filling: Filling) -> Call | None:
        """From a template that there is."""
        return next(filter(None, (template.call(filling) for template in self.templates)), None)

    def has_fixed(self, sizes: tuple[Dim, ...]) -> bool:
        """Counts a run, and says whether its sizes have just proved to be ones that stay."""
        if len(self._runs) >= _FEW_SIZES:
            return False
        self._runs[sizes] += 1
        return self._runs[sizes] == _RUNS_OF_FIXED_SIZES

    def generalize(self, filling: Filling, graph: Graph, resizes: bool) -> Call | None:
        """From a new template, unless nothing has changed often enough."""
        self._seen = [*(x for x in self._seen if x != filling), filling][-_MOST_FILLINGS:]
        alike = [x for x in self._seen if self._could_share(x, filling)]
        same_sizes = [x for x in alike if x.sizes == filling.sizes]
        self._changing |= self._differences(same_sizes)
        resizes = resizes and len({x.sizes for x in alike}) >= _SIZES_BEFORE_TEMPLATE
        seen = alike if resizes and self._can_resize(filling) else same_sizes
        changing = self._changing | self._differences(seen)
        changing = _with_alike_offsets(changing, graph.structure)
        changing = {at for at in changing if self._can_vary(filling.numbers[at])}
        if not changing and seen is same_sizes:
            return None
        template = _Template(self.skeleton, seen, changing, graph)
        self.templates = [template, *self.templates][:_MOST_TEMPLATES]
        return template.call(filling)

    @staticmethod
    def _differences(fillings: Sequence[Filling]) -> set[int]:
        places = enumerate(zip(*(filling.numbers for filling in fillings), strict=True))
        return {at for at, values in places if len(set(values)) > 1}

    def _could_share(self, a: Filling, b: Filling) -> bool:
        """Sizes of 0 and 1 mean something else to broadcasting, and never become symbolic."""
        if a.sizes == b.sizes:
            return True
        pairs = (pair for pair in zip(a.sizes, b.sizes, strict=True) if pair[0] != pair[1])
        if not all(isinstance(n, int) and n > 1 for pair in pairs for n in pair):
            return False
        ours, theirs = (input_specs(join(self.skeleton, filling)) for filling in (a, b))
        shapes = (zip(x.shape, y.shape, strict=True) for x, y in zip(ours, theirs, strict=True))
        return all(max(pair) <= _NEAR * min(pair) for pair in itertools.chain(*shapes))

    def _can_vary(self, number: Dim) -> bool:
        if isinstance(number, int) or number.dtype is not dtypes.float64:
            return not _is_given_at_run_time(number)
        return all(target_of(device).float64 for device in self._devices())

    def _can_resize(self, filling: Filling) -> bool:
        """A custom kernel is written for its sizes, and a Variable's memory is not dense."""
        is_plain = all(isinstance(size, int) and size > 0 for size in filling.sizes)
        is_plain = is_plain and not any(bone[0] is Ops.CUSTOM_KERNEL for bone in self.skeleton[0])
        return is_plain and len(self._devices()) == 1 and not CHECK_NAN

    def _devices(self) -> set[str]:
        args: Any = (bone[2] for bone in self.skeleton[0] if bone[0] in (Ops.BUFFER, Ops.RESHARD))
        return {name for x in args for name in (x[-1] if type(x) is tuple else x).mesh.devices}


class Templates:
    """Those of eager code, or of one jitted function, whose graphs others should not widen."""

    def __init__(self) -> None:
        self._families: LruCache[int, _Family] = LruCache(64)

    def clear(self) -> None:
        self._families.clear()

    def executable_for(self, graph: Graph) -> Call:
        context = (settings(), len(graph.variables), *graph.origins.items())
        digest = hash(key := (graph.structure, context))
        if (found := _executables.find(digest)) is not None and found[0] == key:
            return found[1]
        if not NOOPT and (call := self._from_template(graph, context)) is not None:
            return call
        call = Call(load_or_compile(graph.structure, graph.origins))
        return _executables.put(digest, (key, call))[1]

    def _from_template(self, graph: Graph, context: object) -> Call | None:
        skeleton, filling = split(graph.structure)
        family = self._families.find(digest := hash((skeleton, context)))
        if family is None or (family.skeleton, family.context) != (skeleton, context):
            family = self._families.put(digest, _Family(skeleton, context))
        call = family.call(filling) or self._by_coincidence(graph.structure, context)
        has_fixed = family.has_fixed(filling.sizes)
        if call is None or (has_fixed and call.is_resized):
            return family.generalize(filling, graph, resizes=not has_fixed)
        return call

    def _by_coincidence(self, structure: Structure, context: object) -> Call | None:
        """From the template of a larger skeleton, if this graph is a special case of that."""
        for family in self._families.values():
            is_larger = len(family.skeleton[0]) > len(structure[0])
            if family.templates and is_larger and family.context == context:
                filling = filling_for(family.skeleton, structure)
                if filling is not None and (call := family.call(filling)) is not None:
                    return call
        return None


eager = Templates()
