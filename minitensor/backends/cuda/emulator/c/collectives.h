/* What the lanes of a warp do together: shuffles, votes and the tensor cores' instructions.
 *
 * The first operand of each is a register with the member mask. The scheduler calls them only
 * when all members have arrived. In the fragments of a matrix, lane 4 * g + t holds columns 2 * t
 * and 2 * t + 1 of row g of each 8 x 8 tile.
 */
#pragma once

#include "memory.h"

/* These mirror SHUFFLES and VOTES in collectives.py. */
enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };
enum Vote { VOTE_ALL, VOTE_ANY, VOTE_UNI, VOTE_BALLOT };

/* Operands: members, the mode, the result, whether the source was in range, and a, b, c. */
DEFINE_EFFECT(shuffle) {
    u32 values[LANES];
    memcpy(values, NARROW(operands[4]), sizeof values);
    EACH_LANE(lane, mask) {
        s32 b = NARROW(operands[5])[lane] & 31, c = NARROW(operands[6])[lane], self = lane;
        s32 segment = c >> 8 & 31, first = self & segment, bound = first | (c & 31 & ~segment);
        s32 source = operands[1] == SHUFFLE_UP   ? self - b
                   : operands[1] == SHUFFLE_DOWN ? self + b
                   : operands[1] == SHUFFLE_BFLY ? self ^ b
                   : first | (b & ~segment);
        bool in_range = operands[1] == SHUFFLE_UP ? source >= bound : source <= bound;
        if (!in_range) source = self;
        bool takes_part = (NARROW(operands[0])[lane] & mask) >> source & 1;
        NARROW(operands[2])[lane] = takes_part ? values[source] : POISON * 0x01010101u;
        NARROW(operands[3])[lane] = in_range;
    }
}

/* Operands: members, the mode, the result, the predicate. */
DEFINE_EFFECT(vote) {
    u32 ayes = 0;
    EACH_LANE(lane, mask) ayes |= NARROW(operands[3])[lane] << lane;
    EACH_LANE(lane, mask) {
        u32 members = NARROW(operands[0])[lane] & mask, ballot = ayes & members;
        u32 results[] = {ballot == members, ballot != 0, ballot == members || !ballot, ballot};
        NARROW(operands[2])[lane] = results[operands[1]];
    }
}

DEFINE_EFFECT(active_mask) { EACH_LANE(lane, mask) NARROW(operands[0])[lane] = mask; }

static void require_whole_warp(Block *block, Warp *warp) {
    if (warp->lanes != ~0u)
        fault(block, warp, 0, "it needs a warp of 32 threads, and this one has %d",
              __builtin_popcount(warp->lanes));
}

/* Operands: members, an address, whether to transpose, the number of tiles, a register each. */
DEFINE_EFFECT(load_matrix) {
    require_whole_warp(block, warp);
    u32 count = operands[6];
    u16 rows[LANES][8];
    for (u32 lane = 0; lane < 8 * count; lane++) {
        u64 address = address_in(warp, lane, operands + 1);
        Place place = locate(block, warp, lane, operands[1], address, 16, 16);
        if (place.space != SHARED) fault(block, warp, lane, "the address is not of shared memory");
        note_read(block, warp, ~0u, place.address, 16);
        memcpy(rows[lane], place.bytes, 16);
    }
    for (u32 n = 0; n < count; n++) {
        u32 *result = NARROW(operands[7 + n]);
        u16 (*tile)[8] = rows + 8 * n;
        if (!operands[5]) memcpy(result, tile, LANES * sizeof *result);
        else for (u32 lane = 0; lane < LANES; lane++) {
            u32 g = lane / 4, t = lane % 4;
            result[lane] = tile[2 * t][g] | (u32)tile[2 * t + 1][g] << 16;
        }
    }
}

/* An 8 x 8 tile of 16-bit floats. A register that holds one has its elements in this order. */
typedef u16 Tile[8][8];
typedef f64 Values[8][8];

static void decode(Values values, const void *tile, bool bfloat, bool transposes) {
    f64 plain[64];
    f64 *to = transposes ? plain : (f64 *)values;
    if (bfloat) for (u32 n = 0; n < 64; n++) to[n] = from_bf16(((const u16 *)tile)[n]);
    else for (u32 n = 0; n < 64; n++) to[n] = from_f16(((const u16 *)tile)[n]);
    if (transposes)
        for (u32 row = 0; row < 8; row++)
            for (u32 column = 0; column < 8; column++)
                values[row][column] = plain[8 * column + row];
}

/* Tensor cores round their sums toward zero. */
INLINE u32 truncated(f64 sum) {
    f32 nearest = sum;
    return canonical(nearest) - ((fabs(nearest) > fabs(sum)) & (fabsf(nearest) < INFINITY));
}

typedef f64 Quad __attribute__((vector_size(32), aligned(8)));

/* d = c + scale * a b for 16 x 8 results, each in four registers. `a` has the tiles top left,
 * bottom left, top right, bottom right; `b` has top and bottom, with a row for each k. */
