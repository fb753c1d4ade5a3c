/* The extension module, and conversions between Python's values and ours. */
#include "bindings.h"

PyTypeObject *suffix_index_type, *token_table_type, *calibrator_type;

int read_token(PyObject *number, void *token) {
    long value = PyLong_AsLong(number);
    if (value < 0 || value > INT32_MAX) {
        if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%ld is not a token", value);
        return 0;
    }
    *(int32_t *)token = value;
    return 1;
}

int read_context(PyObject *tokens, void *address) {
    Context *context = address;
    Py_ssize_t size = PyTuple_Check(tokens) ? PyTuple_Size(tokens) : 0;
    if (!size) {
        PyErr_SetString(PyExc_ValueError, "a context must be a tuple of at least one token");
        return 0;
    }
    context->length = size < CONTEXT ? size : CONTEXT;
    for (int i = 0; i < context->length; i++)
        if (!read_token(PyTuple_GetItem(tokens, size - context->length + i), &context->tokens[i])) return 0;
    return 1;
}

int read_token_prob(PyObject *pair, void *address) {
    TokenProb *out = address;
    PyObject *token = PyTuple_GetItem(pair, 0), *prob = token ? PyTuple_GetItem(pair, 1) : NULL;
    if (!prob || !read_token(token, &out->token)) return 0;
    out->prob = PyFloat_AsDouble(prob);
    if (out->prob >= 0 && out->prob < 1.001) return 1; /* rounding may take it just past 1 */
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%R is not a probability", prob);
    return 0;
}

PyObject *dict_of(const TokenProb *probs, int count) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < count; i++) {
        PyObject *token = PyLong_FromLong(probs[i].token), *prob = PyFloat_FromDouble(probs[i].prob);
        if (!token || !prob || PyDict_SetItem(dict, token, prob) < 0) Py_CLEAR(dict);
        Py_XDECREF(token);
        Py_XDECREF(prob);
    }
    return dict;
}

void fill(PyObject **list, Py_ssize_t at, PyObject *item) {
    if (item)
        PyList_SetItem(*list, at, item);
    else
        Py_CLEAR(*list);
}

PyObject *list_of(const int32_t *numbers, Py_ssize_t count) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) fill(&list, i, PyLong_FromLong(numbers[i]));
    return list;
}

void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static struct PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_drafting", .m_size = -1};

PyMODINIT_FUNC PyInit__drafting(void) {
    PyObject *name = PyUnicode_FromString(definition.m_name);
    if (!name) return NULL;
    map_salt = PyObject_Hash(name); /* Python salts the hashes of strings */
    Py_DECREF(name);
    PyObject *module = PyModule_Create(&definition);
    if (module && !((suffix_index_type = add_type(module, &suffix_index_spec)) &&
                    (token_table_type = add_type(module, &token_table_spec)) &&
                    (calibrator_type = add_type(module, &calibrator_spec)) && add_type(module, &forest_spec)))
        Py_CLEAR(module);
    return module;
}
