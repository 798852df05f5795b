// Guards integer divisions, which would end the process with SIGFPE.
//
// The divisor is reshaped to its own shape plus a zero. That zero comes from reshaping one element
// to a length of 1 plus the number of bad divisions, which fails unless there are none. So the
// division waits for the check, and the check needs no constant of the divisor's type.
#include "compute/engine/onnx/scope.h"

#include <stdio.h>

#define FIRST_OPSET_WITH_CAST_LIKE 15

typedef struct rewriter {
    ferry_proto_writer *out;
    uint32_t node_number; // The field that holds the nodes of the body at hand, or 0.
    uint64_t opset;
    size_t names_made;
    bool is_dry; // It only looks for a node that needs a guard.
    bool has_found;
    bool omits_weights; // Of the model's own graph.
} rewriter;

// A name in the model, or else the number of one that we made.
typedef struct name {
    ferry_proto_span given;
    size_t number;
} name;

static const name absent;

static void put_name(rewriter *self, uint32_t field, name value) {
    if (value.number > 0) {
        char text[48];
        snprintf(text, sizeof text, "ferry.guard.%zu", value.number);
        ferry_proto_put_string(self->out, field, text);
    } else if (value.given.data) {
        ferry_proto_put_bytes(self->out, field, value.given.data, value.given.size_bytes);
    }
}

static size_t begin_node(rewriter *self, const char *op, name first, name second) {
    size_t mark = ferry_proto_begin(self->out, self->node_number);
    ferry_proto_put_string(self->out, ONNX_NODE_OP, op);
    put_name(self, ONNX_NODE_INPUT, first);
    put_name(self, ONNX_NODE_INPUT, second);
    return mark;
}

static name end_node(rewriter *self, size_t mark) {
    name output = {.number = ++self->names_made};
    put_name(self, ONNX_NODE_OUTPUT, output);
    ferry_proto_end(self->out, mark);
    return output;
}

static name emit(rewriter *self, const char *op, name first, name second) {
    return end_node(self, begin_node(self, op, first, second));
}

static name emit_with(rewriter *self, const char *op, name input, const char *attribute,
                      int integer) {
    size_t node = begin_node(self, op, input, absent);
    size_t mark = ferry_onnx_begin_attribute(self->out, attribute, ONNX_HOLDS_INT);
    ferry_proto_put_varint(self->out, ONNX_ATTRIBUTE_INT, (uint64_t)integer);
    ferry_proto_end(self->out, mark);
    return end_node(self, node);
}

static name emit_cast(rewriter *self, name input, ferry_dtype dtype) {
    return emit_with(self, "Cast", input, "to", ferry_onnx_element_of(dtype));
}

// A constant of one element.
static name emit_constant(rewriter *self, ferry_dtype dtype, size_t rank, const void *element) {
    size_t node = begin_node(self, "Constant", absent, absent);
    size_t attribute = ferry_onnx_begin_attribute(self->out, "value", ONNX_HOLDS_TENSOR);
    size_t tensor = ferry_proto_begin(self->out, ONNX_ATTRIBUTE_TENSOR);
    for (size_t axis = 0; axis < rank; axis++) {
        ferry_proto_put_varint(self->out, ONNX_TENSOR_DIMS, 1);
    }
    ferry_proto_put_varint(self->out, ONNX_TENSOR_ELEMENT, (uint64_t)ferry_onnx_element_of(dtype));
    ferry_proto_put_bytes(self->out, ONNX_TENSOR_RAW_DATA, element, ferry_dtype_size(dtype));
    ferry_proto_end(self->out, tensor);
    ferry_proto_end(self->out, attribute);
    return end_node(self, node);
}

static name emit_integer(rewriter *self, int64_t integer) {
    return emit_constant(self, FERRY_DTYPE_INT64, 1, &integer);
}

static name emit_is_zero(rewriter *self, name input) {
    return emit(self, "Not", emit_cast(self, input, FERRY_DTYPE_BOOL), absent);
}

static name emit_overflows(rewriter *self, name dividend, name divisor, ferry_dtype dtype) {
    name wide = emit_cast(self, dividend, FERRY_DTYPE_INT64);
    int64_t lowest = dtype == FERRY_DTYPE_INT32 ? INT32_MIN : INT64_MIN;
    name is_lowest = emit(self, "Equal", wide, emit_integer(self, lowest));
    if (dtype == FERRY_DTYPE_COUNT) {
        is_lowest =
            emit(self, "Or", is_lowest, emit(self, "Equal", wide, emit_integer(self, INT32_MIN)));
    }
    wide = emit_cast(self, divisor, FERRY_DTYPE_INT64);
    return emit(self, "And", is_lowest, emit(self, "Equal", wide, emit_integer(self, -1)));
}

