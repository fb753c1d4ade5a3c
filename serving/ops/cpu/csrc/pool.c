/* A thread pool for operations that last tens of microseconds.
 *
 * OpenMP's barrier waits for every thread, so one that the system has descheduled (for the HTTP
 * process, say) stalls each operation. Here the caller waits only for work that was claimed.
 */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_THREADS = 256, SPIN_NANOSECONDS = 2000000 };

/* Each thread starts on a contiguous share, which keeps its reads sequential, then steals. */
static struct { _Alignas(64) atomic_int next; int end; } shares[MAX_THREADS];
static Task current_task;
static const void *current_job;
static int started = 1;
static atomic_int threads = 1, accepting, helping, sleeping;
static atomic_uint generation;
static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

static void relax(unsigned spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % 256 == 0) sched_yield();
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void drain(int self) {
    for (int i = 0, count = threads; i < count; i++) {
        int owner = (self + i) % count, index;
        while ((index = atomic_fetch_add(&shares[owner].next, 1)) < shares[owner].end)
            current_task(current_job, index);
    }
}

static void await_job(int self, unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; self < threads; spins++) {
        if (generation != seen) return;
        if (spins % 256 == 0 && nanoseconds() > deadline) break;
        relax(spins);
    }
    pthread_mutex_lock(&bed);
    sleeping++;
    while (generation == seen) pthread_cond_wait(&alarm_bell, &bed);
    sleeping--;
    pthread_mutex_unlock(&bed);
}

static void *work(void *argument) {
    int self = (int)(intptr_t)argument;
    for (unsigned seen = 0;;) {
        await_job(self, seen);
        seen = generation;
        helping++; /* announced before looking, so the caller cannot retire the job under us */
        if (accepting && self < threads) drain(self);
        helping--;
    }
    return NULL;
}

void pool_resize(int wanted) {
    pthread_mutex_lock(&caller);
    for (pthread_t thread; started < wanted && started < MAX_THREADS; started++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)started)) break;
        pthread_detach(thread);
    }
    threads = wanted < started ? wanted : started;
    pthread_mutex_unlock(&caller);
}

void parallel_for(Task task, const void *job, int count) {
    if (count == 1) {
        task(job, 0);
        return;
    }
    pthread_mutex_lock(&caller);
    current_task = task;
    current_job = job;
    for (int i = 0, n = threads; i < n; i++) {
        atomic_store_explicit(&shares[i].next, (int)((int64_t)count * i / n), memory_order_relaxed);
        shares[i].end = (int)((int64_t)count * (i + 1) / n);
    }
    accepting = 1;
    generation++;
    if (sleeping) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bed);
    }
    drain(0);
    accepting = 0;
    for (unsigned spins = 1; helping; spins++) relax(spins);
    pthread_mutex_unlock(&caller);
}

void *scratch(enum Scratch use, size_t bytes) {
    static _Thread_local struct { void *memory; size_t capacity; } buffers[FOR_TASK + 1];
    if (bytes > buffers[use].capacity) {
        free(buffers[use].memory);
        buffers[use].capacity = (bytes * 2 + 63) / 64 * 64;
        buffers[use].memory = aligned_alloc(64, buffers[use].capacity);
        if (!buffers[use].memory) abort();
    }
    return buffers[use].memory;
}
