"""The attention family on a GPU: scores are made a block at a time, and never leave registers.

A work-group owns a block of queries, and the keys and values stream past it under a running softmax
(Dao, 2023). The backward kernel has groups of two kinds: some own queries and give their gradient,
and some own keys and give theirs and the values'. Both compute the weights again. That is two more
products than with one kind, but no group adds to another's result, so runs agree to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import DotInstruction, Target
from minitensor.codegen.gpu.items import is_aligned, locate
from minitensor.codegen.gpu.teams import (
    Operand,
    Registers,
    Sums,
    is_on_tensor_cores,
    multiply_adds,
    team_for,
)
from minitensor.codegen.gpu.tiles import Arena, Fill, Pipeline, Stretch, Tile
from minitensor.codegen.loops.axes import count
from minitensor.codegen.loops.builder import (
    Builder,
    Loops,
    lane,
    stack,
    tree_reduce,
    unstack,
    work_item,
)
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv, round_up
from minitensor.uop.index import FALSE, ZERO, both
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import Dim, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Attention

_STAGES = 2
_MOST_SUMS = 128  # of gradients, in an item's registers
_MOST_REGISTERS = 176  # for those and the scores
_STATISTICS = ("top", "inverse", "mean")
_QUAD = 4  # the items that share a row


@dataclass(frozen=True)
class GroupAttention:
    dot: DotInstruction
    teams: int  # in a work-group
    blocks: int  # of rows, for each team
    streamed: int  # the keys, or queries, in a step
    copies: bool  # whether the target copies to shared memory in the background
    native: bool  # whether it has warps and EXP2_FAST

    @property
    def owned(self) -> int:
        return self.teams * self.blocks * self.dot.m

    def lower(self, kernel: Kernel) -> Loops:
        form, builder = _Form(kernel, self.dot), Builder(kernel.stores)
        counts = [ceildiv(count([form.ends(task)[0]]), self.owned) for task in form.tasks]
        groups = count(kernel.rows) * sum(counts)
        group, item = work_item(groups, self.teams * self.dot.items)
        entry, exists = locate(kernel.rows, group // sum(counts))
        arena, number = Arena(builder, form.shared_bytes(self)), group % sum(counts)
        for task, blocks in zip(form.tasks, counts, strict=True):
            # Under a causal mask the last queries have the most to do, so they start first.
            first = (number if _owns_keys(task) else blocks - 1 - number) * self.owned
            is_ours = both(both(number >= 0, number < blocks), first < form.ends(task)[0].src[0])
            for _ in builder.when(both(exists, is_ours)):
                arena.clear()
                kind = _Backward if form.facts.backward else _Forward
                kind(form, self, task, Point(builder, entry), item, first, arena).write()
            number -= blocks
        return Loops(builder.sink(), groups)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupAttention]:
        return _candidates(kernel, target)


Task = tuple[str, ...]  # the results that one kind of group gives


def _owns_keys(task: Task) -> bool:
    return task[0] in ("key", "value")


class _Form:
    """The kernel's operands and results by name, and the kinds of group that it takes."""

    def __init__(self, kernel: Kernel, dot: DotInstruction) -> None:
        call = kernel.stores[0].src[2].src[0]
        self.facts: Attention = call.arg
        self.operands = dict(zip(self.facts.operands, call.src, strict=True))
        self.stores = {
            self.facts.results[store.src[2].arg.position]: store for store in kernel.stores
        }
        self.query, self.key, feature, value_feature = kernel.columns
        lead = self.facts.lead(self.query.src[0], self.key.src[0])
        self.lead: Dim = self.operands.get("lead", lead)
        self.features = dict.fromkeys(("query", "key"), feature)
        self.features |= dict.fromkeys(("value", "gradient", "out"), value_feature)
        self.widths = {x: round_up(count([c]), max(dot.k, 8)) for x, c in self.features.items()}
        self.tasks: list[Task] = [("out",)]
        if self.facts.backward:
            theirs = tuple(name for name in ("key", "value") if name in self.stores)
            is_small = sum(self.widths[name] for name in theirs) <= 2 * _MOST_SUMS
            self.tasks = [theirs] if theirs and is_small else [(name,) for name in theirs]
            self.tasks += [("query",)] * ("query" in self.stores)

    def ends(self, task: Task) -> tuple[UOp, UOp]:
        """The counter that a group owns a block of, and the one that streams past."""
        return (self.key, self.query) if _owns_keys(task) else (self.query, self.key)

    def tiles(self, task: Task, config: GroupAttention) -> tuple[dict[str, Tile], dict[str, Tile]]:
        """Those that stay, and those that stream."""
        sides = [("query", "gradient")[: 1 + self.facts.backward], ("key", "value")]
        stay, stream = (
            {name: Tile(config.dot.operand, rows, self.widths[name]) for name in names}
            for names, rows in zip(
                sides[::-1] if _owns_keys(task) else sides,
                (config.owned, config.streamed),
                strict=True,
            )
        )
        if _owns_keys(task):
            stream |= dict.fromkeys(_STATISTICS, Tile(dtypes.float32, 1, config.streamed))
        return stay, stream

    def shared_bytes(self, config: GroupAttention) -> int:
        def needs(task: Task) -> int:
            stay, stream = (sum(x.nbytes for x in xs.values()) for xs in self.tiles(task, config))
            weights = Tile(config.dot.operand, config.owned, config.streamed).nbytes
            passed = 0 if is_on_tensor_cores(config.dot) else len(task) * weights
            quads = 0 if config.native else 2 * Tile(dtypes.float32, config.owned, _QUAD).nbytes
            return stay + _STAGES * stream + passed + quads * (not self.facts.backward)

        return round_up(max(map(needs, self.tasks)), 1024)

    def registers(self, config: GroupAttention) -> int:
        sums = max(sum(self.widths[name] for name in task) for task in self.tasks)
        scores = config.streamed * (3 if self.facts.backward else 1.5)
        extras = config.streamed * 2 * (self.facts.masked + self.facts.drops)
        return int(config.blocks * (sums + scores + extras) / 2)


