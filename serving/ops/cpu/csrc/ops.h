/* The arguments of the kernels. serving/ops/cpu/native.py mirrors each struct, field for field. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { PAGE = 16 };  /* cache slots in a page */
enum { BLOCK = 32 }; /* inputs are padded to, and scales shared by, this many */

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_BF16_DOT 1
#endif
#if defined(__aarch64__) && defined(__linux__) && (!defined(__clang__) || __clang_major__ >= 16)
#define HAS_ARM_DOT 1
#endif

/* ---- What changes from one pass to the next ---- */

/* A token of a pass. It sees indices first..trunk-1 of its sequence, then its own branch. */
typedef struct {
    int32_t position, index, first, trunk;
    int32_t pages, parents; /* where its page table and its tree's parent links start in `lists` */
    int32_t first_partial, partials; /* it has a partial result for each task that lists it */
} Row;

/* Attention of some rows to positions begin..end-1, which they all hold in the same pages. */
typedef struct {
    int32_t begin, end;
    int32_t rows, row_count; /* where the rows' numbers start in `lists` */
    int32_t partial;         /* which of each row's partial results this is */
} AttentionTask;

/* One sequence's rows, for a recurrent layer: some text, and then a tree. */
typedef struct {
    int32_t first_row, rows, text_rows;
    int32_t parents; /* where in `lists` the tree's parents start, counted from `first_row` */
    int32_t state;   /* its slot */
    int32_t fresh;   /* it starts the sequence, so the slot holds nothing yet */
    int32_t first_record;
} Run;

typedef struct {
    const Row *rows;
    const int32_t *groups; /* group g is rows groups[g]..groups[g+1]-1 */
    const AttentionTask *tasks;
    const int32_t *lists;
    const Run *runs;
    int group_count, task_count, partials, run_count;
} Batch;

/* One call of a kernel. Activations are dense float32 matrices, with a row for each token. */
typedef struct {
    void *x;
    const float *residual; /* may be NULL */
    float *out;
    int rows;
    const Batch *batch; /* for attention and recurrent layers */
} Call;

typedef void (*Kernel)(const void *layer, const Call *call);

/* ---- Layers ---- */

enum Format { BF16, F16, F32, INT8, BF16_PAIRS, FP8 };

/* CLAMPED_SWIGLU is gpt-oss's, and only for a gated layer. */
enum Activation { IDENTITY, SILU, GELU, CLAMPED_SWIGLU, SIGMOID, TANH };

/* out = residual + act(rmsnorm(x) @ weights.T + bias); norm and bias may be NULL.
 * Weights are panels of 2 * lanes outputs: [panel][input][2 * lanes]. A gated panel holds
 * `lanes` gate outputs and their up outputs, and gives act(gate) * up. `gated` is that Activation.
 * BF16_PAIRS is [panel][input / 2][2 * lanes][2], and rounds the inputs to bfloat16 too.
 * The instruction set that has it also multiplies INT8 in bfloat16. */
typedef struct {
    const char *weights;
    const float *bias, *norm;
    int format, gated, inputs, outputs;
    float eps;
} Linear;

enum Encoding { CODES4, CODES5, CODES6, CODES8, NONLINEAR4 };

/* A matrix of integer codes, in the layout that serving/ops/cpu/quantised_packing.py describes. */
typedef struct {
    const char *panels;
    const int8_t *levels; /* the 16 that NONLINEAR4 codes stand for */
    const float *bias; /* padded to whole panels, or NULL */
    int64_t panel_bytes;
    int outputs, encoding;
    int affine;      /* weight = scale * code + offset; otherwise scale * (code - half the range) */
    int span_blocks; /* blocks that share a coarse scale */
    int wide;        /* coarse scales are float32, not float16 */
    int fine;        /* each block has int8 factors of the coarse scales */
} PackedMatrix;

/* As `Linear`, on inputs rounded to int8. The parts' outputs lie side by side, or if `gated` the
 * two parts are the gate and up projections. */
