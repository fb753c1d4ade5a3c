/* Four lanes of the compiler's generic vectors: SSE2, NEON, or whatever the machine has. */
#include <stdint.h>
#include <string.h>

#define LANES 4
#define TILE_ROWS 6
typedef float vec __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return a * b + c; }

/* Finite values only, which weights are: shift into float32's fields, then correct the bias. */
static inline vec load_f16(const void *from) {
    typedef uint32_t words __attribute__((vector_size(LANES * 4)));
    const uint16_t *half = from;
    words bits = {half[0], half[1], half[2], half[3]};
    return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

static inline vec load_int8(const void *from) {
    const int8_t *bytes = from;
    return (vec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

#include "attention.h"
#include "linear.h"

const Kernels portable_kernels = {"portable", LANES, linear, attention};
