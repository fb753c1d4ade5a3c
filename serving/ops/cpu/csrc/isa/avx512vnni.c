/* AVX-512 with VNNI: one instruction multiplies 64 unsigned bytes by signed ones, and adds them up. */
#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx2,fma")
#endif

#include "avx512.h"

#include "../kernels/vector.h"

#define STRIPS 2
#define DOT_ROWS 4
#define SIGNED_BYTES 0
#define STREAMS_UNAIDED __builtin_cpu_is("amd")
#define FEEDS_L1 __builtin_cpu_is("intel")

typedef struct {
    __m512i total;
} Dot;

INLINE Dot dot_start(int32_t sum) { return (Dot){_mm512_set1_epi32(sum)}; }

INLINE void dot_step(Dot *dot, ivec weights, const int8_t *inputs, int step, int bits) {
    dot->total = _mm512_dpbusd_epi32(dot->total, (__m512i)weights, (__m512i)splat_four(inputs + 4 * step));
}

INLINE ivec look_up(const int8_t *table, ivec indices) {
    return (ivec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

#include "../kernels/quantised.h"

const IntegerKernels avx512vnni_integers = {LANES, STRIPS, integer_linear, integer_lookup};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
