// Vectors of the widest kind that the compiler was told it may use. The kernels are written once, over these.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A test may set LANES, to run another processor's tiles on this one.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// Callers pass constant sizes, so loops unroll and small arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Floats load(const void *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Floats vector) { memcpy(to, &vector, sizeof vector); }

INLINE Floats splat(float value) { return value - (Floats){0}; }

// Fused by name. Left to choose, a compiler fuses in some tiles only, and a row's sums would depend on its tile.
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, sum);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, sum);
#elif LANES == 4 && defined(__aarch64__)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

// `multiply_add` into the sum's own register. With all 16 in use, gcc would overwrite a factor instead, and then spill.
INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
#if LANES == 8 && defined(__AVX2__)
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

#if LANES == 4
#define EVERY_OTHER(first) first, first + 2, first + 4, first + 6
#elif LANES == 8
#define EVERY_OTHER(first) first, first + 2, first + 4, first + 6, first + 8, first + 10, first + 12, first + 14
#else
#define EVERY_OTHER(first)                                                                                 \
    first, first + 2, first + 4, first + 6, first + 8, first + 10, first + 12, first + 14, first + 16, \
        first + 18, first + 20, first + 22, first + 24, first + 26, first + 28, first + 30
#endif
#if defined(__clang__)
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (Ints){lanes})
#endif

// Lane i is the sum of `vectors[i]`, added in pairs. It overwrites the LANES vectors.
INLINE Floats lane_sums(Floats *vectors) {
    UNROLLED for (int level = 1; level <= __builtin_ctz(LANES); level++)
        UNROLLED for (int pair = 0; pair < LANES >> level; pair++) {
            const Floats a = vectors[2 * pair], b = vectors[2 * pair + 1];
            vectors[pair] = SHUFFLE(a, b, EVERY_OTHER(0)) + SHUFFLE(a, b, EVERY_OTHER(1));
        }
    return vectors[0];
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2, where eight terms of the series are within float32's rounding.
INLINE Floats exp_of_negative(Floats x) {
    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const Floats shifted = multiply_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    // ln(2) in two parts, the first so short that its product with n is exact.
    const Floats r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0x1.62e4p-1f), x));
    const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 5040.f);
    UNROLLED for (int term = 0; term < 7; term++) series = multiply_add(series, r, splat(terms[term]));
    const Floats power = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Ints)(series * power) & ~(x < -87.f));  // Below that, 2^n has no float32.
}
