/* Vector helpers for any width. The including file defines LANES, `vec`, madd() and the
 * conversions of float16 and int8.
 * The build turns contraction off, so madd() is the only fused operation and every tile shape
 * rounds alike. */
#pragma once
#include <math.h>
#include <string.h>

#include "../ops.h"
#include "../pool.h"

#ifndef INLINE /* a build with sanitizers defines milder ones */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* Repeats four bytes in every lane. */
INLINE ivec splat_four(const int8_t *bytes) {
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word + (ivec){0};
}

INLINE float total(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

/* e^x to about one unit in the last place, and exactly 0 below -60, which avoids denormals. */
INLINE vec exponential(vec x) {
    ivec tiny = x < -60.0f;
    x = choose(tiny, splat(0), choose(x > 80.0f, splat(80), x));
    vec n = (x * 1.44269504f + 12582912.0f) - 12582912.0f; /* 1.5 * 2^23 rounds to an integer */
    vec r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec y = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) y = madd(y, r, splat(taylor[i]));
    vec power = (vec)((uvec)(__builtin_convertvector(n, ivec) + 127) << 23);
    return choose(tiny, splat(0), y * power);
}

INLINE float inverse_rms(const float *x, int n, float eps) {
    vec squares = {0};
    int i = 0;
    for (; i + LANES <= n; i += LANES) squares = madd(load(x + i), load(x + i), squares);
    float sum = total(squares);
    for (; i < n; i++) sum += x[i] * x[i];
    return 1 / sqrtf(sum / n + eps);
}