typedef struct {
    const PackedMatrix *parts;
    const int32_t *order; /* the input that each column takes, or -1; NULL for inputs in order */
    const float *norm;
    int part_count, gated, inputs, outputs, blocks;
    float eps;
} QuantisedLinear;

/* Rotates x, which is queries, keys and values, in place, and stores the keys and values.
 * Then attends, unless `out` is NULL.
 * keys: [page][kv head][head_dim][PAGE]; values: [page][kv head][PAGE][head_dim]. */
typedef struct {
    char *keys, *values;
    const float *rotary; /* [position][cos | sin], for each head's first `rotary_dim` */
    const float *q_norm, *k_norm, *v_norm;
    const float *sinks;      /* a score for each head, which joins its softmax; or NULL */
    const int32_t *page_map; /* where this layer keeps each page; NULL for under its own number */
    int heads, kv_heads, head_dim, rotary_dim, window;
    int borrows; /* x is only queries, for the keys and values of an earlier layer */
    int half;  /* the cache is float16 */
    int chunk; /* positions in one softmax; the chunks' results are merged in order */
    float eps, scale;
} Attention;

static inline size_t own_page(const Attention *op, int page) { return op->page_map ? op->page_map[page] : page; }

/* A gated delta rule. x is queries, keys and values, which are its channels, then the output's
 * gate, and then each head's update gate and time step. Trees' rows of x are kept in `records`. */
typedef struct {
    float *states, *records;
    const float *filters; /* [width][channel] */
    const float *rates, *time_bias, *norm;
    int64_t state_stride; /* floats from one slot to the next */
    int heads, key_heads, key_dim, value_dim, width;
    float eps;
} Recurrent;

/* out = scale * (act(gain * rmsnorm(x)) + residual), or with `multiply` times the residual.
 * The norm is over each `group` of columns. An x of one column is repeated. */
typedef struct {
    const float *norm;
    int inputs, outputs, group, activation, multiply;
    float eps, gain, scale;
} Elementwise;

typedef struct {
    Kernel kernel;
    const void *layer;
} Layer;

/* out = residual + the weighted sum of each row's `top_k` experts, which are two layers each.
 * Without a router, x has one more column: the row's one expert, counted from 1, or else 0. */
typedef struct {
    Layer router;
    const Layer *layers;
    const float *scales; /* of each expert's weight, or NULL */
    int count, top_k, inputs, neurons, outputs;
    int normalise; /* the softmax is over the chosen experts, not over all */
} Experts;

/* Copies `columns` columns, from column `from` of x to column `to` of out. */
typedef struct {
    int inputs, outputs, from_column, to_column, columns;
} CopyColumns;

/* Copies cache slots in every layer. x is `rows` int32 pairs (from, to), which go in order. */
typedef struct {
    const Attention *layers;
    int count;
} MoveSlots;

/* ---- Recorded passes ---- */

enum Buffer { NO_BUFFER, INPUT, OUTPUT, WORKSPACE };

/* A matrix that starts `offset * rows` floats into a buffer. */
typedef struct {
    int buffer, offset;
} Operand;

typedef struct {
    Kernel kernel;
    const void *layer;
    Operand x, residual, out;
    const char *next_weights; /* that a later instruction reads first, or NULL */
    int64_t next_bytes;
} Instruction;

/* ---- The kernels of each instruction set ---- */

/* `lookup` takes an ungated layer and int64 token ids, and gives those rows of its matrix. */
typedef struct {
    int lanes;
    Kernel linear, lookup, attention, recurrent, elementwise;
} FloatKernels;

typedef struct {
    int lanes, strips; /* a panel is `strips` vectors of outputs */
    Kernel linear, lookup;
} IntegerKernels;

extern const FloatKernels avx512bf16_floats, avx512_floats, avx2_floats, portable_floats;
extern const IntegerKernels avx512vnni_integers, avx2_integers, dotprod_integers, portable_integers;

void copy_columns(const void *layer, const Call *call);
void move_slots(const void *layer, const Call *call);
void mix_experts(const void *layer, const Call *call);
