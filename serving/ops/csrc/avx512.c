#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma")
#endif

#define LANES 16
#define TILE_ROWS 12
typedef float vec __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
static inline vec load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
static inline vec load_int8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

#include "attention.h"
#include "linear.h"

const Kernels avx512_kernels = {"avx512", LANES, linear, attention};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