static void multiply(Warp *warp, const s32 *d, const s32 *c, Values a[4], Values b[2], f64 scale) {
    f64 products[2][64];
    for (u32 half = 0; half < 2; half++)
        for (u32 row = 0; row < 8; row += 2) {
            Quad sums[4] = {{0}};
            for (u32 k = 0; k < 16; k++) {
                const Quad *right = (const Quad *)b[k / 8][k % 8];
                f64 upper = a[half + k / 8 * 2][row][k % 8];
                f64 lower = a[half + k / 8 * 2][row + 1][k % 8];
                sums[0] += upper * right[0], sums[1] += upper * right[1];
                sums[2] += lower * right[0], sums[3] += lower * right[1];
            }
            memcpy(products[half] + 8 * row, sums, sizeof sums);
        }
    u32 results[4][LANES];
    for (u32 half = 0; half < 2; half++) {
        const f32 *even = (f32 *)NARROW(c[2 * half]), *odd = (f32 *)NARROW(c[2 * half + 1]);
        for (int lane = 0; lane < LANES; lane++) {
            const f64 *pair = products[half] + 2 * lane;
            results[2 * half][lane] = truncated(even[lane] + scale * pair[0]);
            results[2 * half + 1][lane] = truncated(odd[lane] + scale * pair[1]);
        }
    }
    for (u32 n = 0; n < 4; n++) memcpy(NARROW(d[n]), results[n], sizeof results[n]);
}

/* m16n8k16. Operands: members, whether bfloat, then 4 registers of d, 4 of a, 2 of b, 4 of c. */
DEFINE_EFFECT(mma) {
    require_whole_warp(block, warp);
    Values a[4], b[2];
    for (u32 n = 0; n < 4; n++) decode(a[n], NARROW(operands[6 + n]), operands[1], false);
    for (u32 n = 0; n < 2; n++) decode(b[n], NARROW(operands[10 + n]), operands[1], true);
    multiply(warp, operands + 2, operands + 12, a, b, 1);
}

/* Reads tile (mn, k) of the matrix that a descriptor names. Each row of `tile` is 16 bytes that
 * lie together: 8 values of k if the matrix is K-major, and 8 of m or n if it is MN-major. */
static void read_tile(Block *block, Warp *warp, Tile tile, u64 descriptor, bool mn_major, u32 mn,
                      u32 k) {
    static const u32 ROW_BYTES[] = {16, 128, 64, 32};
    u32 start = (descriptor & 0x3fff) << 4, row_bytes = ROW_BYTES[descriptor >> 62];
    u32 leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    u32 chunks = row_bytes / 16;
    if (descriptor >> 49 & 7) fault(block, warp, 0, "a descriptor's base offset is not emulated");
    if (chunks == 1) start += mn * stride + k * leading;
    else if (mn_major) start += mn % chunks * 16 + mn / chunks * leading + k * stride;
    else start += mn * stride + k * 16;
    for (u32 row = 0; row < 8; row++) {
        u32 address = start + row * row_bytes;
        address ^= (address >> 7 & (chunks - 1)) << 4;
        memcpy(tile[row], locate(block, warp, 0, SHARED, address, 16, 16).bytes, 16);
        start_wgmma_read(block, warp, address);
    }
}

static u64 uniform(Block *block, Warp *warp, s32 operand, bool wide) {
    for (u32 lane = 1; lane < LANES; lane++)
        if (wide ? WIDE(operand)[lane] != WIDE(operand)[0]
                 : NARROW(operand)[lane] != NARROW(operand)[0])
            fault(block, warp, lane, "a descriptor or scale-d differs between the lanes");
    return wide ? WIDE(operand)[0] : NARROW(operand)[0];
}

/* The four warps do not wait for each other. Their counts are compared when the block ends. */
static void join_warpgroup(Block *block, Warp *warp) {
    u32 last = warp->index | 3;
    if (last >= block->warp_count || block->warps[last].lanes != ~0u)
        fault(block, warp, 0, "it needs a warpgroup of 128 threads");
    warp->wgmma_count++;
    warp->last_wgmma = block->instruction;
}

typedef struct {
    s32 members, bfloat, n, sign, transposes_a, transposes_b, a_in_registers;
    s32 a[4]; /* the fragment, or the descriptor four times */
    s32 b, accumulates, zero, d[];
} Wgmma;

/* m64nNk16. Each warp of the four computes its own 16 rows, at once. */
DEFINE_EFFECT(wgmma) {
    const Wgmma *wgmma = (const Wgmma *)operands;
    join_warpgroup(block, warp);
    Values a[4], b[2];
    Tile tile;
    u64 descriptor = wgmma->a_in_registers ? 0 : uniform(block, warp, wgmma->a[0], true);
    for (u32 n = 0; n < 4; n++) {
        if (wgmma->a_in_registers) memcpy(tile, NARROW(wgmma->a[n]), sizeof tile);
        else read_tile(block, warp, tile, descriptor, wgmma->transposes_a,
                       warp->index % 4 * 2 + n % 2, n / 2);
        decode(a[n], tile, wgmma->bfloat, wgmma->transposes_a);
    }
    descriptor = uniform(block, warp, wgmma->b, true);
    bool accumulates = uniform(block, warp, wgmma->accumulates, false);
    const s32 zeros[] = {wgmma->zero, wgmma->zero, wgmma->zero, wgmma->zero};
    for (s32 column = 0; column < wgmma->n / 8; column++) {
        for (u32 k = 0; k < 2; k++) {
            read_tile(block, warp, tile, descriptor, wgmma->transposes_b, column, k);
            decode(b[k], tile, wgmma->bfloat, !wgmma->transposes_b);
        }
        const s32 *d = wgmma->d + 4 * column;
        multiply(warp, d, accumulates ? d : zeros, a, b, wgmma->sign);
    }
}

DEFINE_EFFECT(wgmma_fence) { join_warpgroup(block, warp); }

DEFINE_EFFECT(wgmma_commit) {
    join_warpgroup(block, warp);
    warp->wgmma_groups++;
}

DEFINE_EFFECT(wgmma_wait) {
    join_warpgroup(block, warp);
    finish_wgmma_reads(block, warp, operands[1]);
}
