#include "compute/engine/ports.h"

#include "value/path.h"
#include "value/spec.h"

static const char *name_at(const ferry_value *map, size_t index) {
    return ferry_string_get(ferry_map_key(map, index), NULL);
}

// Takes over `item` and puts it in `*copy` of `container`, which it makes when first needed.
static ferry_status replace(const ferry_value *container, size_t index, ferry_value *item,
                            ferry_value **copy, ferry_error *error) {
    if (item && !*copy) {
        *copy = ferry_container_create_like(container);
        for (size_t each = 0; *copy && each < container->size; each++) {
            *ferry_item_place(*copy, each) = ferry_value_retain(*ferry_item_place(container, each));
        }
    }
    if (!item || !*copy) {
        ferry_value_release(item);
        return ferry_fail_memory(error, "a model's tensors");
    }
    ferry_value_release(*ferry_item_place(*copy, index));
    *ferry_item_place(*copy, index) = item;
    return FERRY_OK;
}

// Inputs. Each of these leaves `*out_input` NULL if `given` will do as it is, and otherwise to the
// caller, on failure too. A message goes on from the input's name.

// A peer could change an index or a divisor between an op's check and its use.
static bool must_be_owned(const ferry_value *tensor) {
    return tensor->buffer && tensor->buffer->is_shared && tensor->dtype < FERRY_DTYPE_FLOAT16;
}

// The spec that a value has to fit if only its dtype is declared.
static ferry_value *spec_of_any_rank(ferry_dtype dtype, const ferry_value *given) {
    int64_t shape[FERRY_MAX_RANK];
    size_t rank = ferry_tensor_rank(given);
    for (; rank < FERRY_MAX_RANK && ferry_is_sequence(given); given = ferry_value_item(given, 0)) {
        rank++;
    }
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] = FERRY_ANY_LENGTH;
    }
    return ferry_spec_create(dtype, rank, shape);
}

static ferry_status prepare_tensor(const ferry_value *type, const ferry_value *given,
                                   ferry_value **out_input, ferry_error *error) {
    ferry_value *open = NULL;
    if (type->kind != FERRY_KIND_SPEC) {
        open = spec_of_any_rank(ferry_onnx_type_dtype(type), given);
        if (!open) {
            return ferry_fail_memory(error, "an input");
        }
    }
    ferry_status status = ferry_value_conform_lists(given, open ?: type, "", out_input, error);
    ferry_value_release(open);
    if (status != FERRY_OK || *out_input || !must_be_owned(given)) {
        return status;
    }
    *out_input = ferry_value_own(given);
    return *out_input ? FERRY_OK : ferry_fail_memory(error, "an input");
}

static ferry_status prepare(const ferry_value *type, const ferry_value *given,
                            ferry_value **out_input, ferry_error *error);

static ferry_status prepare_item(const ferry_value *type, const ferry_value *container,
                                 size_t index, ferry_value **out_input, ferry_error *error) {
    const ferry_value *given = *ferry_item_place(container, index);
    ferry_value *item = NULL;
    ferry_error cause;
    ferry_status status = prepare(type, given, &item, &cause);
    if (status == FERRY_OK) {
        return item ? replace(container, index, item, out_input, error) : FERRY_OK;
    }
    ferry_value_release(item);
    const ferry_value *key = ferry_map_key(container, index);
    if (ferry_value_kind(key) == FERRY_KIND_STRING) {
        return ferry_fail(error, status, "[\"%.64s\"]%s", name_at(container, index), cause.message);
    }
    return ferry_fail(error, status, "[%" PRId64 "]%s", key ? key->integer : (int64_t)index,
                      cause.message);
}

// A map holds scalars, whatever shape is declared for them.
static ferry_status prepare_map(const ferry_value *type, const ferry_value *given,
                                ferry_value **out_input, ferry_error *error) {
    ferry_kind key_kind = type->items[0]->kind;
    bool fits = given->kind == FERRY_KIND_MAP;
    for (size_t index = 0; fits && index < given->size; index++) {
        fits = ferry_map_key(given, index)->kind == key_kind;
    }
    if (!fits) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, " must be a map with %s for keys, not %s",
                          key_kind == FERRY_KIND_INT ? "ints" : "strings",
                          ferry_phrase_of(given).text);
    }
    ferry_dtype dtype = ferry_onnx_type_dtype(type->items[1]);
    if (dtype == FERRY_DTYPE_COUNT) {
        return ferry_fail(error, FERRY_UNIMPLEMENTED, " is a map of more than numbers or strings");
    }
    ferry_value *scalar = ferry_spec_create(dtype, 0, NULL);
    ferry_status status = scalar ? FERRY_OK : ferry_fail_memory(error, "an input");
    for (size_t index = 0; status == FERRY_OK && index < given->size; index++) {
        status = prepare_item(scalar, given, index, out_input, error);
    }
    ferry_value_release(scalar);
    return status;
}

