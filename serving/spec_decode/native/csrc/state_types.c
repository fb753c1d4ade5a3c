/* Python's classes for what outlives a step: SuffixIndex, TokenTable and Calibrator. */
#include "bindings.h"

#include <string.h>

/* ---- SuffixIndex ---- */

static void index_dealloc(SuffixIndexObject *self) {
    suffix_free(&self->index);
    free_object((PyObject *)self);
}

static Py_ssize_t index_length(SuffixIndexObject *self) { return self->index.text.count; }

static PyObject *index_sizeof(SuffixIndexObject *self, PyObject *unused) {
    return PyLong_FromSize_t(sizeof *self + suffix_bytes(&self->index));
}

static PyObject *index_extend(SuffixIndexObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"tokens", "counted", NULL};
    PyObject *tokens, *item;
    int counted = 1;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|p", names, &tokens, &counted)) return NULL;
    PyObject *iterator = PyObject_GetIter(tokens);
    while (!PyErr_Occurred() && (item = PyIter_Next(iterator))) {
        int32_t token;
        if (read_token(item, &token) && !suffix_append(&self->index, token, counted)) PyErr_NoMemory();
        Py_DECREF(item);
    }
    Py_XDECREF(iterator);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *index_tokens(SuffixIndexObject *self, PyObject *args) {
    Py_ssize_t start, end;
    if (!PyArg_ParseTuple(args, "nn", &start, &end)) return NULL;
    Py_ssize_t count = PySlice_AdjustIndices(self->index.text.count, &start, &end, 1);
    return list_of(count ? self->index.text.items + start : NULL, count);
}

static PyObject *counts_of(const Match *match) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < match->successor_count; i++) {
        PyObject *token = PyLong_FromLong(match->successors[i].token);
        PyObject *count = PyLong_FromLong(match->successors[i].count);
        if (!token || !count || PyDict_SetItem(dict, token, count) < 0) Py_CLEAR(dict);
        Py_XDECREF(token);
        Py_XDECREF(count);
    }
    return dict;
}

static PyObject *index_matches(SuffixIndexObject *self, PyObject *tokens) {
    Context context;
    if (!read_context(tokens, &context)) return NULL;
    Match matches[SUFFIX_ORDERS];
    int count = suffix_matches(&self->index, &context, matches);
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) fill(&list, i, Py_BuildValue("iN", matches[i].length, counts_of(&matches[i])));
    return list;
}

static PyMethodDef index_methods[] = {
    {"extend", (PyCFunction)index_extend, METH_VARARGS | METH_KEYWORDS, NULL},
    {"tokens", (PyCFunction)index_tokens, METH_VARARGS, NULL},
    {"matches", (PyCFunction)index_matches, METH_O, NULL},
    {"__sizeof__", (PyCFunction)index_sizeof, METH_NOARGS, NULL},
    {NULL},
};

PyType_Spec suffix_index_spec = {
    .name = "serving.spec_decode.native._drafting.SuffixIndex",
    .basicsize = sizeof(SuffixIndexObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, index_dealloc}, {Py_sq_length, index_length},
                             {Py_tp_methods, index_methods}, {0, NULL}},
};

/* ---- TokenTable ---- */

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t max_entries;
    if (!PyArg_ParseTuple(args, "n", &max_entries)) return NULL;
    if (max_entries < 2) return PyErr_Format(PyExc_ValueError, "a token table needs room for two entries");
    TokenTableObject *self = (TokenTableObject *)PyType_GenericAlloc(type, 0);
    if (self) self->table.generation_entries = max_entries / 2;
    return (PyObject *)self;
}

static void table_dealloc(TokenTableObject *self) {
    table_free(&self->table);
    free_object((PyObject *)self);
}

static Py_ssize_t table_length(TokenTableObject *self) { return self->table.older.live + self->table.newer.live; }

static PyObject *table_sizeof(TokenTableObject *self, PyObject *unused) {
    return PyLong_FromSize_t(sizeof *self + table_bytes(&self->table));
}

