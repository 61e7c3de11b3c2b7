/* The operations that make one register from others, lane by lane.
 *
 * They run on all 32 lanes, active or not, so none may trap on any input. Integers of 8 and 16
 * bits and floats of 16 have no arithmetic here: the translator widens them first.
 */
#pragma once

#include "formats.h"

/* The result may be the very register that an operand is, but never overlaps one otherwise. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define SOURCE(type, n) ((const type *)(registers + operands[n]))
#define OP(name, Result, A, B, C, expression) \
    void op_##name(void *result, const u8 *registers, const s32 *operands) { \
        const A *as = SOURCE(A, 1); \
        const B *bs = SOURCE(B, 2); \
        const C *cs = SOURCE(C, 3); \
        INDEPENDENT for (int lane = 0; lane < LANES; lane++) { \
            A a = as[lane]; \
            B b = bs[lane]; \
            C c = cs[lane]; \
            (void)a, (void)b, (void)c; \
            ((Result *)result)[lane] = (expression); \
        } \
    }
#define SAME(name, type, expression) OP(name, type, type, type, type, expression)
#define FROM(name, Result, type, expression) OP(name, Result, type, type, type, expression)

#define ORDER(type) \
    SAME(min_##type, type, a < b ? a : b) \
    SAME(max_##type, type, a > b ? a : b) \
    FROM(lt_##type, u32, type, a < b) \
    FROM(le_##type, u32, type, a <= b)

#define INTEGERS(N, U, S, UU, SS) \
    ORDER(U) \
    ORDER(S) \
    SAME(mov##N, U, a) \
    SAME(add##N, U, a + b) \
    SAME(sub##N, U, a - b) \
    SAME(mul##N, U, a * b) \
    SAME(mad##N, U, a * b + c) \
    SAME(and##N, U, a & b) \
    SAME(or##N, U, a | b) \
    SAME(xor##N, U, a ^ b) \
    SAME(abs##N, U, (S)a < 0 ? -a : a) \
    FROM(eq##N, u32, U, a == b) \
    FROM(ne##N, u32, U, a != b) \
    OP(select##N, U, U, U, u32, c ? a : b) \
    OP(shl##N, U, U, u32, u32, b < N ? a << (b & (N - 1)) : 0) \
    OP(shr_##U, U, U, u32, u32, b < N ? a >> (b & (N - 1)) : 0) \
    OP(shr_##S, S, S, u32, u32, a >> (b < N ? b : N - 1)) \
    SAME(mulhi_##U, U, (UU)a * b >> N) \
    SAME(mulhi_##S, S, (SS)a * b >> N) \
    SAME(div_##U, U, b ? a / b : (U)-1) \
    SAME(rem_##U, U, b ? a % b : (U)-1) \
    SAME(div_##S, S, b == 0 ? -1 : b == -1 ? (S)-(U)a : a / b) \
    SAME(rem_##S, S, b == 0 ? -1 : b == -1 ? 0 : a % b) \
    FROM(popc##N, u32, U, __builtin_popcountll(a)) \
    FROM(clz##N, u32, U, a ? __builtin_clzll(a) - (64 - N) : N) \
    SAME(brev##N, U, reversed(a) >> (64 - N)) \
    OP(bfe_##U, U, U, u32, u32, field(a, b & 255, c & 255, N, false)) \
    OP(bfe_##S, U, U, u32, u32, field(a, b & 255, c & 255, N, true)) \
    FROM(field_mask##N, U, u32, (a & 255) < N ? ones(b & 255) << (a & 255) : 0) \
    SAME(blend##N, U, (a & c) | (b & ~c))

INLINE u64 ones(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

static u64 reversed(u64 x) {
    u64 result = 0;
    for (; x; x &= x - 1) result |= 1ull << (63 - __builtin_ctzll(x));
    return result;
}

static u64 field(u64 x, u32 start, u32 length, u32 bits, bool is_signed) {
    if (!length) return 0;
    u32 end = start + length < bits ? start + length : bits;
    u64 fill = is_signed && x >> (end - 1) & 1 ? ~0ull : 0;
    return start >= bits ? fill : (x >> start & ones(end - start)) | (fill & ~ones(end - start));
}

INLINE u32 chosen_byte(u32 low, u32 high, u32 selector) {
    u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}

INTEGERS(32, u32, s32, u64, s64)
INTEGERS(64, u64, s64, unsigned __int128, __int128)
FROM(widen_u32, u64, u32, a)
FROM(widen_s32, s64, s32, a)
FROM(mulwide_u32, u64, u32, (u64)a * b)
FROM(mulwide_s32, s64, s32, (s64)a * b)
FROM(low_half, u32, u64, a)
FROM(high_half, u32, u64, a >> 32)
FROM(pack32, u64, u32, a | (u64)b << 32)
SAME(pack16, u32, (a & 0xffff) | b << 16)
SAME(extend_s8, s32, (int8_t)a)
SAME(extend_s16, s32, (int16_t)a)
SAME(prmt, u32, chosen_byte(a, b, c) | chosen_byte(a, b, c >> 4) << 8
                    | chosen_byte(a, b, c >> 8) << 16 | chosen_byte(a, b, c >> 12) << 24)

/* Minimum and maximum pass over a NaN, and put -0 below +0. */
#define FLOATS(N, F, U, suffix, result) \
    FROM(add_##F, U, F, result(a + b)) \
    FROM(sub_##F, U, F, result(a - b)) \
    FROM(mul_##F, U, F, result(a * b)) \
    FROM(div_##F, U, F, result(a / b)) \
    FROM(fma_##F, U, F, result(fma##suffix(a, b, c))) \
    FROM(sqrt_##F, U, F, result(sqrt##suffix(a))) \
    FROM(rsqrt_##F, U, F, result(1 / sqrt(a))) \
    FROM(min_##F, U, F, a == b ? bits##N(a) | bits##N(b) : result(a < b || b != b ? a : b)) \
    FROM(max_##F, U, F, a == b ? bits##N(a) & bits##N(b) : result(a > b || b != b ? a : b)) \
    FROM(rni_##F, U, F, result(rint##suffix(a))) \
    FROM(rzi_##F, U, F, result(trunc##suffix(a))) \
    FROM(rmi_##F, U, F, result(floor##suffix(a))) \
    FROM(rpi_##F, U, F, result(ceil##suffix(a))) \
    FROM(eq_##F, u32, F, a == b) \
    FROM(ne_##F, u32, F, (a < b) | (a > b)) \
    FROM(lt_##F, u32, F, a < b) \
    FROM(le_##F, u32, F, a <= b) \
    FROM(nan_##F, u32, F, (a != a) | (b != b)) \
    SAME(saturate_##F, F, a > 1 ? 1 : a > 0 ? a : 0) \
    SAME(relu_##F, F, a <= 0 ? 0 : a) \
    FROM(s32_to_##F, F, s32, a) \
    FROM(u32_to_##F, F, u32, a) \
    FROM(s64_to_##F, F, s64, a) \
    FROM(u64_to_##F, F, u64, a)

FLOATS(32, f32, u32, f, canonical)
FLOATS(64, f64, u64, , bits64)
FROM(ex2_f32, u32, f32, canonical(exp2f(a)))
FROM(lg2_f32, u32, f32, canonical(log2f(a)))
FROM(sin_f32, u32, f32, canonical(sinf(a)))
FROM(cos_f32, u32, f32, canonical(cosf(a)))
FROM(tanh_f32, u32, f32, canonical(tanhf(a)))
SAME(flush, u32, a & b ? a : a & c) /* b has the exponent's bits, c the sign's */

/* On doubles that hold narrower floats. The last operand of a sum is the rounding that follows. */
OP(odd_add, f64, f64, f64, u32, odd_sum(a, b, c))
SAME(odd_div, f64, to_odd(a / b, fma(-(a / b), b, a) / b))
SAME(odd_sqrt, f64, to_odd(sqrt(a), fma(-sqrt(a), sqrt(a), a)))
FROM(odd_u64, f64, u64, odd_integer(a))
FROM(odd_s64, f64, s64, a < 0 ? -odd_integer(-(u64)a) : odd_integer(a))

FROM(f16_to_f32, f32, u32, from_f16(a))
FROM(bf16_to_f32, f32, u32, from_bf16(a))
FROM(f32_to_f64, f64, f32, a)
SAME(f32_to_bf16, u32, nearest_bf16(a))
OP(f64_to_f32, u32, f64, u32, u32, encode(a, 8, 23, b))
OP(f64_to_f16, u32, f64, u32, u32, encode(a, 5, 10, b))
OP(f64_to_bf16, u32, f64, u32, u32, encode(a, 8, 7, b))
/* They saturate, and give b for a NaN. */
OP(f64_to_s64, s64, f64, s64, s64,
   a != a ? b : a >= 0x1p63 ? INT64_MAX : a <= -0x1p63 ? INT64_MIN : (s64)a)
OP(f64_to_u64, u64, f64, u64, u64, a != a ? b : a >= 0x1p64 ? UINT64_MAX : a <= 0 ? 0 : (u64)a)
