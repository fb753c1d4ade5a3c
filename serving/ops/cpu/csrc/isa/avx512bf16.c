/* AVX-512 with bfloat16 dot products: twice the arithmetic, for inputs rounded to bfloat16. */
#include "../ops.h"
#if HAS_BF16_DOT
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512bf16,avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512bf16,avx2,fma")
#endif

#include "avx512.h"

#define PAIRS 1
static inline vec splat_bits(const float *from) { return _mm512_set1_ps(*from); }
static inline vec madd_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
static inline vec round_to_pairs(vec low, vec high) { return (vec)_mm512_cvtne2ps_pbh(high, low); }

/* Each lane gets its `first` and its `second`, rounded. */
static inline vec pair_up(vec first, vec second) {
    typedef int32_t lanes __attribute__((vector_size(LANES * 4)));
    lanes order = (lanes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)round_to_pairs(first, second));
}

#include "../kernels/attention.h"
#include "../kernels/elementwise.h"
#include "../kernels/linear.h"
#include "../kernels/recurrent.h"

const FloatKernels avx512bf16_floats = {LANES, linear, lookup, attention, recurrent, elementwise};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