static ferry_status prepare(const ferry_value *type, const ferry_value *given,
                            ferry_value **out_input, ferry_error *error) {
    if (!ferry_is_container(type)) {
        return prepare_tensor(type, given, out_input, error);
    }
    if (ferry_onnx_type_is_optional(type)) {
        return given->kind == FERRY_KIND_NONE ? FERRY_OK
                                              : prepare(type->items[0], given, out_input, error);
    }
    if (type->kind == FERRY_KIND_MAP) {
        return prepare_map(type, given, out_input, error);
    }
    if (!ferry_is_sequence(given)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          " is a sequence, so it must be a list, not %s",
                          ferry_phrase_of(given).text);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < given->size; index++) {
        status = prepare_item(type->items[0], given, index, out_input, error);
    }
    return status;
}

ferry_status ferry_model_prepare_inputs(const ferry_onnx_ports *ports, const ferry_value *inputs,
                                        ferry_value **out_changed, ferry_error *error) {
    size_t least = ports->inputs->size;
    if (ferry_value_kind(inputs) != FERRY_KIND_TUPLE || inputs->size < least ||
        inputs->size - least > ports->defaults->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the model takes a tuple of %zu, not %s",
                          least, ferry_phrase_of(inputs ? inputs : ferry_none_create()).text);
    }
    for (size_t index = 0; index < inputs->size; index++) {
        const ferry_value *types = index < least ? ports->inputs : ports->defaults;
        size_t place = index < least ? index : index - least;
        if (index >= least && inputs->items[index]->kind == FERRY_KIND_NONE) {
            continue;
        }
        ferry_value *input = NULL;
        ferry_error cause;
        ferry_status status =
            prepare(*ferry_item_place(types, place), inputs->items[index], &input, &cause);
        if (status != FERRY_OK) {
            ferry_value_release(input);
            return ferry_fail(error, status, "the input \"%s\"%s%s", name_at(types, place),
                              status == FERRY_RESOURCE_EXHAUSTED ? ": " : "", cause.message);
        }
        if (input) {
            FERRY_TRY(replace(inputs, index, input, out_changed, error));
        }
    }
    return FERRY_OK;
}

// Outputs.

static bool overlaps(const ferry_value *tensor, const ferry_value *nest) {
    bool does = nest->kind == FERRY_KIND_TENSOR &&
                (uintptr_t)tensor->data - (uintptr_t)nest->data < nest->size;
    for (size_t index = 0; !does && ferry_is_container(nest) && index < nest->size; index++) {
        does = overlaps(tensor, *ferry_item_place(nest, index));
    }
    return does;
}

// Declared shapes are too often wrong to hold outputs to them.
ferry_status ferry_model_accept_outputs(const ferry_onnx_ports *ports, const ferry_value *inputs,
                                        const ferry_value *outputs, ferry_value **out_changed,
                                        ferry_error *error) {
    if (!outputs) {
        return ferry_fail_memory(error, "a model's outputs");
    }
    if (outputs->kind != FERRY_KIND_TUPLE || outputs->size != ports->outputs->size) {
        return ferry_fail(error, FERRY_INTERNAL, "the engine must give a tuple of %zu, not %s",
                          ports->outputs->size, ferry_phrase_of(outputs).text);
    }
    for (size_t index = 0; index < outputs->size; index++) {
        const ferry_value *output = outputs->items[index];
        const ferry_value *type = *ferry_item_place(ports->outputs, index);
        ferry_dtype dtype = ferry_onnx_type_dtype(type);
        bool is_tensor = output->kind == FERRY_KIND_TENSOR;
        bool has_spec = type->kind == FERRY_KIND_SPEC;
        if (dtype != FERRY_DTYPE_COUNT && (!is_tensor || (has_spec && output->dtype != dtype))) {
            return ferry_fail(error, FERRY_INTERNAL, "the engine gave %s for \"%s\", not %s",
                              ferry_phrase_of(output).text, name_at(ports->outputs, index),
                              has_spec ? ferry_phrase_of(type).text : "a tensor");
        }
        if (is_tensor && (output->is_borrowed || overlaps(output, inputs))) {
            FERRY_TRY(replace(outputs, index, ferry_value_copy(output), out_changed, error));
        }
    }
    return FERRY_OK;
}
