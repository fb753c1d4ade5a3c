/* The two scans of a row of logits that a step repeats most. host.py has both in numpy too. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The loops over a block are written for the compiler to vectorise. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

enum { BLOCK = 128, MAX_TOP_TOKENS = 64, INFINITY_BITS = 0x7f800000 };
static const uint64_t NOISE_STEP = 0x9E3779B97F4A7C15u;
static const double MAX_NOISE = 37; /* no Gumbel noise made from 52 bits is higher */

/* A row of scores, with the highest of each block, so that most blocks need no second look. */
typedef struct {
    Py_buffer buffer;
    const float *scores;
    int size, blocks;
    float *block_max;
    float max; /* NaN if any score is */
} Row;

/* Map a float's bits to an integer of the same order, or back. */
static inline int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

static inline float max_of(const float *scores, int count, int32_t *largest_magnitude) {
    int32_t highest = INT32_MIN, magnitude = *largest_magnitude;
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, scores + i, sizeof bits);
        highest = ordered(bits) > highest ? ordered(bits) : highest;
        magnitude = (bits & INT32_MAX) > magnitude ? bits & INT32_MAX : magnitude;
    }
    *largest_magnitude = magnitude;
    highest = ordered(highest);
    float max;
    memcpy(&max, &highest, sizeof max);
    return max;
}

static inline int block_size(const Row *row, int block) {
    return row->size - block * BLOCK < BLOCK ? row->size - block * BLOCK : BLOCK;
}

VECTORISED static void find_maxima(Row *row) {
    int32_t magnitude = 0;
    float max = -INFINITY;
    for (int block = 0; block < row->blocks; block++) {
        const float *scores = row->scores + block * BLOCK;
        int size = block_size(row, block);
        float own = size == BLOCK ? max_of(scores, BLOCK, &magnitude) : max_of(scores, size, &magnitude);
        row->block_max[block] = own;
        max = own > max ? own : max;
    }
    row->max = magnitude > INFINITY_BITS ? NAN : max;
}

