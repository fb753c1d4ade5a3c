/* The gated delta rule (Gated DeltaNet), on text and on draft trees.
 *
 * Every token takes the same step of the recurrence, so it gets the same bits in a prompt, in a
 * tree or alone. Text advances a sequence's state. A tree is walked on copies of it (STree). */
#include "epilogue.h"

enum { CHANNELS_IN_A_TASK = 512, STATE_VECTORS = 4 };

typedef struct {
    const Recurrent *op;
    const Call *call;
    float *mixed; /* [row][channel], after the convolution */
} RecurrentJob;

INLINE int channels_of(const Recurrent *op) { return 2 * op->key_heads * op->key_dim + op->heads * op->value_dim; }

INLINE int inputs_of_row(const Recurrent *op) { return channels_of(op) + op->heads * (op->value_dim + 2); }

INLINE const float *input_row(const RecurrentJob *job, const Run *run, int row) {
    return (const float *)job->call->x + (size_t)(run->first_row + row) * inputs_of_row(job->op);
}

/* A slot holds the last `width - 1` tokens' channels, and then each head's matrix. */
INLINE float *tail_of(const Recurrent *op, const Run *run) { return op->states + run->state * op->state_stride; }

/* Rows count from the run's first. Negative ones are the tokens before it. */
INLINE int parent_of(const Batch *batch, const Run *run, int row) {
    return row < run->text_rows ? row - 1 : batch->lists[run->parents + row - run->text_rows];
}

static void convolve_task(const void *argument, int task) {
    const RecurrentJob *job = argument;
    const Recurrent *op = job->op;
    const Batch *batch = job->call->batch;
    const Run *run = &batch->runs[task % batch->run_count];
    int channels = channels_of(op), history = op->width - 1;
    int begin = task / batch->run_count * CHANNELS_IN_A_TASK, end = min(begin + CHANNELS_IN_A_TASK, channels);
    size_t bytes = (end - begin) * sizeof(float);
    float *tail = tail_of(op, run);
    for (int i = 0; run->fresh && i < history; i++) memset(tail + i * channels + begin, 0, bytes);

    for (int r = 0; r < run->rows; r++) {
        const float *taps[op->width];
        for (int i = history, row = r; i >= 0; i--, row = parent_of(batch, run, row))
            taps[i] = row < 0 ? tail + (history + row) * channels : input_row(job, run, row);
        for (int c = begin; c < end; c += LANES) {
            vec sum = {0};
            for (int i = 0; i < op->width; i++) sum = madd(load(taps[i] + c), load(op->filters + i * channels + c), sum);
            store(job->mixed + (size_t)(run->first_row + r) * channels + c, activate(sum, SILU));
        }
    }
    for (int i = 0, row = run->text_rows - history; i < history; i++, row++) {
        const float *from = row < 0 ? tail + (history + row) * channels : input_row(job, run, row);
        memcpy(tail + i * channels + begin, from + begin, bytes);
    }
    if (begin == 0)
        memcpy(op->records + (size_t)run->first_record * inputs_of_row(op), input_row(job, run, run->text_rows),
               sizeof(float) * (run->rows - run->text_rows) * inputs_of_row(op));
}

/* What one token gives one head. */
typedef struct {
    const float *query, *key, *value;
    float query_scale, key_scale, decay, beta;
} DeltaToken;

INLINE float inverse_length(const float *x, int n) { return inverse_rms(x, n, 1e-6f / n) / sqrtf(n); }

static DeltaToken token_for_head(const RecurrentJob *job, const Run *run, int row, int head) {
    const Recurrent *op = job->op;
    int channels = channels_of(op), keys = op->key_heads * op->key_dim;
    const float *mixed = job->mixed + (size_t)(run->first_row + row) * channels;
    const float *query = mixed + head / (op->heads / op->key_heads) * op->key_dim;
    const float *gates = input_row(job, run, row) + channels + op->heads * op->value_dim;
    float time = gates[op->heads + head] + op->time_bias[head];
    return (DeltaToken){
        .query = query,
        .key = query + keys,
        .value = mixed + 2 * keys + head * op->value_dim,
        .query_scale = inverse_length(query, op->key_dim) / sqrtf(op->key_dim),
        .key_scale = inverse_length(query + keys, op->key_dim),
        .decay = expf(op->rates[head] * (time > 20 ? time : log1pf(expf(time)))),
        .beta = 1 / (1 + expf(-gates[head])),
    };
}