/* Average a mapping of probabilities into the table, unless it is empty. */
static bool add_mapping(TokenTable *table, const Context *context, PyObject *mapping) {
    PyObject *items = PyMapping_Items(mapping);
    if (!items) return false;
    Py_ssize_t count = PyList_Size(items);
    bool ok = count <= TOP_TOKENS;
    if (!ok) PyErr_Format(PyExc_ValueError, "a token table takes %d tokens at a time, not %zd", TOP_TOKENS, count);
    TokenProb probs[TOP_TOKENS];
    for (int i = 0; ok && i < count; i++) ok = read_token_prob(PyList_GetItem(items, i), &probs[i]);
    Py_DECREF(items);
    if (ok && count && !table_add(table, context, probs, count)) {
        PyErr_NoMemory();
        return false;
    }
    return ok;
}

/* Make a row's context from its parent's, which is among the `row` before it. */
static bool read_row(Context *contexts, Py_ssize_t row, PyObject *token_number, PyObject *parent_number) {
    int32_t token;
    if (!read_token(token_number, &token)) return false;
    Py_ssize_t parent = PyLong_AsSsize_t(parent_number);
    if (parent < 0 || parent >= row) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a row's parent must come before it");
        return false;
    }
    const Context *before = &contexts[parent];
    int kept = before->length < CONTEXT ? before->length : CONTEXT - 1;
    memcpy(contexts[row].tokens, before->tokens + before->length - kept, kept * sizeof token);
    contexts[row].tokens[kept] = token;
    contexts[row].length = kept + 1;
    return true;
}

