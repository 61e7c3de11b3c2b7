/* Finds races on shared memory.
 *
 * Each cell remembers its last write and the reads since, with the time of each. Two accesses by
 * different threads are ordered only if the threads have met at a barrier in between. So a race
 * is found whichever thread happens to run first, and lanes of one warp count as separate threads.
 */
#pragma once

#include "machine.h"

enum { SEVERAL_WRITERS = 0x7fff };
#define IN_FLIGHT UINT32_MAX /* the time of a cp.async that has not been waited for */

#define EACH_CELL(cell, address, size) \
    for (Cell *cell = block->cells + ((address) >> block->launch->cell_shift), \
              *end_ = cell + ((size) >> block->launch->cell_shift); cell < end_; cell++)

/* Whether what `thread` did at `time` is ordered before what all of `lanes` do now. */
static bool ordered(const Warp *warp, u32 lanes, u32 thread, u32 time) {
    if (thread == SEVERAL_WRITERS) return false;
    if (time < warp->met_warp[thread / LANES]) return true;
    if (thread / LANES != warp->index) return false;
    EACH_LANE(lane, lanes & ~(1u << thread % LANES))
        if (time >= warp->met_lane[lane][thread % LANES]) return false;
    return true;
}

/* A warp whose read is not ordered before what `lanes` do now, or -1. */
static s32 unordered_reader(const Warp *warp, u32 lanes, const Reads *reads) {
    EACH_LANE(other, reads->warps) {
        if (reads->time < warp->met_warp[other]) continue;
        if (other != warp->index) return other;
        EACH_LANE(lane, reads->lanes)
            if (!ordered(warp, lanes, other * LANES + lane, reads->time)) return other;
    }
    return -1;
}

static u64 address_of(const Block *block, const Cell *cell) {
    return (u64)(cell - block->cells) << block->launch->cell_shift;
}

__attribute__((noreturn, cold))
static void race(Block *block, Warp *warp, u32 lanes, const Cell *cell, const char *how, u32 who) {
    char text[160];
    snprintf(text, sizeof text, how, who);
    fault(block, warp, __builtin_ctz(lanes), "race on shared memory at %#llx: %s",
          (unsigned long long)address_of(block, cell), text);
}

static void check_last_write(Block *block, Warp *warp, u32 lanes, const Cell *cell) {
    if (cell->written == IN_FLIGHT)
        race(block, warp, lanes, cell,
             "a cp.async of thread %u writes it, and has not been waited for", cell->writer);
    if (cell->writer == SEVERAL_WRITERS)
        race(block, warp, lanes, cell, "atomics changed it, with no barrier since", 0);
    if (!ordered(warp, lanes, cell->writer, cell->written))
        race(block, warp, lanes, cell, "thread %u wrote it, with no barrier since", cell->writer);
}

static void check_last_writes(Block *block, Warp *warp, u32 lanes, u32 address, u32 size) {
    EACH_CELL(cell, address, size)
        if (cell->written >= block->last_barrier) check_last_write(block, warp, lanes, cell);
}

INLINE void check_reads(Block *block, Warp *warp, u32 lanes, const Cell *cell, const Reads *reads) {
    s32 reader = reads->time < block->last_barrier ? -1 : unordered_reader(warp, lanes, reads);
    if (reader >= 0)
        race(block, warp, lanes, cell,
             "another thread, in warp %u, read it, with no barrier since", reader);
}

INLINE void record_read(Block *block, Warp *warp, u32 lanes, Reads *reads) {
    if (reads->time != block->now) {
        if (reads->time < block->last_barrier || unordered_reader(warp, lanes, reads) < 0)
            reads->warps = reads->lanes = 0;
        reads->time = block->now;
    }
    reads->warps |= 1u << warp->index;
    reads->lanes |= lanes;
}

/* Accesses are aligned, so one lies within a chunk or, with 32 bytes, is two whole ones. */
#define EACH_CHUNK(chunk, address, size) \
    for (Chunk *chunk = block->chunks + (address) / CHUNK_BYTES, \
               *last_ = chunk + ((size) > CHUNK_BYTES); chunk <= last_; chunk++)

INLINE void note_read(Block *block, Warp *warp, u32 lanes, u32 address, u32 size) {
    EACH_CHUNK(chunk, address, size) {
        if (chunk->written >= block->last_barrier || chunk->copies)
            check_last_writes(block, warp, lanes, address, size);
        if (size >= CHUNK_BYTES) record_read(block, warp, lanes, &chunk->reads);
    }
    if (size < CHUNK_BYTES)
        EACH_CELL(cell, address, size) record_read(block, warp, lanes, &cell->reads);
}

enum Write { PLAIN, ATOMIC, ASYNCHRONOUS };

