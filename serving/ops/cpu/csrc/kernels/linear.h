/* Matrix products on packed weights. Each output is one running sum over the inputs, in order,
 * so a row's result does not depend on the rows beside it or on the thread count. */
#include "epilogue.h"

enum { PANEL = 2 * LANES };
enum { SLAB_ROWS = 96 };    /* rows whose inputs stay in cache while the weights stream past */
enum { LOOK_AHEAD = 8192 }; /* bytes of weights requested before they are needed */
enum { L1_LOOK_AHEAD = 1024, L1_LEAST_ROWS = 6, LINE_FLOATS = 16 };

#ifndef FEEDS_L1 /* whether the products would otherwise wait for what is in L2 */
#define FEEDS_L1 0
#endif

typedef struct {
    const Linear *op;
    const Call *call;
    float *packed; /* for each tile: [input block][row of the tile][BLOCK]; NULL if each thread packs its own */
    int first_row, rows, tiles, blocks;
} Slab;

INLINE int input_bytes(int format) { return PANEL * (format == F32 ? 4 : format == INT8 || format == FP8 ? 1 : 2); }

/* An 8-bit block starts with its outputs' scales: in bfloat16 for INT8, and float32 for FP8. */
INLINE int scale_bytes(int format) { return PANEL * (format == INT8 ? 2 : format == FP8 ? 4 : 0); }

INLINE int block_bytes(int format) { return BLOCK * input_bytes(format) + scale_bytes(format); }

INLINE int in_pairs(int format) { return format == BF16_PAIRS || format == INT8; }

INLINE int tile_start(const Slab *slab, int tile) { return slab->rows * tile / slab->tiles; }

/* With more rows, a request into L1 holds up the products. With fewer, one into L2 is slower. */
INLINE void prefetch_weights(uintptr_t address, int rows) {
    if (rows >= 4) __builtin_prefetch((const void *)address, 0, 2);
    else __builtin_prefetch((const void *)address);
}

/* At input `k` of a block, requests into L1 some weights, and a share of the next block's inputs. */
INLINE void feed_l1(const char *w, const float *next_x, int k, int rows) {
    if (!FEEDS_L1 || rows < L1_LEAST_ROWS) return;
    __builtin_prefetch((const void *)((uintptr_t)w + L1_LOOK_AHEAD));
    if (k % 4) return;
    int lines = ceil_div(4 * rows, LINE_FLOATS); /* for every four inputs */
    for (int line = 0; line < lines; line++)
        __builtin_prefetch((const void *)((uintptr_t)next_x + (k / 4 * lines + line) * LINE_FLOATS * sizeof(float)));
}

INLINE size_t packed_bytes(const Slab *slab) { return sizeof(float) * slab->rows * slab->blocks * BLOCK; }

INLINE float *packed_inputs(const Slab *slab) {
    return slab->packed ? slab->packed : scratch(FOR_TASK, packed_bytes(slab));
}

/* Gives each e4m3 value over 256: its bits, moved into the fields of a float16. */
INLINE void unpack_fp8(const char *from, vec *low, vec *high) {
    typedef int16_t halves __attribute__((vector_size(LANES * 2)));
    typedef uint16_t words __attribute__((vector_size(LANES * 2)));
    words pairs; /* interleaved, as BF16 is */
    memcpy(&pairs, from, sizeof pairs);
    words low_bits = (words)((halves)(pairs << 8) >> 1) & 0xbf80, high_bits = (words)((halves)pairs >> 1) & 0xbf80;
    *low = load_f16(&low_bits), *high = load_f16(&high_bits);
}

INLINE void unpack(const char *from, int format, vec *low, vec *high) {
    if (format == BF16) { /* interleaved, so that widening is one shift and one mask */
        uvec pairs = (uvec)load(from);
        *low = (vec)(pairs << 16), *high = (vec)(pairs & 0xffff0000u);
    } else if (format == F16) {
        *low = load_f16(from), *high = load_f16(from + LANES * 2);
    } else if (format == INT8) {
        *low = load_int8(from), *high = load_int8(from + LANES);
    } else if (format == FP8) {
        unpack_fp8(from, low, high);
    } else {
        *low = load(from), *high = load(from + LANES * 4);
    }
}