// Returns the name to divide by instead.
static name emit_guard(rewriter *self, name dividend, name divisor, ferry_dtype dtype) {
    // Where floats cannot be told from integers, zeros are left to ONNX Runtime's own check.
    bool may_be_float = dtype == FERRY_DTYPE_COUNT && self->opset < FIRST_OPSET_WITH_CAST_LIKE;
    name is_bad =
        may_be_float ? emit_overflows(self, dividend, divisor, dtype) : emit_is_zero(self, divisor);
    // Narrower types are divided as int, where the quotient fits.
    if (!may_be_float &&
        (dtype == FERRY_DTYPE_INT32 || dtype == FERRY_DTYPE_INT64 || dtype == FERRY_DTYPE_COUNT)) {
        is_bad = emit(self, "Or", is_bad, emit_overflows(self, dividend, divisor, dtype));
    }
    if (dtype == FERRY_DTYPE_COUNT && !may_be_float) {
        name half = emit_constant(self, FERRY_DTYPE_FLOAT32, 1, &(float){0.5F});
        is_bad =
            emit(self, "And", is_bad, emit_is_zero(self, emit(self, "CastLike", half, divisor)));
    }
    name count = emit_cast(self, is_bad, FERRY_DTYPE_INT64);
    count = emit_with(self, "ReduceSum", count, "keepdims", 0);
    name length = emit(self, "Add", count, emit_integer(self, 1));
    name zero = emit_constant(self, FERRY_DTYPE_INT64, FERRY_ONNX_GUARD_RANK, &(int64_t){0});
    zero = emit(self, "Reshape", zero, length);
    name shape = emit(self, "Add", emit(self, "Shape", divisor, absent), zero);
    return emit(self, "Reshape", divisor, shape);
}

// Emits a guard before `node` if it needs one, and returns its new divisor. Otherwise `absent`.
static name guard(rewriter *self, ferry_onnx_scope *scope, ferry_proto_span node) {
    ferry_proto_span op = ferry_onnx_bytes(node, ONNX_NODE_OP);
    ferry_proto_span rest = node;
    name dividend = absent;
    name divisor = absent;
    if (!(ferry_onnx_is(op, "Div") || ferry_onnx_is(op, "Mod")) ||
        !ferry_onnx_is_standard(ferry_onnx_bytes(node, ONNX_NODE_DOMAIN)) ||
        !ferry_onnx_next(&rest, ONNX_NODE_INPUT, &dividend.given) ||
        !ferry_onnx_next(&rest, ONNX_NODE_INPUT, &divisor.given)) {
        return absent;
    }
    ferry_onnx_facts facts = ferry_onnx_scope_find(scope, divisor.given);
    if (facts.dtype == FERRY_DTYPE_COUNT) {
        facts.dtype = ferry_onnx_scope_find(scope, dividend.given).dtype;
    }
    if (facts.is_safe_divisor ||
        (facts.dtype >= FERRY_DTYPE_FLOAT16 && facts.dtype != FERRY_DTYPE_COUNT)) {
        return absent;
    }
    self->has_found = true;
    return emit_guard(self, dividend, divisor, facts.dtype);
}

static void copy(rewriter *self, const ferry_proto_field *field) {
    if (!self->is_dry) {
        ferry_proto_append(self->out, field->whole.data, field->whole.size_bytes);
    }
}

static bool is_message(const ferry_proto_field *field, uint32_t number) {
    return field->number == number && field->type == FERRY_PROTO_BYTES;
}

static void rewrite_body(rewriter *self, ferry_onnx_scope *outer, const ferry_proto_field *body,
                         bool is_function);

static void rewrite_attribute(rewriter *self, ferry_onnx_scope *scope,
                              const ferry_proto_field *attribute) {
    size_t mark = ferry_proto_begin(self->out, attribute->number);
    ferry_proto_reader reader = {.rest = attribute->bytes};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        if (is_message(&field, ONNX_ATTRIBUTE_GRAPH) || is_message(&field, ONNX_ATTRIBUTE_GRAPHS)) {
            rewrite_body(self, scope, &field, false);
        } else {
            copy(self, &field);
        }
    }
    ferry_proto_end(self->out, mark);
}