def _candidates(kernel: Kernel, target: Target) -> Iterator[GroupAttention]:
    """Those that fit, the largest first. The last is the smallest, whether it fits or not."""
    narrow = kernel.stores[0].src[2].src[0].arg.narrow
    dots = [dot for dot in target.dots if dot.operand is narrow] or [multiply_adds(dtypes.float32)]
    lengths = [count([column]) for column in kernel.columns[:2]]
    for dot in dots:
        form, is_tensor = _Form(kernel, dot), is_on_tensor_cores(dot)
        shapes = [(2, 1), (1, 1)] if dot.reads_shared else [(4, 2), (4, 1), (2, 1), (1, 1)]
        steps = (64, 32, 16) if is_tensor else (32, 16, 8)
        for (teams, blocks), streamed in ((x, n) for x in shapes for n in steps):
            found = GroupAttention(
                dot, teams, blocks, streamed, bool(target.dots), target.native_maths
            )
            groups = count(kernel.rows) * ceildiv(lengths[0], found.owned) * len(form.tasks)
            is_smallest = (teams, blocks) == (1, 1) and dot is dots[-1]
            is_used = found.owned < 2 * lengths[0] and (groups >= target.units or found.owned <= 64)
            fits = (
                teams * dot.items <= target.group_size
                and form.shared_bytes(found) <= target.shared_bytes
                and form.registers(found) <= _MOST_REGISTERS * (1 if is_tensor else 0.75)
                and (streamed < 2 * lengths[1] or streamed == steps[-1])
            )
            if (fits and is_used) or (is_smallest and (fits or streamed == steps[-1])):
                yield found


def choose_group_attention(kernel: Kernel, target: Target) -> GroupAttention:
    return next(_candidates(kernel, target))


