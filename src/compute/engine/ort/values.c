#include "compute/engine/ort/values.h"

#include "compute/engine/onnx/describe.h"
#include "value/number.h"
#include "value/text.h"

// A larger output stays where ONNX Runtime wrote it.
#define MAX_COPIED_BYTES (4 * FERRY_KIB)

#define SEQUENCE_IR_VERSION 6
#define SEQUENCE_OPSET 11

#define TRY_ORT(call) FERRY_TRY(ferry_ort_check(call, error))

static const ferry_ort_api *const api = &ferry_ort.api;

// ONNX Runtime numbers elements as ONNX does up to here, and later ones in the order in which it
// gained them. The header that api.h is held to is too old to have this one.
#define LAST_COMMON_ELEMENT 23
#define E8M0_ELEMENT 26

static unsigned element_of(ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_FLOAT8_E8M0FNU ? E8M0_ELEMENT
                                               : (unsigned)ferry_onnx_element_of(dtype);
}

static ferry_dtype dtype_of(unsigned element) {
    if (element <= LAST_COMMON_ELEMENT) {
        return ferry_onnx_dtype_of(element);
    }
    return element == E8M0_ELEMENT ? FERRY_DTYPE_FLOAT8_E8M0FNU : FERRY_DTYPE_COUNT;
}

// Inputs.

static ferry_status allocate_tensor(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                    OrtValue **out_value, ferry_error *error) {
    return ferry_ort_check(
        api->CreateTensorAsOrtValue(ferry_ort.heap, shape, rank, element_of(dtype), out_value),
        error);
}

static ferry_status put_text(OrtValue *tensor, size_t index, const void *data, size_t size_bytes,
                             ferry_error *error) {
    char *place = NULL;
    if (size_bytes > 0) {
        TRY_ORT(api->GetResizedStringTensorElementBuffer(tensor, index, size_bytes, &place));
        memcpy(place, data, size_bytes);
    }
    return FERRY_OK;
}

static ferry_status create_tensor(const ferry_value *tensor, OrtValue **out_value,
                                  ferry_error *error) {
    if (tensor->dtype != FERRY_DTYPE_STRING) {
        return ferry_ort_check(api->CreateTensorWithDataAsOrtValue(
                                   ferry_ort.host_memory, tensor->data, tensor->size, tensor->shape,
                                   tensor->rank, element_of(tensor->dtype), out_value),
                               error);
    }
    FERRY_TRY(allocate_tensor(tensor->dtype, tensor->rank, tensor->shape, out_value, error));
    for (size_t index = 0, count = ferry_element_count(tensor); index < count; index++) {
        ferry_text text = ferry_tensor_text(tensor, index);
        FERRY_TRY(put_text(*out_value, index, text.data, text.size_bytes, error));
    }
    return FERRY_OK;
}

// A map's keys if `column` is 0, else its items, which are scalar tensors, in one tensor.
static ferry_status create_column(const ferry_value *map, size_t column, ferry_dtype dtype,
                                  OrtValue **out_value, ferry_error *error) {
    FERRY_TRY(allocate_tensor(dtype, 1, &(int64_t){(int64_t)map->size}, out_value, error));
    void *place = NULL;
    TRY_ORT(api->GetTensorMutableData(*out_value, &place));
    for (size_t index = 0; index < map->size; index++) {
        const ferry_value *entry = map->items[2 * index + column];
        if (entry->kind == FERRY_KIND_STRING) {
            FERRY_TRY(put_text(*out_value, index, entry->data, entry->size, error));
        } else if (dtype == FERRY_DTYPE_STRING) {
            ferry_text text = ferry_tensor_text(entry, 0);
            FERRY_TRY(put_text(*out_value, index, text.data, text.size_bytes, error));
        } else {
            place = mempcpy(place, column == 0 ? (const void *)&entry->integer : entry->data,
                            ferry_dtype_size(dtype));
        }
    }
    return FERRY_OK;
}

