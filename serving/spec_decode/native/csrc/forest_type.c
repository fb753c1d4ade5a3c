/* Python's class for one step's draft trees. */
#include "bindings.h"

enum { MAX_CURVE_POINTS = 256 };

typedef struct {
    PyObject_HEAD
    Forest forest;
    PyObject *calibrator, *names;
    PyObject *roots; /* keeps the sources alive, until the trees are laid out */
} ForestObject;

static bool fail(PyObject *type, const char *message) {
    PyErr_SetString(type, message);
    return false;
}

/* Read a token table, or a tuple of suffix indexes. */
static bool read_source(PyObject *object, Source *source) {
    if (Py_IS_TYPE(object, token_table_type)) {
        source->table = &((TokenTableObject *)object)->table;
        return true;
    }
    const char *message = "a source must be a token table, or a tuple of at most two suffix indexes";
    if (!PyTuple_Check(object) || PyTuple_Size(object) > MAX_INDEXES) return fail(PyExc_TypeError, message);
    for (int i = 0; i < PyTuple_Size(object); i++) {
        PyObject *index = PyTuple_GetItem(object, i);
        if (!Py_IS_TYPE(index, suffix_index_type)) return fail(PyExc_TypeError, message);
        source->indexes[source->index_count++] = &((SuffixIndexObject *)index)->index;
    }
    return true;
}

static bool read_root(Forest *forest, int index, PyObject *root) {
    Tree *tree = &forest->trees[index];
    long long length, remaining, computed;
    unsigned long long seed_key;
    PyObject *sources;
    if (!PyTuple_Check(root)) return fail(PyExc_TypeError, "a root must be a tuple");
    if (!PyArg_ParseTuple(root, "O&LLLdKO!", read_context, &tree->context, &length, &remaining, &computed,
                          &tree->temperature, &seed_key, &PyTuple_Type, &sources))
        return false;
    tree->length = length;
    tree->remaining = remaining;
    tree->computed = computed;
    tree->seed_key = seed_key;
    if (PyTuple_Size(sources) != forest->proposers - 1)
        return fail(PyExc_ValueError, "a root needs one source for each proposer");
    for (int proposer = 0; proposer < forest->proposers - 1; proposer++)
        if (!read_source(PyTuple_GetItem(sources, proposer), &forest->sources[(size_t)index * forest->proposers + proposer]))
            return false;
    return true;
}

static bool set_up(ForestObject *self, PyObject *args) {
    Forest *forest = &self->forest;
    PyObject *calibrator, *names, *roots;
    int rows;
    if (!PyArg_ParseTuple(args, "O!O!O!idi", calibrator_type, &calibrator, &PyTuple_Type, &names, &PyTuple_Type, &roots,
                          &rows, &forest->floor, &forest->table_width))
        return false;
    if (PyTuple_Size(names) < 1 || PyTuple_Size(names) > MAX_PROPOSERS)
        return fail(PyExc_ValueError, "the merged policy takes at most 31 proposers");
    if (rows < 1 || rows > MAX_ROWS || forest->table_width < 1)
        return fail(PyExc_ValueError, "a tree's rows must be from 1 to 4,096, and its width at least 1");
    self->calibrator = Py_NewRef(calibrator);
    self->names = Py_NewRef(names);
    self->roots = Py_NewRef(roots);
    forest->calibrator = &((CalibratorObject *)calibrator)->calibrator;
    forest->proposers = PyTuple_Size(names);
    forest->tree_count = PyTuple_Size(roots);
    forest->max_nodes = rows - 1;

    const char *texts[MAX_PROPOSERS];
    for (int i = 0; i < forest->proposers; i++)
        if (!(texts[i] = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(names, i), NULL))) return false;
    if (!forest_allocate(forest, texts)) return fail(PyExc_MemoryError, "no memory for draft trees");
    for (int i = 0; i < forest->tree_count; i++)
        if (!read_root(forest, i, PyTuple_GetItem(roots, i))) return false;
    return forest_start(forest) || fail(PyExc_MemoryError, "no memory for draft trees");
}

static PyObject *forest_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !set_up((ForestObject *)self, args)) Py_CLEAR(self);
    return self;
}

static void forest_dealloc(ForestObject *self) {
    forest_free(&self->forest);
    Py_XDECREF(self->calibrator);
    Py_XDECREF(self->names);
    Py_XDECREF(self->roots);
    free_object((PyObject *)self);
}

