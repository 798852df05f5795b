// TensorFlow RPC, as `tf.distribute.experimental.rpc.Client` speaks it. Nests travel flat, depth
// first and with maps by sorted key, and a method's signature gives the arguments their form again.
#include "frontend/grpc/tensors.h"
#include "value/path.h"

// clang-format off
enum { CALL_METHOD = 1, CALL_TENSORS = 2, CALL_FIELDS };
enum { RESPONSE_TENSORS = 1 };
enum { TENSOR_DTYPE = 1, TENSOR_SHAPE = 2, TENSOR_CONTENT = 4, TENSOR_STRINGS = 8, TENSOR_FIELDS };
enum { TENSOR_FLOAT8 = 18 };
enum { SHAPE_AXES = 2, SHAPE_IS_UNKNOWN = 3, SHAPE_FIELDS };
enum { AXIS_LENGTH = 1, AXIS_FIELDS };
enum { LIST_METHODS = 1 };
enum { METHOD_NAME = 1, METHOD_INPUTS = 2, METHOD_OUTPUTS = 3 };
enum { NEST_NONE = 1, NEST_SPEC = 33, NEST_LIST = 51, NEST_TUPLE = 52, NEST_MAP = 53 };
enum { SPEC_SHAPE = 2, SPEC_DTYPE = 3 };
enum { CONTAINER_ITEMS = 1 };
enum { ENTRY_KEY = 1, ENTRY_ITEM = 2 };
// clang-format on

// A map takes three of the 100 levels that protobuf's readers allow.
#define MAX_LISTED_DEPTH 30

static const struct {
    uint8_t code;
    uint8_t field; // That holds the elements, unless they are raw.
} types[FERRY_DTYPE_COUNT] = {
    [FERRY_DTYPE_BOOL] = {10, 11},
    [FERRY_DTYPE_INT8] = {6, 7},
    [FERRY_DTYPE_INT16] = {5, 7},
    [FERRY_DTYPE_INT32] = {3, 7},
    [FERRY_DTYPE_INT64] = {9, 10},
    [FERRY_DTYPE_UINT8] = {4, 7},
    [FERRY_DTYPE_UINT16] = {17, 7},
    [FERRY_DTYPE_UINT32] = {22, 16},
    [FERRY_DTYPE_UINT64] = {23, 17},
    [FERRY_DTYPE_FLOAT16] = {19, 13},
    [FERRY_DTYPE_BFLOAT16] = {14, 13},
    [FERRY_DTYPE_FLOAT32] = {1, 5},
    [FERRY_DTYPE_FLOAT64] = {2, 6},
    [FERRY_DTYPE_COMPLEX64] = {8, 9},
    [FERRY_DTYPE_COMPLEX128] = {18, 12},
    [FERRY_DTYPE_BYTES] = {7, TENSOR_STRINGS},
    [FERRY_DTYPE_FLOAT8_E5M2] = {24, TENSOR_FLOAT8},
    [FERRY_DTYPE_FLOAT8_E4M3FN] = {25, TENSOR_FLOAT8},
};

static bool read_dtype(ferry_grpc_decoder *decoder, uint64_t code, ferry_grpc_layout *layout) {
    for (layout->dtype = 0; layout->dtype < FERRY_DTYPE_COUNT; layout->dtype++) {
        if (code != 0 && types[layout->dtype].code == code) {
            return true;
        }
    }
    return ferry_grpc_refuse(decoder,
                             "TensorFlow's dtype %" PRIu64 " is not supported; a tensor must hold "
                             "bools, plain numbers or strings",
                             code);
}

static bool read_shape(ferry_grpc_decoder *decoder, ferry_proto_span message,
                       ferry_grpc_layout *layout) {
    ferry_grpc_field shape[SHAPE_FIELDS] = {0};
    if (!ferry_grpc_parse(decoder, message, "TensorShapeProto", shape, SHAPE_FIELDS)) {
        return false;
    }
    if (shape[SHAPE_IS_UNKNOWN].integer || shape[SHAPE_AXES].count > FERRY_MAX_RANK) {
        return ferry_grpc_refuse(decoder, "a tensor's rank must be known, and at most %d",
                                 FERRY_MAX_RANK);
    }
    ferry_proto_reader reader = {.rest = message};
    layout->rank = 0;
    for (ferry_proto_span span; ferry_grpc_next(&reader, SHAPE_AXES, &span);) {
        ferry_grpc_field axis[AXIS_FIELDS] = {0};
        if (!ferry_grpc_parse(decoder, span, "TensorShapeProto", axis, AXIS_FIELDS)) {
            return false;
        }
        layout->shape[layout->rank++] = (int64_t)axis[AXIS_LENGTH].integer;
    }
    return true;
}

