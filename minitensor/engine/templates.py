"""Gives a graph's executable. What keeps changing between graphs becomes a run-time argument.

Every number, offset and size starts as a constant. Graphs that differ only in those share a
skeleton (`skeleton.py`). Once a skeleton has been seen with a second number, or with a third set of
sizes, it is compiled as a *template*, with variables in the places that have changed:

    x[0:4] * 0.9    is compiled as it stands
    x[1:5] * 0.8    is compiled as  x[i : i + 4] * a
    x[2:6] * 0.7    compiles nothing

Numbers reach the kernels through the run's table. For each new set of sizes, the template's
schedule is linked again, so its memory and its counts are those of a graph with just these sizes.
On several devices, sizes vary in the devices' own programs (`per_device.py`).
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from minitensor.base.origins import Origin
from minitensor.base.settings import CHECK_NAN, NOOPT, Switch
from minitensor.dtype import dtypes
from minitensor.engine.compile import (
    Compiled,
    compile_and_store,
    load_stored,
    output_specs,
    partitioned,
    settings,
)
from minitensor.engine.executable import Executable
from minitensor.engine.graph import (
    Graph,
    Structure,
    build,
    for_any_sizes,
    input_specs,
    nodes_of,
    takes_any_sizes,
)
from minitensor.engine.per_device import PerDevice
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
_INPUTS = (Ops.BUFFER, Ops.PARAM)

# Keys are large, and a dict would hash them several times. So these go by the hash, and compare.
_executables: LruCache[int, tuple[object, Call]] = LruCache(64)
_resized: LruCache[int, tuple[object, Call]] = LruCache(8)  # apart, or they would push those out


class Call(NamedTuple):
    executable: Executable
    values: Sequence[int] = ()  # of the variables that it has after the graph's own
    is_resized: bool = False  # whether its kernels were written for sizes that vary


class _Request(NamedTuple):
    """A graph whose executable is wanted."""

    structure: Structure
    origins: Mapping[int, Origin]
    variables: int  # how many it has
    shards: PerDevice | None = None  # if the structure is that of the devices' programs

    @property
    def context(self) -> object:
        """All else that an executable depends on."""
        return settings(), self.variables, *self.origins.items()

    @property
    def devices(self) -> set[str]:
        return {name for x in nodes_of(self.structure) if x.device for name in x.device.devices}


def _can_vary(number: Dim, has_float64: bool) -> bool:
    """Not an offset that the user has made a Variable, nor a double where there are none."""
    if isinstance(number, int):
        return True
    return number.op is Ops.CONST and (has_float64 or number.dtype is not dtypes.float64)


def _with_alike_offsets(changing: set[int], structure: Structure) -> set[int]:
    """In `p[action]` for each step of an episode, some of the actions have been equal by chance."""
    kinds = kinds_of_offsets(structure)
    counts = Counter(kinds[at] for at in changing if at in kinds)
    return changing | {at for at, kind in kinds.items() if counts[kind] > 1}


class _Template:
    """A skeleton, compiled with variables for all that differs between some of its fillings."""

    def __init__(
        self,
        skeleton: Skeleton,
        seen: Sequence[Filling],
        changing: set[int],
        request: _Request,
        with_fixed_sizes: Callable[[_Request], Call],
    ) -> None:
        latest = seen[-1]
        self._changing = sorted(changing)
        self._stays = [at not in changing for at in range(len(latest.numbers))]
        self._constants = list(itertools.compress(latest.numbers, self._stays))
        self._symbolic, sizes = None, latest.sizes
        if len({filling.sizes for filling in seen}) > 1:
            guesses = (SymbolicSizes(skeleton, seen, reach) for reach in (8, 2))
            self._symbolic = next((x for x in guesses if x.is_positive), None)
            self._symbolic = self._symbolic or SymbolicSizes(skeleton, seen, 1)
            sizes = self._symbolic.expressions
        axes = (size for node in nodes_of(request.structure) for size in node.shape)
        self._farthest = power_of_two(max(map(upper, (1, *sizes, *axes))))  # for an offset
        numbers = list(latest.numbers)
        for name, at in enumerate(self._changing, request.variables):
            if isinstance(number := numbers[at], int):
                numbers[at] = UOp(Ops.VAR, dtypes.index, (), Symbol(name, 0, self._farthest))
            else:
                numbers[at] = number_variable(name, number.dtype)
        structure = join(skeleton, Filling(sizes, tuple(numbers)))
        self._by_sizes: LruCache[object, Call] = LruCache(128)
        if self._symbolic is None:
            general = _Request(structure, request.origins, request.variables + len(changing))
            self._by_sizes.put(sizes, with_fixed_sizes(general))
        else:
            sink = self._symbolic.build(structure, request.origins)
            self._compiled = Compiled(sink, input_specs(structure))

    def call(self, filling: Filling, shards: PerDevice | None) -> Call | None:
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
        if (call := self._by_sizes.find(sizes)) is None:
            if self._symbolic is None or (value_of := self._symbolic.evaluate(sizes)) is None:
                return None
            call = Call(self._compiled.executable(self._compiled.linked(value_of, shards)))
            if shards is None:  # else the exchanges may differ even with these sizes
                self._by_sizes.put(sizes, call)
        return Call(call.executable, [*values, *call.values], self._symbolic is not None)


class _Family:
    """What has been seen of one skeleton, and its templates."""

    def __init__(self, skeleton: Skeleton, context: object) -> None:
        self.skeleton, self.context = skeleton, context
        self.templates: list[_Template] = []
        self._seen: list[Filling] = []  # those that had to be compiled
        self._changing: set[int] = set()  # numbers that have changed while the sizes have not
        self._runs = Counter[object]()  # by sizes, while those are few

    def call(self, filling: Filling, shards: PerDevice | None) -> Call | None:
        """From a template that there is."""
        return next(filter(None, (x.call(filling, shards) for x in self.templates)), None)

    @property
    def has_many_sizes(self) -> bool:
        return len(self._runs) >= _FEW_SIZES

    def has_other_sizes(self, sizes: tuple[Dim, ...]) -> bool:
        return bool(self._runs) and sizes != next(iter(self._runs))

    def has_fixed(self, sizes: tuple[Dim, ...]) -> bool:
        """Counts a run, and says whether its sizes have just proved to be ones that stay."""
        if self.has_many_sizes:
            return False
        self._runs[sizes] += 1
        return self._runs[sizes] == _RUNS_OF_FIXED_SIZES

    def what_varies(
        self, filling: Filling, request: _Request, resizes: bool
    ) -> tuple[list[Filling], set[int]] | None:
        """For a new template: the fillings that it covers, and the numbers that are variables.

        None if nothing has changed often enough.
        """
        self._seen = [*(x for x in self._seen if x != filling), filling][-_MOST_FILLINGS:]
        if len(self._seen) == 1:
            return None
        alike = [x for x in self._seen if self._could_share(x, filling)]
        same_sizes = [x for x in alike if x.sizes == filling.sizes]
        self._changing |= self._differences(same_sizes)
        resizes = resizes and len({x.sizes for x in alike}) >= _SIZES_BEFORE_TEMPLATE
        resizes = resizes and self._can_resize(filling, request)
        seen = alike if resizes else same_sizes
        changing = _with_alike_offsets(self._changing | self._differences(seen), request.structure)
        has_float64 = all(target_of(device).float64 for device in request.devices)
        changing = {at for at in changing if _can_vary(filling.numbers[at], has_float64)}
        return (seen, changing) if resizes or (changing and request.shards is None) else None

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
        ours, theirs = (
            [n for op, _, arg, _ in join(self.skeleton, x)[0] if op in _INPUTS for n in arg.shape]
            for x in (a, b)
        )
        return all(max(pair) <= _NEAR * min(pair) for pair in zip(ours, theirs, strict=True))

    def _can_resize(self, filling: Filling, request: _Request) -> bool:
        """A custom kernel is written for its sizes, and a Variable's memory is not dense."""
        is_plain = all(isinstance(size, int) for size in filling.sizes)
        is_plain = is_plain and not any(bone[0] is Ops.CUSTOM_KERNEL for bone in self.skeleton[0])
        is_plain = is_plain and takes_any_sizes(request.structure)
        return is_plain and not CHECK_NAN and (bool(request.shards) or len(request.devices) == 1)