class _Group:
    """What all kinds of group share. Its rows are what it owns, and its columns what streams."""

    def __init__(
        self,
        form: _Form,
        config: GroupAttention,
        task: Task,
        point: Point,
        item: UOp,
        first: UOp,
        arena: Arena,
    ) -> None:
        self.form, self.config, self.task, self.point = form, config, task, point
        self.builder, self.item, self.first, self.arena = point.builder, item, first, arena
        self.facts, self.owns_keys = form.facts, _owns_keys(task)
        self.own, self.other = form.ends(task)
        self.team = team_for(self.builder, item, config.dot, config.blocks)
        stay, stream = form.tiles(task, config)
        self.stay = {name: arena.place(tile) for name, tile in stay.items()}
        self.stream = {name: arena.place(tile, _STAGES) for name, tile in stream.items()}

    def row(self, block: int, element: int) -> UOp:
        return self.first + self.team.number * self.team.height + self.team.row(block, element)

    def at_row(self, block: int, element: int) -> Point:
        row = self.row(block, element)
        return self.point.knowing({self.own: row}).gated(row < self.own.src[0])

    def diagonal(self, row: UOp) -> UOp:
        """The column in which a row meets the edge of the causal mask."""
        return row - self.form.lead if self.owns_keys else row + self.form.lead

    def _fill(self, name: str, tile: Tile, lines: Stretch) -> Fill:
        value = self.form.operands[name]
        if name in _STATISTICS:
            return Fill(tile, value, Stretch([]), lines)
        is_widened = value.op is Ops.CAST and value.src[0].dtype is tile.dtype
        value = value.src[0] if is_widened else value.cast(tile.dtype)
        return Fill(tile, value, lines, Stretch([self.form.features[name]]))

    def steps(self) -> Iterator[tuple[UOp, dict[str, Tile]]]:
        """The first column of each step, and its tiles. Steps that are all masked are left out."""
        config, start, end = self.config, ZERO, self.other.src[0]
        if self.facts.causal and self.owns_keys:
            # A whole number of steps in, since copies of the statistics must be aligned.
            start = self.diagonal(self.first).maximum(0) // config.streamed * config.streamed
        elif self.facts.causal:
            end = end.minimum(self.diagonal(self.first) + config.owned)
        steps = ceildiv((end - start).maximum(0), config.streamed)

        def fills(step: UOp) -> list[Fill]:
            lines = Stretch([self.other], start + step * config.streamed)
            return [self._fill(name, tile, lines) for name, tile in self.stream.items()]

        pipeline = Pipeline(self.point, self.item, _STAGES, config.copies, config.dot.reads_shared)
        owned = Stretch([self.own], self.first)
        pipeline.start(steps, fills, [self._fill(name, x, owned) for name, x in self.stay.items()])
        for step in self.builder.loop(steps):
            for stage in pipeline.step(step):
                tiles = {name: tile.staged(stage) for name, tile in self.stream.items()}
                yield start + step * config.streamed, tiles
        pipeline.drain()

    def products(self, names: tuple[str, str], tiles: dict[str, Tile]) -> Sums:
        """Starts each row's product with each column, of a query's and a key's operand."""
        own, other = names[::-1] if self.owns_keys else names
        left = Operand(self.stay[own], first=self.team.number * self.team.height)
        return self.team.multiply(
            self.team.zeros(self.config.streamed), left, Operand(tiles[other])
        )

    def element(self, name: str, first: UOp, block: int, element: int) -> UOp:
        """Of the mask, or of what dropout keeps."""
        column = first + self.team.column(element)
        point = self.at_row(block, element).knowing({self.other: column})
        return point.gated(column < self.other.src[0]).values([self.form.operands[name]])[0]

    def masked(self, scores: Sums, first: UOp) -> Sums:
        """Minus infinity where a key is not seen. A mask that is added wants scaled scores."""

        def by_mask(score: UOp, block: int, element: int) -> UOp:
            mask = self.element("mask", first, block, element)
            return mask.where(score, -math.inf) if mask.dtype is dtypes.bool else score + mask

        def by_position(score: UOp, block: int, element: int) -> UOp:
            row, start = self.diagonal(self.row(block, element)), first + self.team.column(0)
            offset = self.team.column(element) - self.team.column(0)
            if self.owns_keys:
                return (row - start <= offset).where(score, -math.inf)
            end = self.other.src[0].minimum(row + 1) if self.facts.causal else self.other.src[0]
            return (offset < end - start).where(score, -math.inf)

        scores = self.team.each(scores, by_mask) if self.facts.masked else scores
        last, keys = first + self.config.streamed - 1, self.form.key.src[0]
        if self.owns_keys:
            end = self.diagonal(self.first) + self.config.owned
            at_edge = first < end if self.facts.causal else FALSE
        elif self.facts.causal:
            at_edge = last >= keys.minimum(self.diagonal(self.first) + 1)
        else:
            is_even = keys.op is Ops.CONST and keys.arg % self.config.streamed == 0
            at_edge = FALSE if is_even else last >= keys
        held = Registers(self.builder, scores)
        for _ in self.builder.when(at_edge):
            held.set(self.team.each(held.get(), by_position))
        return held.get()

    def dropped(self, values: Sums, first: UOp) -> Sums:
        def drop(x: UOp, block: int, element: int) -> UOp:
            kept = self.element("kept", first, block, element)
            return kept.where(x * self.facts.dropout_scale, 0.0)

        return self.team.each(values, drop) if self.facts.drops else values

    def power(self, exponent: UOp, scale: float = 1.0) -> UOp:
        """`exp(exponent * scale)`, of an exponent that is not positive."""
        bits = exponent * (scale * math.log2(math.e))
        return bits.alu(Ops.EXP2_FAST if self.config.native else Ops.EXP2)

    def store(self, name: str, sums: Sums) -> None:
        store, feature = self.form.stores[name], self.form.features[name]
        width = 2 if is_aligned(store, feature, 2) else 1
        for number, block in enumerate(sums):
            for half in (0, 2):
                for _ in self.builder.when((row := self.at_row(number, half)).gate):
                    for n in (n for n in range(0, len(block), width) if n & 2 == half):
                        column = self.team.column(n)
                        value = stack(block[n : n + 2]) if width > 1 else block[n]
                        known = {
                            **row.known,
                            feature: column,
                            store.src[2]: value.cast(store.src[2].dtype),
                        }
                        point = Point(self.builder, known, gate=column < feature.src[0])
                        (point.across(feature, width) if width > 1 else point).store([store])


