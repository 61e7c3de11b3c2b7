/* The state of one launch, shared by all parts of the interpreter.
 *
 * A register holds one value for each of a warp's 32 lanes: 32 bits a lane if it is narrow, 64 if
 * it is wide. A predicate is a narrow 0 or 1. An operand is a register's byte offset in the warp's
 * register file, or a plain number where the operation says so.
 */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE(lane, mask) \
    for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)
#define NARROW(operand) ((u32 *)(warp->registers + (operand)))
#define WIDE(operand) ((u64 *)(warp->registers + (operand)))

enum { LANES = 32, MAX_WARPS = 32, CHUNK_BYTES = 16 };
enum { POISON = 0xff }; /* as every byte, it makes a NaN in every float format */

/* These four mirror the definitions in assembler.py. */
enum Kind { TO_NARROW, TO_WIDE, EFFECT, COLLECTIVE, BARRIER, BRANCH, EXIT };
enum Space { GLOBAL, SHARED, PARAM, LOCAL, GENERIC };
enum Special { TID = 1, NTID = 4, CTAID = 7, NCTAID = 10, LANEID = 13, WARPID, DYNAMIC_BYTES };
#define WINDOW(space) (0xffff000000000000ull + ((u64)(space) << 32))

typedef struct {
    s32 kind, operation, length;
    s32 guard; /* a predicate register, plus 1 if negated; 0 if there is none */
    s32 statement;
    s32 operands[];
} Instruction;

typedef struct { u64 start, size; } Region;
typedef struct { Region *items; u64 count; } Regions;
typedef struct { u64 offset, wide, value; } Constant;

/* What the caller passes and gets back. It mirrors Launch in native.py. */
typedef struct {
    const s32 *code;
    void *const *operations;
    const Constant *constants;
    u8 *parameters;
    Regions regions[GENERIC];
    u64 constant_count, register_bytes, shared_end, dynamic_bytes, local_bytes;
    u64 cell_shift; /* log2 of the kernel's smallest access to shared memory */
    u32 grid[3], threads[3];
    u32 block[3], thread, statement; /* where the fault was */
    char message[256];
} Launch;

/* Who has read something since it was last safe to overwrite, and when the latest did. */
typedef struct { u32 time, warps, lanes; } Reads;

/* The latest accesses to as many bytes of shared memory as the kernel's smallest access has. */
typedef struct {
    Reads reads;
    u32 written; /* a time */
    u16 writer;
    bool atomic;
} Cell;

/* A summary of 16 bytes of cells. A read of all 16 is noted here alone, which is much quicker. */
typedef struct {
    Reads reads;
    u32 written;       /* when any of its cells last was */
    u16 copies;        /* cp.async writes not yet waited for */
    bool fenced;       /* whether it was found to be visible to wgmma, and not written since */
    u32 wgmma_readers; /* those not yet waited for */
} Chunk;

/* Bytes of shared memory that a cp.async or a wgmma has yet to finish with. */
typedef struct { u32 address, group; u16 size, lane; } Transfer;
typedef struct { Transfer *items; u32 count, capacity; } Transfers;

/* Lanes of one warp that are at the same instruction. */
typedef struct { s32 at; u32 lanes; bool parked; } Path;

typedef struct {
    u8 *registers;
    u32 index, lanes; /* the last warp of a block may lack some lanes */
    Path paths[LANES];
    u32 path_count;
    const Instruction *barrier; /* the one that it waits at */

    /* Accesses before these times are ordered before what this warp does next. */
    u32 met_warp[MAX_WARPS], met_lane[LANES][LANES];
    u32 fenced[LANES];    /* the time of the lane's last fence.proxy.async */
    u32 published[LANES]; /* the same, as of its last barrier */

    Transfers copies, wgmma_reads;
    u32 copy_groups[LANES], wgmma_groups, wgmma_count;
    const Instruction *last_wgmma;
} Warp;

typedef struct {
    Launch *launch;
    const Instruction *instruction;
    Warp *warps;
    u32 warp_count;
    u8 *registers, *shared, *local;
    Cell *cells;
    Chunk *chunks;
    u32 now;          /* advances at every synchronisation */
    u32 started;      /* when this block began */
    u32 last_barrier; /* when the whole block last met */
    jmp_buf escape;
} Block;

typedef void Elementwise(void *result, const u8 *registers, const s32 *operands);
typedef void Effect(Block *block, Warp *warp, u32 mask, const s32 *operands);
#define DEFINE_EFFECT(name) void op_##name(Block *block, Warp *warp, u32 mask, const s32 *operands)

/* Ends the launch, blaming the current instruction. */
__attribute__((noreturn, cold, format(printf, 4, 5)))
static void fault(Block *block, const Warp *warp, u32 lane, const char *format, ...) {
    Launch *launch = block->launch;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch->message, sizeof launch->message, format, arguments);
    va_end(arguments);
    launch->thread = warp->index * LANES + lane;
    launch->statement = block->instruction->statement;
    longjmp(block->escape, 1);
}