// Too few numbers repeat the last of them, and none mean zeros.
static ferry_value *read_numbers(ferry_grpc_decoder *decoder, ferry_proto_span message,
                                 const ferry_grpc_layout *layout, size_t size_bytes) {
    ferry_grpc_numbers numbers = {message, types[layout->dtype].field, layout->dtype};
    size_t element_bytes = ferry_dtype_size(layout->dtype);
    size_t filled_bytes;
    if (!ferry_grpc_read_numbers(decoder, numbers, NULL, &filled_bytes) ||
        ((filled_bytes > size_bytes || filled_bytes % element_bytes != 0) &&
         !ferry_grpc_check_size(decoder, layout, filled_bytes))) {
        return NULL;
    }
    ferry_value *tensor = ferry_grpc_tensor(decoder, layout, NULL, NULL);
    if (tensor && filled_bytes == 0) {
        memset(tensor->data, 0, size_bytes);
    } else if (tensor) {
        ferry_grpc_read_numbers(decoder, numbers, tensor->data, &filled_bytes);
        size_t last = filled_bytes - element_bytes;
        while (filled_bytes < size_bytes) {
            size_t run_bytes = FERRY_MIN(filled_bytes - last, size_bytes - filled_bytes);
            memcpy(tensor->data + filled_bytes, tensor->data + last, run_bytes);
            filled_bytes += run_bytes;
        }
    }
    return tensor;
}

// Takes the request's next tensor. `specs` may be NULL.
static ferry_value *read_tensor(ferry_grpc_decoder *decoder, ferry_proto_reader *request,
                                const ferry_value *specs) {
    ferry_proto_span message;
    ferry_grpc_next(request, CALL_TENSORS, &message);
    ferry_grpc_field tensor[TENSOR_FIELDS] = {0};
    ferry_grpc_layout layout;
    size_t size;
    if (!ferry_grpc_parse(decoder, message, "TensorProto", tensor, TENSOR_FIELDS) ||
        !read_dtype(decoder, tensor[TENSOR_DTYPE].integer, &layout) ||
        !read_shape(decoder, tensor[TENSOR_SHAPE].bytes, &layout) ||
        !ferry_grpc_measure(decoder, &layout, &size)) {
        return NULL;
    }
    ferry_proto_span content = tensor[TENSOR_CONTENT].bytes;
    if (layout.dtype != FERRY_DTYPE_BYTES && content.size_bytes == 0) {
        return ferry_grpc_argument(decoder, read_numbers(decoder, message, &layout, size));
    }
    if (layout.dtype != FERRY_DTYPE_BYTES) {
        return ferry_grpc_check_size(decoder, &layout, content.size_bytes)
                   ? ferry_grpc_argument(decoder, ferry_grpc_tensor(decoder, &layout, content.data,
                                                                    decoder->exchange->buffer))
                   : NULL;
    }
    size_t count = tensor[TENSOR_STRINGS].count;
    bool is_sound = content.size_bytes > 0
                        ? ferry_grpc_refuse(decoder, "a tensor's strings must be in string_val")
                        : count <= size || ferry_grpc_check_size(decoder, &layout, count);
    ferry_grpc_texts texts = {.reader.rest = message, .number = TENSOR_STRINGS};
    return is_sound ? ferry_grpc_texts_take(decoder, &texts, specs, layout.rank, layout.shape)
                    : NULL;
}

static size_t count_tensors(const ferry_value *specs) {
    ferry_grpc_layout layout;
    if (ferry_grpc_layout_of(specs, false, &layout)) {
        return 1;
    }
    size_t count = 0;
    for (size_t index = 0; index < ferry_value_count(specs); index++) {
        count += count_tensors(*ferry_item_place(specs, index));
    }
    return count;
}

static ferry_value *unflatten(ferry_grpc_decoder *decoder, ferry_proto_reader *request,
                              const ferry_value *specs) {
    ferry_grpc_layout layout;
    if (specs->kind == FERRY_KIND_NONE) {
        return ferry_none_create();
    }
    if (ferry_grpc_layout_of(specs, false, &layout)) {
        return read_tensor(decoder, request, specs);
    }
    size_t *order = NULL;
    if (specs->kind == FERRY_KIND_MAP && !(order = ferry_grpc_sort_keys(specs))) {
        return ferry_grpc_made(decoder, NULL);
    }
    ferry_value *nest = ferry_grpc_container_like(decoder, specs);
    for (size_t step = 0; nest && step < specs->size; step++) {
        size_t index = order ? order[step] : step;
        nest = ferry_grpc_fill(nest, index,
                               unflatten(decoder, request, *ferry_item_place(specs, index)));
    }
    free(order);
    return nest;
}

