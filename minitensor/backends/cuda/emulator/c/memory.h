/* Loads, stores, atomics and asynchronous copies, each checked for range and alignment.
 *
 * An address takes four operands: its space, its base register, whether that is wide, an offset.
 */
#pragma once

#include "formats.h"
#include "races.h"

enum { ADDRESS_OPERANDS = 4 };
static const char *const SPACE_NAMES[] = {"global", "shared", "parameter", "local"};

INLINE bool holds(Region region, u64 address, u64 size) {
    return address - region.start < region.size && size <= region.size - (address - region.start);
}

/* Moves the region that holds the bytes to the front of its list, where it is tried first. */
static void find_region(Block *block, Warp *warp, u32 lane, u32 space, u64 address, u32 size) {
    Regions regions = block->launch->regions[space];
    for (u64 n = 0; n < regions.count; n++) {
        Region region = regions.items[n];
        if (holds(region, address, size)) {
            memmove(regions.items + 1, regions.items, n * sizeof region);
            regions.items[0] = region;
            return;
        }
    }
    Region below = {0, 0};
    for (u64 n = 0; n < regions.count; n++)
        if (regions.items[n].start <= address && regions.items[n].start >= below.start)
            below = regions.items[n];
    char hint[96] = "";
    if (below.size)
        snprintf(hint, sizeof hint, ", offset %llu of an allocation of %llu bytes",
                 (unsigned long long)(address - below.start), (unsigned long long)below.size);
    fault(block, warp, lane, "out-of-range %s access of %u bytes at %#llx%s", SPACE_NAMES[space],
          size, (unsigned long long)address, hint);
}

typedef struct { u8 *bytes; u64 address; u32 space; } Place;

/* `size` bytes at an address that must be a multiple of `alignment`. No list is empty. */
INLINE Place locate(Block *block, Warp *warp, u32 lane, u32 space, u64 address, u32 size,
                    u32 alignment) {
    Launch *launch = block->launch;
    if (space == GENERIC) {
        u64 window = (address - WINDOW(0)) >> 32;
        space = window == SHARED || window == LOCAL ? window : GLOBAL;
        if (space != GLOBAL) address = (u32)address;
    }
    if (!holds(launch->regions[space].items[0], address, size))
        find_region(block, warp, lane, space, address, size);
    if (address & (alignment - 1))
        fault(block, warp, lane, "misaligned %s access of %u bytes at %#llx", SPACE_NAMES[space],
              alignment, (unsigned long long)address);
    u8 *bytes = space == GLOBAL ? (u8 *)address
              : space == SHARED ? block->shared + address
              : space == PARAM  ? launch->parameters + address
              : block->local + (warp->index * LANES + lane) * launch->local_bytes + address;
    return (Place){bytes, address, space};
}

INLINE u64 address_in(const Warp *warp, u32 lane, const s32 *operands) {
    if (operands[2]) return WIDE(operands[1])[lane] + (s64)operands[3];
    return (u32)(NARROW(operands[1])[lane] + operands[3]);
}

INLINE void move_lane(u8 *memory, u8 **registers, u32 lane, bool stores, u32 bytes, u32 count) {
    _Pragma("GCC unroll 4") for (u32 n = 0; n < count; n++) {
        u8 *held = registers[n] + lane * (bytes == 8 ? 8 : 4), *at = memory + n * bytes;
        if (bytes == 8) memcpy(stores ? at : held, stores ? held : at, 8);
        else if (bytes == 4) memcpy(stores ? at : held, stores ? held : at, 4);
        else if (!stores) *(u32 *)held = bytes == 2 ? *(u16 *)at : *at;
        else if (bytes == 2) *(u16 *)at = *(u32 *)held;
        else *at = *(u32 *)held;
    }
}

/* Operands: an address, the bytes of an element, the number of elements, a register for each. */
INLINE void transfer(Block *block, Warp *warp, u32 mask, const s32 *operands, bool stores,
                     u32 space, u32 bytes, u32 count) {
    u8 *registers[8], *shared = block->shared;
    for (u32 n = 0; n < count; n++) registers[n] = warp->registers + operands[6 + n];
    u64 addresses[LANES], size = bytes * count;
    const u32 *narrow = NARROW(operands[1]);
    const u64 *wide = WIDE(operands[1]);
    s32 offset = operands[3];
    if (operands[2]) for (int lane = 0; lane < LANES; lane++) addresses[lane] = wide[lane] + offset;
    else for (int lane = 0; lane < LANES; lane++) addresses[lane] = narrow[lane] + offset;

    /* Once a lane has passed the checks, the others mostly need only lie in the same region. */
    u64 start = 0, room = 0;
    EACH_LANE(lane, mask) {
        u64 address = addresses[lane];
        Place place = {space == SHARED ? shared + address : (u8 *)address, address, space};
        if (space > SHARED || address - start >= room || address & (size - 1)) {
            /* LLVM widens the loads of an array's last elements to an aligned power of two. */
            u32 needed = space == GLOBAL && !stores ? size / 2 + 1 : size;
            place = locate(block, warp, lane, space, address, needed, size);
            if (space <= SHARED) {
                Region region = block->launch->regions[space].items[0];
                start = region.start, room = region.size < size ? 0 : region.size - size + 1;
            }
        }
        if (place.space == SHARED && stores)
            note_write(block, warp, lane, place.address, size, PLAIN);
        if (place.space == SHARED && !stores)
            note_read(block, warp, 1u << lane, place.address, size);
        move_lane(place.bytes, registers, lane, stores, bytes, count);
    }
}