/* Read an index below `count`, or return -1 with an exception set. */
static Py_ssize_t read_index(PyObject *number, size_t count) {
    Py_ssize_t index = PyLong_AsSsize_t(number);
    if (index >= 0 && (size_t)index < count) return index;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "there is no such tree, node or proposer");
    return -1;
}

/* Return the answers after a node, or NULL with an exception set. */
static Answer *answers_after(const Forest *forest, PyObject *number) {
    Py_ssize_t id = read_index(number, forest->nodes.count);
    if (id < 0) return NULL;
    if (forest->nodes.items[id].answers >= 0) return forest->answers.items + forest->nodes.items[id].answers;
    PyErr_SetString(PyExc_ValueError, "no proposer was asked about that node");
    return NULL;
}

static PyObject *source_name(const ForestObject *self, const Node *node) {
    return node->source < 0 ? PyUnicode_FromString("") : Py_NewRef(PyTuple_GetItem(self->names, node->source));
}

/* ---- Growing ---- */

static PyObject *frontier(ForestObject *self, PyObject *unused) {
    return list_of(self->forest.frontier.items, self->forest.frontier.count);
}

/* Append a mapping's probabilities to `probs`, and count them in the answer. */
static bool read_answer(PyObject *mapping, Answer *answer, TokenProbs *probs) {
    if (answer->votes < 1) return fail(PyExc_ValueError, "a proposal must have a vote");
    PyObject *items = PyMapping_Items(mapping);
    if (!items) return false;
    answer->first = probs->count;
    answer->count = PyList_Size(items);
    bool ok = RESERVE(*probs, answer->count) || fail(PyExc_MemoryError, "no memory for a proposal");
    if (ok) probs->count += answer->count;
    for (int i = 0; ok && i < answer->count; i++) {
        TokenProb read = {0, 0};
        ok = read_token_prob(PyList_GetItem(items, i), &read);
        probs->items[answer->first + i] = read;
    }
    Py_DECREF(items);
    return ok;
}

static PyObject *offer(ForestObject *self, PyObject *args) {
    Forest *forest = &self->forest;
    PyObject *node, *number, *mapping;
    Answer answer = {.given = true, .votes = 1};
    if (!PyArg_ParseTuple(args, "OOOi|i", &node, &number, &mapping, &answer.grade, &answer.votes)) return NULL;
    Py_ssize_t proposer = read_index(number, forest->proposers);
    if (proposer < 0 || !read_answer(mapping, &answer, &forest->probs)) return NULL;
    Answer *answers = answers_after(forest, node);
    if (!answers) return NULL;
    answers[proposer] = answer;
    Py_RETURN_NONE;
}

static PyObject *withdraw(ForestObject *self, PyObject *node) {
    Answer *answers = answers_after(&self->forest, node);
    if (!answers) return NULL;
    for (int proposer = 0; proposer < self->forest.proposers; proposer++) answers[proposer] = (Answer){0};
    Py_RETURN_NONE;
}

static PyObject *confidence(ForestObject *self, PyObject *args) {
    PyObject *node;
    unsigned long proposers;
    if (!PyArg_ParseTuple(args, "Ok", &node, &proposers) || !answers_after(&self->forest, node)) return NULL;
    double highest = forest_confidence(&self->forest, PyLong_AsLong(node), proposers);
    return highest < 0 ? PyErr_NoMemory() : PyFloat_FromDouble(highest);
}

