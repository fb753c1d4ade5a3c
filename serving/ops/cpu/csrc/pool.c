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
enum { IDLE_PREFETCH_BYTES = 64 << 10, LINES_IN_A_SPIN = 4 };

/* Each thread starts on a contiguous share, which keeps its reads sequential, then steals. */
static struct { _Alignas(64) atomic_int next; int end; } shares[MAX_THREADS];
/* All that the caller announces to the workers, in one cache line. */
static struct {
    _Alignas(64) atomic_uint generation;
    atomic_int accepting;
    Task prepare, task;
    const void *job;
    Bytes upcoming;
} current;
static struct { _Alignas(64) atomic_int count; } helpers;
static _Thread_local Bytes announced;
static _Thread_local int in_task;
/* The part of the next weights that this thread is to start on, and has yet to prefetch. */
static _Thread_local struct { const char *weights, *at, *end; } ahead;
static int started = 1;
static atomic_int threads = 1, sleeping;
static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

/* Waits a moment. A core's memory bandwidth is lost when idle, so it prefetches if it can. */
static void relax(unsigned spins) {
    if (ahead.at < ahead.end) {
        for (int i = 0; i < LINES_IN_A_SPIN; i++, ahead.at += 64) __builtin_prefetch(ahead.at, 0, 2);
        return;
    }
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

static void aim_prefetch(int self, Bytes weights) {
    if (weights.start == ahead.weights) return;
    size_t share = weights.size / threads;
    ahead.weights = ahead.at = ahead.end = weights.start;
    if (!share) return;
    ahead.at += share * self;
    ahead.end = ahead.at + (share < IDLE_PREFETCH_BYTES ? share : IDLE_PREFETCH_BYTES);
}

static void drain(int self) {
    Task prepare = current.prepare, task = current.task;
    const void *job = current.job;
    aim_prefetch(self, current.upcoming);
    in_task = 1;
    for (int i = 0, count = threads; i < count; i++) {
        int owner = (self + i) % count, index;
        while ((index = atomic_fetch_add(&shares[owner].next, 1)) < shares[owner].end) {
            if (prepare) prepare(job, index), prepare = NULL;
            task(job, index);
        }
    }
    in_task = 0;
}

static void await_job(int self, unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; self < threads; spins++) {
        if (current.generation != seen) return;
        if (spins % 256 == 0 && nanoseconds() > deadline) break;
        relax(spins);
    }
    pthread_mutex_lock(&bed);
    sleeping++;
    while (current.generation == seen) pthread_cond_wait(&alarm_bell, &bed);
    sleeping--;
    pthread_mutex_unlock(&bed);
}

static void *work(void *argument) {
    int self = (int)(intptr_t)argument;
    for (unsigned seen = 0;;) {
        await_job(self, seen);
        seen = current.generation;
        helpers.count++; /* announced before looking, so the caller cannot retire the job under us */
        if (current.accepting && self < threads) drain(self);
        helpers.count--;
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

int pool_threads(void) { return threads; }

void pool_announce(Bytes weights) { announced = weights; }

void parallel_for(Task task, const void *job, int count) { prepared_for(NULL, task, job, count); }

void prepared_for(Task prepare, Task task, const void *job, int count) {
    if (count <= 1 || in_task) {
        if (prepare && count) prepare(job, 0);
        for (int index = 0; index < count; index++) task(job, index);
        return;
    }
    pthread_mutex_lock(&caller);
    for (int i = 0, n = threads; i < n; i++) {
        atomic_store_explicit(&shares[i].next, (int)((int64_t)count * i / n), memory_order_relaxed);
        shares[i].end = (int)((int64_t)count * (i + 1) / n);
    }
    current.prepare = prepare;
    current.task = task;
    current.job = job;
    current.upcoming = announced;
    atomic_store_explicit(&current.accepting, 1, memory_order_release);
    current.generation++;
    if (sleeping) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bed);
    }
    drain(0);
    current.accepting = 0;
    for (unsigned spins = 1; helpers.count; spins++) relax(spins);
    pthread_mutex_unlock(&caller);
}

void *scratch(enum Scratch use, size_t bytes) {
    static _Thread_local struct { void *memory; size_t capacity; } buffers[SCRATCH_USES];
    if (bytes > buffers[use].capacity) {
        free(buffers[use].memory);
        buffers[use].capacity = (bytes * 2 + 63) / 64 * 64;
        buffers[use].memory = aligned_alloc(64, buffers[use].capacity);
        if (!buffers[use].memory) abort();
    }
    return buffers[use].memory;
}