static ferry_status decode_call(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                ferry_error *error) {
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    ferry_grpc_field call[CALL_FIELDS] = {0};
    if (!ferry_grpc_parse(&decoder, exchange->message, "CallRequest", call, CALL_FIELDS)) {
        return decoder.status;
    }
    if (!ferry_grpc_find_method(&decoder, call[CALL_METHOD].bytes)) {
        // The code and the words of TensorFlow's own server, which programs look for.
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%.*s is not registered.",
                          FERRY_GRPC_QUOTE(call[CALL_METHOD].bytes));
    }
    const ferry_value *signature = exchange->method->signature;
    ferry_proto_reader request = {.rest = exchange->message};
    size_t count = call[CALL_TENSORS].count;
    size_t expected = signature ? count_tensors(signature) : count;
    if (count != expected) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "\"%s\" takes %zu tensor%s, not %zu",
                          exchange->method->name, expected, expected == 1 ? "" : "s", count);
    }
    ferry_value *args = signature ? unflatten(&decoder, &request, signature)
                                  : ferry_grpc_container(&decoder, FERRY_KIND_TUPLE, count, 0);
    for (size_t index = 0; !signature && args && index < count; index++) {
        args = ferry_grpc_fill(args, index, read_tensor(&decoder, &request, NULL));
    }
    exchange->args = args;
    return decoder.status;
}

static void put_shape(ferry_proto_writer *out, uint32_t number, const ferry_grpc_layout *layout) {
    size_t shape = ferry_proto_begin(out, number);
    for (size_t index = 0; index < layout->rank; index++) {
        size_t axis = ferry_proto_begin(out, SHAPE_AXES);
        ferry_proto_put_varint(out, AXIS_LENGTH, (uint64_t)layout->shape[index]);
        ferry_proto_end(out, axis);
    }
    ferry_proto_end(out, shape);
}

static void put_texts(ferry_grpc_reply *reply, const ferry_value *texts) {
    if (texts->kind == FERRY_KIND_TENSOR) {
        for (size_t index = 0; index < ferry_element_count(texts); index++) {
            ferry_text text = ferry_tensor_text(texts, index);
            ferry_grpc_put_data(reply, TENSOR_STRINGS, (const uint8_t *)text.data, text.size_bytes);
        }
    } else if (texts->kind != FERRY_KIND_LIST) {
        ferry_grpc_put_data(reply, TENSOR_STRINGS, texts->data, texts->size);
    }
    for (size_t index = 0; index < ferry_value_count(texts); index++) {
        put_texts(reply, texts->items[index]);
    }
}

static void put_tensor(ferry_grpc_reply *reply, const ferry_value *leaf,
                       const ferry_grpc_layout *layout) {
    size_t mark = ferry_grpc_begin(reply, RESPONSE_TENSORS);
    ferry_proto_put_varint(&reply->fields, TENSOR_DTYPE, types[layout->dtype].code);
    put_shape(&reply->fields, TENSOR_SHAPE, layout);
    if (layout->dtype == FERRY_DTYPE_BYTES) {
        put_texts(reply, leaf);
    } else {
        ferry_proto_span elements = ferry_grpc_elements_of(leaf);
        ferry_grpc_put_data(reply, TENSOR_CONTENT, elements.data, elements.size_bytes);
    }
    ferry_grpc_end(reply, mark);
}

static ferry_status flatten(ferry_grpc_reply *reply, const ferry_value *value, bool is_guess,
                            const ferry_path *path, ferry_error *error) {
    ferry_grpc_layout layout;
    bool is_leaf = ferry_grpc_layout_of(value, is_guess, &layout);
    if (ferry_grpc_is_foreign(value) || value->kind == FERRY_KIND_SPEC ||
        (is_leaf && types[layout.dtype].code == 0)) {
        return ferry_fail_at(error, path, "is %s, which TensorFlow RPC cannot carry",
                             value->kind == FERRY_KIND_TENSOR ? ferry_phrase_of(value).text
                                                              : ferry_kind_phrase(value->kind));
    }
    if (is_leaf) {
        put_tensor(reply, value, &layout);
        return FERRY_OK;
    }
    size_t *order = NULL;
    if (value->kind == FERRY_KIND_MAP && !(order = ferry_grpc_sort_keys(value))) {
        return ferry_fail_memory(error, "a reply");
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        ferry_path step = {
            .parent = path, .container = value, .index = order ? order[index] : index};
        status = flatten(reply, *ferry_item_place(value, step.index), is_guess, &step, error);
    }
    free(order);
    return status;
}

