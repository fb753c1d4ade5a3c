/* Kernels that only move data, and so are the same for every instruction set. */
#include <string.h>

#include "ops.h"
#include "pool.h"

void copy_columns(const void *layer, const Call *call) {
    const CopyColumns *op = layer;
    const float *x = call->x;
    for (size_t row = 0; row < (size_t)call->rows; row++)
        memcpy(call->out + row * op->outputs + op->to_column, x + row * op->inputs + op->from_column,
               op->columns * sizeof(float));
}

typedef struct {
    const MoveSlots *op;
    const Call *call;
} MoveJob;

static inline void move_slot(const Attention *op, int head, int from, int to, size_t bytes) {
    size_t dim = op->head_dim, page_bytes = dim * PAGE * bytes;
    size_t source = (own_page(op, from / PAGE) * op->kv_heads + head) * page_bytes;
    size_t target = (own_page(op, to / PAGE) * op->kv_heads + head) * page_bytes;
    for (size_t d = 0; d < dim; d++)
        memmove(op->keys + target + (d * PAGE + to % PAGE) * bytes,
                op->keys + source + (d * PAGE + from % PAGE) * bytes, bytes);
    memmove(op->values + target + to % PAGE * dim * bytes, op->values + source + from % PAGE * dim * bytes,
            dim * bytes);
}

static void move_layer(const void *argument, int layer) {
    const MoveJob *job = argument;
    const int32_t *slots = job->call->x;
    const Attention *op = &job->op->layers[layer];
    for (int head = 0; head < op->kv_heads; head++)
        for (int i = 0; i < job->call->rows; i++) {
            /* With a constant size, each element's copy is one instruction. */
            if (op->half)
                move_slot(op, head, slots[2 * i], slots[2 * i + 1], 2);
            else
                move_slot(op, head, slots[2 * i], slots[2 * i + 1], 4);
        }
}

void move_slots(const void *layer, const Call *call) {
    MoveJob job = {layer, call};
    parallel_for(move_layer, &job, job.op->count);
}
