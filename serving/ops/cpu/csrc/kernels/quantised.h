/* Integer matrix products on quantised weights.
 *
 * Each row of inputs is rounded to int8 once, in blocks. A block's integer sum is exact, and an
 * output adds its blocks in order, so a row's result does not depend on the rows beside it.
 *
 * A 32-bit lane holds four consecutive weights of one output, so there are no horizontal sums.
 * A block of weights is unpacked once, and stays in registers for all the rows. An instruction set
 * with too few registers for that unpacks it again for each DOT_ROWS rows, a step at a time.
 *
 * The including file defines:
 *   STRIPS        vectors of outputs in a panel
 *   DOT_ROWS      rows whose sums are in flight together, up to 4
 *   SIGNED_BYTES  whether 8-bit weights must be signed; smaller codes are always unsigned
 *   Dot           a sum in progress, with dot_start() and dot_step(); `total` is its result
 *   look_up()     a byte-wise look-up in a table of 16
 */
#include "epilogue.h"

#ifndef STREAMS_UNAIDED /* whether the processor's own prefetcher is the best for one row of 8-bit weights */
#define STREAMS_UNAIDED 0
#endif

#ifndef FEEDS_L1 /* whether the products would otherwise wait for weights that are in L2 */
#define FEEDS_L1 0
#endif

#ifndef UNPACKS_LATE
#define UNPACKS_LATE 0
#endif

enum { STEPS = BLOCK / 4 };           /* vectors in one strip of a block, once unpacked */
enum { OUTPUTS = STRIPS * LANES };    /* of a panel */
enum { INTEGER_SLAB_ROWS = 64 };      /* rows whose inputs stay in cache while the weights stream past */
enum { ROWS_TO_ROUND = 4 };           /* in one task */
enum { INTEGER_LOOK_AHEAD = 8192 };   /* bytes of weights requested before they are needed */
enum { INTEGER_L1_LOOK_AHEAD = 2304 };

/* One row's block of inputs. It fills a cache line. */
typedef struct {
    _Alignas(64) int8_t values[BLOCK];
    float scale, scaled_sum;
    /* Minus the values' sum times a zero point, which is where a sum of unsigned codes starts. */
    int32_t start4, start5, start6[2], start8;
} InputBlock;

/* One block of a panel, unpacked. 6-bit weights have a scale for each half of it. */
typedef struct {
    const char *packed;
    const int8_t *levels;
    ivec codes[STRIPS][STEPS];
    vec scale[2][STRIPS], offset[STRIPS];
} WeightBlock;

typedef struct {
    const PackedMatrix *matrix;
    const char *at;
    int blocks_left; /* in this span */
    vec scale[STRIPS], offset[STRIPS];
} PanelReader;

typedef struct {
    const QuantisedLinear *op;
    const Call *call;
    InputBlock *inputs; /* [block][row]; NULL if each thread rounds its own */
    int first_row, rows;
} IntegerSlab;

INLINE int stored_bits(int encoding) {
    return encoding == CODES5 ? 5 : encoding == CODES6 ? 6 : encoding == CODES8 ? 8 : 4;
}

INLINE int unpacked_bits(int encoding) { return encoding == NONLINEAR4 ? 8 : stored_bits(encoding); }

INLINE int halves(int encoding) { return encoding == CODES6 ? 2 : 1; }

/* ---- Rounding the inputs ---- */

