/* Python bindings for the kernels. Everything arrives as an address that Python has checked. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

#include "ops.h"
#include "pool.h"

#if HAS_ARM_DOT
#include <sys/auxv.h>
#endif

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return value || !PyErr_Occurred();
}

static void offer(PyObject *sets, const char *name, const FloatKernels *floats, const IntegerKernels *integers) {
    PyObject *set = Py_BuildValue("snn", name, (Py_ssize_t)floats, (Py_ssize_t)integers);
    if (set) PyList_Append(sets, set);
    Py_XDECREF(set);
}

#if defined(__x86_64__)
static void offer_x86(PyObject *sets) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    int vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw");
    const IntegerKernels *widest = vnni ? &avx512vnni_integers : &avx2_integers;
#if HAS_BF16_DOT
    /* First only where it is known to be the faster. */
    int bf16 = __builtin_cpu_supports("avx512bf16"), amd = __builtin_cpu_is("amd");
    if (bf16 && amd) offer(sets, "avx512bf16", &avx512bf16_floats, widest);
#endif
    if (__builtin_cpu_supports("avx512f")) offer(sets, "avx512", &avx512_floats, widest);
#if HAS_BF16_DOT
    if (bf16 && !amd) offer(sets, "avx512bf16", &avx512bf16_floats, widest);
#endif
    offer(sets, "avx2", &avx2_floats, &avx2_integers);
}
#endif

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
    PyObject *sets = PyList_New(0);
    if (!sets) return NULL;
#if defined(__x86_64__)
    offer_x86(sets);
#elif HAS_ARM_DOT
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) offer(sets, "dotprod", &portable_floats, &dotprod_integers);
#endif
    offer(sets, "portable", &portable_floats, &portable_integers);
    return sets;
}

static PyObject *shared_kernels(PyObject *self, PyObject *unused) {
    return Py_BuildValue("nnn", (Py_ssize_t)copy_columns, (Py_ssize_t)move_slots, (Py_ssize_t)mix_experts);
}

static PyObject *struct_sizes(PyObject *self, PyObject *unused) {
#define SIZE(type) #type, (Py_ssize_t)sizeof(type)
    return Py_BuildValue("{snsnsnsnsnsnsnsnsnsnsn}", SIZE(Batch), SIZE(Linear), SIZE(PackedMatrix), SIZE(QuantisedLinear),
                         SIZE(Attention), SIZE(CopyColumns), SIZE(MoveSlots), SIZE(Instruction),
                         SIZE(Recurrent), SIZE(Elementwise), SIZE(Experts));
}

static PyObject *set_threads(PyObject *self, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    pool_resize(threads > 1 ? threads : 1);
    Py_RETURN_NONE;
}

static PyObject *run(PyObject *self, PyObject *args) {
    Kernel kernel;
    const void *layer;
    Call call;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&iO&", address, &kernel, address, &layer, address, &call.x, address,
                          &call.residual, address, &call.out, &call.rows, address, &call.batch))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernel(layer, &call);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static float *locate(Operand operand, float *const *buffers, int rows) {
    return operand.buffer == NO_BUFFER ? NULL : buffers[operand.buffer] + (size_t)operand.offset * rows;
}

static PyObject *replay(PyObject *self, PyObject *args) {
    const Instruction *program;
    const Batch *batch;
    float *buffers[WORKSPACE + 1];
    int length, rows;
    if (!PyArg_ParseTuple(args, "O&iO&O&O&iO&", address, &program, &length, address, &buffers[INPUT], address,
                          &buffers[OUTPUT], address, &buffers[WORKSPACE], &rows, address, &batch))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (const Instruction *step = program; step < program + length; step++) {
        Call call = {locate(step->x, buffers, rows), locate(step->residual, buffers, rows),
                     locate(step->out, buffers, rows), rows, batch};
        pool_announce((Bytes){step->next_weights, step->next_bytes});
        step->kernel(step->layer, &call);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"shared_kernels", shared_kernels, METH_NOARGS, NULL},
    {"struct_sizes", struct_sizes, METH_NOARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"replay", replay, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&module); }