/* Advances some columns of a matrix, stored as [key dimension][vectors]. `from` may be `to`. */
INLINE void delta_step(const DeltaToken *token, int key_dim, int column, const float *from, float *to, float *out,
                       int vectors) {
    vec update[STATE_VECTORS], read[STATE_VECTORS], decay = splat(token->decay);
    UNROLL for (int v = 0; v < vectors; v++) update[v] = read[v] = splat(0);
    for (int d = 0; d < key_dim; d++)
        UNROLL for (int v = 0; v < vectors; v++)
            update[v] = madd(splat(token->key[d]), load(from + (d * vectors + v) * LANES), update[v]);
    UNROLL for (int v = 0; v < vectors; v++) {
        vec recalled = update[v] * (token->key_scale * token->decay);
        update[v] = (load(token->value + column + v * LANES) - recalled) * (token->beta * token->key_scale);
    }
    for (int d = 0; d < key_dim; d++) {
        vec key = splat(token->key[d]), query = splat(token->query[d]);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec state = madd(key, update[v], load(from + (d * vectors + v) * LANES) * decay);
            store(to + (d * vectors + v) * LANES, state);
            read[v] = madd(query, state, read[v]);
        }
    }
    UNROLL for (int v = 0; v < vectors; v++) store(out + column + v * LANES, read[v] * token->query_scale);
}

/* Gives each row of a tree the copy of the state that it writes, and returns how many there are.
 * A last child takes over its parent's. */
static int place_copies(const Batch *batch, const Run *run, int *places) {
    int last_child[run->rows], copies = 0;
    for (int r = run->text_rows; r < run->rows; r++) last_child[parent_of(batch, run, r)] = r;
    for (int r = run->text_rows; r < run->rows; r++) {
        int parent = parent_of(batch, run, r);
        places[r] = parent >= run->text_rows && last_child[parent] == r ? places[parent] : copies++;
    }
    return copies;
}

static void delta_task(const void *argument, int task) {
    const RecurrentJob *job = argument;
    const Recurrent *op = job->op;
    const Batch *batch = job->call->batch;
    const Run *run = &batch->runs[task % batch->run_count];
    int head = task / batch->run_count, dim = op->value_dim, channels = channels_of(op), places[run->rows];
    int columns = dim % (STATE_VECTORS * LANES) ? LANES : STATE_VECTORS * LANES;
    size_t part = (size_t)op->key_dim * columns, copy_count = place_copies(batch, run, places);
    float *copies = scratch(FOR_TASK, sizeof(float) * copy_count * part + sizeof(DeltaToken) * run->rows);
    DeltaToken *tokens = (DeltaToken *)(copies + copy_count * part);
    for (int r = 0; r < run->rows; r++) tokens[r] = token_for_head(job, run, r, head);

    float *state = tail_of(op, run) + (op->width - 1) * channels + (size_t)head * op->key_dim * dim;
    float *out = job->call->out + ((size_t)run->first_row * op->heads + head) * dim;
    size_t out_stride = op->heads * dim;
    if (run->fresh) memset(state, 0, sizeof(float) * op->key_dim * dim);
    for (int column = 0; column < dim; column += columns, state += part)
        for (int r = 0; r < run->rows; r++) {
            int parent = parent_of(batch, run, r);
            float *from = parent < run->text_rows ? state : copies + places[parent] * part;
            float *to = r < run->text_rows ? state : copies + places[r] * part;
            if (columns == LANES) delta_step(tokens + r, op->key_dim, column, from, to, out + r * out_stride, 1);
            else delta_step(tokens + r, op->key_dim, column, from, to, out + r * out_stride, STATE_VECTORS);
        }

    for (int r = 0; r < run->rows; r++, out += out_stride) {
        const float *gate = input_row(job, run, r) + channels + head * dim;
        float scale = inverse_rms(out, dim, op->eps);
        for (int d = 0; d < dim; d += LANES)
            store(out + d, load(out + d) * scale * load(op->norm + d) * activate(load(gate + d), SILU));
    }
}

static void recurrent(const void *layer, const Call *call) {
    const Recurrent *op = layer;
    int channels = channels_of(op), runs = call->batch->run_count;
    RecurrentJob job = {op, call, scratch(FOR_CALL, sizeof(float) * call->rows * channels)};
    parallel_for(convolve_task, &job, runs * ceil_div(channels, CHANNELS_IN_A_TASK));
    parallel_for(delta_task, &job, runs * op->heads);
}