INLINE void round_block(const float *restrict x, InputBlock *restrict block) {
    int32_t bits[BLOCK], largest_bits = 0;
    memcpy(bits, x, sizeof bits);
    /* Compared as integers, a NaN is the largest, and so reaches the output through the scale. */
    for (int i = 0; i < BLOCK; i++) largest_bits = max(largest_bits, bits[i] & 0x7fffffff);
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    float inverse = largest > 1e-30f ? 127 / largest : 0;

    int32_t rounded[BLOCK], sums[2];
    for (int i = 0; i < BLOCK; i += LANES) {
        /* Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits. */
        ivec low_byte = (ivec)((uvec)(load(x + i) * inverse + 12582912.0f) << 24) >> 24;
        memcpy(rounded + i, &low_byte, sizeof low_byte);
    }
    for (int i = 0; i < BLOCK; i++) block->values[i] = rounded[i];
    for (int half = 0; half < 2; half++) {
        int32_t sum = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < BLOCK / 2; i++) sum += rounded[half * BLOCK / 2 + i];
        sums[half] = sum;
    }
    int32_t sum = sums[0] + sums[1];
    block->scale = largest * (1 / 127.f);
    block->scaled_sum = block->scale * sum;
    block->start4 = -8 * sum;
    block->start5 = -16 * sum;
    block->start6[0] = -32 * sums[0];
    block->start6[1] = -32 * sums[1];
    block->start8 = -128 * sum;
}

static void round_rows(const IntegerSlab *slab, InputBlock *inputs, int begin, int end) {
    const QuantisedLinear *op = slab->op;
    for (int r = begin; r < end; r++) {
        const float *x = (const float *)slab->call->x + (size_t)(slab->first_row + r) * op->inputs;
        float scale = op->norm ? inverse_rms(x, op->inputs, op->eps) : 1;
        for (int b = 0; b < op->blocks; b++) {
            float block[BLOCK];
            int first = b * BLOCK;
            if (!op->order && first + BLOCK <= op->inputs) {
                for (int i = 0; i < BLOCK; i += LANES) {
                    vec v = load(x + first + i);
                    store(block + i, op->norm ? v * scale * load(op->norm + first + i) : v);
                }
            } else {
                for (int i = 0; i < BLOCK; i++) {
                    int k = op->order ? op->order[first + i] : first + i;
                    if (k < 0 || k >= op->inputs) block[i] = 0;
                    else block[i] = op->norm ? x[k] * scale * op->norm[k] : x[k];
                }
            }
            round_block(block, inputs + (size_t)b * slab->rows + r);
        }
    }
}

static void round_task(const void *job, int task) {
    const IntegerSlab *slab = job;
    round_rows(slab, slab->inputs, task * ROWS_TO_ROUND, min((task + 1) * ROWS_TO_ROUND, slab->rows));
}

INLINE size_t rounded_bytes(const IntegerSlab *slab) { return sizeof(InputBlock) * slab->rows * slab->op->blocks; }

INLINE InputBlock *inputs_of(const IntegerSlab *slab) {
    return slab->inputs ? slab->inputs : scratch(FOR_TASK, rounded_bytes(slab));
}

static void round_own_inputs(const void *job, int panel) {
    const IntegerSlab *slab = job;
    round_rows(slab, inputs_of(slab), 0, slab->rows);
}

/* ---- Unpacking the weights ---- */

INLINE void read_coarse(PanelReader *reader, vec *to) {
    UNROLL for (int s = 0; s < STRIPS; s++) {
        if (reader->matrix->wide) to[s] = load(reader->at), reader->at += LANES * 4;
        else to[s] = load_f16(reader->at), reader->at += LANES * 2;
    }
}

INLINE void read_fine(PanelReader *reader, const vec *coarse, vec *to) {
    UNROLL for (int s = 0; s < STRIPS; s++) to[s] = coarse[s];
    if (!reader->matrix->fine) return;
    UNROLL for (int s = 0; s < STRIPS; s++, reader->at += LANES) to[s] *= load_int8(reader->at);
}

/* Moves bit `from` of each byte to bit 4. */
INLINE uvec to_high_nibble(uvec bits, int from) { return from < 4 ? bits << (4 - from) : bits >> (from - 4); }