INLINE void note_write(Block *block, Warp *warp, u32 lane, u32 address, u32 size, enum Write how) {
    u32 lanes = 1u << lane;
    EACH_CHUNK(chunk, address, size) {
        const Cell *cell = block->cells + (address >> block->launch->cell_shift);
        if (chunk->wgmma_readers)
            race(block, warp, lanes, cell, "a wgmma reads it, and has not been waited for", 0);
        check_reads(block, warp, lanes, cell, &chunk->reads);
        chunk->written = block->now;
        chunk->copies += how == ASYNCHRONOUS;
        chunk->fenced = false;
    }
    EACH_CELL(cell, address, size) {
        u32 writer = warp->index * LANES + lane;
        if (cell->written >= block->last_barrier) {
            if (how != ATOMIC || !cell->atomic) check_last_write(block, warp, lanes, cell);
            else if (!ordered(warp, lanes, cell->writer, cell->written)) writer = SEVERAL_WRITERS;
        }
        check_reads(block, warp, lanes, cell, &cell->reads);
        cell->written = how == ASYNCHRONOUS ? IN_FLIGHT : block->now;
        cell->writer = writer;
        cell->atomic = how == ATOMIC;
    }
}

static void enqueue(Block *block, Warp *warp, Transfers *queue, Transfer transfer) {
    if (queue->count == queue->capacity) {
        u32 capacity = 2 * queue->capacity + 256;
        Transfer *items = realloc(queue->items, capacity * sizeof *items);
        if (!items) fault(block, warp, transfer.lane, "the emulator is out of memory");
        queue->items = items;
        queue->capacity = capacity;
    }
    queue->items[queue->count++] = transfer;
}

/* Completes the lanes' cp.async copies, but for those of the `pending` newest groups and of the
 * open one. With -1, it completes all. */
static void finish_copies(Block *block, Warp *warp, u32 lanes, s32 pending) {
    u32 kept = 0;
    for (u32 n = 0; n < warp->copies.count; n++) {
        Transfer copy = warp->copies.items[n];
        if (lanes >> copy.lane & 1 && (s32)(warp->copy_groups[copy.lane] - copy.group) > pending) {
            EACH_CELL(cell, copy.address, copy.size) cell->written = block->now;
            block->chunks[copy.address / CHUNK_BYTES].written = block->now;
            block->chunks[copy.address / CHUNK_BYTES].copies--;
        } else {
            warp->copies.items[kept++] = copy;
        }
    }
    warp->copies.count = kept;
}

/* A wgmma reads through the async proxy, which sees a write only after the writer's fence. */
static void start_wgmma_read(Block *block, Warp *warp, u32 address) {
    Chunk *chunk = &block->chunks[address / CHUNK_BYTES];
    if (chunk->written >= block->last_barrier || chunk->copies)
        check_last_writes(block, warp, ~0u, address, CHUNK_BYTES);
    if (!chunk->fenced) EACH_CELL(cell, address, CHUNK_BYTES) {
        if (cell->written >= block->started && cell->writer != SEVERAL_WRITERS
            && cell->written >= block->warps[cell->writer / LANES].published[cell->writer % LANES])
            race(block, warp, ~0u, cell,
                 "thread %u wrote it, with no fence.proxy.async between that and the barrier",
                 cell->writer);
    }
    chunk->fenced = true;
    chunk->wgmma_readers++;
    Transfer read = {address, warp->wgmma_groups, CHUNK_BYTES, 0};
    enqueue(block, warp, &warp->wgmma_reads, read);
}

/* As finish_copies, for the reads of the warp's wgmma instructions. */
static void finish_wgmma_reads(Block *block, Warp *warp, s32 pending) {
    u32 kept = 0;
    for (u32 n = 0; n < warp->wgmma_reads.count; n++) {
        Transfer read = warp->wgmma_reads.items[n];
        if ((s32)(warp->wgmma_groups - read.group) > pending) {
            Chunk *chunk = &block->chunks[read.address / CHUNK_BYTES];
            chunk->wgmma_readers--;
            record_read(block, warp, ~0u, &chunk->reads);
        } else {
            warp->wgmma_reads.items[kept++] = read;
        }
    }
    warp->wgmma_reads.count = kept;
}

/* Orders all that these warps have done, or seen done, before all that they do next. */
static void meet(Block *block, u32 warps) {
    u32 met[MAX_WARPS] = {0};
    block->now++;
    EACH_LANE(index, warps) {
        for (u32 other = 0; other < MAX_WARPS; other++)
            if (block->warps[index].met_warp[other] > met[other])
                met[other] = block->warps[index].met_warp[other];
        met[index] = block->now;
    }
    EACH_LANE(index, warps) {
        Warp *warp = &block->warps[index];
        memcpy(warp->met_warp, met, sizeof met);
        memcpy(warp->published, warp->fenced, sizeof warp->fenced);
    }
    if ((u32)__builtin_popcount(warps) == block->warp_count) block->last_barrier = block->now;
}

/* Operands: the members. */
DEFINE_EFFECT(warp_barrier) {
    const u32 *members = NARROW(operands[0]);
    block->now++;
    if ((members[__builtin_ctz(mask)] & warp->lanes) == warp->lanes) {
        warp->met_warp[warp->index] = block->now;
        return;
    }
    EACH_LANE(lane, mask)
        for (u32 other = 0; other < LANES; other++)
            if (members[lane] >> other & 1) warp->met_lane[lane][other] = block->now;
}

DEFINE_EFFECT(proxy_fence) {
    block->now++;
    EACH_LANE(lane, mask) warp->fenced[lane] = block->now;
}
