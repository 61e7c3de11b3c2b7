/* Runs a launch: block after block, and in a block each warp in turn up to its next barrier.
 *
 * The lanes of a warp run together. A branch that they disagree on splits them into paths. The
 * path that is furthest behind runs first, and paths that reach the same instruction join. A path
 * that reaches a collective instruction without all its members is parked until they arrive.
 */
#include "collectives.h"
#include "elementwise.h"

DEFINE_EFFECT(trap) { fault(block, warp, __builtin_ctz(mask), "the kernel trapped"); }

static void add_path(Warp *warp, s32 at, u32 lanes, bool parked) {
    if (!lanes) return;
    for (u32 n = 0; n < warp->path_count; n++)
        if (warp->paths[n].at == at) {
            warp->paths[n] = (Path){at, warp->paths[n].lanes | lanes, false};
            return;
        }
    warp->paths[warp->path_count++] = (Path){at, lanes, parked};
}

INLINE u32 guarded(const Warp *warp, const Instruction *instruction, u32 lanes) {
    if (!instruction->guard) return lanes;
    const u32 *predicate = NARROW(instruction->guard & ~1);
    u32 holds = 0;
    for (u32 lane = 0; lane < LANES; lane++) holds |= (predicate[lane] & 1) << lane;
    return lanes & (instruction->guard & 1 ? ~holds : holds);
}

/* The members of a collective instruction or a barrier that are not among `mask`. */
static u32 absent(Block *block, Warp *warp, const Instruction *instruction, u32 mask) {
    const u32 *members = NARROW(instruction->operands[0]);
    u32 any = 0, all = ~0u;
    for (u32 lane = 0; lane < LANES; lane++) any |= members[lane], all &= members[lane];
    if (all != ~0u) {
        any = 0;
        EACH_LANE(lane, mask) {
            if (!(members[lane] >> lane & 1))
                fault(block, warp, lane, "the thread is not in its member mask %#x", members[lane]);
            any |= members[lane];
        }
    }
    return any & warp->lanes & ~mask;
}

static void run_masked(Warp *warp, const Instruction *instruction, Elementwise *run, u32 mask) {
    u64 wide[LANES];
    const u32 *narrow = (u32 *)wide;
    run(wide, warp->registers, instruction->operands);
    u32 *result = NARROW(instruction->operands[0]);
    if (instruction->kind == TO_WIDE) EACH_LANE(lane, mask) ((u64 *)result)[lane] = wide[lane];
    else for (u32 lane = 0; lane < LANES; lane++) {
        u32 chosen = -(mask >> lane & 1);
        result[lane] = (narrow[lane] & chosen) | (result[lane] & ~chosen);
    }
}

/* Runs a path until it splits, ends or must wait, or catches up with another one at `limit`. */
static void run_path(Block *block, Warp *warp, Path path, s32 limit) {
    const s32 *code = block->launch->code;
    void *const *operations = block->launch->operations;
    /* Lanes that have exited may be overwritten, which spares the masking. */
    u32 live = warp->path_count ? warp->lanes : path.lanes;
    for (s32 at = path.at, next;; at = next) {
        if (at >= limit) return add_path(warp, at, path.lanes, false);
        const Instruction *instruction = (const Instruction *)(code + at);
        const s32 *operands = instruction->operands;
        void *operation = operations[instruction->operation];
        next = at + instruction->length;
        u32 mask = guarded(warp, instruction, path.lanes);
        if (instruction->kind <= TO_WIDE && mask == live) {
            ((Elementwise *)operation)(warp->registers + operands[0], warp->registers, operands);
            continue;
        }
        if (!mask) continue;
        block->instruction = instruction;
        switch (instruction->kind) {
        case TO_NARROW:
        case TO_WIDE:
            run_masked(warp, instruction, (Elementwise *)operation, mask);
            break;
        case COLLECTIVE:
        case BARRIER:
            if (absent(block, warp, instruction, mask)) return add_path(warp, at, path.lanes, true);
            if (instruction->kind == BARRIER) {
                warp->barrier = instruction;
                return add_path(warp, next, path.lanes, false);
            }
            /* fall through */
        case EFFECT:
            ((Effect *)operation)(block, warp, mask, operands);
            break;
        case BRANCH:
            if (mask == path.lanes && !warp->path_count) {
                next = operands[0];
                break;
            }
            add_path(warp, operands[0], mask, false);
            /* fall through */
        case EXIT:
            return add_path(warp, next, path.lanes & ~mask, false);
        }
    }
}