INLINE ivec unpack_step(const char *strip, int step, int encoding, const int8_t *levels) {
    const uint32_t sign_bits = 0x80808080u;
    if (encoding == CODES8) return (ivec)((uvec)load(strip + step * sizeof(vec)) ^ (SIGNED_BYTES ? sign_bits : 0));

    uvec codes = (uvec)load(strip + step / 2 * sizeof(vec)) >> step % 2 * 4 & 0x0f0f0f0f;
    const char *high_bits = strip + STEPS / 2 * sizeof(vec);
    if (encoding == CODES5) codes |= to_high_nibble((uvec)load(high_bits), step) & 0x10101010;
    if (encoding == CODES6)
        codes |= to_high_nibble((uvec)load(high_bits + step / 4 * sizeof(vec)), step % 4 * 2) & 0x30303030;
    if (encoding == NONLINEAR4) codes = (uvec)look_up(levels, (ivec)codes) ^ (SIGNED_BYTES ? 0 : sign_bits);
    return (ivec)codes;
}

INLINE void read_scales(PanelReader *reader, WeightBlock *block, int encoding, int affine) {
    if (reader->blocks_left == 0) {
        reader->blocks_left = reader->matrix->span_blocks;
        read_coarse(reader, reader->scale);
        if (affine) read_coarse(reader, reader->offset);
    }
    reader->blocks_left--;
    UNROLL for (int half = 0; half < halves(encoding); half++) read_fine(reader, reader->scale, block->scale[half]);
    if (affine) read_fine(reader, reader->offset, block->offset);
}

INLINE void read_block(PanelReader *reader, WeightBlock *block, int encoding, int affine) {
    read_scales(reader, block, encoding, affine);
    block->packed = reader->at;
    block->levels = reader->matrix->levels;
    UNROLL for (int s = 0; s < STRIPS; s++, reader->at += stored_bits(encoding) * sizeof(vec))
        UNROLL for (int step = 0; step < STEPS; step++)
            block->codes[s][step] = unpack_step(reader->at, step, encoding, reader->matrix->levels);
}

/* ---- Products ---- */

/* Returns what must be added to the sum of unpacked codes times inputs, to remove the zero point. */
INLINE int32_t starting_sum(const InputBlock *x, int half, int encoding, int affine) {
    if (unpacked_bits(encoding) == 8 && SIGNED_BYTES) return affine ? -x->start8 : 0;
    if (affine) return 0;
    return encoding == CODES4 ? x->start4 : encoding == CODES5 ? x->start5 : encoding == CODES6 ? x->start6[half] : x->start8;
}

/* The last three arguments are constants here, so all but `sums` lives in registers. */
INLINE void add_block(const WeightBlock *w, const InputBlock *x, vec sums[][STRIPS], int rows, int encoding, int affine) {
    int steps = STEPS / halves(encoding), strip_bytes = stored_bits(encoding) * sizeof(vec);
    const char *packed = w->packed;
    if (UNPACKS_LATE) __asm__ volatile("" : "+r"(packed)); /* or GCC unpacks once, and spills */
    UNROLL for (int half = 0; half < halves(encoding); half++) {
        Dot dots[DOT_ROWS][STRIPS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int s = 0; s < STRIPS; s++) dots[r][s] = dot_start(starting_sum(x + r, half, encoding, affine));
        UNROLL for (int step = half * steps; step < (half + 1) * steps; step++) {
            ivec codes[STRIPS];
            UNROLL for (int s = 0; s < STRIPS; s++)
                codes[s] = UNPACKS_LATE ? unpack_step(packed + s * strip_bytes, step, encoding, w->levels) : w->codes[s][step];
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int s = 0; s < STRIPS; s++)
                    dot_step(&dots[r][s], codes[s], x[r].values, step, unpacked_bits(encoding));
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int s = 0; s < STRIPS; s++) {
                vec total = __builtin_convertvector((ivec)dots[r][s].total, vec);
                vec sum = madd(total, w->scale[half][s] * x[r].scale, sums[r][s]);
                sums[r][s] = affine ? madd(w->offset[s], splat(x[r].scaled_sum), sum) : sum;
            }
    }
}

