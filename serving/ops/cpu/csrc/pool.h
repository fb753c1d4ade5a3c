#pragma once
#include <stddef.h>

typedef void (*Task)(const void *job, int index);

/* Uses this many threads from now on, the caller's included. */
void pool_resize(int threads);

/* Runs task(job, 0..count-1) and returns when all are done. */
void parallel_for(Task task, const void *job, int count);

/* Returns this thread's reusable buffer, aligned to a cache line. It is valid until the next call. */
float *scratch(size_t floats);