static ferry_status create_map(const ferry_value *map, const ferry_value *type,
                               OrtValue **out_value, ferry_error *error) {
    OrtValue *columns[2] = {0};
    ferry_dtype key_dtype =
        type->items[0]->kind == FERRY_KIND_INT ? FERRY_DTYPE_INT64 : FERRY_DTYPE_STRING;
    ferry_status status = create_column(map, 0, key_dtype, &columns[0], error);
    if (status == FERRY_OK) {
        status = create_column(map, 1, ferry_onnx_type_dtype(type->items[1]), &columns[1], error);
    }
    if (status == FERRY_OK) {
        status = ferry_ort_check(
            api->CreateValue((const OrtValue *const *)columns, 2, FERRY_ONNX_TYPE_MAP, out_value),
            error);
    }
    api->ReleaseValue(columns[0]);
    api->ReleaseValue(columns[1]);
    return status;
}

// A model whose output "y" is an empty sequence.
static void write_empty_sequence(ferry_proto_writer *out, ferry_dtype dtype) {
    ferry_proto_put_varint(out, ONNX_MODEL_IR_VERSION, SEQUENCE_IR_VERSION);
    size_t opset = ferry_proto_begin(out, ONNX_MODEL_OPSET);
    ferry_proto_put_varint(out, ONNX_OPSET_VERSION, SEQUENCE_OPSET);
    ferry_proto_end(out, opset);
    size_t graph = ferry_proto_begin(out, ONNX_MODEL_GRAPH);
    size_t node = ferry_proto_begin(out, ONNX_GRAPH_NODE);
    ferry_proto_put_string(out, ONNX_NODE_OP, "SequenceEmpty");
    ferry_proto_put_string(out, ONNX_NODE_OUTPUT, "y");
    size_t attribute = ferry_onnx_begin_attribute(out, "dtype", ONNX_HOLDS_INT);
    ferry_proto_put_varint(out, ONNX_ATTRIBUTE_INT, (uint64_t)ferry_onnx_element_of(dtype));
    ferry_proto_end(out, attribute);
    ferry_proto_end(out, node);
    size_t output = ferry_proto_begin(out, ONNX_GRAPH_OUTPUT);
    ferry_proto_put_string(out, ONNX_VALUE_NAME, "y");
    ferry_proto_end(out, output);
    ferry_proto_end(out, graph);
}

// `CreateValue` needs an item to tell the type by, so only an op can make this.
static ferry_status create_empty_sequence(ferry_dtype dtype, OrtValue **out_value,
                                          ferry_error *error) {
    if (dtype == FERRY_DTYPE_COUNT) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "ONNX Runtime takes no empty sequence of anything but tensors");
    }
    ferry_proto_writer model = {0};
    write_empty_sequence(&model, dtype);
    if (model.has_failed) {
        free(model.data);
        return ferry_fail_memory(error, "an empty sequence");
    }
    OrtSessionOptions *options = NULL;
    OrtSession *session = NULL;
    OrtStatus *failure = api->CreateSessionOptions(&options);
    failure = failure ?: api->DisablePerSessionThreads(options);
    failure = failure
                  ?: api->CreateSessionFromArray(ferry_ort.env, model.data, model.size_bytes,
                                                 options, &session);
    failure = failure ?: api->Run(session, NULL, NULL, NULL, 0, &(const char *){"y"}, 1, out_value);
    api->ReleaseSession(session);
    api->ReleaseSessionOptions(options);
    free(model.data);
    return ferry_ort_check(failure, error);
}

static ferry_status create_sequence(const ferry_value *list, const ferry_value *item_type,
                                    OrtValue **out_value, ferry_error *error) {
    if (list->size == 0) {
        return create_empty_sequence(ferry_onnx_type_dtype(item_type), out_value, error);
    }
    OrtValue **items = calloc(list->size, sizeof(OrtValue *));
    if (!items) {
        return ferry_fail_memory(error, "a sequence");
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < list->size; index++) {
        status = ferry_ort_value_create(list->items[index], item_type, &items[index], error);
    }
    if (status == FERRY_OK) {
        status = ferry_ort_check(api->CreateValue((const OrtValue *const *)items, list->size,
                                                  FERRY_ONNX_TYPE_SEQUENCE, out_value),
                                 error);
    }
    for (size_t index = 0; index < list->size; index++) {
        api->ReleaseValue(items[index]);
    }
    free((void *)items);
    return status;
}

