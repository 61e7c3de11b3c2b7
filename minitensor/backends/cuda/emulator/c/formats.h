/* Conversions between the float formats, in every rounding mode. */
#pragma once

#include "machine.h"

/* It mirrors ROUNDINGS in floats.py. */
enum Rounding { NEAREST, TO_ZERO, DOWN, UP };

INLINE u32 bits32(f32 x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
INLINE u64 bits64(f64 x) { u64 bits; memcpy(&bits, &x, 8); return bits; }
INLINE f32 float32(u32 bits) { f32 x; memcpy(&x, &bits, 4); return x; }
INLINE f64 float64(u64 bits) { f64 x; memcpy(&x, &bits, 8); return x; }

/* The hardware gives this one NaN for every float32 result that is not a number. */
INLINE u32 canonical(f32 x) { return x != x ? 0x7fffffff : bits32(x); }

INLINE u32 flushed(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

INLINE f32 from_bf16(u32 bits) { return float32(bits << 16); }

INLINE f32 from_f16(u32 bits) {
    u32 size = bits & 0x7fff;
    u32 subnormal = bits32((f32)(s32)size * 0x1p-24f);
    u32 normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return float32((bits & 0x8000) << 16 | (size < 0x400 ? subnormal : normal));
}

INLINE u32 nearest_bf16(u32 bits) {
    u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : rounded;
}

/* The bits of x in a narrower format with that many exponent and fraction bits. */
static u32 encode(f64 x, u32 exponent_bits, u32 fraction_bits, u32 rounding) {
    u32 sign_bit = 1u << (exponent_bits + fraction_bits);
    u32 infinity = sign_bit - (1u << fraction_bits), sign = signbit(x) ? sign_bit : 0;
    if (x != x) return sign_bit - 1;
    if (isinf(x)) return sign | infinity;
    if (x == 0) return sign;

    u64 bits = bits64(fabs(x));
    u64 significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    s32 exponent = (s32)(bits >> 52) - 1023 + (1 << (exponent_bits - 1)) - 1;
    s32 dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 60) dropped = 60;
    u64 kept = significand >> dropped, rest = significand - (kept << dropped);

    bool away = rounding == (sign ? DOWN : UP);
    if (rounding == NEAREST) kept += rest + (kept & 1) > 1ull << (dropped - 1);
    else kept += away && rest;
    /* The leading one, and any carry out of the fraction, add to the exponent. */
    u64 size = ((u64)(exponent < 1 ? 0 : exponent - 1) << fraction_bits) + kept;
    if (size >= infinity) size = rounding == NEAREST || away ? infinity : infinity - 1;
    return sign | size;
}

/* Rounds `nearest + error` to odd, after which `encode` rounds as if it had the exact value. */
static f64 to_odd(f64 nearest, f64 error) {
    u64 bits = bits64(nearest);
    if (!isfinite(nearest) || !isfinite(error) || error == 0 || bits & 1) return nearest;
    return float64((error > 0) == (nearest > 0) ? bits + 1 : bits - 1);
}

static f64 odd_sum(f64 a, f64 b, u32 rounding) {
    f64 sum = a + b, part = sum - a;
    if (sum == 0 && rounding == DOWN) return -(-a - b);
    return to_odd(sum, (a - (sum - part)) + (b - part));
}

static f64 odd_integer(u64 size) {
    return size >> 53 ? (f64)(size >> 11 | ((size & 0x7ff) != 0)) * 2048 : (f64)size;
}
