/* Collectives between the ranks of one host, through shared memory, as kernels of a recorded pass.
 *
 * In each round every rank writes to its own slot, counts the round, and waits until all have.
 * Each has two slots, used in turn. A rank can be only one round ahead of another, so it never
 * overwrites what is still being read. shared_memory.py mirrors the structs.
 */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../ops/cpu/csrc/ops.h"

enum { SPIN_NANOSECONDS = 2000000, SLEEP_NANOSECONDS = 200000000, SPINS_TO_A_YIELD = 64 };

typedef struct {
    _Alignas(64) atomic_uint rounds;
    atomic_int sleepers;
} Counter;

/* One rank's view of the memory, which holds a counter for each rank and then all the slots. */
typedef struct {
    Counter *counters;
    float *slots;
    int rank, size, slot_floats;
    int file; /* in which each rank locks the byte of its own number, for as long as it lives */
    int lost; /* 1 more than a rank that has gone; no result can be trusted from then on */
} Link;

/* Rank r gives `widths[r]` columns. For a sum, all give the same. */
typedef struct {
    Link *link;
    const int32_t *widths;
} Collective;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int is_alive(const Link *link, int rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
    return fcntl(link->file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Spins for as long as a layer may take, and then sleeps. */
static void await_round(Link *link, int rank, unsigned round) {
    Counter *theirs = &link->counters[rank];
    int64_t deadline = 0;
    for (unsigned spins = 1; theirs->rounds == round - 1; spins++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        if (spins % SPINS_TO_A_YIELD) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() > deadline) break;
        sched_yield(); /* the other may be waiting for this very core */
    }
    while (theirs->rounds == round - 1 && !link->lost) {
        struct timespec timeout = {0, SLEEP_NANOSECONDS};
        theirs->sleepers++;
        syscall(SYS_futex, &theirs->rounds, FUTEX_WAIT, round - 1, &timeout, NULL, 0);
        theirs->sleepers--;
        if (!is_alive(link, rank) && theirs->rounds == round - 1) link->lost = rank + 1;
    }
}

static float *slot_of(const Link *link, int rank, unsigned round) {
    return link->slots + (size_t)(2 * rank + round % 2) * link->slot_floats;
}

/* Offers these floats, waits for those of the others, and returns the round's number. */
static unsigned swap(Link *link, const float *own, size_t count) {
    Counter *counter = &link->counters[link->rank];
    unsigned round = counter->rounds + 1;
    memcpy(slot_of(link, link->rank, round), own, count * sizeof(float));
    counter->rounds = round;
    if (counter->sleepers) syscall(SYS_futex, &counter->rounds, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    for (int rank = 0; rank < link->size; rank++) await_round(link, rank, round);
    return round;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* out = the sum of every rank's x, in rank order. */
static void all_reduce(const void *layer, const Call *call) {
    const Collective *op = layer;
    Link *link = op->link;
    size_t total = (size_t)call->rows * op->widths[0];
    for (size_t done = 0; done < total; done += link->slot_floats) {
        size_t count = least(total - done, link->slot_floats);
        unsigned round = swap(link, (const float *)call->x + done, count);
        float *restrict out = call->out + done;
        memcpy(out, slot_of(link, 0, round), count * sizeof(float));
        for (int rank = 1; rank < link->size; rank++) {
            const float *restrict part = slot_of(link, rank, round);
            for (size_t i = 0; i < count; i++) out[i] += part[i];
        }
    }
}

/* out = every rank's x, side by side. */
static void all_gather(const void *layer, const Call *call) {
    const Collective *op = layer;
    Link *link = op->link;
    size_t rows = call->rows, widest = 0, out_width = 0, own_total = rows * op->widths[link->rank];
    for (int rank = 0; rank < link->size; rank++) {
        out_width += op->widths[rank];
        if ((size_t)op->widths[rank] > widest) widest = op->widths[rank];
    }
    for (size_t done = 0; done < rows * widest; done += link->slot_floats) {
        size_t start = least(done, own_total), column = 0;
        unsigned round = swap(link, (const float *)call->x + start, least(own_total - start, link->slot_floats));
        for (int rank = 0; rank < link->size; column += op->widths[rank++]) {
            size_t width = op->widths[rank], end = least(done + link->slot_floats, rows * width);
            for (size_t at = done, count; at < end; at += count) {
                count = least(width - at % width, end - at);
                memcpy(call->out + at / width * out_width + column + at % width,
                       slot_of(link, rank, round) + (at - done), count * sizeof(float));
            }
        }
    }
}

static PyObject *kernels(PyObject *self, PyObject *unused) {
    return Py_BuildValue("nn", (Py_ssize_t)all_reduce, (Py_ssize_t)all_gather);
}

static PyObject *lock_byte(PyObject *self, PyObject *args) {
    int file, byte;
    if (!PyArg_ParseTuple(args, "ii", &file, &byte)) return NULL;
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    if (fcntl(file, F_OFD_SETLK, &lock)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"kernels", kernels, METH_NOARGS, NULL},
    {"lock_byte", lock_byte, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_exchange", .m_methods = methods};

PyMODINIT_FUNC PyInit__exchange(void) { return PyModule_Create(&module); }