ferry_status ferry_ort_value_create(const ferry_value *value, const ferry_value *type,
                                    OrtValue **out_value, ferry_error *error) {
    if (value->kind == FERRY_KIND_TENSOR) {
        return create_tensor(value, out_value, error);
    }
    if (value->kind == FERRY_KIND_NONE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "ONNX Runtime takes no sequence of optionals");
    }
    if (ferry_onnx_type_is_optional(type)) {
        return ferry_ort_value_create(value, type->items[0], out_value, error);
    }
    return value->kind == FERRY_KIND_MAP ? create_map(value, type, out_value, error)
                                         : create_sequence(value, type->items[0], out_value, error);
}

// Outputs. `*out_value` stays NULL when memory runs out for it.

typedef struct output_buffer {
    ferry_buffer buffer;
    OrtValue *value;
} output_buffer;

static void destroy_output(ferry_buffer *buffer) {
    output_buffer *output = FERRY_OWNER(buffer, output_buffer, buffer);
    if (ferry_ort_enter()) {
        api->ReleaseValue(output->value);
        ferry_ort_leave();
    }
    free(output);
}

static ferry_value *wrap(OrtValue **value, ferry_dtype dtype, size_t rank, const int64_t *shape,
                         void *data) {
    size_t size_bytes = 0;
    if (!ferry_tensor_measure(dtype, rank, shape, &size_bytes) || size_bytes <= MAX_COPIED_BYTES) {
        return ferry_tensor_create(dtype, rank, shape, data);
    }
    output_buffer *output = malloc(sizeof *output);
    if (!output) {
        return NULL;
    }
    *output = (output_buffer){.buffer = {.data = data, .destroy = destroy_output}, .value = *value};
    atomic_init(&output->buffer.references, 1);
    *value = NULL;
    ferry_value *tensor = ferry_tensor_view(dtype, rank, shape, data, &output->buffer);
    ferry_buffer_release(&output->buffer);
    return tensor;
}

static ferry_status take_texts(const OrtValue *value, size_t rank, const int64_t *shape,
                               ferry_value **out_value, ferry_error *error) {
    size_t count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        count *= (size_t)shape[axis];
    }
    size_t size_bytes = 0;
    TRY_ORT(api->GetStringTensorDataLength(value, &size_bytes));
    ferry_text *texts = malloc(count * (sizeof *texts + sizeof(size_t)) + size_bytes + 1);
    if (!texts) {
        return ferry_fail_memory(error, "an output's strings");
    }
    size_t *offsets = (size_t *)(texts + count);
    char *content = (char *)(offsets + count);
    ferry_status status = ferry_ort_check(
        api->GetStringTensorContent(value, content, size_bytes, offsets, count), error);
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        size_t end = index + 1 < count ? offsets[index + 1] : size_bytes;
        texts[index] = (ferry_text){content + offsets[index], end - offsets[index]};
        if (!ferry_is_strict_text((const uint8_t *)texts[index].data, texts[index].size_bytes)) {
            status = ferry_fail(error, FERRY_INVALID_ARGUMENT,
                                "an output of the graph holds a string that is not UTF-8");
        }
    }
    if (status == FERRY_OK) {
        *out_value = ferry_text_tensor_create(FERRY_DTYPE_STRING, rank, shape, texts);
    }
    free(texts);
    return status;
}

