/* Four lanes of the compiler's generic vectors: SSE2, NEON, or whatever the machine has. */
#include <stdint.h>
#include <string.h>

#define LANES 4
#define TILE_ROWS 6
typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return a * b + c; }

/* Finite values only, which weights are: shift into float32's fields, then correct the bias. */
static inline vec load_f16(const void *from) {
    const uint16_t *half = from;
    words bits = {half[0], half[1], half[2], half[3]};
    return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

/* The reverse, for values within float16's range. It rounds halves away from zero. */
static inline void store_f16(void *to, vec v) {
    words bits = (words)(v * 0x1p-112f);
    words half = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) + 0x1000) >> 13 & 0x7fff);
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[i] = half[i];
}

static inline vec load_int8(const void *from) {
    const int8_t *bytes = from;
    return (vec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

#include "../kernels/attention.h"
#include "../kernels/elementwise.h"
#include "../kernels/linear.h"
#include "../kernels/recurrent.h"

const FloatKernels portable_floats = {LANES, linear, lookup, attention, recurrent, elementwise};

#define STRIPS 1
#define DOT_ROWS 1
#define SIGNED_BYTES 1

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(LANES * 4)));

typedef struct {
    ivec total;
} Dot;

INLINE Dot dot_start(int32_t sum) { return (Dot){sum + (ivec){0}}; }

INLINE shorts even_bytes(ivec bytes) { return (shorts)((unsigned_shorts)bytes << 8) >> 8; }
INLINE shorts odd_bytes(ivec bytes) { return (shorts)bytes >> 8; }

/* In 16-bit lanes, which every vector unit can multiply, and which hold the sum of two products. */
INLINE void dot_step(Dot *dot, ivec weights, const int8_t *inputs, int step, int bits) {
    ivec x = splat_four(inputs + 4 * step);
    ivec pairs = (ivec)(even_bytes(weights) * even_bytes(x) + odd_bytes(weights) * odd_bytes(x));
    dot->total += ((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16);
}

INLINE ivec look_up(const int8_t *table, ivec indices) {
    int8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (ivec)load(bytes);
}

#include "../kernels/quantised.h"

const IntegerKernels portable_integers = {LANES, STRIPS, integer_linear, integer_lookup};
