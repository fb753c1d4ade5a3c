#pragma once
#include <stddef.h>

typedef void (*Task)(const void *job, int index);

typedef struct {
    const char *start;
    size_t size;
} Bytes;

/* Uses this many threads from now on, the caller's included. */
void pool_resize(int threads);

int pool_threads(void);

/* Runs task(job, 0..count-1) and returns when all are done. Within a task, on that thread alone. */
void parallel_for(Task task, const void *job, int count);

/* The same, but each thread first calls prepare(job, the index of its first task). */
void prepared_for(Task prepare, Task task, const void *job, int count);

/* Names the weights that will be read after the caller's next jobs, for idle threads to prefetch. */
void pool_announce(Bytes weights);

/* The caller of `parallel_for` runs tasks too, so a call and its tasks need separate buffers. */
enum Scratch { FOR_CALL, FOR_TASK, FOR_MIXTURE, FOR_EXPERT, SCRATCH_USES };

/* Returns this thread's reusable buffer, aligned to a cache line. It is valid until the next call
 * for the same use. */
void *scratch(enum Scratch use, size_t bytes);
