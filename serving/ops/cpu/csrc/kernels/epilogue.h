/* Activations, and what else the float and the integer linear layers share. */
#pragma once
#include "vector.h"

enum { FEW_ROWS = 16 }; /* which cost each thread less to prepare than to fetch from another */

INLINE vec activate(vec x, int activation) {
    switch (activation) {
        case SILU: return x / (1 + exponential(-x));
        case GELU: return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); /* the tanh form */
        case SIGMOID: return 1 / (1 + exponential(-x));
        case TANH: return 2 / (1 + exponential(-2 * x)) - 1;
        default: return x;
    }
}

INLINE vec gated_unit(vec gate, vec up, int activation) {
    if (activation != CLAMPED_SWIGLU) return activate(gate, activation) * up;
    const float limit = 7, slope = 1.702f;
    gate = choose(gate > limit, splat(limit), gate);
    up = choose(up > limit, splat(limit), choose(up < -limit, splat(-limit), up));
    return gate * activate(slope * gate, SIGMOID) * (up + 1);
}

/* Writes the first `count` lanes to element `at` of the output, adding any residual. */
INLINE void write_outputs(const Call *call, size_t at, int count, vec v) {
    if (count >= LANES) {
        store(call->out + at, call->residual ? v + load(call->residual + at) : v);
        return;
    }
    for (int i = 0; i < count; i++) call->out[at + i] = call->residual ? v[i] + call->residual[at + i] : v[i];
}