static void pack_tile(const void *job, int tile) {
    const Slab *slab = job;
    const Linear *op = slab->op;
    int start = tile_start(slab, tile), rows = tile_start(slab, tile + 1) - start;
    for (int r = 0; r < rows; r++) {
        const float *x = (const float *)slab->call->x + (size_t)(slab->first_row + start + r) * op->inputs;
        float *to = packed_inputs(slab) + ((size_t)start * slab->blocks + r) * BLOCK;
        float scale = op->norm ? inverse_rms(x, op->inputs, op->eps) : 1;
        for (int k = 0; k < op->inputs; k += BLOCK, to += rows * BLOCK) {
            int n = min(BLOCK, op->inputs - k), i = 0;
            for (; i + LANES <= n; i += LANES) {
                vec v = load(x + k + i);
                store(to + i, op->norm ? v * scale * load(op->norm + k + i) : v);
            }
            for (; i < n; i++) to[i] = op->norm ? x[k + i] * scale * op->norm[k + i] : x[k + i];
            for (; i < BLOCK; i++) to[i] = 0;
#if PAIRS
            if (in_pairs(op->format)) store(to, round_to_pairs(load(to), load(to + LANES)));
#endif
        }
    }
}

static void pack_own_inputs(const void *job, int panel) {
    for (int tile = 0; tile < ((const Slab *)job)->tiles; tile++) pack_tile(job, tile);
}

static void finish_tile(const Slab *slab, int panel, int first_row, int rows, vec sums[][2]) {
    const Linear *op = slab->op;
    int column = panel * (op->gated ? LANES : PANEL), left = op->outputs - column;
    for (int r = 0; r < rows; r++) {
        size_t at = (size_t)(first_row + r) * op->outputs + column;
        vec low = sums[r][0], high = sums[r][1];
        if (op->bias) {
            low += load(op->bias + panel * PANEL);
            high += load(op->bias + panel * PANEL + LANES);
        }
        if (op->gated) {
            write_outputs(slab->call, at, left, gated_unit(low, high, op->gated));
        } else {
            write_outputs(slab->call, at, left, low);
            write_outputs(slab->call, at + LANES, left - LANES, high);
        }
    }
}

