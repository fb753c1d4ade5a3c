/* What the float and the integer linear layers share. */
#pragma once
#include "vector.h"

enum { FEW_ROWS = 16 }; /* which cost each thread less to prepare than to fetch from another */

INLINE vec swiglu(vec gate, vec up) { return gate / (1 + exponential(-gate)) * up; }

/* Writes the first `count` lanes to element `at` of the output, adding any residual. */
INLINE void write_outputs(const Call *call, size_t at, int count, vec v) {
    if (count >= LANES) {
        store(call->out + at, call->residual ? v + load(call->residual + at) : v);
        return;
    }
    for (int i = 0; i < count; i++) call->out[at + i] = call->residual ? v[i] + call->residual[at + i] : v[i];
}