// Only the client knows whether it went by the list or has specs of its own, and its error names
// neither the method nor the cure. So the reply goes out, and the server's log has both.
static void warn_of_unlisted_result(ferry_method *method) {
    if (!atomic_exchange(&method->has_warned_of_returns, true)) {
        ferry_log(FERRY_LOG_WARNING,
                  "\"%s\" has a result but no `returns`, so TensorFlow's client fails with "
                  "\"Incorrect number of output types\" unless it passes output_specs; bind the "
                  "method with %s",
                  method->name, ferry_option("`returns`"));
    }
}

static ferry_status encode_call(const ferry_grpc_exchange *exchange, const ferry_value *result,
                                ferry_grpc_reply *reply, ferry_error *error) {
    ferry_method *method = exchange->method;
    ferry_status status =
        flatten(reply, result, !method->returns, &(ferry_path){.root = "result"}, error);
    if (method->signature && !method->returns && ferry_grpc_reply_size(reply) > 0) {
        warn_of_unlisted_result(method);
    }
    return status;
}

// False for specs that a StructuredValue cannot hold. The client can neither flatten nor fill a
// None inside a nest, so that is the empty tuple.
static bool put_specs(ferry_proto_writer *out, uint32_t number, const ferry_value *specs,
                      size_t depth) {
    ferry_grpc_layout layout;
    bool is_held = depth <= MAX_LISTED_DEPTH;
    size_t nest = ferry_proto_begin(out, number);
    size_t content;
    if (!specs || (specs->kind == FERRY_KIND_NONE && depth == 0)) {
        content = ferry_proto_begin(out, NEST_NONE);
    } else if (ferry_grpc_layout_of(specs, false, &layout)) {
        content = ferry_proto_begin(out, NEST_SPEC);
        is_held &= types[layout.dtype].code != 0;
        put_shape(out, SPEC_SHAPE, &layout);
        ferry_proto_put_varint(out, SPEC_DTYPE, types[layout.dtype].code);
    } else if (specs->kind == FERRY_KIND_MAP) {
        content = ferry_proto_begin(out, NEST_MAP);
        for (size_t index = 0; is_held && index < specs->size; index++) {
            size_t key_bytes;
            const char *key = ferry_string_get(ferry_map_key(specs, index), &key_bytes);
            size_t entry = ferry_proto_begin(out, CONTAINER_ITEMS);
            ferry_proto_put_bytes(out, ENTRY_KEY, key, key_bytes);
            is_held = key && put_specs(out, ENTRY_ITEM, *ferry_item_place(specs, index), depth + 1);
            ferry_proto_end(out, entry);
        }
    } else {
        content = ferry_proto_begin(out, specs->kind == FERRY_KIND_LIST ? NEST_LIST : NEST_TUPLE);
        for (size_t index = 0; is_held && index < ferry_value_count(specs); index++) {
            is_held = put_specs(out, CONTAINER_ITEMS, specs->items[index], depth + 1);
        }
    }
    ferry_proto_end(out, content);
    ferry_proto_end(out, nest);
    return is_held;
}

// One method that the client cannot read would cost it all of them. It reads a missing signature as
// any arguments, and missing `returns` as no result.
static ferry_status list(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                         ferry_error *error) {
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    if (!ferry_grpc_parse(&decoder, exchange->message, "ListRequest", NULL, 0)) {
        return decoder.status;
    }
    ferry_proto_writer *out = &reply->fields;
    ferry_lock();
    FERRY_LIST_EACH (node, &exchange->methods->list) {
        const ferry_method *method = ferry_method_at(node);
        size_t listed_bytes = out->size_bytes;
        size_t mark = ferry_proto_begin(out, LIST_METHODS);
        ferry_proto_put_string(out, METHOD_NAME, method->name);
        if (ferry_method_is_listed(method) && (method->signature || method->returns) &&
            put_specs(out, METHOD_INPUTS, method->signature, 0) &&
            put_specs(out, METHOD_OUTPUTS, method->returns, 0)) {
            ferry_proto_end(out, mark);
        } else {
            out->size_bytes = listed_bytes;
        }
    }
    ferry_unlock();
    return FERRY_OK;
}

const ferry_grpc_route ferry_grpc_tensorflow_routes[] = {
    {.path = "/tensorflow.rpc.RpcService/Call", .decode = decode_call, .encode = encode_call},
    {.path = "/tensorflow.rpc.RpcService/List", .decode = list},
    {0},
};