/* `rows` and `format` are constants here, so the sums live in registers. */
INLINE void multiply_tile(const char *w, const float *x, int blocks, uintptr_t ahead, int stride,
                          vec sums[][2], int rows, int format) {
    vec low[TILE_ROWS], high[TILE_ROWS], low_scale = {0}, high_scale = {0};
    UNROLL for (int r = 0; r < rows; r++) low[r] = high[r] = splat(0);
    for (int b = 0; b < blocks; b++, x += rows * BLOCK) {
        if (scale_bytes(format)) unpack(w, format == INT8 ? BF16 : F32, &low_scale, &high_scale);
        w += scale_bytes(format);
        uintptr_t prefetch_at = ahead + (size_t)b * stride;
        int step = ceil_div(stride, BLOCK);
#if PAIRS
        if (in_pairs(format)) {
            _Pragma("GCC unroll 4") for (int k = 0; k < BLOCK / 2; k++, w += 2 * input_bytes(format)) {
                vec w_low, w_high, next_low, next_high;
                prefetch_weights(prefetch_at + 2 * k * step, rows);
                if (format == INT8) {
                    unpack(w, INT8, &w_low, &w_high), unpack(w + PANEL, INT8, &next_low, &next_high);
                    w_low = pair_up(w_low * low_scale, next_low * low_scale);
                    w_high = pair_up(w_high * high_scale, next_high * high_scale);
                } else {
                    prefetch_weights(prefetch_at + (2 * k + 1) * step, rows);
                    w_low = load(w), w_high = load(w + sizeof(vec));
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    vec inputs = splat_bits(x + r * BLOCK + k);
                    low[r] = madd_pairs(inputs, w_low, low[r]);
                    high[r] = madd_pairs(inputs, w_high, high[r]);
                }
            }
            continue;
        }
#endif
        _Pragma("GCC unroll 4") for (int k = 0; k < BLOCK; k++, w += input_bytes(format)) {
            vec w_low, w_high;
            prefetch_weights(prefetch_at + k * step, rows);
            feed_l1(w, x + rows * BLOCK, k, rows);
            unpack(w, format, &w_low, &w_high);
            if (scale_bytes(format)) w_low *= low_scale, w_high *= high_scale;
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * BLOCK + k]);
                low[r] = madd(input, w_low, low[r]);
                high[r] = madd(input, w_high, high[r]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = low[r], sums[r][1] = high[r];
}

INLINE void multiply_panel(const Slab *slab, int panel, int format) {
    size_t bytes = (size_t)slab->blocks * block_bytes(format);
    const char *w = slab->op->weights + panel * bytes;
    for (int tile = 0; tile < slab->tiles; tile++) {
        int start = tile_start(slab, tile), rows = tile_start(slab, tile + 1) - start;
        const float *x = packed_inputs(slab) + (size_t)start * slab->blocks * BLOCK;
        /* Several tiles share the fetching of the next panel, so memory is never idle. */
        uintptr_t ahead = (uintptr_t)w + (slab->tiles == 1 ? LOOK_AHEAD : bytes + bytes * tile / slab->tiles);
        int stride = ceil_div(block_bytes(format), slab->tiles);
        vec sums[TILE_ROWS][2];
#define ROWS(n) \
    case n: multiply_tile(w, x, slab->blocks, ahead, stride, sums, n, format); break;
        switch (rows) {
            ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if TILE_ROWS == 12
            ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
#endif
        }
#undef ROWS
        finish_tile(slab, panel, slab->first_row + start, rows, sums);
    }
}

static void panel_task(const void *job, int panel) {
    const Slab *slab = job;
    switch (slab->op->format) {
        case BF16: multiply_panel(slab, panel, BF16); break;
        case F16: multiply_panel(slab, panel, F16); break;
        case F32: multiply_panel(slab, panel, F32); break;
        case INT8: multiply_panel(slab, panel, INT8); break;
        case FP8: multiply_panel(slab, panel, FP8); break;
#if PAIRS
        case BF16_PAIRS: multiply_panel(slab, panel, BF16_PAIRS); break;
#endif
    }
}

static void linear(const void *layer, const Call *call) {
    const Linear *op = layer;
    int blocks = ceil_div(op->inputs, BLOCK), slabs = ceil_div(call->rows, SLAB_ROWS);
    for (int s = 0; s < slabs; s++) {
        int first = call->rows * s / slabs, rows = call->rows * (s + 1) / slabs - first;
        Slab slab = {op, call, NULL, first, rows, ceil_div(rows, TILE_ROWS), blocks};
        if (rows > FEW_ROWS) {
            slab.packed = scratch(FOR_CALL, packed_bytes(&slab));
            parallel_for(pack_tile, &slab, slab.tiles);
        }
        int panels = ceil_div(op->outputs, op->gated ? LANES : PANEL);
        prepared_for(slab.packed ? NULL : pack_own_inputs, panel_task, &slab, panels);
    }
}

/* Reads one weight of a panel, in a format without scales. */
INLINE float weight_at(const char *panel, int input, int output, int format) {
    if (format == BF16_PAIRS) {
        uvec pairs = (uvec)load(panel + (size_t)(input / 2 * 2 + output / LANES) * sizeof(vec));
        return ((vec)(input % 2 ? pairs & 0xffff0000u : pairs << 16))[output % LANES];
    }
    vec low, high;
    unpack(panel + (size_t)input * input_bytes(format), format, &low, &high);
    return output < LANES ? low[output] : high[output - LANES];
}

static void lookup(const void *layer, const Call *call) {
    const Linear *op = layer;
    const int64_t *tokens = call->x;
    size_t panel_bytes = (size_t)ceil_div(op->inputs, BLOCK) * block_bytes(op->format);
    for (size_t r = 0; r < (size_t)call->rows; r++) {
        const char *panel = op->weights + tokens[r] / PANEL * panel_bytes;
        for (int k = 0; k < op->inputs; k++)
            call->out[r * op->inputs + k] = weight_at(panel, k, tokens[r] % PANEL, op->format);
    }
}