static PyObject *expand(ForestObject *self, PyObject *unused) {
    if (self->forest.frontier.count && !forest_expand(&self->forest)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *finish(ForestObject *self, PyObject *unused) {
    while (self->forest.frontier.count)
        if (!forest_expand(&self->forest)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* ---- Staged proposers ---- */

static PyObject *branch_of(const Forest *forest, const Node *node) {
    PyObject *branch = PyTuple_New(node->depth);
    for (; branch && node->depth; node = &forest->nodes.items[node->parent]) {
        PyObject *token = PyLong_FromLong(node->token);
        if (token) PyTuple_SetItem(branch, node->depth - 1, token);
        else Py_CLEAR(branch);
    }
    return branch;
}

static PyObject *open_nodes(ForestObject *self, PyObject *number) {
    const Forest *forest = &self->forest;
    Py_ssize_t proposer = read_index(number, forest->proposers);
    PyObject *trees = proposer < 0 ? NULL : PyList_New(forest->tree_count);
    for (int tree = 0; trees && tree < forest->tree_count; tree++) fill(&trees, tree, PyList_New(0));
    for (size_t i = 0; trees && i < forest->asked.count; i++) {
        const Node *node = &forest->nodes.items[forest->asked.items[i]];
        if (forest_recall(forest, node, proposer)) continue;
        double highest = 0;
        for (int j = 0; j < node->candidate_count; j++)
            highest = fmax(highest, forest->scored.candidates.items[node->first_candidate + j].prob);
        PyObject *item = Py_BuildValue("Ndd", branch_of(forest, node), node->weight, 1 - highest);
        if (!item || PyList_Append(PyList_GetItem(trees, node->tree), item) < 0) Py_CLEAR(trees);
        Py_XDECREF(item);
    }
    return trees;
}

static PyObject *remember(ForestObject *self, PyObject *args) {
    Forest *forest = &self->forest;
    PyObject *tree_number, *branch, *number, *mapping;
    Answer answer = {.given = true};
    if (!PyArg_ParseTuple(args, "OO!OOii", &tree_number, &PyTuple_Type, &branch, &number, &mapping, &answer.grade,
                          &answer.votes))
        return NULL;
    Py_ssize_t tree = read_index(tree_number, forest->tree_count);
    Py_ssize_t proposer = tree < 0 ? -1 : read_index(number, forest->proposers);
    if (proposer < 0 || !read_answer(mapping, &answer, &forest->staged_probs)) return NULL;
    uint64_t key = root_key(tree);
    for (Py_ssize_t i = 0; i < PyTuple_Size(branch); i++) {
        int32_t token;
        if (!read_token(PyTuple_GetItem(branch, i), &token)) return NULL;
        key = child_key(key, token);
    }
    if (!forest_remember(forest, key, proposer, answer)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *remember_offers(ForestObject *self, PyObject *number) {
    Py_ssize_t proposer = read_index(number, self->forest.proposers);
    if (proposer < 0) return NULL;
    if (!forest_remember_offers(&self->forest, proposer)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *restart(ForestObject *self, PyObject *unused) {
    if (!self->roots) return PyErr_Format(PyExc_ValueError, "the trees have been laid out");
    if (!forest_start(&self->forest)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* ---- Choosing rows, and learning ---- */

static bool read_numbers(PyObject *tuple, double *numbers) {
    for (int i = 0; i < PyTuple_Size(tuple); i++) {
        numbers[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, i));
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static PyObject *cut(ForestObject *self, PyObject *args) {
    double sure_tokens, rows[MAX_CURVE_POINTS], seconds[MAX_CURVE_POINTS];
    StepPrice price = {.rows = rows, .seconds = seconds};
    PyObject *row_tuple, *second_tuple;
    if (!PyArg_ParseTuple(args, "d(O!O!ddd)", &sure_tokens, &PyTuple_Type, &row_tuple, &PyTuple_Type, &second_tuple,
                          &price.undrafted_rows, &price.fixed, &price.per_pair))
        return NULL;
    Py_ssize_t points = PyTuple_Size(row_tuple);
    if (points < 1 || points > MAX_CURVE_POINTS || PyTuple_Size(second_tuple) != points)
        return PyErr_Format(PyExc_ValueError, "a cost curve needs from 1 to %d points, each with its time", MAX_CURVE_POINTS);
    price.points = points;
    if (!read_numbers(row_tuple, rows) || !read_numbers(second_tuple, seconds)) return NULL;
    if (!forest_cut(&self->forest, sure_tokens, &price)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* Return the tokens, parent rows and sources of a tree's rows, with the root first. */
static PyObject *layout_of(const ForestObject *self, int tree) {
    const Forest *forest = &self->forest;
    int count = 1 + forest->trees[tree].row_count;
    PyObject *tokens = PyList_New(count), *parents = PyList_New(count), *sources = PyList_New(count);
    for (int row = 0; tokens && parents && sources && row < count; row++) {
        const Node *node = &forest->nodes.items[row ? forest->rows[(size_t)tree * forest->max_nodes + row - 1] : tree];
        fill(&tokens, row, PyLong_FromLong(node->token));
        fill(&parents, row, PyLong_FromLong(row ? forest->nodes.items[node->parent].row : -1));
        fill(&sources, row, source_name(self, node));
    }
    return Py_BuildValue("NNN", tokens, parents, sources);
}

static PyObject *lay_out(ForestObject *self, PyObject *unused) {
    self->forest.frontier.count = 0;
    Py_CLEAR(self->roots); /* with no frontier, the sources are never read again */
    forest_lay_out(&self->forest);
    PyObject *list = PyList_New(self->forest.tree_count);
    for (int tree = 0; list && tree < self->forest.tree_count; tree++) fill(&list, tree, layout_of(self, tree));
    return list;
}

static PyObject *observe(ForestObject *self, PyObject *args) {
    PyObject *tree, *emitted;
    if (!PyArg_ParseTuple(args, "OO!", &tree, &PyList_Type, &emitted)) return NULL;
    int32_t node = read_index(tree, self->forest.tree_count), token;
    if (node < 0) return NULL;
    for (Py_ssize_t i = 0; node >= 0 && i < PyList_Size(emitted); i++) {
        if (!read_token(PyList_GetItem(emitted, i), &token)) return NULL;
        if (!forest_observe(&self->forest, &node, token)) return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

/* ---- Reading ---- */

static PyObject *describe(ForestObject *self, PyObject *number) {
    Py_ssize_t id = read_index(number, self->forest.nodes.count);
    if (id < 0) return NULL;
    Node node = self->forest.nodes.items[id];
    return Py_BuildValue("iidN", node.parent, node.token, node.weight, source_name(self, &node));
}

static PyObject *proposals(ForestObject *self, PyObject *node) {
    const Forest *forest = &self->forest;
    const Answer *answer = answers_after(forest, node);
    PyObject *dict = answer ? PyDict_New() : NULL;
    for (int proposer = 0; dict && proposer < forest->proposers; proposer++, answer++) {
        if (!answer->given) continue;
        PyObject *own = Py_BuildValue("Nii", dict_of(forest->probs.items + answer->first, answer->count), answer->grade,
                                      answer->votes);
        if (!own || PyDict_SetItem(dict, PyTuple_GetItem(self->names, proposer), own) < 0) Py_CLEAR(dict);
        Py_XDECREF(own);
    }
    return dict;
}

static PyObject *best(ForestObject *self, PyObject *number) {
    const Forest *forest = &self->forest;
    Py_ssize_t tree = read_index(number, forest->tree_count);
    return tree < 0 ? NULL : list_of(forest->best + tree * forest->max_nodes, forest->trees[tree].best_count);
}

static PyObject *rows(ForestObject *self, PyObject *number) {
    const Forest *forest = &self->forest;
    Py_ssize_t tree = read_index(number, forest->tree_count);
    return tree < 0 ? NULL : list_of(forest->rows + tree * forest->max_nodes, forest->trees[tree].row_count);
}

static PyObject *nodes(ForestObject *self, PyObject *number) {
    const Forest *forest = &self->forest;
    Py_ssize_t tree = read_index(number, forest->tree_count);
    PyObject *list = tree < 0 ? NULL : PyList_New(0);
    for (size_t id = forest->tree_count; list && id < forest->nodes.count; id++) {
        if (forest->nodes.items[id].tree != tree) continue;
        PyObject *item = PyLong_FromSize_t(id);
        if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyMethodDef methods[] = {
    {"frontier", (PyCFunction)frontier, METH_NOARGS, NULL},
    {"offer", (PyCFunction)offer, METH_VARARGS, NULL},
    {"withdraw", (PyCFunction)withdraw, METH_O, NULL},
    {"confidence", (PyCFunction)confidence, METH_VARARGS, NULL},
    {"expand", (PyCFunction)expand, METH_NOARGS, NULL},
    {"finish", (PyCFunction)finish, METH_NOARGS, NULL},
    {"open_nodes", (PyCFunction)open_nodes, METH_O, NULL},
    {"remember", (PyCFunction)remember, METH_VARARGS, NULL},
    {"remember_offers", (PyCFunction)remember_offers, METH_O, NULL},
    {"restart", (PyCFunction)restart, METH_NOARGS, NULL},
    {"cut", (PyCFunction)cut, METH_VARARGS, NULL},
    {"lay_out", (PyCFunction)lay_out, METH_NOARGS, NULL},
    {"observe", (PyCFunction)observe, METH_VARARGS, NULL},
    {"describe", (PyCFunction)describe, METH_O, NULL},
    {"proposals", (PyCFunction)proposals, METH_O, NULL},
    {"best", (PyCFunction)best, METH_O, NULL},
    {"rows", (PyCFunction)rows, METH_O, NULL},
    {"nodes", (PyCFunction)nodes, METH_O, NULL},
    {NULL},
};

PyType_Spec forest_spec = {
    .name = "serving.spec_decode.native._drafting.Forest",
    .basicsize = sizeof(ForestObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, forest_new}, {Py_tp_dealloc, forest_dealloc}, {Py_tp_methods, methods}, {0, NULL}},
};
