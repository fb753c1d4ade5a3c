/* Tree attention on the paged cache. Every sum runs in order of position, and a masked slot adds
 * an exact zero, so a token gets the same bits in a tree, in a prompt chunk or alone. */
#include "vector.h"

enum { QUERIES = 6, SPAN = TILE_ROWS / 3 }; /* a register tile: QUERIES x SPAN vectors */

typedef struct {
    const Attention *op;
    const int32_t *pages;
    int kv_head;
    int cold;       /* the first tile of a task finds its keys and values in main memory */
    int begin, end; /* the indices that any query of the tile may see */
    const float *query[QUERIES];
    float *scores[QUERIES], *out[QUERIES], normaliser[QUERIES];
} Tile;

INLINE size_t page_offset(const Attention *op, int page, int kv_head) {
    return ((size_t)page * op->kv_heads + kv_head) * op->head_dim * PAGE;
}

INLINE float *head_of(const Attention *op, int row, int head) {
    return op->qkv + ((size_t)row * (op->heads + 2 * op->kv_heads) + head) * op->head_dim;
}

INLINE int first_visible(const Attention *op, const Row *row) {
    return op->window ? max(row->first, row->position - op->window + 1) : row->first;
}

static void rotate(const Attention *op, float *restrict x, const float *norm, int position) {
    int half = op->head_dim / 2;
    if (norm) {
        float scale = inverse_rms(x, op->head_dim, op->eps);
        for (int d = 0; d < op->head_dim; d++) x[d] = x[d] * scale * norm[d];
    }
    const float *cosine = op->rotary + (size_t)position * op->head_dim, *sine = cosine + half;
    for (int d = 0; d < half; d++) {
        float a = x[d], b = x[half + d];
        x[d] = a * cosine[d] - b * sine[d];
        x[half + d] = b * cosine[d] + a * sine[d];
    }
}

static void store_task(const void *job, int task) {
    const Attention *op = job;
    int group = task % op->group_count, kv_head = task / op->group_count;
    for (int r = op->groups[group]; r < op->groups[group + 1]; r++) {
        const Row *row = &op->rows[r];
        float *key = head_of(op, r, op->heads + kv_head);
        rotate(op, key, op->k_norm, row->position);
        size_t page = page_offset(op, op->lists[row->pages + row->index / PAGE], kv_head);
        int slot = row->index % PAGE;
        for (int d = 0; d < op->head_dim; d++) op->keys[page + d * PAGE + slot] = key[d];
        memcpy(op->values + page + slot * op->head_dim,
               head_of(op, r, op->heads + op->kv_heads + kv_head), op->head_dim * sizeof(float));
    }
}

INLINE const float *keys_at(const Tile *tile, int index) {
    return tile->op->keys + page_offset(tile->op, tile->pages[index / PAGE], tile->kv_head) + index % PAGE;
}