def _halves(sums: Sums) -> Iterator[list[UOp]]:
    """An item's elements of each of its rows."""
    for block in sums:
        for half in (0, 2):
            yield [value for n, value in enumerate(block) if n & 2 == half]


def _own_row(block: int, element: int) -> int:
    """Which of an item's rows an element is in."""
    return 2 * block + element // 2 % 2


class _Forward(_Group):
    def write(self) -> None:
        builder, team, rows = self.builder, self.team, 2 * self.config.blocks
        # Unless a mask adds to them, the scores are scaled only inside the power.
        is_added = self.facts.masked and self.form.operands["mask"].dtype is not dtypes.bool
        scale = 1.0 if is_added else self.facts.scale
        sums = Registers(builder, team.zeros(self.form.widths["out"]))
        start = [[UOp.const(x, dtypes.float32)] * rows for x in (-math.inf, 0.0)]
        running = Registers(builder, start)
        for first, tiles in self.steps():
            (scores,) = team.wait(self.products(("query", "key"), tiles))
            if is_added:
                scores = team.each(scores, lambda x, *_: x * self.facts.scale)
            scores, (before, totals) = self.masked(scores, first), running.get()
            best = [
                tree_reduce([old, *row], Ops.MAX)
                for old, row in zip(before, _halves(scores), strict=True)
            ]
            tops = self._over_quads(best, Ops.MAX)
            finite = [_finite(top) for top in tops]
            factors = [
                self.power(old - top, scale) for old, top in zip(before, finite, strict=True)
            ]
            weights = team.each(
                scores,
                lambda x, *at, finite=finite: self.power(x - finite[_own_row(*at)], scale),
            )
            triples = zip(totals, factors, _halves(weights), strict=True)
            running.set(
                [tops, [x.fma(factor, tree_reduce(row, Ops.ADD)) for x, factor, row in triples]]
            )
            shrunk = team.each(
                sums.get(), lambda x, *at, factors=factors: x * factors[_own_row(*at)]
            )
            left = team.as_factor(self.dropped(weights, first), self.arena)
            sums.set(
                *team.wait(team.multiply(shrunk, left, Operand(tiles["value"], transposed=True)))
            )

        tops, totals = running.get()
        inverses = [x.eq(0.0).where(0.0, 1.0 / x) for x in self._over_quads(totals, Ops.ADD)]
        for name, values in (("top", [_finite(x) * scale for x in tops]), ("inverse", inverses)):
            for number, value in enumerate(values if name in self.form.stores else ()):
                store, point = self.form.stores[name], self.at_row(number // 2, number % 2 * 2)
                point.gated(self.item % _QUAD < 1).knowing({store.src[2]: value}).store([store])
        if "out" in self.form.stores:
            self.store("out", team.each(sums.get(), lambda x, *at: x * inverses[_own_row(*at)]))

    def _over_quads(self, values: list[UOp], op: Ops) -> list[UOp]:
        builder, team = self.builder, self.team
        if self.config.native:
            return [builder.all_reduce(value, op, _QUAD) for value in values]
        tile = self.arena.place(Tile(dtypes.float32, self.config.owned, _QUAD))
        rows = [team.number * team.height + team.row(n // 2, n % 2 * 2) for n in range(len(values))]
        for row, value in zip(rows, values, strict=True):
            builder.store(tile.memory, tile.at(row, self.item % _QUAD), value)
        builder.barrier(self.item)
        quads = (builder.load(tile.memory, tile.at(row, 0), (_QUAD,)) for row in rows)
        return [tree_reduce(unstack(quad), op) for quad in quads]


def _finite(top: UOp) -> UOp:
    """What is subtracted from the scores of a query that has seen no key yet."""
    return top.eq(-math.inf).where(0.0, top)


class _Backward(_Group):
    def write(self) -> None:
        team, scale = self.team, self.facts.scale
        sums = {
            name: Registers(self.builder, team.zeros(self.form.widths[name])) for name in self.task
        }
        # What each gradient sums up, under the weights or under the scores' gradient.
        summed = {"query": "key", "key": "query", "value": "gradient"}
        for first, tiles in self.steps():
            products = [self.products(("query", "key"), tiles)]
            if self.task != ("value",):
                products.append(self.products(("gradient", "value"), tiles))
            scores, *slopes = team.wait(*products)
            factors = self._weigh(team.each(scores, lambda x, *_: x * scale), slopes, first, tiles)
            started = [
                team.multiply(
                    sums[name].get(),
                    team.as_factor(factors[name != "value"], self.arena),
                    Operand(tiles[summed[name]], transposed=True),
                )
                for name in self.task
            ]
            for held, totals in zip(sums.values(), team.wait(*started), strict=True):
                held.set(totals)
        for name, held in sums.items():
            totals = held.get()
            self.store(
                name, totals if name == "value" else team.each(totals, lambda x, *_: x * scale)
            )

    def _weigh(
        self, scores: Sums, slopes: list[Sums], first: UOp, tiles: dict[str, Tile]
    ) -> list[Sums]:
        """The weights that dropout keeps; and from the weights' gradient, if given, the scores'."""

        def statistic(name: str, block: int, element: int) -> UOp:
            if not self.owns_keys:
                return self.at_row(block, element).values([self.form.operands[name]])[0]
            at = tiles[name].at(0, self.team.column(element & ~1))
            return lane(UOp(Ops.LOAD, dtypes.float32, (memory[name], at), (2,)), element % 2)

        def weight(score: UOp, *at: int) -> UOp:
            return self.power(score - statistic("top", *at)) * statistic("inverse", *at)

        def slope(x: UOp, block: int, element: int) -> UOp:
            return weights[block][element] * (x - statistic("mean", block, element))

        scores = self.masked(scores, first)
        memory = {name: self.builder.latest(tile.memory) for name, tile in tiles.items()}
        weights = self.team.each(scores, weight)
        by_scores = (self.team.each(self.dropped(x, first), slope) for x in slopes)
        return [self.dropped(weights, first), *by_scores]