static ferry_status take_tensor(OrtValue **value, ferry_value **out_value, ferry_error *error) {
    OrtTensorTypeAndShapeInfo *info = NULL;
    unsigned element = 0;
    size_t rank = 0;
    int64_t shape[FERRY_MAX_RANK] = {0};
    void *data = NULL;
    OrtStatus *failure = api->GetTensorTypeAndShape(*value, &info);
    failure = failure ?: api->GetTensorElementType(info, &element);
    failure = failure ?: api->GetDimensionsCount(info, &rank);
    failure = failure ?: api->GetDimensions(info, shape, FERRY_MIN(rank, FERRY_MAX_RANK));
    failure = failure ?: api->GetTensorMutableData(*value, &data);
    api->ReleaseTensorTypeAndShapeInfo(info);
    TRY_ORT(failure);
    if (rank > FERRY_MAX_RANK) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "an output has %zu axes; the limit is %d",
                          rank, FERRY_MAX_RANK);
    }
    ferry_dtype dtype = dtype_of(element);
    if (dtype == FERRY_DTYPE_COUNT) {
        return ferry_fail(
            error, FERRY_INVALID_ARGUMENT,
            "an output has elements of ONNX Runtime's type %u, which no tensor here can hold",
            element);
    }
    if (dtype == FERRY_DTYPE_STRING) {
        return take_texts(*value, rank, shape, out_value, error);
    }
    *out_value = wrap(value, dtype, rank, shape, data);
    return FERRY_OK;
}

// An entry of a sequence, or for a map its keys at 0 and its items at 1. Each is a copy.
static ferry_status take_part(const OrtValue *whole, size_t index, ferry_value **out_value,
                              ferry_error *error) {
    OrtValue *part = NULL;
    TRY_ORT(api->GetValue(whole, (int)index, ferry_ort.heap, &part));
    ferry_status status = ferry_ort_value_take(&part, out_value, error);
    api->ReleaseValue(part);
    return status;
}

// Maps hold strings, int64s and floats.
static ferry_value *plain_element(const ferry_value *vector, size_t index) {
    if (vector->dtype == FERRY_DTYPE_STRING) {
        ferry_text text = ferry_tensor_text(vector, index);
        return ferry_string_create_sized(text.data, text.size_bytes);
    }
    return vector->dtype == FERRY_DTYPE_INT64
               ? ferry_int_create(((const int64_t *)vector->data)[index])
               : ferry_float_create(ferry_real_at(vector, index));
}

static ferry_status take_map(const OrtValue *value, ferry_value **out_value, ferry_error *error) {
    ferry_value *columns[2] = {0};
    ferry_status status = take_part(value, 0, &columns[0], error);
    if (status == FERRY_OK) {
        status = take_part(value, 1, &columns[1], error);
    }
    ferry_value *map = status == FERRY_OK
                           ? ferry_container_create(FERRY_KIND_MAP, ferry_element_count(columns[0]))
                           : NULL;
    for (size_t index = 0; map && index < 2 * map->size; index++) {
        map->items[index] = plain_element(columns[index % 2], index / 2);
    }
    *out_value = ferry_container_finish(map);
    ferry_value_release(columns[0]);
    ferry_value_release(columns[1]);
    return status;
}

static ferry_status take_sequence(const OrtValue *value, ferry_value **out_value,
                                  ferry_error *error) {
    size_t count = 0;
    TRY_ORT(api->GetValueCount(value, &count));
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    ferry_status status = FERRY_OK;
    for (size_t index = 0; list && status == FERRY_OK && index < count; index++) {
        status = take_part(value, index, &list->items[index], error);
    }
    *out_value = ferry_container_finish(list);
    return status;
}

static ferry_status take(OrtValue **value, ferry_value **out_value, ferry_error *error) {
    int has_value = 0;
    TRY_ORT(api->HasValue(*value, &has_value));
    if (!has_value) {
        *out_value = ferry_none_create();
        return FERRY_OK;
    }
    unsigned kind = 0;
    TRY_ORT(api->GetValueType(*value, &kind));
    switch (kind) {
    case FERRY_ONNX_TYPE_TENSOR:
        return take_tensor(value, out_value, error);
    case FERRY_ONNX_TYPE_SEQUENCE:
        return take_sequence(*value, out_value, error);
    case FERRY_ONNX_TYPE_MAP:
        return take_map(*value, out_value, error);
    default:
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "an output is no dense tensor, sequence or map");
    }
}

ferry_status ferry_ort_value_take(OrtValue **value, ferry_value **out_value, ferry_error *error) {
    *out_value = NULL;
    FERRY_TRY(take(value, out_value, error));
    return *out_value ? FERRY_OK : ferry_fail_memory(error, "an output");
}
