"""The attention family: scores are made a block at a time, and never leave the cache.

Vectors run along the queries. So a softmax's maximum and sum need no work across lanes, and keys
and values are broadcast, with no transposing. The forward kernel keeps a running softmax (Milakov
and Gimelshein, 2018). The backward kernel computes the weights again from its statistics. Under a
causal mask, both skip the keys that no query of a block can see.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.tiles import Square, Tile, tile_cycles, tile_shapes
from minitensor.codegen.loops.axes import accesses, count, counters_in, extent, stride
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, share
from minitensor.codegen.loops.maths import exp_of_negative
from minitensor.codegen.loops.nest import Nest, pieces, sweep, vector_at
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv, round_up
from minitensor.uop import tensors
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import Dim, UOp, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Attention

_PART_MULTIPLIES = 1 << 16  # less than this is not worth waking a thread for
_KEPT_ELEMENTS = 1 << 20  # of one entry's keys and values

Operand = Callable[[UOp, UOp], UOp]


@dataclass(frozen=True)
class AttentionConfig:
    lanes: int
    rows: int  # of the register tile
    vectors: int  # of the register tile, which is as wide as a block of queries
    key_tiles: int  # in a block of keys

    def lower(self, kernel: Kernel) -> Loops:
        writer = _Backward if _call(kernel).arg.backward else _Forward
        return writer(kernel, self).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[AttentionConfig]:
        for key_tiles in (ceildiv(self.key_tiles, 2), 2 * self.key_tiles):
            yield dataclasses.replace(self, key_tiles=key_tiles)
        for rows, vectors in _tiles_by_cost(kernel, target, self.lanes)[:6]:
            yield dataclasses.replace(self, rows=rows, vectors=vectors)


def _call(kernel: Kernel) -> UOp:
    return kernel.stores[0].src[2].src[0]


def _put(point: Point, store: UOp, value: UOp) -> None:
    point.knowing({store.src[2]: value.cast(store.src[2].dtype)}).store([store])


def _tiles_by_cost(kernel: Kernel, target: Target, lanes: int) -> list[tuple[int, int]]:
    queries, keys, width, value_width = (count([column]) for column in kernel.columns)

    def cycles(tile: tuple[int, int]) -> float:
        form = _call(kernel).arg
        seen = max(form.lead(queries, keys), 0) + (queries + tile[1] * lanes) // 2
        seen = min(keys, seen) if form.causal else keys
        steps = ceildiv(seen, tile[0]) * width + ceildiv(value_width, tile[0]) * seen
        return float(ceildiv(queries, tile[1] * lanes) * steps * tile_cycles(*tile))

    return sorted(tile_shapes(target), key=cycles)


def choose_attention(kernel: Kernel, target: Target) -> AttentionConfig:
    lanes = target.lanes(_call(kernel).dtype)
    rows, vectors = _tiles_by_cost(kernel, target, lanes)[0]
    return AttentionConfig(lanes, rows, vectors, ceildiv(64, rows))


class _Lines:
    """Scratch memory as lines of a few vectors."""

    def __init__(self, writer: _Writer, lines: int, vectors: int | None = None) -> None:
        self._builder, self._lanes = writer.builder, writer.lanes
        self.vectors = vectors or writer.config.vectors
        self._memory = writer.builder.scratch(writer.dtype, lines * self.vectors * self._lanes)

    def _at(self, line: Dim, vector: Dim) -> Dim:
        return (line * self.vectors + vector) * self._lanes

    def __getitem__(self, key: tuple[Dim, Dim]) -> UOp:
        return self._builder.load(self._memory, self._at(*key), (self._lanes,))

    def __setitem__(self, key: tuple[Dim, Dim], value: UOp) -> None:
        self._builder.store(self._memory, self._at(*key), value.expand((self._lanes,)))

    def scalar(self, line: UOp, position: UOp) -> UOp:
        return self._builder.load(self._memory, self._at(line, 0) + position)

    def fill(self, lines: Dim, value: float) -> None:
        for line in self._builder.loop(lines):
            for vector in self._builder.loop(self.vectors):
                self[line, vector] = UOp.const(value, self._memory.dtype)


class _Writer:
    """What the two kernels share. Queries past the end repeat the last one, and are not stored."""

    def __init__(self, kernel: Kernel, config: AttentionConfig) -> None:
        self.kernel, self.config, self.lanes = kernel, config, config.lanes
        self.builder = Builder(kernel.stores)
        call = _call(kernel)
        self.form: Attention = call.arg
        self.dtype = call.dtype
        self.operands = dict(zip(self.form.operands, call.src, strict=True))
        self.stores = {
            self.form.results[store.src[2].arg.position]: store for store in kernel.stores
        }
        self.query, self.key, self.feature, self.value_feature = kernel.columns
        self.lead = self.operands.get("lead", self.form.lead(self.query.src[0], self.key.src[0]))
        self.block_queries = config.vectors * config.lanes
        self.block_keys = config.key_tiles * config.rows
        self.entries = Nest(kernel.rows, 1)
        self.square = Square(self.builder, self.dtype, self.lanes)
        self.queries = self.lines_for(self.feature)
        self.scores, self.mask, self.kept = (_Lines(self, self.block_keys) for _ in range(3))
        # As for padding: all queries have the same mask, so it needs no transposing.
        self.masks_by_key = self.form.masked and self.query not in counters_in(
            self.operands["mask"]
        )
        self.features = {"key": self.feature, "value": self.value_feature}
        # Keys and values are copied if they have 16 bits, or lie far apart and are read often.
        # If there is room, the copies stay for the entry's other blocks of queries.
        size = count([self.key]) * sum(count([x]) for x in self.features.values())
        self.keeps = size <= _KEPT_ELEMENTS and count([self.query]) >= 4 * self.block_queries
        lines = round_up(count([self.key]), self.block_keys) if self.keeps else self.block_keys
        self.copies = {
            name: _Lines(self, lines, ceildiv(count([feature]), self.lanes))
            for name, feature in self.features.items()
            if self.operands[name].op is Ops.CAST or (self.keeps and self._is_spread(name))
        }
        self.copied = self.builder.registers(dtypes.index, ())  # how many keys are kept

    def _is_spread(self, name: str) -> bool:
        steps = (stride(load, self.key) for load in accesses(self.operands[name]))
        return any(step != count([self.features[name]]) for step in steps)

    def start_entry(self) -> None:
        if self.keeps and self.copies:
            self.builder.store(self.copied, 0, ZERO)

    def lines_for(self, counter: UOp, vectors: int | None = None) -> _Lines:
        """A line for each value of a counter, and for the rows of a last tile that pass its end."""
        return _Lines(self, round_up(count([counter]), self.config.rows), vectors)

    def loops(self, units: Dim) -> Loops:
        work = count([*self.kernel.rows, self.query, self.key, self.feature])
        parts = max(1, min(upper(units), MOST_PARTS, work // _PART_MULTIPLIES))
        return Loops(self.builder.sink(), parts)

    def pack(
        self, into: _Lines, operand: UOp, point: Point, along: UOp, start: Dim, length: Dim
    ) -> None:
        """A line of `into` for each value of `along`, with the block's queries in its lanes."""
        builder, lanes, first = self.builder, self.lanes, point.known[self.query]
        for vector in builder.loop(self.config.vectors):
            for step in builder.loop(ceildiv(length, lanes)):
                for line in builder.loop(lanes):
                    query = (first + vector * lanes + line).minimum(self.query.src[0] - 1)
                    here = point.knowing({self.query: query, along: start + step * lanes})
                    for inside in vector_at(here, along, lanes, aligned=start == 0):
                        self.square.put(line, inside.values([operand])[0])
                self.square.transpose()
                for line in builder.loop((length - step * lanes).minimum(lanes)):
                    into[step * lanes + line, vector] = self.square.get(line)

    def unpack(self, store: UOp, point: Point, along: UOp, value: Operand) -> None:
        """The inverse of `pack`: stores `value(line, vector)` for the block's queries."""
        builder, lanes, first = self.builder, self.lanes, point.known[self.query]
        queries = self.queries_in(point)
        for vector in builder.loop(ceildiv(queries, lanes)):
            for step in builder.loop(ceildiv(along.src[0], lanes)):
                for line in builder.loop((along.src[0] - step * lanes).minimum(lanes)):
                    self.square.put(line, value(step * lanes + line, vector))
                self.square.transpose()
                for line in builder.loop((queries - vector * lanes).minimum(lanes)):
                    query = first + vector * lanes + line
                    here = point.knowing({self.query: query, along: step * lanes})
                    for inside in vector_at(here, along, lanes):
                        _put(inside, store, self.square.get(line))

    def queries_in(self, point: Point) -> UOp:
        return (self.query.src[0] - point.known[self.query]).minimum(self.block_queries)

    def key_blocks(self, point: Point) -> Iterator[tuple[UOp, UOp]]:
        """The first key and the number of keys of each block, with its raw scores computed."""
        end = self.key.src[0]
        if self.form.causal:  # in whole tiles, so that only the last key is ever repeated
            seen = (point.known[self.query] + self.block_queries + self.lead).maximum(0)
            end = end.minimum(round_up(seen, self.config.rows))
        for block in self.builder.loop(ceildiv(end, self.block_keys)):
            first = block * self.block_keys
            keys = (end - first).minimum(self.block_keys)
            for name, into in (("mask", self.mask), ("kept", self.kept)):
                if name in self.operands and not (name == "mask" and self.masks_by_key):
                    operand = self.operands[name].cast(self.dtype)
                    operand = operand * self.form.dropout_scale if name == "kept" else operand
                    self.pack(into, operand, point, self.key, first, keys)
            self._copy(point, first, keys)
            self.by_keys(self.scores, "key", self.feature, self.queries, point, first, keys)
            self._apply_masks(point, first, keys)
            yield first, keys

    def _copy(self, point: Point, first: UOp, keys: UOp) -> None:
        if not self.copies:
            return
        builder = self.builder
        done = (builder.load(self.copied, 0) - first).maximum(0) if self.keeps else ZERO
        for step in builder.loop(keys - done):
            here = point.knowing({self.key: first + done + step})
            for name, lines in self.copies.items():
                feature, line = self.features[name], self._line(first, done + step)
                for inside, at in sweep(here, feature, feature.src[0], self.lanes):
                    value = inside.knowing({feature: at}).values([self.operands[name]])[0]
                    lines[line, at // self.lanes] = value
        if self.keeps:
            builder.store(self.copied, 0, first + keys.maximum(done))

    def _line(self, first: UOp, row: UOp) -> UOp:
        return first + row if self.keeps else row

    def element(self, name: str, point: Point, first: UOp, row: UOp, feature: UOp, at: UOp) -> UOp:
        if name in self.copies:
            return self.copies[name].scalar(self._line(first, row), at)
        return point.knowing({self.key: first + row, feature: at}).values([self.operands[name]])[0]

    def by_keys(
        self,
        into: _Lines,
        name: str,
        feature: UOp,
        lines: _Lines,
        point: Point,
        first: UOp,
        keys: UOp,
    ) -> None:
        """Each key's or value's product with each query's line."""

        def scalar(row: UOp, at: UOp) -> UOp:
            return self.element(name, point, first, row.minimum(keys - 1), feature, at)

        for row, vector, total in self.product(keys, feature.src[0], scalar, lines):
            into[row, vector] = total

    def over_keys(
        self, name: str, feature: UOp, lines: _Lines, point: Point, first: UOp, keys: UOp
    ) -> Iterator[tuple[UOp, Dim, UOp]]:
        """For each feature, the block's keys or values summed with the weights in `lines`."""

        def scalar(row: UOp, at: UOp) -> UOp:
            return self.element(name, point, first, at, feature, row.minimum(feature.src[0] - 1))

        return self.product(feature.src[0], keys, scalar, lines)

    def product(
        self, height: UOp, depth: UOp, scalar: Operand, lines: _Lines
    ) -> Iterator[tuple[UOp, Dim, UOp]]:
        """Each row, vector and value of `scalar(row, at) * lines[at]`, summed over `at`."""
        builder, rows = self.builder, self.config.rows
        groups = ceildiv(lines.vectors, self.config.vectors)
        vectors = lines.vectors // groups
        for step in builder.loop(ceildiv(height, rows)):
            for group in builder.loop(groups):
                tile = Tile(builder, self.dtype, rows, vectors, self.lanes)
                for at in builder.loop(depth):
                    line = [lines[at, group * vectors + n] for n in range(vectors)]
                    tile.add((scalar(step * rows + row, at) for row in range(rows)), line)
                for row, n, total in tile.totals():
                    yield step * rows + row, group * vectors + n, total

    def _apply_masks(self, point: Point, first: UOp, keys: UOp) -> None:
        builder, vectors, query = self.builder, range(self.config.vectors), point.known[self.query]
        for row in builder.loop(keys if self.form.masked else 0):
            operand, of_key = self.operands["mask"], point.knowing({self.key: first + row})
            shared = of_key.values([operand.cast(self.dtype)])[0] if self.masks_by_key else None
            for vector in vectors:
                score = self.scores[row, vector]
                mask = self.mask[row, vector] if shared is None else shared
                is_bool = operand.dtype is dtypes.bool
                self.scores[row, vector] = (
                    mask.eq(0.0).where(-math.inf, score) if is_bool else score + mask
                )
        seen = (query + self.lead + 1 - first).maximum(0)  # by all of the block's queries
        for step in builder.loop(keys - seen if self.form.causal else 0):
            for vector in vectors:
                ahead = first + seen + step - self.lead - query - vector * self.lanes
                ahead = ahead.maximum(0).minimum(self.lanes).cast(dtypes.int32)
                is_hidden = tensors.iota(self.lanes, dtypes.int32) < ahead
                self.scores[seen + step, vector] = is_hidden.where(
                    -math.inf, self.scores[seen + step, vector]
                )

    def prefetch_keys(self, point: Point, key: UOp) -> None:
        """Asks for a key and a value of the next block."""
        for name, feature in self.features.items():
            if name not in self.copies or not self.keeps:
                here = point.knowing({self.key: key, feature: ZERO})
                line = here.across(feature, count([feature]))
                line.prefetch(accesses(self.operands[name]), self.key, self.block_keys)

    def dropped(self, weight: UOp, row: UOp, vector: Dim) -> UOp:
        return weight * self.kept[row, vector] if "kept" in self.operands else weight

    def pack_queries(self, point: Point) -> UOp:
        scaled = self.operands["query"] * self.form.scale
        self.pack(self.queries, scaled, point, self.feature, 0, self.feature.src[0])
        return scaled

    def per_query(self, point: Point) -> Iterator[tuple[UOp, Point]]:
        """Each vector of the block's queries that exists, by its number."""
        for vector in self.builder.loop(ceildiv(self.queries_in(point), self.lanes)):
            here = point.knowing({self.query: point.known[self.query] + vector * self.lanes})
            for inside in vector_at(here, self.query, self.lanes):
                yield vector, inside


def _finite(top: UOp) -> UOp:
    """What is subtracted from the scores of a query that has seen no key yet."""
    return top.eq(-math.inf).where(0.0, top)


class _Forward(_Writer):
    def write(self) -> Loops:
        builder, blocks = self.builder, pieces(extent(self.query), self.block_queries)
        self.sums = self.lines_for(self.value_feature)
        self.top, self.total, self.factor = (_Lines(self, 1) for _ in range(3))
        first, end = share(self.entries.blocks * blocks)
        for step in builder.loop(end - first):
            start = (first + step) % blocks * self.block_queries
            for _ in builder.when((step < 1) | (start < 1)):
                self.start_entry()
            for entry, _ in self.entries.visit(Point(builder), (first + step) // blocks):
                for _ in builder.when(start < self.query.src[0]):
                    self._block(entry.knowing({self.query: start}))
        return self.loops(self.entries.blocks * blocks)

    def _block(self, point: Point) -> None:
        self.pack_queries(point)
        self.sums.fill(self.value_feature.src[0], 0.0)
        self.top.fill(1, -math.inf)
        self.total.fill(1, 0.0)
        for first, keys in self.key_blocks(point):
            self._softmax(point, first, keys)
            weighted = self.over_keys("value", self.value_feature, self.scores, point, first, keys)
            for row, vector, total in weighted:
                self.sums[row, vector] = self.sums[row, vector].fma(self.factor[0, vector], total)

        for vector in self.builder.loop(self.config.vectors):
            total = self.total[0, vector]
            self.top[0, vector] = _finite(self.top[0, vector])
            self.factor[0, vector] = total.eq(0.0).where(0.0, 1.0 / total)
        for name, lines in (("top", self.top), ("inverse", self.factor)):
            if (store := self.stores.get(name)) is not None:
                for vector, inside in self.per_query(point):
                    _put(inside, store, lines[0, vector])
        if "out" in self.stores:
            self.unpack(
                self.stores["out"],
                point,
                self.value_feature,
                lambda line, vector: self.sums[line, vector] * self.factor[0, vector],
            )

    def _softmax(self, point: Point, first: UOp, keys: UOp) -> None:
        """Turns the scores into weights, and finds the factor that the earlier sums shrink by."""
        builder, shape = self.builder, (self.lanes,)
        vectors = range(self.config.vectors)
        bests, totals = ([builder.registers(self.dtype, shape) for _ in vectors] for _ in range(2))
        for vector in vectors:
            builder.store(bests[vector], 0, self.top[0, vector])
            builder.store(totals[vector], 0, UOp.const(0, self.dtype).expand(shape))
        for row in builder.loop(keys):
            for vector, best in enumerate(bests):
                score, so_far = self.scores[row, vector], builder.load(best, 0, shape)
                # A NaN loses here, but reaches the result through its weight.
                builder.store(best, 0, (score > so_far).where(score, so_far))
        tops = [builder.load(best, 0, shape) for best in bests]
        for row in builder.loop(keys):
            self.prefetch_keys(point, first + row)
            for vector, (top, total) in enumerate(zip(tops, totals, strict=True)):
                weight = exp_of_negative(self.scores[row, vector] - _finite(top))
                builder.store(total, 0, builder.load(total, 0, shape) + weight)
                self.scores[row, vector] = self.dropped(weight, row, vector)
        for vector, (top, total) in enumerate(zip(tops, totals, strict=True)):
            self.factor[0, vector] = factor = exp_of_negative(self.top[0, vector] - _finite(top))
            self.top[0, vector] = top
            self.total[0, vector] = self.total[0, vector].fma(factor, builder.load(total, 0, shape))


class _Sums:
    """The gradient of the keys or the values, which every block of queries adds to."""

    def __init__(self, writer: _Backward, store: UOp, feature: UOp) -> None:
        self._writer, self._store, self._feature = writer, store, feature
        vectors = ceildiv(count([feature]), writer.lanes)
        vectors = round_up(vectors, ceildiv(vectors, writer.config.vectors))  # equal tiles
        self._factors = _Lines(writer, writer.block_queries, vectors)
        self._sums = writer.lines_for(writer.key, vectors)

    def clear(self) -> None:
        self._factors.fill(self._writer.block_queries, 0.0)
        self._sums.fill(self._writer.key.src[0], 0.0)

    def _vectors(self, point: Point) -> Iterator[tuple[Point, UOp]]:
        lanes = self._writer.lanes
        for inside, at in sweep(point, self._feature, self._feature.src[0], lanes):
            yield inside.knowing({self._feature: at}), at // lanes

    def pack(self, operand: UOp, point: Point) -> None:
        writer = self._writer
        for line in writer.builder.loop(writer.queries_in(point)):
            here = point.knowing({writer.query: point.known[writer.query] + line})
            for inside, vector in self._vectors(here):
                self._factors[line, vector] = inside.values([operand])[0]

    def add(self, weights: _Lines, point: Point, first: UOp, keys: UOp) -> None:
        queries = self._writer.queries_in(point)
        products = self._writer.product(keys, queries, weights.scalar, self._factors)
        for row, vector, total in products:
            self._sums[first + row, vector] += total

    def store(self, entry: Point) -> None:
        key = self._writer.key
        for line in self._writer.builder.loop(key.src[0]):
            for inside, vector in self._vectors(entry.knowing({key: line})):
                _put(inside, self._store, self._sums[line, vector])


class _Backward(_Writer):
    """A thread takes a whole batch entry, because all its queries add to the same keys."""

    def write(self) -> Loops:
        builder = self.builder
        self.gradients, self.sums = self.lines_for(self.value_feature), self.lines_for(self.feature)
        self.slopes = _Lines(self, self.block_keys)  # the gradient of the scores
        self.statistics = {name: _Lines(self, 1) for name in ("top", "inverse", "mean")}
        self.shared = {
            name: _Sums(self, self.stores[name], feature)
            for name, feature in (("key", self.feature), ("value", self.value_feature))
            if name in self.stores
        }
        first, end = share(self.entries.blocks)
        for step in builder.loop(end - first):
            for entry, _ in self.entries.visit(Point(builder), first + step):
                self.start_entry()
                for sums in self.shared.values():
                    sums.clear()
                for block in builder.loop(ceildiv(self.query.src[0], self.block_queries)):
                    self._block(entry.knowing({self.query: block * self.block_queries}))
                for sums in self.shared.values():
                    sums.store(entry)
        return self.loops(self.entries.blocks)

    def _block(self, point: Point) -> None:
        gradient, width = self.operands["gradient"], self.value_feature.src[0]
        factors = {"key": self.pack_queries(point), "value": gradient}
        self.pack(self.gradients, gradient, point, self.value_feature, 0, width)
        for name, sums in self.shared.items():
            sums.pack(factors[name], point)
        for name, lines in self.statistics.items():
            lines.fill(1, 0.0)
            for vector, inside in self.per_query(point):
                lines[0, vector] = inside.values([self.operands[name]])[0]
        self.sums.fill(self.feature.src[0], 0.0)

        for first, keys in self.key_blocks(point):
            self.by_keys(
                self.slopes, "value", self.value_feature, self.gradients, point, first, keys
            )
            self._weigh(keys)
            for name, sums in self.shared.items():
                sums.add(self.slopes if name == "key" else self.scores, point, first, keys)
            if "query" in self.stores:
                pulled = self.over_keys("key", self.feature, self.slopes, point, first, keys)
                for row, number, total in pulled:
                    self.sums[row, number] += total
        if "query" in self.stores:
            self.unpack(
                self.stores["query"],
                point,
                self.feature,
                lambda line, vector: self.sums[line, vector] * self.form.scale,
            )

    def _weigh(self, keys: UOp) -> None:
        """Turns the scores into weights, and the weights' gradient into the scores'."""
        for vector in self.builder.loop(self.config.vectors):
            top, inverse, mean = (lines[0, vector] for lines in self.statistics.values())
            for row in self.builder.loop(keys):
                weight = exp_of_negative(self.scores[row, vector] - top) * inverse
                slope = self.dropped(self.slopes[row, vector], row, vector)
                self.slopes[row, vector] = weight * (slope - mean)
                self.scores[row, vector] = self.dropped(weight, row, vector)
