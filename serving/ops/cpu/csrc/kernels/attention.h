/* Tree attention on the paged cache. Every sum runs in order of position, and a masked slot adds
 * an exact zero, so a token gets the same bits in a tree, in a prompt chunk or alone.
 *
 * Positions are cut into chunks at fixed multiples. Each chunk has its own softmax, and the results
 * are merged from first to last. So the bits are also the same whether one task does all of a
 * row's chunks, or each is a task of its own (flash-decoding) that other sequences' rows join
 * where they share its pages (Hydragen). */
#include "vector.h"

enum { QUERIES = 6, SPAN = TILE_ROWS / 3 }; /* a register tile: QUERIES x SPAN vectors */

/* One query's attention over some positions, before it is normalised. */
typedef struct {
    _Alignas(64) float maximum; /* of the scores; -INFINITY while there are none */
    float normaliser;
    _Alignas(64) float sums[];
} Partial;

typedef struct {
    const Attention *op;
    const Call *call;
    char *partials; /* [the batch's partial][head] */
} AttentionJob;

typedef struct {
    const Attention *op;
    const int32_t *lists, *pages;
    int kv_head;
    int cold;       /* the first tile of a chunk finds its keys and values in main memory */
    int begin, end; /* the indices that any query of the tile may see */
    int last_index; /* of the sequence, as far as which it is safe to prefetch */
    const float *query[QUERIES];
    float *scores[QUERIES];
    Partial *result[QUERIES];
} Tile;

INLINE size_t element_bytes(int half) { return half ? 2 : 4; }

INLINE vec load_cached(const char *from, int element, int half) {
    return half ? load_f16(from + element * 2) : load(from + element * 4);
}

INLINE size_t page_offset(const Attention *op, int page, int kv_head, int half) {
    return (own_page(op, page) * op->kv_heads + kv_head) * op->head_dim * PAGE * element_bytes(half);
}

INLINE float *head_of(const AttentionJob *job, int row, int head) {
    const Attention *op = job->op;
    size_t heads_in_a_row = op->heads + (op->borrows ? 0 : 2 * op->kv_heads);
    return (float *)job->call->x + (row * heads_in_a_row + head) * op->head_dim;
}

INLINE size_t partial_bytes(const Attention *op) { return sizeof(Partial) + op->head_dim * sizeof(float); }

INLINE Partial *partial_of(const AttentionJob *job, const Row *row, int partial, int head) {
    size_t index = (size_t)(row->first_partial + partial) * job->op->heads + head;
    return (Partial *)(job->partials + index * partial_bytes(job->op));
}

INLINE int first_visible(const Attention *op, const Row *row) {
    return op->window ? max(row->first, row->position - op->window + 1) : row->first;
}

/* ---- Storing ---- */

static void normalise(const Attention *op, float *restrict x, const float *norm) {
    if (!norm) return;
    float scale = inverse_rms(x, op->head_dim, op->eps);
    for (int d = 0; d < op->head_dim; d++) x[d] = x[d] * scale * norm[d];
}

static void rotate(const Attention *op, float *restrict x, const float *norm, int position) {
    int half = op->rotary_dim / 2;
    normalise(op, x, norm);
    const float *cosine = op->rotary + (size_t)position * op->rotary_dim, *sine = cosine + half;
    for (int d = 0; d < half; d++) {
        float a = x[d], b = x[half + d];
        x[d] = a * cosine[d] - b * sine[d];
        x[half + d] = b * cosine[d] + a * sine[d];
    }
}

/* Converts to float16, saturating where that would overflow. */
INLINE void narrow(const float *from, uint16_t *to, int count) {
    const float largest = 65504;
    for (int i = 0; i < count; i += LANES) {
        vec v = load(from + i);
        store_f16(to + i, choose(v > largest, splat(largest), choose(v < -largest, splat(-largest), v)));
    }
}

