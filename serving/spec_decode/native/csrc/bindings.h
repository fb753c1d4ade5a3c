/* What the Python bindings share. _drafting.pyi describes each class and method. */
#pragma once
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "drafting.h"

typedef struct {
    PyObject_HEAD
    SuffixIndex index;
} SuffixIndexObject;

typedef struct {
    PyObject_HEAD
    TokenTable table;
} TokenTableObject;

typedef struct {
    PyObject_HEAD
    Calibrator calibrator;
} CalibratorObject;

extern PyType_Spec suffix_index_spec, token_table_spec, calibrator_spec, forest_spec;
extern PyTypeObject *suffix_index_type, *token_table_type, *calibrator_type;

/* Converters for PyArg_ParseTuple's "O&". They return 0, with an exception set, on bad input. */
int read_token(PyObject *number, void *token);      /* to an int32_t that is not negative */
int read_context(PyObject *tokens, void *context);  /* a tuple's last tokens, to a Context */
int read_token_prob(PyObject *pair, void *token_prob);

/* Return a dict of probabilities by token. */
PyObject *dict_of(const TokenProb *probs, int count);
/* Return a list of these numbers. */
PyObject *list_of(const int32_t *numbers, Py_ssize_t count);
/* Give an item to a new list. If the item is NULL, release the list and set it to NULL. */
void fill(PyObject **list, Py_ssize_t at, PyObject *item);
/* Free an object whose own memory has been released. */
void free_object(PyObject *self);