class Templates:
    """Those of eager code, or of one jitted function, whose graphs others should not widen."""

    def __init__(self) -> None:
        self._families: LruCache[int, _Family] = LruCache(64)

    def clear(self) -> None:
        self._families.clear()
        _resized.clear()

    def executable_for(self, graph: Graph) -> Call:
        count, origins = len(graph.variables), graph.origins
        digest = hash(key := (graph.structure, settings(), count, *origins.items()))
        found = _executables.find(digest) or _resized.find(digest)
        if found is not None and found[0] == key:
            return found[1]
        call, family = self._from_template(request := _Request(graph.structure, origins, count))
        if call is None:
            return _executables.put(digest, (key, self._with_fixed_sizes(request)))[1]
        if call.is_resized and family.has_many_sizes:
            _resized.put(digest, (key, call))
        return call

    def _with_fixed_sizes(self, request: _Request) -> Call:
        structure, origins, variables, _ = request
        if (executable := load_stored(structure)) is not None:
            return Call(executable)
        sink = build(structure, origins)
        if not Switch.on and len(request.devices) > 1:
            sink = partitioned(sink)
            shards = PerDevice(sink, input_specs(structure), output_specs(sink))
            if call := self._from_template(_Request(shards.structure, {}, variables, shards))[0]:
                return call._replace(is_resized=False)
        return Call(compile_and_store(structure, sink))

    def _from_template(self, request: _Request) -> tuple[Call | None, _Family]:
        (skeleton, filling), context = split(request.structure), request.context
        family = self._families.find(digest := hash((skeleton, context)))
        if family is None or (family.skeleton, family.context) != (skeleton, context):
            family = self._families.put(digest, _Family(skeleton, context))
        if NOOPT:
            return None, family
        may_resize = family.has_other_sizes(filling.sizes) and not request.origins
        if may_resize and not takes_any_sizes(request.structure):
            return self._from_template(request._replace(structure=for_any_sizes(request.structure)))
        call = family.call(filling, request.shards) or self._by_coincidence(request)
        has_fixed = family.has_fixed(filling.sizes)
        if call is not None and not (has_fixed and call.is_resized):
            return call, family
        if (varying := family.what_varies(filling, request, resizes=not has_fixed)) is None:
            return None, family
        template = _Template(skeleton, *varying, request, self._with_fixed_sizes)
        family.templates = [template, *family.templates][:_MOST_TEMPLATES]
        return template.call(filling, request.shards), family

    def _by_coincidence(self, request: _Request) -> Call | None:
        """From the template of a larger skeleton, if this graph is a special case of that."""
        for family in self._families.values():
            is_larger = len(family.skeleton[0]) > len(request.structure[0])
            if family.templates and is_larger and family.context == request.context:
                filling = filling_for(family.skeleton, request.structure)
                if filling is not None and (call := family.call(filling, request.shards)):
                    return call
        return None


eager = Templates()