static void store_slot(const Attention *op, size_t page, int slot, const float *key, const float *value) {
    int dim = op->head_dim;
    if (op->half) {
        uint16_t narrowed[dim], *keys = (uint16_t *)(op->keys + page);
        narrow(key, narrowed, dim);
        for (int d = 0; d < dim; d++) keys[d * PAGE + slot] = narrowed[d];
        narrow(value, (uint16_t *)(op->values + page) + slot * dim, dim);
    } else {
        float *keys = (float *)(op->keys + page);
        for (int d = 0; d < dim; d++) keys[d * PAGE + slot] = key[d];
        memcpy((float *)(op->values + page) + slot * dim, value, dim * sizeof(float));
    }
}

static void store_task(const void *argument, int task) {
    const AttentionJob *job = argument;
    const Attention *op = job->op;
    const Batch *batch = job->call->batch;
    int group = task % batch->group_count, kv_head = task / batch->group_count;
    int q_per_kv = op->heads / op->kv_heads;
    for (int r = batch->groups[group]; r < batch->groups[group + 1]; r++) {
        const Row *row = &batch->rows[r];
        if (!op->borrows) {
            float *key = head_of(job, r, op->heads + kv_head), *value = key + op->kv_heads * op->head_dim;
            rotate(op, key, op->k_norm, row->position);
            normalise(op, value, op->v_norm);
            size_t page = page_offset(op, batch->lists[row->pages + row->index / PAGE], kv_head, op->half);
            store_slot(op, page, row->index % PAGE, key, value);
        }
        for (int q = 0; job->call->out && q < q_per_kv; q++)
            rotate(op, head_of(job, r, kv_head * q_per_kv + q), op->q_norm, row->position);
    }
}

/* ---- One tile of queries on one chunk ---- */

INLINE const char *keys_at(const Tile *tile, int index, int half) {
    size_t page = page_offset(tile->op, tile->pages[index / PAGE], tile->kv_head, half);
    return tile->op->keys + page + index % PAGE * element_bytes(half);
}

