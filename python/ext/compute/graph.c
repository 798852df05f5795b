#include "compute/graph.h"
#include "value/decode.h"
#include "value/encode.h"

typedef struct graph_object {
    PyObject_HEAD
    ferry_graph *graph;
} graph_object;

int open_trace_count;

PyObject *count_trace(PyObject *module, PyObject *change) {
    open_trace_count += (int)PyLong_AsLong(change);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *list_ops(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (size_t index = 0; names && ferry_op_name(index); index++) {
        PyObject *name = PyUnicode_FromString(ferry_op_name(index));
        if (!name || PyList_Append(names, name) < 0) {
            Py_CLEAR(names);
        }
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *graph_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    graph_object *self = (graph_object *)type->tp_alloc(type, 0);
    ferry_error error;
    if (self && !check_status(ferry_graph_create(&self->graph, &error), &error)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void graph_dealloc(PyObject *object) {
    ferry_graph_destroy(((graph_object *)object)->graph);
    Py_TYPE(object)->tp_free(object);
}

typedef ferry_status (*leaf_adder)(ferry_graph *graph, const ferry_value *value,
                                   ferry_graph_node *out_node, ferry_error *error);

static PyObject *add_leaf(graph_object *self, PyObject *object, const char *root, leaf_adder add) {
    encoder state = {0};
    ferry_value *value = encode_value(&state, object, root);
    ferry_graph_node node = 0;
    ferry_error error;
    bool is_added = value && check_status(add(self->graph, value, &node, &error), &error);
    ferry_value_release(value);
    encoder_clear(&state);
    return is_added ? PyLong_FromUnsignedLong(node) : NULL;
}

static PyObject *graph_input(graph_object *self, PyObject *spec) {
    return add_leaf(self, spec, "a spec", ferry_graph_input);
}

static PyObject *graph_constant(graph_object *self, PyObject *value) {
    return add_leaf(self, value, "an operand", ferry_graph_constant);
}

// From a tuple of ints. The caller frees them with PyMem_Free.
static ferry_graph_node *parse_nodes(PyObject *numbers) {
    ferry_graph_node *nodes = PyMem_New(ferry_graph_node, PyTuple_GET_SIZE(numbers));
    if (!nodes) {
        PyErr_NoMemory();
        return NULL;
    }
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(numbers); index++) {
        nodes[index] = (ferry_graph_node)PyLong_AsUnsignedLong(PyTuple_GET_ITEM(numbers, index));
        if (PyErr_Occurred()) {
            PyMem_Free(nodes);
            return NULL;
        }
    }
    return nodes;
}

static PyObject *graph_apply(graph_object *self, PyObject *args) {
    const char *op = NULL;
    PyObject *numbers = NULL;
    PyObject *keywords = NULL;
    if (!PyArg_ParseTuple(args, "sO!O", &op, &PyTuple_Type, &numbers, &keywords)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *attributes = encode_value(&state, keywords, op);
    ferry_graph_node *operands = attributes ? parse_nodes(numbers) : NULL;
    ferry_graph_node node = 0;
    ferry_error error;
    bool is_added =
        operands && check_status(ferry_graph_apply(self->graph, op, PyTuple_GET_SIZE(numbers),
                                                   operands, attributes, &node, &error),
                                 &error);
    PyMem_Free(operands);
    ferry_value_release(attributes);
    encoder_clear(&state);
    return is_added ? Py_BuildValue("IN", node,
                                    decode_value(ferry_graph_spec(self->graph, node), Py_None))
                    : NULL;
}

static PyObject *graph_export(graph_object *self, PyObject *args) {
    PyObject *from = NULL;
    PyObject *to = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &from, &PyTuple_Type, &to)) {
        return NULL;
    }
    ferry_graph_node *inputs = parse_nodes(from);
    ferry_graph_node *outputs = inputs ? parse_nodes(to) : NULL;
    ferry_value *model = NULL;
    ferry_error error;
    bool is_exported =
        outputs && check_status(ferry_graph_export(self->graph, PyTuple_GET_SIZE(from), inputs,
                                                   PyTuple_GET_SIZE(to), outputs, &model, &error),
                                &error);
    PyMem_Free(inputs);
    PyMem_Free(outputs);
    return is_exported ? decode_and_release(model) : NULL;
}

static PyMethodDef graph_methods[] = {
    {"input", AS_METHOD(graph_input), METH_O, "Adds an input of a spec, and returns its node."},
    {"constant", AS_METHOD(graph_constant), METH_O, "Adds a tensor or a number as a node."},
    {"apply", AS_METHOD(graph_apply), METH_VARARGS, "Adds an op, and returns its node and spec."},
    {"export", AS_METHOD(graph_export), METH_VARARGS, "The model from some nodes to others."},
    {0},
};

PyTypeObject graph_type = {
    TYPE_HEAD(graph, "_native.Graph", 0),
    .tp_doc = "Owns one of the library's graphs.",
    .tp_new = graph_new,
    .tp_methods = graph_methods,
};
