#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_ROWS 6
typedef float vec __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
static inline vec load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
static inline void store_f16(void *to, vec v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
static inline vec load_int8(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

#include "../kernels/attention.h"
#include "../kernels/elementwise.h"
#include "../kernels/linear.h"
#include "../kernels/recurrent.h"

const FloatKernels avx2_floats = {LANES, linear, lookup, attention, recurrent, elementwise};

/* Loads are the limit, so two strips share each broadcast input, and four rows each vector of codes. */
#define STRIPS 2
#define DOT_ROWS 4
#define UNPACKS_LATE 1
#define SIGNED_BYTES 1

/* `maddubs` gives sums of two products in 16 bits. They are widened only when more could overflow. */
typedef struct {
    __m256i total, narrow;
} Dot;

INLINE Dot dot_start(int32_t sum) { return (Dot){_mm256_set1_epi32(sum)}; }

INLINE void dot_step(Dot *dot, ivec weights, const int8_t *inputs, int step, int bits) {
    __m256i w = (__m256i)weights, x = (__m256i)splat_four(inputs + 4 * step);
    if (bits == 8) { /* unsigned bytes would saturate, so move the weights' signs to the inputs */
        x = _mm256_sign_epi8(x, w);
        w = _mm256_abs_epi8(w);
    }
    int steps_that_fit = bits == 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1;
    __m256i products = _mm256_maddubs_epi16(w, x);
    dot->narrow = step % steps_that_fit ? _mm256_add_epi16(dot->narrow, products) : products;
    if ((step + 1) % steps_that_fit == 0)
        dot->total = _mm256_add_epi32(dot->total, _mm256_madd_epi16(dot->narrow, _mm256_set1_epi16(1)));
    /* Without this, GCC computes all the products first, and runs out of registers. */
    if ((step + 1) % steps_that_fit) __asm__ volatile("" : "+x"(dot->narrow));
    else __asm__ volatile("" : "+x"(dot->total));
}

INLINE ivec look_up(const int8_t *table, ivec indices) {
    return (ivec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

#include "../kernels/quantised.h"

const IntegerKernels avx2_integers = {LANES, STRIPS, integer_linear, integer_lookup};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
