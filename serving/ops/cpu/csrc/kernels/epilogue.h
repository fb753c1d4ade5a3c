/* The end of a linear layer, which the float and the integer kernels share. */
#pragma once
#include "vector.h"

INLINE vec swiglu(vec gate, vec up) { return gate / (1 + exponential(-gate)) * up; }

/* Writes the first `count` lanes to element `at` of the output, adding any residual. */
INLINE void write_outputs(const Call *call, size_t at, int count, vec v) {
    if (count >= LANES) {
        store(call->out + at, call->residual ? v + load(call->residual + at) : v);
        return;
    }
    for (int i = 0; i < count; i++) call->out[at + i] = call->residual ? v[i] + call->residual[at + i] : v[i];
}
