/* Arm's dot products: one instruction multiplies 16 signed bytes by signed ones, and adds them up. */
#include "../ops.h"
#if HAS_ARM_DOT
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#define LANES 4
typedef float vec __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
static inline vec load_f16(const void *from) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
static inline vec load_int8(const void *from) {
    int8x8_t bytes = vreinterpret_s8_s32(vld1_dup_s32(from));
    return (vec)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

#include "../kernels/vector.h"

#define STRIPS 2
#define DOT_ROWS 2
#define SIGNED_BYTES 1

typedef struct {
    int32x4_t total;
} Dot;

INLINE Dot dot_start(int32_t sum) { return (Dot){vdupq_n_s32(sum)}; }

INLINE void dot_step(Dot *dot, ivec weights, const int8_t *inputs, int step, int bits) {
    int8x16_t w = (int8x16_t)weights, x = vld1q_s8(inputs + step / 4 * 16);
    switch (step % 4) { /* the lane must be a literal */
        case 0: dot->total = vdotq_laneq_s32(dot->total, w, x, 0); break;
        case 1: dot->total = vdotq_laneq_s32(dot->total, w, x, 1); break;
        case 2: dot->total = vdotq_laneq_s32(dot->total, w, x, 2); break;
        default: dot->total = vdotq_laneq_s32(dot->total, w, x, 3); break;
    }
}

INLINE ivec look_up(const int8_t *table, ivec indices) { return (ivec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices); }

#include "../kernels/quantised.h"

const IntegerKernels dotprod_integers = {LANES, STRIPS, integer_linear, integer_lookup};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