static void run_warp(Block *block, Warp *warp) {
    while (warp->path_count && !warp->barrier) {
        Path *first = NULL, *end = warp->paths + warp->path_count;
        for (Path *path = warp->paths; path < end; path++)
            if (!path->parked && (!first || path->at < first->at)) first = path;
        if (!first) {
            const Instruction *stuck = (const Instruction *)(block->launch->code + warp->paths->at);
            block->instruction = stuck;
            u32 missing = absent(block, warp, stuck, guarded(warp, stuck, warp->paths->lanes));
            fault(block, warp, __builtin_ctz(missing), "divergent %s: the thread does not reach it",
                  stuck->kind == BARRIER ? "barrier" : "warp-collective instruction");
        }
        Path path = *first;
        *first = warp->paths[--warp->path_count];
        s32 limit = INT32_MAX;
        for (u32 n = 0; n < warp->path_count; n++)
            if (warp->paths[n].at > path.at && warp->paths[n].at < limit) limit = warp->paths[n].at;
        run_path(block, warp, path, limit);
    }
}

/* Operands of a barrier: members, registers with its number and its count of threads (0 for the
 * whole block), and whether all threads must be at the very same instruction. */
static bool release_barrier(Block *block, Warp *waiter) {
    const Instruction *barrier = block->instruction = waiter->barrier;
    u32 number = *(u32 *)(waiter->registers + barrier->operands[1]);
    u32 threads = *(u32 *)(waiter->registers + barrier->operands[2]);
    u32 needed = threads ? (threads + LANES - 1) / LANES : block->warp_count, arrived = 0;
    for (Warp *warp = waiter; needed && warp < block->warps + block->warp_count; warp++) {
        if (!warp->barrier || *NARROW(warp->barrier->operands[1]) != number) continue;
        if (!threads && barrier->operands[3] && warp->barrier != barrier)
            fault(block, warp, 0, "divergent barrier: the thread waits at another one");
        arrived |= 1u << warp->index;
        needed--;
    }
    if (needed) return false;
    meet(block, arrived);
    EACH_LANE(index, arrived) block->warps[index].barrier = NULL;
    return true;
}

static void fill(Warp *warp, u32 special, u32 value) {
    for (u32 lane = 0; lane < LANES; lane++) NARROW(special * LANES * 4)[lane] = value;
}

static void run_block(Block *block) {
    Launch *launch = block->launch;
    Warp *end = block->warps + block->warp_count;
    memset(block->shared, POISON, launch->shared_end);
    block->started = block->last_barrier = ++block->now;
    for (Warp *warp = block->warps; warp < end; warp++) {
        for (u32 axis = 0; axis < 3; axis++) fill(warp, CTAID + axis, launch->block[axis]);
        add_path(warp, 0, warp->lanes, false);
    }
    for (;;) {
        for (Warp *warp = block->warps; warp < end; warp++) run_warp(block, warp);
        Warp *stuck = NULL;
        bool released = false;
        for (Warp *warp = block->warps; warp < end; warp++) {
            if (!warp->barrier) continue;
            if (release_barrier(block, warp)) released = true;
            else stuck = warp;
        }
        if (released) continue;
        if (!stuck) break;
        Warp *missing = block->warps;
        while (missing + 1 < end && missing->barrier == stuck->barrier) missing++;
        block->instruction = stuck->barrier;
        fault(block, missing, 0, "divergent barrier: the thread does not reach it");
    }
    for (Warp *warp = block->warps; warp < end; warp++) {
        finish_copies(block, warp, ~0u, -1);
        finish_wgmma_reads(block, warp, -1);
        Warp *leader = &block->warps[warp->index & ~3u];
        if (warp->wgmma_count != leader->wgmma_count) {
            bool behind = warp->wgmma_count < leader->wgmma_count;
            block->instruction = (behind ? leader : warp)->last_wgmma;
            fault(block, behind ? warp : leader, 0,
                  "divergent warpgroup: its warps do not all run the same wgmma instructions");
        }
    }
}