static void rewrite_node(rewriter *self, ferry_onnx_scope *scope, ferry_proto_span node) {
    name divisor = guard(self, scope, node);
    // A graph that is passed to a function sees that function's names, not ours.
    bool is_standard = ferry_onnx_is_standard(ferry_onnx_bytes(node, ONNX_NODE_DOMAIN));
    size_t mark = ferry_proto_begin(self->out, self->node_number);
    ferry_proto_reader reader = {.rest = node};
    ferry_proto_field field;
    size_t inputs = 0;
    while (ferry_proto_next(&reader, &field)) {
        if (is_message(&field, ONNX_NODE_ATTRIBUTE)) {
            rewrite_attribute(self, is_standard ? scope : NULL, &field);
        } else if (is_message(&field, ONNX_NODE_INPUT) && ++inputs == 2 && divisor.number > 0) {
            put_name(self, ONNX_NODE_INPUT, divisor);
        } else {
            copy(self, &field);
        }
    }
    ferry_proto_end(self->out, mark);
    ferry_onnx_scope_infer(scope, node);
}

static void rewrite_body(rewriter *self, ferry_onnx_scope *outer, const ferry_proto_field *body,
                         bool is_function) {
    ferry_onnx_scope scope = {.outer = outer};
    ferry_onnx_scope_fill(&scope, body->bytes, is_function);
    uint32_t outer_node_number = self->node_number;
    bool omits_weights = self->omits_weights && !is_function && outer_node_number == 0;
    self->node_number = is_function ? ONNX_FUNCTION_NODE : ONNX_GRAPH_NODE;
    size_t mark = ferry_proto_begin(self->out, body->number);
    ferry_proto_reader reader = {.rest = body->bytes};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        if (is_message(&field, self->node_number)) {
            rewrite_node(self, &scope, field.bytes);
        } else if (is_function && is_message(&field, ONNX_FUNCTION_ATTRIBUTE)) {
            rewrite_attribute(self, NULL, &field);
        } else if (!omits_weights || !is_message(&field, ONNX_GRAPH_INITIALIZER)) {
            copy(self, &field);
        }
    }
    ferry_proto_end(self->out, mark);
    self->node_number = outer_node_number;
    self->out->has_failed |= scope.has_failed;
    ferry_onnx_scope_clear(&scope);
}

static void rewrite_model(rewriter *self, ferry_proto_span model) {
    uint64_t opset = ferry_onnx_standard_opset(model, ONNX_MODEL_OPSET);
    ferry_proto_reader reader = {.rest = model};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        bool is_function = is_message(&field, ONNX_MODEL_FUNCTION);
        if (is_function || is_message(&field, ONNX_MODEL_GRAPH)) {
            self->opset =
                is_function ? ferry_onnx_standard_opset(field.bytes, ONNX_FUNCTION_OPSET) : opset;
            rewrite_body(self, NULL, &field, is_function);
        } else {
            copy(self, &field);
        }
    }
}

ferry_status ferry_onnx_guard(ferry_proto_span model, bool keeps_weights,
                              ferry_proto_writer *out_model, ferry_error *error) {
    // Most models need nothing, and a dry pass finds that out without copying their weights.
    *out_model = (ferry_proto_writer){0};
    rewriter dry = {.out = out_model, .is_dry = true};
    rewrite_model(&dry, model);
    out_model->size_bytes = 0;
    if (dry.has_found) {
        rewrite_model(&(rewriter){.out = out_model, .omits_weights = !keeps_weights}, model);
    }
    if (out_model->has_failed) {
        free(out_model->data);
        *out_model = (ferry_proto_writer){0};
        return ferry_fail_memory(error, "a guarded graph");
    }
    return FERRY_OK;
}

// Protobuf merges a second graph into the first.
bool ferry_onnx_write_weights(ferry_proto_span model, FILE *file) {
    ferry_proto_writer head = {0};
    bool is_written = true;
    ferry_proto_reader reader = {.rest = ferry_onnx_bytes(model, ONNX_MODEL_GRAPH)};
    ferry_proto_field field;
    while (is_written && ferry_proto_next(&reader, &field)) {
        if (is_message(&field, ONNX_GRAPH_INITIALIZER)) {
            head.size_bytes = 0;
            ferry_proto_append_varint(&head, ONNX_MODEL_GRAPH << 3 | FERRY_PROTO_BYTES);
            ferry_proto_append_varint(&head, field.whole.size_bytes);
            is_written = !head.has_failed && fwrite(head.data, head.size_bytes, 1, file) == 1 &&
                         fwrite(field.whole.data, field.whole.size_bytes, 1, file) == 1;
        }
    }
    free(head.data);
    return is_written;
}