/* As `add_block` on each block of one row, but reading the weights strictly in order. */
INLINE void stream_blocks(PanelReader *reader, const InputBlock *x, int blocks, vec sums[STRIPS]) {
    for (; blocks > 0; blocks--, x++) {
        WeightBlock w;
        read_scales(reader, &w, CODES8, 0);
        UNROLL for (int s = 0; s < STRIPS; s++, reader->at += STEPS * sizeof(vec)) {
            Dot dot = dot_start(starting_sum(x, 0, CODES8, 0));
            UNROLL for (int step = 0; step < STEPS; step++)
                dot_step(&dot, unpack_step(reader->at, step, CODES8, NULL), x->values, step, 8);
            sums[s] = madd(__builtin_convertvector((ivec)dot.total, vec), w.scale[0][s] * x->scale, sums[s]);
        }
    }
}

INLINE void multiply_blocks(const IntegerSlab *slab, const PackedMatrix *matrix, int panel,
                            vec (*restrict sums)[STRIPS], int encoding, int affine) {
    PackedMatrix layout = *matrix; /* a copy, which no store can change */
    PanelReader reader = {&layout, layout.panels + panel * layout.panel_bytes};
    int rows = slab->rows, block_bytes = (stored_bits(encoding) * 4 + 4) * OUTPUTS; /* about */
    for (int r = 0; r < rows; r++)
        UNROLL for (int s = 0; s < STRIPS; s++) sums[r][s] = splat(0);
    const InputBlock *x = inputs_of(slab);
    if (encoding == CODES8 && !affine && rows == 1 && STREAMS_UNAIDED) {
        stream_blocks(&reader, x, slab->op->blocks, sums[0]);
        return;
    }
    int feeds_l1 = FEEDS_L1;
    for (int blocks = slab->op->blocks; blocks > 0; blocks--, x += rows) {
        /* Into L2. On Zen 4, a pass takes up to twice as long if these go into L1. */
        UNROLL for (int line = 0; line < block_bytes; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)reader.at + INTEGER_LOOK_AHEAD + line), 0, 2);
        if (feeds_l1)
            UNROLL for (int line = 0; line < block_bytes; line += 64)
                __builtin_prefetch((const void *)((uintptr_t)reader.at + INTEGER_L1_LOOK_AHEAD + line));
        WeightBlock w;
        read_block(&reader, &w, encoding, affine);
        ptrdiff_t r = 0;
        for (; r + DOT_ROWS <= rows; r += DOT_ROWS) add_block(&w, x + r, sums + r, DOT_ROWS, encoding, affine);
        if (UNPACKS_LATE && r + 3 == rows) add_block(&w, x + r, sums + r, 3, encoding, affine), r += 3;
        if (DOT_ROWS > 2 && r + 2 <= rows) add_block(&w, x + r, sums + r, 2, encoding, affine), r += 2;
        if (r < rows) add_block(&w, x + r, sums + r, 1, encoding, affine);
    }
}

/* Calls `function(arguments..., encoding, affine)` with those two as constants. */
#define FOR_LAYOUT(matrix, function, ...)                                                      \
    switch ((matrix)->encoding * 2 + (matrix)->affine) {                                       \
        case CODES4 * 2: function(__VA_ARGS__, CODES4, 0); break;                              \
        case CODES4 * 2 + 1: function(__VA_ARGS__, CODES4, 1); break;                          \
        case CODES5 * 2: function(__VA_ARGS__, CODES5, 0); break;                              \
        case CODES5 * 2 + 1: function(__VA_ARGS__, CODES5, 1); break;                          \
        case CODES6 * 2: function(__VA_ARGS__, CODES6, 0); break;                              \
        case CODES8 * 2: function(__VA_ARGS__, CODES8, 0); break;                              \
        case CODES8 * 2 + 1: function(__VA_ARGS__, CODES8, 1); break;                          \
        case NONLINEAR4 * 2: function(__VA_ARGS__, NONLINEAR4, 0); break;                      \
    }

