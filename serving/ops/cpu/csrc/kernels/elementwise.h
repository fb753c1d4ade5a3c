/* Norms, activations and gates that no product can fuse. */
#include "epilogue.h"

typedef struct {
    const Elementwise *op;
    const Call *call;
} ElementwiseJob;

enum { ELEMENTS_IN_A_TASK = 8192 };

INLINE int rows_in_a_task(const Elementwise *op) { return max(ELEMENTS_IN_A_TASK / op->outputs, 1); }

/* Loads `count` floats, and zeros after them. */
INLINE vec load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vec v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

static void map_row(const Elementwise *op, const float *x, const float *other, float *out) {
    for (int first = 0; first < op->outputs; first += op->group) {
        float scale = op->norm ? inverse_rms(x + first, op->group, op->eps) : 1;
        for (int i = 0; i < op->group; i += LANES) {
            int count = min(LANES, op->group - i), at = first + i;
            vec v = op->inputs == 1 ? splat(x[0]) : load_some(x + at, count);
            if (op->norm) v = v * scale * load_some(op->norm + i, count);
            v = activate(v * op->gain, op->activation);
            if (other) v = op->multiply ? v * load_some(other + at, count) : v + load_some(other + at, count);
            v *= op->scale;
            if (count == LANES) store(out + at, v);
            else memcpy(out + at, &v, count * sizeof(float));
        }
    }
}

static void elementwise_task(const void *argument, int task) {
    const ElementwiseJob *job = argument;
    const Elementwise *op = job->op;
    const Call *call = job->call;
    int rows = rows_in_a_task(op);
    for (size_t r = (size_t)task * rows; r < (size_t)min((task + 1) * rows, call->rows); r++)
        map_row(op, (const float *)call->x + r * op->inputs, call->residual ? call->residual + r * op->outputs : NULL,
                call->out + r * op->outputs);
}

static void elementwise(const void *layer, const Call *call) {
    ElementwiseJob job = {layer, call};
    parallel_for(elementwise_task, &job, ceil_div(call->rows, rows_in_a_task(layer)));
}
