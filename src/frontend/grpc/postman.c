// postman's stream: a reply for each request, and errors as replies that name a Python exception.
#include "frontend/grpc/tensors.h"
#include "value/path.h"

#include <stdio.h>

// clang-format off
enum { REQUEST_FUNCTION = 1, REQUEST_INPUTS = 2, REQUEST_FIELDS };
enum { RESPONSE_OUTPUTS = 1, RESPONSE_ERROR = 2 };
enum { ERROR_MESSAGE = 1 };
enum { NEST_ARRAY = 1, NEST_VECTOR = 2, NEST_MAP = 3, NEST_FIELDS };
enum { ENTRY_KEY = 1, ENTRY_ITEM = 2, ENTRY_FIELDS };
enum { ARRAY_TYPE = 1, ARRAY_SHAPE = 2, ARRAY_DATA = 3, ARRAY_FIELDS };
// clang-format on

// torch's ScalarType.
static const uint8_t scalar_types[FERRY_DTYPE_COUNT] = {
    [FERRY_DTYPE_BOOL] = 11,
    [FERRY_DTYPE_INT8] = 1,
    [FERRY_DTYPE_INT16] = 2,
    [FERRY_DTYPE_INT32] = 3,
    [FERRY_DTYPE_INT64] = 4,
    [FERRY_DTYPE_UINT8] = 0,
    [FERRY_DTYPE_UINT16] = 27,
    [FERRY_DTYPE_UINT32] = 28,
    [FERRY_DTYPE_UINT64] = 29,
    [FERRY_DTYPE_FLOAT16] = 5,
    [FERRY_DTYPE_BFLOAT16] = 15,
    [FERRY_DTYPE_FLOAT32] = 6,
    [FERRY_DTYPE_FLOAT64] = 7,
    [FERRY_DTYPE_COMPLEX64] = 9,
    [FERRY_DTYPE_COMPLEX128] = 10,
    [FERRY_DTYPE_FLOAT8_E5M2] = 23,
    [FERRY_DTYPE_FLOAT8_E4M3FN] = 24,
    [FERRY_DTYPE_FLOAT8_E5M2FNUZ] = 25,
    [FERRY_DTYPE_FLOAT8_E4M3FNUZ] = 26,
    [FERRY_DTYPE_FLOAT8_E8M0FNU] = 44,
};

static bool has_scalar_type(ferry_dtype dtype) {
    return scalar_types[dtype] != 0 || dtype == FERRY_DTYPE_UINT8;
}

static bool read_dtype(ferry_grpc_decoder *decoder, uint64_t code, ferry_grpc_layout *layout) {
    for (layout->dtype = 0; layout->dtype < FERRY_DTYPE_COUNT; layout->dtype++) {
        if (scalar_types[layout->dtype] == code) {
            return true;
        }
    }
    return ferry_grpc_refuse(decoder,
                             "torch's scalar type %" PRId64 " is not supported; a tensor must hold "
                             "bools or plain numbers",
                             (int64_t)code);
}

static ferry_value *read_array(ferry_grpc_decoder *decoder, ferry_proto_span message) {
    ferry_grpc_field array[ARRAY_FIELDS] = {0};
    ferry_grpc_layout layout;
    if (!ferry_grpc_parse(decoder, message, "NDArray", array, ARRAY_FIELDS) ||
        !read_dtype(decoder, array[ARRAY_TYPE].integer, &layout) ||
        !ferry_grpc_read_shape(decoder, message, ARRAY_SHAPE, &layout) ||
        !ferry_grpc_check_size(decoder, &layout, array[ARRAY_DATA].bytes.size_bytes)) {
        return NULL;
    }
    return ferry_grpc_argument(decoder,
                               ferry_grpc_tensor(decoder, &layout, array[ARRAY_DATA].bytes.data,
                                                 decoder->exchange->buffer));
}

static ferry_value *read_nest(ferry_grpc_decoder *decoder, ferry_proto_span message,
                              const ferry_value *specs, size_t depth);

// Takes over `map`. Of equal keys the last counts, as in any protobuf map.
static ferry_value *sort_map(ferry_grpc_decoder *decoder, ferry_value *map) {
    size_t *order = ferry_grpc_sort_keys(map);
    ferry_value *sorted = order ? ferry_container_create(FERRY_KIND_MAP, map->size) : NULL;
    size_t count = 0;
    for (size_t step = 0; sorted && step < map->size; step++) {
        ferry_value **pair = &map->items[2 * order[step]];
        if (step + 1 == map->size || !ferry_value_equal(*pair, map->items[2 * order[step + 1]])) {
            sorted->items[2 * count] = ferry_value_retain(pair[0]);
            sorted->items[2 * count++ + 1] = ferry_value_retain(pair[1]);
        }
    }
    if (sorted) {
        sorted->size = count;
    }
    free(order);
    ferry_value_release(map);
    return ferry_grpc_made(decoder, sorted);
}