static void prepare_warp(Block *block, u32 index, u32 threads) {
    const Launch *launch = block->launch;
    Warp *warp = &block->warps[index];
    warp->index = index;
    warp->lanes = ones(threads - index * LANES);
    warp->registers = block->registers + index * launch->register_bytes;
    memset(warp->registers, POISON, launch->register_bytes);
    for (u32 axis = 0, step = 1; axis < 3; step *= launch->threads[axis++]) {
        fill(warp, NTID + axis, launch->threads[axis]);
        fill(warp, NCTAID + axis, launch->grid[axis]);
        u32 *tid = NARROW((TID + axis) * LANES * 4);
        for (u32 lane = 0; lane < LANES; lane++)
            tid[lane] = (index * LANES + lane) / step % launch->threads[axis];
    }
    for (u32 lane = 0; lane < LANES; lane++) NARROW(LANEID * LANES * 4)[lane] = lane;
    fill(warp, WARPID, index);
    fill(warp, DYNAMIC_BYTES, launch->dynamic_bytes);
    for (u64 n = 0; n < launch->constant_count; n++) {
        Constant constant = launch->constants[n];
        if (!constant.wide) fill(warp, constant.offset / (LANES * 4), constant.value);
        else for (u32 lane = 0; lane < LANES; lane++) WIDE(constant.offset)[lane] = constant.value;
    }
}

enum Outcome { DONE, FAULTED, NO_MEMORY };

static enum Outcome run_grid(Block *block, u32 threads) {
    if (setjmp(block->escape)) return FAULTED;
    Launch *launch = block->launch;
    memset(block->local, POISON, threads * launch->local_bytes);
    for (u32 index = 0; index < block->warp_count; index++) prepare_warp(block, index, threads);
    u32 *at = launch->block;
    for (at[2] = 0; at[2] < launch->grid[2]; at[2]++)
        for (at[1] = 0; at[1] < launch->grid[1]; at[1]++)
            for (at[0] = 0; at[0] < launch->grid[0]; at[0]++) run_block(block);
    return DONE;
}

int run_launch(Launch *launch) {
    u32 threads = launch->threads[0] * launch->threads[1] * launch->threads[2];
    Block block = {.launch = launch, .warp_count = (threads + LANES - 1) / LANES};
    block.warps = calloc(block.warp_count, sizeof(Warp));
    block.registers = aligned_alloc(64, block.warp_count * launch->register_bytes);
    block.shared = malloc(launch->shared_end + 1);
    block.cells = calloc((launch->shared_end >> launch->cell_shift) + 1, sizeof(Cell));
    block.chunks = calloc(launch->shared_end / CHUNK_BYTES + 1, sizeof(Chunk));
    block.local = malloc(threads * launch->local_bytes + 1);
    enum Outcome outcome = NO_MEMORY;
    if (block.warps && block.registers && block.shared && block.cells && block.chunks
        && block.local)
        outcome = run_grid(&block, threads);
    for (u32 index = 0; block.warps && index < block.warp_count; index++) {
        free(block.warps[index].copies.items);
        free(block.warps[index].wgmma_reads.items);
    }
    free(block.warps), free(block.registers), free(block.shared), free(block.cells);
    free(block.chunks), free(block.local);
    return outcome;
}
