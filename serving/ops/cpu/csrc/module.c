/* Python bindings for the kernels. Tensors arrive as addresses that backend.py has checked. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "ops.h"
#include "pool.h"

static const Kernels *usable[4]; /* the fastest first */
static int usable_count;

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return value || !PyErr_Occurred();
}

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
    PyObject *sets = PyList_New(usable_count);
    for (int i = 0; sets && i < usable_count; i++)
        PyList_SetItem(sets, i, Py_BuildValue("si", usable[i]->name, usable[i]->lanes));
    return sets;
}

static PyObject *set_threads(PyObject *self, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    pool_resize(threads > 1 ? threads : 1);
    Py_RETURN_NONE;
}

static PyObject *linear(PyObject *self, PyObject *args) {
    Linear op;
    int set;
    if (!PyArg_ParseTuple(args, "(iO&O&iiiiO&f)O&O&O&i", &set, address, &op.weights, address, &op.bias,
                          &op.format, &op.gated, &op.inputs, &op.outputs, address, &op.norm, &op.eps,
                          address, &op.x, address, &op.residual, address, &op.out, &op.rows))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    usable[set]->linear(&op);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *attention(PyObject *self, PyObject *args) {
    Attention op;
    int set;
    if (!PyArg_ParseTuple(args, "(iO&O&O&O&O&iiiif)(O&O&O&i)O&O&", &set, address, &op.keys, address,
                          &op.values, address, &op.rotary, address, &op.q_norm, address, &op.k_norm,
                          &op.heads, &op.kv_heads, &op.head_dim, &op.window, &op.eps, address, &op.rows,
                          address, &op.groups, address, &op.lists, &op.group_count, address, &op.qkv,
                          address, &op.out))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    usable[set]->attention(&op);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

typedef struct {
    float *keys, *values;
    const int32_t *slots; /* (from, to) pairs, copied in order */
    int pairs, layers, pages, kv_heads, head_dim;
} Move;

static void move_layer(const void *job, int layer) {
    const Move *op = job;
    size_t dim = op->head_dim;
    for (int head = 0; head < op->kv_heads; head++)
        for (int i = 0; i < op->pairs; i++) {
            int from = op->slots[2 * i], to = op->slots[2 * i + 1];
            size_t source = (((size_t)layer * op->pages + from / PAGE) * op->kv_heads + head) * dim * PAGE;
            size_t target = (((size_t)layer * op->pages + to / PAGE) * op->kv_heads + head) * dim * PAGE;
            for (size_t d = 0; d < dim; d++)
                op->keys[target + d * PAGE + to % PAGE] = op->keys[source + d * PAGE + from % PAGE];
            memmove(op->values + target + to % PAGE * dim, op->values + source + from % PAGE * dim,
                    dim * sizeof(float));
        }
}

static PyObject *move(PyObject *self, PyObject *args) {
    Move op;
    if (!PyArg_ParseTuple(args, "O&O&iiiiO&i", address, &op.keys, address, &op.values, &op.layers,
                          &op.pages, &op.kv_heads, &op.head_dim, address, &op.slots, &op.pairs))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    parallel_for(move_layer, &op, op.layers);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"move", move, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    usable_count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) usable[usable_count++] = &avx512_kernels;
#if HAS_BF16_DOT
    if (__builtin_cpu_supports("avx512bf16")) {
        usable[usable_count++] = &avx512bf16_kernels;
        /* First only where it is known to be the faster. */
        if (__builtin_cpu_is("amd")) usable[0] = &avx512bf16_kernels, usable[1] = &avx512_kernels;
    }
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable[usable_count++] = &avx2_kernels;
#endif
    usable[usable_count++] = &portable_kernels;
    return PyModule_Create(&module);
}