static ferry_value *read_map(ferry_grpc_decoder *decoder, ferry_proto_span message, size_t count,
                             const ferry_value *specs, size_t depth) {
    ferry_value *map = ferry_grpc_container(decoder, FERRY_KIND_MAP, count, depth);
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_span span;
    for (size_t index = 0; map && ferry_grpc_next(&reader, NEST_MAP, &span); index++) {
        ferry_grpc_field entry[ENTRY_FIELDS] = {0};
        ferry_value *key = ferry_grpc_parse(decoder, span, "ArrayNest", entry, ENTRY_FIELDS)
                               ? ferry_grpc_text(decoder, FERRY_KIND_STRING, entry[ENTRY_KEY].bytes)
                               : NULL;
        map->items[2 * index] = key;
        // With another count it cannot fit its specs, and searching them would only take time.
        const ferry_value *item_specs = key && count == ferry_value_count(specs)
                                            ? ferry_map_find(specs, (const char *)key->data)
                                            : NULL;
        map = ferry_grpc_fill(
            map, index,
            key ? read_nest(decoder, entry[ENTRY_ITEM].bytes, item_specs, depth + 1) : NULL);
    }
    return map ? sort_map(decoder, map) : NULL;
}

// A vector is a tuple, unless `specs` has a list there. None and an empty map travel as an empty
// vector too, and only `specs` can tell them from it. It may be NULL.
static ferry_value *read_nest(ferry_grpc_decoder *decoder, ferry_proto_span message,
                              const ferry_value *specs, size_t depth) {
    ferry_grpc_field nest[NEST_FIELDS] = {0};
    if (!ferry_grpc_parse(decoder, message, "ArrayNest", nest, NEST_FIELDS)) {
        return NULL;
    }
    if (nest[NEST_ARRAY].count > 0) {
        return read_array(decoder, nest[NEST_ARRAY].bytes);
    }
    ferry_kind kind = specs ? specs->kind : FERRY_KIND_TUPLE;
    size_t count = nest[NEST_VECTOR].count;
    if (nest[NEST_MAP].count > 0 || (count == 0 && kind == FERRY_KIND_MAP)) {
        return read_map(decoder, message, nest[NEST_MAP].count, specs, depth);
    }
    if (count == 0 && kind == FERRY_KIND_NONE) {
        return ferry_none_create();
    }
    ferry_value *vector = ferry_grpc_container(
        decoder, kind == FERRY_KIND_LIST ? FERRY_KIND_LIST : FERRY_KIND_TUPLE, count, depth);
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_span item;
    for (size_t index = 0; vector && ferry_grpc_next(&reader, NEST_VECTOR, &item); index++) {
        vector = ferry_grpc_fill(
            vector, index, read_nest(decoder, item, ferry_value_item(specs, index), depth + 1));
    }
    return vector;
}

static ferry_status decode(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                           ferry_error *error) {
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    ferry_grpc_field request[REQUEST_FIELDS] = {0};
    if (!ferry_grpc_parse(&decoder, exchange->message, "CallRequest", request, REQUEST_FIELDS)) {
        return decoder.status;
    }
    exchange->memo = ferry_none_create(); // Says that the message was a request.
    if (!ferry_grpc_find_method(&decoder, request[REQUEST_FUNCTION].bytes)) {
        return decoder.status;
    }
    ferry_value *inputs =
        read_nest(&decoder, request[REQUEST_INPUTS].bytes, exchange->method->signature, 1);
    // A C++ client may send its one argument as it is.
    exchange->args = !inputs || inputs->kind == FERRY_KIND_TUPLE
                         ? inputs
                         : ferry_grpc_made(&decoder, FERRY_TUPLE(inputs));
    return decoder.status;
}

static void put_array(ferry_grpc_reply *reply, const ferry_value *leaf) {
    ferry_grpc_layout layout;
    ferry_grpc_layout_of(leaf, false, &layout);
    size_t array = ferry_grpc_begin(reply, NEST_ARRAY);
    ferry_proto_put_varint(&reply->fields, ARRAY_TYPE, scalar_types[layout.dtype]);
    ferry_grpc_put_shape(&reply->fields, ARRAY_SHAPE, layout.rank, layout.shape);
    ferry_proto_span elements = ferry_grpc_elements_of(leaf);
    ferry_grpc_put_data(reply, ARRAY_DATA, elements.data, elements.size_bytes);
    ferry_grpc_end(reply, array);
}

static ferry_status put_nest(ferry_grpc_reply *reply, uint32_t number, const ferry_value *value,
                             const ferry_path *path, ferry_error *error);