static PyObject *table_add_tree(TokenTableObject *self, PyObject *args) {
    Context root;
    PyObject *tokens, *parents, *likeliest;
    if (!PyArg_ParseTuple(args, "O&O!O!O!", read_context, &root, &PyList_Type, &tokens, &PyList_Type, &parents,
                          &PyList_Type, &likeliest))
        return NULL;
    Py_ssize_t rows = PyList_Size(likeliest);
    Context *contexts = PyMem_Calloc(rows + 1, sizeof(Context));
    if (!contexts) return PyErr_NoMemory();
    contexts[0] = root;
    bool ok = true;
    for (Py_ssize_t row = 0; ok && row < rows; row++) {
        PyObject *token = Py_XNewRef(PyList_GetItem(tokens, row)), *parent = Py_XNewRef(PyList_GetItem(parents, row));
        PyObject *probs = Py_XNewRef(PyList_GetItem(likeliest, row));
        ok = token && parent && probs && (row == 0 || read_row(contexts, row, token, parent)) &&
             add_mapping(&self->table, &contexts[row], probs);
        Py_XDECREF(token);
        Py_XDECREF(parent);
        Py_XDECREF(probs);
    }
    PyMem_Free(contexts);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *table_lookup_context(TokenTableObject *self, PyObject *tokens) {
    Context context;
    if (!read_context(tokens, &context)) return NULL;
    TokenProb probs[TABLE_TOKENS];
    int32_t grade;
    int count = table_lookup(&self->table, &context, probs, &grade);
    return Py_BuildValue("Ni", dict_of(probs, count), grade);
}

static PyObject *table_dump(TokenTableObject *self, PyObject *unused) {
    PyObject *keys = PyBytes_FromStringAndSize(NULL, table_length(self) * sizeof(uint64_t));
    PyObject *entries = PyBytes_FromStringAndSize(NULL, table_length(self) * sizeof(Entry));
    const Generation *generations[] = {&self->table.older, &self->table.newer};
    size_t written = 0;
    for (int age = 0; keys && entries && age < 2; age++) {
        char *key_bytes = PyBytes_AsString(keys), *entry_bytes = PyBytes_AsString(entries);
        for (size_t i = 0; i < generations[age]->records.count; i++) {
            const Record *record = &generations[age]->records.items[i];
            if (record->superseded) continue;
            memcpy(key_bytes + written * sizeof(uint64_t), &record->key, sizeof(uint64_t));
            memcpy(entry_bytes + written * sizeof(Entry), &record->entry, sizeof(Entry));
            written++;
        }
    }
    return Py_BuildValue("NN", keys, entries);
}

static PyObject *table_load(TokenTableObject *self, PyObject *args) {
    const char *keys, *entries;
    Py_ssize_t key_bytes, entry_bytes;
    if (!PyArg_ParseTuple(args, "y#y#", &keys, &key_bytes, &entries, &entry_bytes)) return NULL;
    size_t count = key_bytes / sizeof(uint64_t);
    if (key_bytes % sizeof(uint64_t) || (size_t)entry_bytes != count * sizeof(Entry))
        return PyErr_Format(PyExc_ValueError, "a saved token table's keys and entries do not match");
    for (size_t i = 0; i < count; i++) {
        uint64_t key;
        Entry entry;
        memcpy(&key, keys + i * sizeof key, sizeof key);
        memcpy(&entry, entries + i * sizeof entry, sizeof entry);
        if (!table_write(&self->table, key, &entry)) return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

static PyMethodDef table_methods[] = {
    {"add_tree", (PyCFunction)table_add_tree, METH_VARARGS, NULL},
    {"lookup", (PyCFunction)table_lookup_context, METH_O, NULL},
    {"dump", (PyCFunction)table_dump, METH_NOARGS, NULL},
    {"load", (PyCFunction)table_load, METH_VARARGS, NULL},
    {"__sizeof__", (PyCFunction)table_sizeof, METH_NOARGS, NULL},
    {NULL},
};

PyType_Spec token_table_spec = {
    .name = "serving.spec_decode.native._drafting.TokenTable",
    .basicsize = sizeof(TokenTableObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, table_new}, {Py_tp_dealloc, table_dealloc}, {Py_sq_length, table_length},
                             {Py_tp_methods, table_methods}, {0, NULL}},
};

/* ---- Calibrator ---- */

static void calibrator_dealloc(CalibratorObject *self) {
    calibrator_free(&self->calibrator);
    free_object((PyObject *)self);
}

static PyObject *calibrator_sizeof(CalibratorObject *self, PyObject *unused) {
    return PyLong_FromSize_t(sizeof *self + calibrator_bytes(&self->calibrator));
}

static PyObject *calibrator_state(CalibratorObject *self, PyObject *unused) {
    const Calibrator *calibrator = &self->calibrator;
    size_t count = calibrator->weights.count;
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) {
        Weight each = calibrator->weights.items[i];
        char **names = calibrator->names.items;
        fill(&list, i, Py_BuildValue("[ssidd]", names[each.feature.answered], names[each.feature.described],
                                     each.feature.value, each.weight, each.squared_gradients));
    }
    return list;
}

static PyObject *calibrator_set(CalibratorObject *self, PyObject *args) {
    const char *answered_name, *described_name;
    int value;
    double weight, squared_gradients;
    if (!PyArg_ParseTuple(args, "ssidd", &answered_name, &described_name, &value, &weight, &squared_gradients))
        return NULL;
    int answered = calibrator_name(&self->calibrator, answered_name);
    int described = calibrator_name(&self->calibrator, described_name);
    if (answered < 0 || described < 0) return PyErr_NoMemory();
    Weight *own = calibrator_weight(&self->calibrator, (Feature){answered, described, value});
    if (!own) return PyErr_NoMemory();
    own->weight = weight;
    own->squared_gradients = squared_gradients;
    Py_RETURN_NONE;
}

static PyMethodDef calibrator_methods[] = {
    {"state", (PyCFunction)calibrator_state, METH_NOARGS, NULL},
    {"set", (PyCFunction)calibrator_set, METH_VARARGS, NULL},
    {"__sizeof__", (PyCFunction)calibrator_sizeof, METH_NOARGS, NULL},
    {NULL},
};

PyType_Spec calibrator_spec = {
    .name = "serving.spec_decode.native._drafting.Calibrator",
    .basicsize = sizeof(CalibratorObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, calibrator_dealloc}, {Py_tp_methods, calibrator_methods}, {0, NULL}},
};
