/* What module.c hands to the kernels. serving/ops/cpu/backend.py builds these layouts. */
#pragma once
#include <stdint.h>

enum { PAGE = 16 };  /* cache slots in a page */
enum { BLOCK = 32 }; /* inputs are padded to, and int8 scales shared by, this many */
enum Format { BF16, F16, F32, INT8, BF16_PAIRS };

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_BF16_DOT 1
#endif

/* out = residual + act(rmsnorm(x) @ weights.T + bias); norm, bias and residual may be NULL.
 * Weights are panels of 2 * lanes outputs: [panel][input][2 * lanes]. A gated panel holds
 * `lanes` gate outputs and their up outputs, and gives silu(gate) * up.
 * BF16_PAIRS is [panel][input / 2][2 * lanes][2], and rounds the inputs to bfloat16 too.
 * The instruction set that has it also multiplies INT8 in bfloat16. */
typedef struct {
    const char *weights;
    const float *bias, *x, *norm, *residual;
    float *out;
    int format, gated, inputs, outputs, rows;
    float eps;
} Linear;

/* A token of a pass. It sees indices first..trunk-1 of its sequence, then its own branch. */
typedef struct {
    int32_t position, index, first, trunk;
    int32_t pages, parents; /* where its page table and its tree's parent links start in `lists` */
} Row;

/* Rotates qkv in place, stores its keys and values, and attends.
 * keys: [page][kv head][head_dim][PAGE]; values: [page][kv head][PAGE][head_dim]. */
typedef struct {
    float *qkv, *keys, *values, *out;
    const float *rotary; /* [position][cos | sin] */
    const float *q_norm, *k_norm;
    const Row *rows;
    const int32_t *groups; /* group g is rows groups[g]..groups[g+1]-1, all of one sequence */
    const int32_t *lists;
    int group_count, heads, kv_heads, head_dim, window;
    float eps;
} Attention;

typedef struct {
    const char *name;
    int lanes;
    void (*linear)(const Linear *);
    void (*attention)(const Attention *);
} Kernels;

extern const Kernels avx512bf16_kernels, avx512_kernels, avx2_kernels, portable_kernels;