static void multiply_integer_panel(const IntegerSlab *slab, const PackedMatrix *matrix, int panel, vec sums[][STRIPS]) {
    FOR_LAYOUT(matrix, multiply_blocks, slab, matrix, panel, sums)
    for (int r = 0; matrix->bias && r < slab->rows; r++)
        UNROLL for (int s = 0; s < STRIPS; s++) sums[r][s] += load(matrix->bias + panel * OUTPUTS + s * LANES);
}

static void integer_panel_task(const void *job, int panel) {
    const IntegerSlab *slab = job;
    const QuantisedLinear *op = slab->op;
    const PackedMatrix *part = op->parts;
    int part_column = 0;
    for (; panel >= ceil_div(part->outputs, OUTPUTS); part++) {
        panel -= ceil_div(part->outputs, OUTPUTS);
        part_column += part->outputs;
    }
    vec sums[INTEGER_SLAB_ROWS][STRIPS], ups[INTEGER_SLAB_ROWS][STRIPS];
    multiply_integer_panel(slab, part, panel, sums);
    if (op->gated) multiply_integer_panel(slab, part + 1, panel, ups);
    for (int r = 0; r < slab->rows; r++)
        for (int s = 0; s < STRIPS; s++) {
            int column = panel * OUTPUTS + s * LANES;
            size_t at = (size_t)(slab->first_row + r) * op->outputs + part_column + column;
            vec result = op->gated ? gated_unit(sums[r][s], ups[r][s], op->gated) : sums[r][s];
            write_outputs(slab->call, at, part->outputs - column, result);
        }
}

static void integer_linear(const void *layer, const Call *call) {
    const QuantisedLinear *op = layer;
    int panels = 0, slabs = ceil_div(call->rows, INTEGER_SLAB_ROWS);
    for (int i = 0; i < (op->gated ? 1 : op->part_count); i++) panels += ceil_div(op->parts[i].outputs, OUTPUTS);
    for (int s = 0; s < slabs; s++) {
        int first = (int64_t)call->rows * s / slabs, rows = (int64_t)call->rows * (s + 1) / slabs - first;
        IntegerSlab slab = {op, call, NULL, first, rows};
        if (rows > FEW_ROWS) {
            slab.inputs = scratch(FOR_CALL, rounded_bytes(&slab));
            parallel_for(round_task, &slab, ceil_div(rows, ROWS_TO_ROUND));
        }
        prepared_for(slab.inputs ? NULL : round_own_inputs, integer_panel_task, &slab, panels);
    }
}

/* ---- Embeddings ---- */

static void dequantise_row(const QuantisedLinear *op, int64_t output, float *out) {
    const PackedMatrix *matrix = op->parts;
    PanelReader reader = {matrix, matrix->panels + output / OUTPUTS * matrix->panel_bytes};
    int encoding = matrix->encoding, bits = unpacked_bits(encoding);
    int s = output % OUTPUTS / LANES, lane = output % LANES;
    int flip = bits == 8 && SIGNED_BYTES ? 0x80 : 0, zero = matrix->affine ? 0 : 1 << (bits - 1);
    for (int first = 0; first < op->inputs; first += BLOCK) {
        WeightBlock w;
        FOR_LAYOUT(matrix, read_block, &reader, &w)
        for (int i = 0; i < min(BLOCK, op->inputs - first); i++) {
            int code = ((uint32_t)w.codes[s][i / 4][lane] >> i % 4 * 8 & 0xff) ^ flip;
            float weight = (code - zero) * w.scale[i * halves(encoding) / BLOCK][s][lane];
            out[first + i] = matrix->affine ? weight + w.offset[s][lane] : weight;
        }
    }
}

static void integer_lookup(const void *layer, const Call *call) {
    const QuantisedLinear *op = layer;
    const int64_t *tokens = call->x;
    for (size_t r = 0; r < (size_t)call->rows; r++) dequantise_row(op, tokens[r], call->out + r * op->inputs);
}