INLINE void score_keys(const Tile *tile, int queries, int half) {
    const Attention *op = tile->op;
    float scale = op->scale ? op->scale : 1 / sqrtf(op->head_dim);
    int last = (tile->end - 1) / LANES * LANES, cold = tile->cold;
    size_t row_bytes = PAGE * element_bytes(half);
    for (int index = tile->begin; index < tile->end; index += SPAN * LANES) {
        const char *keys[SPAN], *next_keys[SPAN];
        vec sums[QUERIES][SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            keys[v] = keys_at(tile, min(index + v * LANES, last), half);
            next_keys[v] = keys_at(tile, min(index + (SPAN + v) * LANES, tile->last_index), half);
            UNROLL for (int q = 0; q < queries; q++) sums[q][v] = splat(0);
        }
        for (int d = 0; d < op->head_dim; d++) {
            UNROLL for (int v = 0; cold && v < SPAN; v++) {
                __builtin_prefetch(next_keys[v] + d * row_bytes);
                __builtin_prefetch(op->values + (keys[v] - op->keys) + d * row_bytes, 0, 2);
            }
            UNROLL for (int v = 0; v < SPAN; v++) {
                vec key = load_cached(keys[v], d * PAGE, half);
                UNROLL for (int q = 0; q < queries; q++) sums[q][v] = madd(splat(tile->query[q][d]), key, sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < SPAN; v++)
                store(tile->scores[q] + index + v * LANES, sums[q][v] * scale);
    }
}

/* Turns the scores of positions first..end-1 into unnormalised weights, and the others into zeros. */
static void softmax_weights(const Tile *tile, const Row *row, int first, int end, float *scores, Partial *result) {
    result->maximum = -INFINITY;
    if (first >= end) {
        for (int i = tile->begin; i < tile->end; i++) scores[i] = 0;
        return;
    }
    int depth = max(row->position + 1 - row->trunk, 0), branch[depth + 1];
    for (int j = depth - 1, index = row->index; j >= 0; j--) {
        branch[j] = index;
        index = tile->lists[row->parents + index - row->trunk];
    }
    /* Line the branch up by position, where plain decoding would have put it. */
    int branch_first = max(first, row->trunk);
    for (int i = branch_first; i < end; i++) scores[i] = scores[branch[i - row->trunk]];
    int padded = ceil_div(end, LANES) * LANES;
    for (int i = tile->begin; i < first; i++) scores[i] = -INFINITY;
    for (int i = end; i < padded; i++) scores[i] = -INFINITY;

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
    for (int i = end - 1; i >= branch_first; i--) {
        float weight = scores[i];
        scores[i] = 0;
        scores[branch[i - row->trunk]] = weight;
    }
    result->maximum = maximum;
    result->normaliser = total(sums);
}

INLINE void sum_values(const Tile *tile, int queries, int half) {
    const Attention *op = tile->op;
    for (int d = 0; d < op->head_dim; d += SPAN * LANES) {
        int column[SPAN];
        vec sums[QUERIES][SPAN];
        UNROLL for (int v = 0; v < SPAN; v++) {
            column[v] = min(d + v * LANES, op->head_dim - LANES);
            UNROLL for (int q = 0; q < queries; q++) sums[q][v] = splat(0);
        }
        for (int start = tile->begin; start < tile->end; start += PAGE) {
            const char *values = op->values + page_offset(op, tile->pages[start / PAGE], tile->kv_head, half);
            for (int i = start; i < min(start + PAGE, tile->end); i++, values += op->head_dim * element_bytes(half))
                UNROLL for (int v = 0; v < SPAN; v++) {
                    vec value = load_cached(values, column[v], half);
                    UNROLL for (int q = 0; q < queries; q++) sums[q][v] = madd(splat(tile->scores[q][i]), value, sums[q][v]);
                }
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < SPAN; v++) store(tile->result[q]->sums + column[v], sums[q][v]);
    }
}

#define FOR_QUERIES(kernel, tile, count, half) \
    switch (count) {                           \
        case 1: kernel(tile, 1, half); break;  \
        case 2: kernel(tile, 2, half); break;  \
        case 3: kernel(tile, 3, half); break;  \
        case 4: kernel(tile, 4, half); break;  \
        case 5: kernel(tile, 5, half); break;  \
        default: kernel(tile, 6, half); break; \
    }

static void score_tile(const Tile *tile, int count) {
    if (tile->op->half) FOR_QUERIES(score_keys, tile, count, 1)
    else FOR_QUERIES(score_keys, tile, count, 0)
}

static void sum_tile(const Tile *tile, int count) {
    if (tile->op->half) FOR_QUERIES(sum_values, tile, count, 1)
    else FOR_QUERIES(sum_values, tile, count, 0)
}

/* ---- Merging the chunks ---- */

static void merge(const Attention *op, Partial *into, const Partial *next) {
    if (next->maximum == -INFINITY) return;
    if (into->maximum == -INFINITY) {
        memcpy(into, next, partial_bytes(op));
        return;
    }
    float maximum = next->maximum > into->maximum ? next->maximum : into->maximum;
    vec factors = exponential((vec){into->maximum - maximum, next->maximum - maximum});
    into->maximum = maximum;
    into->normaliser = into->normaliser * factors[0] + next->normaliser * factors[1];
    for (int d = 0; d < op->head_dim; d += LANES)
        store(into->sums + d, madd(load(into->sums + d), splat(factors[0]), load(next->sums + d) * factors[1]));
}

/* Merges a row's partial results for one key-value head's queries, and writes their outputs. */
static void finish_row(const AttentionJob *job, int r, int kv_head) {
    const Attention *op = job->op;
    const Row *row = &job->call->batch->rows[r];
    int q_per_kv = op->heads / op->kv_heads;
    for (int head = kv_head * q_per_kv; head < (kv_head + 1) * q_per_kv; head++) {
        Partial *result = partial_of(job, row, 0, head);
        for (int i = 1; i < row->partials; i++) merge(op, result, partial_of(job, row, i, head));
        float *out = job->call->out + ((size_t)r * op->heads + head) * op->head_dim;
        if (op->sinks) result->normaliser += exponential(splat(op->sinks[head] - result->maximum))[0];
        int all_nan = result->maximum == -INFINITY; /* since a token sees at least itself */
        for (int d = 0; d < op->head_dim; d += LANES)
            store(out + d, all_nan ? splat(NAN) : load(result->sums + d) / result->normaliser);
    }
}

static void finish_task(const void *argument, int task) {
    const AttentionJob *job = argument;
    const Batch *batch = job->call->batch;
    int group = task % batch->group_count, kv_head = task / batch->group_count;
    for (int r = batch->groups[group]; r < batch->groups[group + 1]; r++)
        if (batch->rows[r].partials > 1) finish_row(job, r, kv_head);
}

/* ---- Tasks ---- */

/* Attends to positions begin..end-1 for `count` of a task's queries, from `first_query` on.
 * A query is a (row, head) pair. */
static void attend_tile(const AttentionJob *job, const AttentionTask *task, int kv_head, int first_query, int count,
                        int begin, int end) {
    const Attention *op = job->op;
    const Batch *batch = job->call->batch;
    int q_per_kv = op->heads / op->kv_heads;
    Tile tile = {.op = op, .lists = batch->lists, .kv_head = kv_head, .cold = first_query == 0, .begin = end};
    const Row *rows[QUERIES];
    Partial *merged[QUERIES];
    for (int q = 0; q < count; q++) {
        int r = batch->lists[task->rows + (first_query + q) / q_per_kv];
        int head = kv_head * q_per_kv + (first_query + q) % q_per_kv;
        const Row *row = rows[q] = &batch->rows[r];
        merged[q] = partial_of(job, row, task->partial, head);
        if (begin == task->begin) merged[q]->maximum = -INFINITY;
        tile.query[q] = head_of(job, r, head);
        tile.pages = batch->lists + row->pages;
        tile.last_index = row->index;
        tile.begin = min(tile.begin, max(begin, first_visible(op, row)) / PAGE * PAGE);
        /* A branch's tokens lie at higher indices than their positions. */
        tile.end = max(tile.end, end <= row->trunk ? min(end, row->index + 1) : row->index + 1);
    }
    if (tile.begin >= min(tile.end, end)) return;

    size_t score_bytes = (size_t)ceil_div(tile.end + SPAN * LANES, PAGE) * PAGE * sizeof(float);
    char *buffer = scratch(FOR_TASK, QUERIES * (score_bytes + partial_bytes(op)));
    for (int q = 0; q < count; q++) {
        tile.result[q] = (Partial *)(buffer + q * partial_bytes(op));
        tile.scores[q] = (float *)(buffer + QUERIES * partial_bytes(op) + q * score_bytes);
    }
    score_tile(&tile, count);
    for (int q = 0; q < count; q++)
        softmax_weights(&tile, rows[q], max(begin, first_visible(op, rows[q])), min(end, rows[q]->position + 1),
                        tile.scores[q], tile.result[q]);
    sum_tile(&tile, count);
    for (int q = 0; q < count; q++) merge(op, merged[q], tile.result[q]);
}

static void attend_task(const void *argument, int number) {
    const AttentionJob *job = argument;
    const Attention *op = job->op;
    const Batch *batch = job->call->batch;
    const AttentionTask *task = &batch->tasks[number % batch->task_count];
    int kv_head = number / batch->task_count, queries = task->row_count * (op->heads / op->kv_heads);
    for (int begin = task->begin; begin < task->end; begin += op->chunk)
        for (int q = 0; q < queries; q += QUERIES)
            attend_tile(job, task, kv_head, q, min(QUERIES, queries - q), begin, min(begin + op->chunk, task->end));
    for (int i = 0; i < task->row_count; i++) {
        int r = batch->lists[task->rows + i];
        if (batch->rows[r].partials == 1) finish_row(job, r, kv_head);
    }
}

static void attention(const void *layer, const Call *call) {
    const Attention *op = layer;
    const Batch *batch = call->batch;
    AttentionJob job = {op, call};
    parallel_for(store_task, &job, batch->group_count * op->kv_heads);
    if (!call->out) return;
    job.partials = scratch(FOR_CALL, (size_t)batch->partials * op->heads * partial_bytes(op));
    parallel_for(attend_task, &job, batch->task_count * op->kv_heads);
    if (batch->partials > call->rows) parallel_for(finish_task, &job, batch->group_count * op->kv_heads);
}