INLINE void score_keys(const Tile *tile, int queries) {
    const Attention *op = tile->op;
    float scale = 1 / sqrtf(op->head_dim);
    int last = (tile->end - 1) / LANES * LANES, cold = tile->cold;
    for (int index = tile->begin; index < tile->end; index += SPAN * LANES) {
        const float *keys[SPAN], *next_keys[SPAN];
        vec sums[QUERIES][SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            keys[v] = keys_at(tile, min(index + v * LANES, last));
            next_keys[v] = keys_at(tile, min(index + (SPAN + v) * LANES, last));
            UNROLL for (int q = 0; q < queries; q++) sums[q][v] = splat(0);
        }
        for (int d = 0; d < op->head_dim; d++) {
            UNROLL for (int v = 0; cold && v < SPAN; v++) {
                __builtin_prefetch(next_keys[v] + d * PAGE);
                __builtin_prefetch(op->values + (keys[v] - op->keys) + d * PAGE, 0, 2);
            }
            UNROLL for (int q = 0; q < queries; q++) {
                vec query = splat(tile->query[q][d]);
                UNROLL for (int v = 0; v < SPAN; v++)
                    sums[q][v] = madd(query, load(keys[v] + d * PAGE), sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < SPAN; v++)
                store(tile->scores[q] + index + v * LANES, sums[q][v] * scale);
    }
}

/* Turns scores into unnormalised weights, zero where masked, and returns their sum. */
static float softmax_weights(const Tile *tile, const Row *row, float *scores) {
    int length = row->position + 1, depth = max(length - row->trunk, 0), branch[depth + 1];
    for (int j = depth - 1, index = row->index; j >= 0; j--) {
        branch[j] = index;
        index = tile->op->lists[row->parents + index - row->trunk];
    }
    /* Line the branch up by position, where plain decoding would have put it. */
    for (int j = 0; j < depth; j++) scores[row->trunk + j] = scores[branch[j]];
    int padded = ceil_div(length, LANES) * LANES;
    for (int i = tile->begin, first = first_visible(tile->op, row); i < first; i++) scores[i] = -INFINITY;
    for (int i = length; i < padded; i++) scores[i] = -INFINITY;

    vec maxima = splat(-INFINITY), sums = {0};
    for (int i = tile->begin; i < padded; i += LANES)
        maxima = choose(load(scores + i) > maxima, load(scores + i), maxima);
    float maximum = -INFINITY;
    for (int i = 0; i < LANES; i++) maximum = maxima[i] > maximum ? maxima[i] : maximum;
    for (int i = tile->begin; i < padded; i += LANES) {
        vec weights = exponential(load(scores + i) - maximum);
        store(scores + i, weights);
        sums += weights;
    }

    for (int i = padded; i < tile->end; i++) scores[i] = 0;
    for (int j = depth - 1; j >= 0; j--) {
        float weight = scores[row->trunk + j];
        scores[row->trunk + j] = 0;
        scores[branch[j]] = weight;
    }
    return total(sums);
}

INLINE void sum_values(const Tile *tile, int queries) {
    const Attention *op = tile->op;
    for (int d = 0; d < op->head_dim; d += SPAN * LANES) {
        int column[SPAN];
        vec sums[QUERIES][SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            column[v] = min(d + v * LANES, op->head_dim - LANES);
            UNROLL for (int q = 0; q < queries; q++) sums[q][v] = splat(0);
        }
        for (int start = tile->begin; start < tile->end; start += PAGE) {
            const float *value = op->values + page_offset(op, tile->pages[start / PAGE], tile->kv_head);
            for (int i = start; i < min(start + PAGE, tile->end); i++, value += op->head_dim)
                UNROLL for (int q = 0; q < queries; q++) {
                    vec weight = splat(tile->scores[q][i]);
                    UNROLL for (int v = 0; v < SPAN; v++)
                        sums[q][v] = madd(weight, load(value + column[v]), sums[q][v]);
                }
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < SPAN; v++)
                store(tile->out[q] + column[v], sums[q][v] / tile->normaliser[q]);
    }
}

#define FOR_QUERIES(kernel, tile, count)  \
    switch (count) {                      \
        case 1: kernel(tile, 1); break;   \
        case 2: kernel(tile, 2); break;   \
        case 3: kernel(tile, 3); break;   \
        case 4: kernel(tile, 4); break;   \
        case 5: kernel(tile, 5); break;   \
        default: kernel(tile, 6); break;  \
    }

static void attend_task(const void *job, int task) {
    const Attention *op = job;
    int group = task % op->group_count, kv_head = task / op->group_count;
    int q_per_kv = op->heads / op->kv_heads;
    /* A query is a (row, head) pair; those that read the same keys are tiled together. */
    int end = op->groups[group + 1] * q_per_kv;
    for (int start = op->groups[group] * q_per_kv; start < end; start += QUERIES) {
        int count = min(QUERIES, end - start);
        const Row *last = &op->rows[(start + count - 1) / q_per_kv];
        Tile tile = {.op = op, .pages = op->lists + last->pages, .kv_head = kv_head,
                     .cold = start == op->groups[group] * q_per_kv,
                     .begin = last->index, .end = last->index + 1};
        int stride = ceil_div(tile.end, LANES) * LANES + SPAN * LANES;
        float *scores = scratch((size_t)QUERIES * stride);
        for (int q = 0; q < count; q++) {
            int r = (start + q) / q_per_kv, head = kv_head * q_per_kv + (start + q) % q_per_kv;
            const Row *row = &op->rows[r];
            rotate(op, head_of(op, r, head), op->q_norm, row->position);
            tile.query[q] = head_of(op, r, head);
            tile.scores[q] = scores + (size_t)q * stride;
            tile.out[q] = op->out + ((size_t)r * op->heads + head) * op->head_dim;
            tile.begin = min(tile.begin, min(first_visible(op, row), row->trunk) / PAGE * PAGE);
        }
        FOR_QUERIES(score_keys, &tile, count)
        for (int q = 0; q < count; q++)
            tile.normaliser[q] = softmax_weights(&tile, &op->rows[(start + q) / q_per_kv], tile.scores[q]);
        FOR_QUERIES(sum_values, &tile, count)
    }
}

static void attention(const Attention *op) {
    parallel_for(store_task, op, op->group_count * op->kv_heads);
    if (op->out) parallel_for(attend_task, op, op->group_count * op->kv_heads);
}
