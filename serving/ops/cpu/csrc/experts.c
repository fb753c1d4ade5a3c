/* A mixture of experts, as one operation. Each expert runs once, on the rows that chose it, and a
 * row adds up its experts from the likeliest on. So its result does not depend on the other rows. */
#include <math.h>
#include <string.h>

#include "ops.h"
#include "pool.h"

typedef struct {
    const Experts *op;
    const Call *call;
    int stride;     /* of the input's rows */
    float *logits;  /* [row][expert] */
    int *chosen;    /* [row][top_k]; -1 for none */
    float *weights; /* as `chosen` */
    int *places;    /* as `chosen`: the row of `results` */
    int *sources;   /* for each row of `results`, the input's row */
    int *starts;    /* for each expert and one more, its first row of `results` */
    int *active;    /* the experts that have any rows */
    float *results;
} ExpertsJob;

static void route_row(const void *argument, int row) {
    const ExpertsJob *job = argument;
    const Experts *op = job->op;
    const float *logits = job->logits + (size_t)row * op->count;
    int *chosen = job->chosen + row * op->top_k, found = 0;
    for (int expert = 0; expert < op->count; expert++) { /* of equals, the first wins */
        int at = found < op->top_k ? found++ : op->top_k;
        for (; at > 0 && logits[chosen[at - 1]] < logits[expert]; at--)
            if (at < op->top_k) chosen[at] = chosen[at - 1];
        if (at < op->top_k) chosen[at] = expert;
    }
    float highest = logits[chosen[0]], total = 0;
    for (int i = 0; i < (op->normalise ? op->top_k : op->count); i++)
        total += expf(logits[op->normalise ? chosen[i] : i] - highest);
    for (int i = 0; i < op->top_k; i++)
        job->weights[row * op->top_k + i] =
            expf(logits[chosen[i]] - highest) / total * (op->scales ? op->scales[chosen[i]] : 1);
}

static void read_choices(const ExpertsJob *job) {
    for (int row = 0; row < job->call->rows; row++) {
        float choice = ((const float *)job->call->x)[(size_t)row * job->stride + job->op->inputs];
        job->chosen[row] = choice >= 1 && choice <= job->op->count ? (int)choice - 1 : -1;
        job->weights[row] = 1;
    }
}

/* Sorts the choices by expert, and returns how many experts have any. */
static int group_by_expert(const ExpertsJob *job) {
    int experts = job->op->count, choices = job->call->rows * job->op->top_k, next[experts], active = 0;
    memset(next, 0, sizeof next);
    for (int i = 0; i < choices; i++)
        if (job->chosen[i] >= 0) next[job->chosen[i]]++;
    job->starts[0] = 0;
    for (int expert = 0; expert < experts; expert++) {
        if (next[expert]) job->active[active++] = expert;
        job->starts[expert + 1] = job->starts[expert] + next[expert];
        next[expert] = job->starts[expert];
    }
    for (int i = 0; i < choices; i++)
        if (job->chosen[i] >= 0) {
            job->places[i] = next[job->chosen[i]]++;
            job->sources[job->places[i]] = i / job->op->top_k;
        }
    return active;
}

static void run_expert(const void *argument, int index) {
    const ExpertsJob *job = argument;
    const Experts *op = job->op;
    int expert = job->active[index], first = job->starts[expert], rows = job->starts[expert + 1] - first;
    float *x = scratch(FOR_EXPERT, sizeof(float) * rows * (op->inputs + op->neurons));
    float *neurons = x + (size_t)rows * op->inputs;
    for (size_t r = 0; r < (size_t)rows; r++)
        memcpy(x + r * op->inputs, (const float *)job->call->x + (size_t)job->sources[first + r] * job->stride,
               sizeof(float) * op->inputs);
    const Layer *in = &op->layers[2 * expert], *out = in + 1;
    in->kernel(in->layer, &(Call){x, NULL, neurons, rows});
    out->kernel(out->layer, &(Call){neurons, NULL, job->results + (size_t)first * op->outputs, rows});
}

static void sum_row(const void *argument, int row) {
    const ExpertsJob *job = argument;
    int outputs = job->op->outputs, top_k = job->op->top_k;
    float *restrict out = job->call->out + (size_t)row * outputs;
    if (job->call->residual) memcpy(out, job->call->residual + (size_t)row * outputs, sizeof(float) * outputs);
    else memset(out, 0, sizeof(float) * outputs);
    for (int i = row * top_k; i < (row + 1) * top_k && job->chosen[i] >= 0; i++) {
        const float *restrict result = job->results + (size_t)job->places[i] * outputs;
        float weight = job->weights[i];
        for (int k = 0; k < outputs; k++) out[k] += weight * result[k];
    }
}

void mix_experts(const void *layer, const Call *call) {
    const Experts *op = layer;
    size_t rows = call->rows, choices = rows * op->top_k;
    ExpertsJob job = {op, call, op->inputs + !op->router.kernel};
    job.results = scratch(FOR_MIXTURE, 4 * (choices * (op->outputs + 4) + (rows + 2) * op->count + 1));
    job.logits = job.results + choices * op->outputs;
    job.weights = job.logits + rows * op->count;
    job.chosen = (int *)(job.weights + choices);
    job.places = job.chosen + choices;
    job.sources = job.places + choices;
    job.active = job.sources + choices;
    job.starts = job.active + op->count;

    if (op->router.kernel) {
        op->router.kernel(op->router.layer, &(Call){call->x, NULL, job.logits, rows});
        parallel_for(route_row, &job, rows);
    } else {
        read_choices(&job);
    }
    /* With enough experts, each thread takes whole ones. The threads share any others. */
    int active = group_by_expert(&job), threads = pool_threads();
    int whole = active >= 8 * threads ? active : active / threads * threads;
    parallel_for(run_expert, &job, whole);
    for (int index = whole; index < active; index++) run_expert(&job, index);
    parallel_for(sum_row, &job, rows);
}