/* The commonest forms get a loop of their own, in which all but the address is constant. */
INLINE void dispatch(Block *block, Warp *warp, u32 mask, const s32 *operands, bool stores) {
    u32 space = operands[0], bytes = operands[4], count = operands[5];
#define FORM(SPACE, BYTES, COUNT) \
    if (space == SPACE && bytes == BYTES && count == COUNT) { \
        transfer(block, warp, mask, operands, stores, SPACE, BYTES, COUNT); \
        return; \
    }
    FORM(GLOBAL, 4, 1) FORM(GLOBAL, 4, 4) FORM(GLOBAL, 2, 1) FORM(GLOBAL, 8, 2)
    FORM(SHARED, 4, 1) FORM(SHARED, 4, 4) FORM(SHARED, 8, 2) FORM(PARAM, 8, 1)
    transfer(block, warp, mask, operands, stores, space, bytes, count);
}

DEFINE_EFFECT(load) { dispatch(block, warp, mask, operands, false); }
DEFINE_EFFECT(store) { dispatch(block, warp, mask, operands, true); }

/* These mirror ATOMIC_OPERATIONS and ATOMIC_KINDS in memory.py. */
enum Atomic { ADD, MIN, MAX, AND, OR, XOR, EXCH, CAS, INC, DEC };
enum AtomicKind { UNSIGNED, SIGNED, FLOAT, HALF, BFLOAT };

static u64 float_sum(u64 a, u64 b, u32 kind, u32 bytes, u32 space) {
    if (kind == FLOAT && bytes == 8) return bits64(float64(a) + float64(b));
    if (kind == FLOAT && space == SHARED) return canonical(float32(a) + float32(b));
    /* On global memory the hardware flushes subnormals. */
    if (kind == FLOAT) return flushed(canonical(float32(flushed(a)) + float32(flushed(b))));
    u32 sum = 0;
    for (u32 shift = 0; shift < 8 * bytes; shift += 16) {
        u32 x = a >> shift, y = b >> shift;
        sum |= (kind == HALF ? encode((f64)from_f16(x) + from_f16(y), 5, 10, NEAREST)
                             : encode((f64)from_bf16(x) + from_bf16(y), 8, 7, NEAREST)) << shift;
    }
    return sum;
}

/* Operands: an address, the bytes, the operation, the kind, the result, two sources. */
DEFINE_EFFECT(atomic) {
    u32 bytes = operands[4], kind = operands[6];
    u64 all = ~0ull >> (64 - 8 * bytes), bias = kind == SIGNED ? 1ull << (8 * bytes - 1) : 0;
    EACH_LANE(lane, mask) {
        u64 address = address_in(warp, lane, operands), old = 0, value = 0;
        Place place = locate(block, warp, lane, operands[0], address, bytes, bytes);
        if (place.space == SHARED) note_write(block, warp, lane, place.address, bytes, ATOMIC);
        u64 b = bytes == 8 ? WIDE(operands[8])[lane] : NARROW(operands[8])[lane] & all;
        u64 c = bytes == 8 ? WIDE(operands[9])[lane] : NARROW(operands[9])[lane];
        memcpy(&old, place.bytes, bytes);
        switch (operands[5]) {
        case ADD:
            value = kind < FLOAT ? old + b : float_sum(old, b, kind, bytes, place.space);
            break;
        case MIN: value = (old ^ bias) < (b ^ bias) ? old : b; break;
        case MAX: value = (old ^ bias) > (b ^ bias) ? old : b; break;
        case AND: value = old & b; break;
        case OR: value = old | b; break;
        case XOR: value = old ^ b; break;
        case EXCH: value = b; break;
        case CAS: value = old == b ? c : old; break;
        case INC: value = old >= b ? 0 : old + 1; break;
        case DEC: value = old == 0 || old > b ? b : old - 1; break;
        }
        memcpy(place.bytes, &value, bytes);
        if (bytes == 8) WIDE(operands[7])[lane] = old;
        else NARROW(operands[7])[lane] = old;
    }
}

/* Operands: two addresses, the bytes to write, a register with the bytes to read.
 * The data moves at once; the cells keep everyone away from it until it has been waited for. */
DEFINE_EFFECT(copy_async) {
    u32 size = operands[2 * ADDRESS_OPERANDS];
    EACH_LANE(lane, mask) {
        u32 read = NARROW(operands[2 * ADDRESS_OPERANDS + 1])[lane];
        if (read > size)
            fault(block, warp, lane, "a source size of %u in a copy of %u bytes", read, size);
        Place to = locate(block, warp, lane, SHARED, address_in(warp, lane, operands), size, size);
        note_write(block, warp, lane, to.address, size, ASYNCHRONOUS);
        if (read) {
            u64 from = address_in(warp, lane, operands + ADDRESS_OPERANDS);
            memcpy(to.bytes, locate(block, warp, lane, GLOBAL, from, read, size).bytes, read);
        }
        if (read < size) memset(to.bytes + read, 0, size - read);
        Transfer copy = {to.address, warp->copy_groups[lane], size, lane};
        enqueue(block, warp, &warp->copies, copy);
    }
}

DEFINE_EFFECT(copy_commit) { EACH_LANE(lane, mask) warp->copy_groups[lane]++; }
DEFINE_EFFECT(copy_wait) { finish_copies(block, warp, mask, operands[0]); }