static bool open_row(Row *row, PyObject *array) {
    if (PyObject_GetBuffer(array, &row->buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return false;
    Py_ssize_t size = row->buffer.len / sizeof(float);
    if (row->buffer.ndim != 1 || strcmp(row->buffer.format, "f") || size > INT32_MAX - BLOCK) {
        PyErr_SetString(PyExc_TypeError, "the scores must be one row of float32");
    } else {
        row->scores = row->buffer.buf;
        row->size = size;
        row->blocks = (size + BLOCK - 1) / BLOCK;
        row->block_max = PyMem_Malloc(row->blocks * sizeof(float));
        if (row->block_max) {
            find_maxima(row);
            return true;
        }
        PyErr_NoMemory();
    }
    PyBuffer_Release(&row->buffer);
    return false;
}

static void close_row(Row *row) {
    PyMem_Free(row->block_max);
    PyBuffer_Release(&row->buffer);
}

/* ---- The likeliest tokens ---- */

typedef struct {
    int count, tokens[MAX_TOP_TOKENS]; /* the likeliest first */
    double total;                      /* of exp(score - max), over the scores that are not negligible */
} Top;

static Top find_top(const Row *row, float least, int wanted) {
    Top top = {0};
    const float *scores = row->scores;
    for (int block = 0; block < row->blocks; block++) {
        if (row->block_max[block] <= least) continue;
        for (int token = block * BLOCK, end = token + block_size(row, block); token < end; token++) {
            if (scores[token] <= least) continue;
            top.total += expf(scores[token] - row->max);
            int at = top.count < wanted ? top.count++ : wanted;
            for (; at > 0 && scores[top.tokens[at - 1]] < scores[token]; at--)
                if (at < wanted) top.tokens[at] = top.tokens[at - 1];
            if (at < wanted) top.tokens[at] = token;
        }
    }
    return top;
}

static PyObject *likeliest(PyObject *self, PyObject *args) {
    PyObject *array;
    float negligible;
    int count;
    Row row;
    if (!PyArg_ParseTuple(args, "Ofi", &array, &negligible, &count)) return NULL;
    if (count < 1 || count > MAX_TOP_TOKENS)
        return PyErr_Format(PyExc_ValueError, "the count must be from 1 to %d", MAX_TOP_TOKENS);
    if (!open_row(&row, array)) return NULL;
    Top top = isfinite(row.max) ? find_top(&row, row.max - negligible, count) : (Top){0};
    PyObject *dict = PyDict_New();
    for (int i = top.count - 1; dict && i >= 0; i--) {
        PyObject *token = PyLong_FromLong(top.tokens[i]);
        PyObject *prob = PyFloat_FromDouble(expf(row.scores[top.tokens[i]] - row.max) / top.total);
        if (!token || !prob || PyDict_SetItem(dict, token, prob) < 0) Py_CLEAR(dict);
        Py_XDECREF(token);
        Py_XDECREF(prob);
    }
    close_row(&row);
    return dict;
}

/* ---- The Gumbel-max draw, with the noise of serving/core/noise.py ---- */

/* All of the hash but its last step, which does not change the top 31 bits. */
static inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    return (x ^ x >> 27) * 0x94D049BB133111EBu;
}

/* Hash a block's tokens, and return the largest hash. */
VECTORISED static uint64_t scramble_block(uint64_t first, uint64_t *hashes) {
    uint64_t largest = 0;
    for (int i = 0; i < BLOCK; i++, first += NOISE_STEP) {
        hashes[i] = scramble(first);
        largest = hashes[i] > largest ? hashes[i] : largest;
    }
    return largest;
}

static double gumbel(uint64_t scrambled) {
    return -log(-log(((double)((scrambled ^ scrambled >> 31) >> 12) + 0.5) * 0x1p-52));
}

/* Return a hash below which the noise is sure to be less than `noise`. It uses exp(-x) >= 1 - x. */
static uint64_t least_hash(double noise) {
    double uniform = 1 - exp(-noise) - 0x1p-30;
    return uniform > 0 ? (uint64_t)(uniform * 0x1p31) << 33 : 0;
}

/* Noise is costly, so it is computed only for the tokens whose hash could beat the best so far. */
static int draw_from(const Row *row, int greedy, float threshold, double temperature, uint64_t key) {
    int best = greedy;
    double best_value = gumbel(scramble(key + greedy * NOISE_STEP));
    for (int block = 0; block < row->blocks; block++) {
        double needed = best_value - ((double)row->block_max[block] - row->max) / temperature;
        if (row->block_max[block] < threshold || needed > MAX_NOISE) continue;
        uint64_t hashes[BLOCK], least = least_hash(needed);
        if (scramble_block(key + block * BLOCK * NOISE_STEP, hashes) < least) continue;
        for (int i = 0, token = block * BLOCK; i < block_size(row, block); i++, token++) {
            if (hashes[i] < least || row->scores[token] < threshold) continue;
            double value = ((double)row->scores[token] - row->max) / temperature + gumbel(hashes[i]);
            if (value > best_value || (value == best_value && token < best)) {
                best = token;
                best_value = value;
            }
        }
    }
    return best;
}

static PyObject *draw(PyObject *self, PyObject *args) {
    PyObject *array;
    int greedy;
    float threshold;
    double temperature;
    unsigned long long key;
    Row row;
    if (!PyArg_ParseTuple(args, "OifdK", &array, &greedy, &threshold, &temperature, &key) || !open_row(&row, array))
        return NULL;
    int token = draw_from(&row, greedy, threshold, temperature, key);
    close_row(&row);
    return PyLong_FromLong(token);
}

static PyMethodDef methods[] = {
    {"likeliest", likeliest, METH_VARARGS, NULL},
    {"draw", draw, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_scan", .m_methods = methods};

PyMODINIT_FUNC PyInit__scan(void) { return PyModule_Create(&module); }