static ferry_status put_item(ferry_grpc_reply *reply, const ferry_path *path, ferry_error *error) {
    const ferry_value *key = ferry_map_key(path->container, path->index);
    const ferry_value *item = *ferry_item_place(path->container, path->index);
    if (!key) {
        return put_nest(reply, NEST_VECTOR, item, path, error);
    }
    if (key->kind != FERRY_KIND_STRING) {
        return ferry_fail_at(error, path, "has an int for its key, which postman cannot carry");
    }
    size_t entry = ferry_grpc_begin(reply, NEST_MAP);
    ferry_proto_put_bytes(&reply->fields, ENTRY_KEY, key->data, key->size);
    ferry_status status = put_nest(reply, ENTRY_ITEM, item, path, error);
    ferry_grpc_end(reply, entry);
    return status;
}

static ferry_status put_nest(ferry_grpc_reply *reply, uint32_t number, const ferry_value *value,
                             const ferry_path *path, ferry_error *error) {
    if (value->kind == FERRY_KIND_STRING || value->kind == FERRY_KIND_BYTES ||
        ferry_grpc_is_foreign(value) || value->kind == FERRY_KIND_SPEC) {
        return ferry_fail_at(error, path, "is %s, which postman cannot carry",
                             ferry_kind_phrase(value->kind));
    }
    if (value->kind == FERRY_KIND_TENSOR && !has_scalar_type(value->dtype)) {
        return ferry_fail_at(error, path, "is %s, which postman cannot carry",
                             ferry_phrase_of(value).text);
    }
    size_t nest = ferry_grpc_begin(reply, number);
    if (value->kind != FERRY_KIND_NONE && !ferry_is_container(value)) {
        put_array(reply, value);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        status = put_item(reply, &(ferry_path){.parent = path, .container = value, .index = index},
                          error);
    }
    ferry_grpc_end(reply, nest);
    return status;
}

static ferry_status encode(const ferry_grpc_exchange *exchange, const ferry_value *result,
                           ferry_grpc_reply *reply, ferry_error *error) {
    return put_nest(reply, RESPONSE_OUTPUTS, result, &(ferry_path){.root = "result"}, error);
}

// The builtin class that `tensorferry.compat.postman` raises for such a failure.
static const char *exception_of(ferry_status code) {
    switch (code) {
    case FERRY_NOT_FOUND:
        return "AttributeError";
    case FERRY_INVALID_ARGUMENT:
        return "ValueError";
    case FERRY_DEADLINE_EXCEEDED:
        return "TimeoutError";
    case FERRY_UNAVAILABLE:
    case FERRY_OUT_OF_RANGE:
        return "ConnectionError";
    default:
        return "RuntimeError";
    }
}

// The client raises any builtin that is named, so these would let a handler end its callers.
static bool would_exit(const char *type) {
    return strcmp(type, "SystemExit") == 0 || strcmp(type, "KeyboardInterrupt") == 0 ||
           strcmp(type, "GeneratorExit") == 0 || strcmp(type, "BaseException") == 0;
}

// Escapes what a terminal would act on, except newlines and tabs.
static void append_printable(ferry_proto_writer *out, const char *text) {
    for (const uint8_t *next = (const uint8_t *)text; *next; next++) {
        bool is_c1_control = next[0] == 0xc2 && next[1] >= 0x80 && next[1] < 0xa0;
        next += is_c1_control;
        if (is_c1_control || *next == 0x7f || (*next < 0x20 && *next != '\n' && *next != '\t')) {
            char escape[sizeof "\\x00"];
            ferry_proto_append(out, escape,
                               (size_t)snprintf(escape, sizeof escape, "\\x%02x", *next));
        } else {
            ferry_proto_append(out, next, 1);
        }
    }
}

static bool encode_failure(const ferry_grpc_exchange *exchange, ferry_error *cause,
                           const ferry_value *details, ferry_grpc_reply *reply) {
    if (!exchange->memo) {
        return false;
    }
    // Its clients know none of our classes, so the code stands for those.
    const char *type = cause->code == FERRY_UNKNOWN
                           ? ferry_string_get(ferry_map_find(details, "type"), NULL)
                           : NULL;
    const char *text = ferry_string_get(ferry_map_find(details, "message"), NULL);
    ferry_proto_writer *out = &reply->fields;
    size_t error = ferry_proto_begin(out, RESPONSE_ERROR);
    size_t message = ferry_proto_begin(out, ERROR_MESSAGE);
    if (!type || would_exit(type)) {
        append_printable(out, exception_of(cause->code));
        append_printable(out, ": ");
    }
    if (type) {
        append_printable(out, type);
        append_printable(out, ": ");
    }
    append_printable(out, text ?: cause->message);
    ferry_proto_end(out, message);
    ferry_proto_end(out, error);
    return true;
}

const ferry_grpc_route ferry_grpc_postman_routes[] = {
    {.path = "/postman.RPC/Call",
     .form = FERRY_GRPC_STREAM,
     .decode = decode,
     .encode = encode,
     .encode_failure = encode_failure},
    {0},
};
