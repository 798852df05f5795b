// What the readers and writers of ONNX models share.
#include "compute/engine/onnx/onnx.h"

static const uint8_t elements[FERRY_DTYPE_COUNT] = {
    [FERRY_DTYPE_FLOAT32] = 1,
    [FERRY_DTYPE_UINT8] = 2,
    [FERRY_DTYPE_INT8] = 3,
    [FERRY_DTYPE_UINT16] = 4,
    [FERRY_DTYPE_INT16] = 5,
    [FERRY_DTYPE_INT32] = 6,
    [FERRY_DTYPE_INT64] = 7,
    [FERRY_DTYPE_BOOL] = 9,
    [FERRY_DTYPE_FLOAT16] = 10,
    [FERRY_DTYPE_FLOAT64] = 11,
    [FERRY_DTYPE_UINT32] = 12,
    [FERRY_DTYPE_UINT64] = 13,
    [FERRY_DTYPE_COMPLEX64] = 14,
    [FERRY_DTYPE_COMPLEX128] = 15,
    [FERRY_DTYPE_BFLOAT16] = 16,
    [FERRY_DTYPE_STRING] = 8,
    [FERRY_DTYPE_FLOAT8_E4M3FN] = 17,
    [FERRY_DTYPE_FLOAT8_E4M3FNUZ] = 18,
    [FERRY_DTYPE_FLOAT8_E5M2] = 19,
    [FERRY_DTYPE_FLOAT8_E5M2FNUZ] = 20,
    [FERRY_DTYPE_FLOAT8_E8M0FNU] = 24,
};

int ferry_onnx_element_of(ferry_dtype dtype) {
    return elements[dtype];
}

ferry_dtype ferry_onnx_dtype_of(uint64_t element) {
    size_t dtype = element == 0 ? FERRY_DTYPE_COUNT : 0;
    while (dtype < FERRY_DTYPE_COUNT && elements[dtype] != element) {
        dtype++;
    }
    return (ferry_dtype)dtype;
}

bool ferry_onnx_next(ferry_proto_span *rest, uint32_t number, ferry_proto_span *out_bytes) {
    ferry_proto_reader reader = {.rest = *rest};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        if (field.number == number && field.type == FERRY_PROTO_BYTES) {
            *rest = reader.rest;
            *out_bytes = field.bytes;
            return true;
        }
    }
    rest->size_bytes = 0;
    return false;
}

size_t ferry_onnx_count(ferry_proto_span message, uint32_t number) {
    size_t count = 0;
    FERRY_ONNX_EACH(item, message, number) {
        count++;
    }
    return count;
}

uint64_t ferry_onnx_standard_opset(ferry_proto_span message, uint32_t number) {
    uint64_t version = 0;
    FERRY_ONNX_EACH(opset, message, number) {
        if (ferry_onnx_is_standard(ferry_onnx_bytes(opset, ONNX_OPSET_DOMAIN))) {
            version = ferry_onnx_integer(opset, ONNX_OPSET_VERSION);
        }
    }
    return version;
}

bool ferry_onnx_is_among(ferry_proto_span op, const char *ops) {
    for (const char *end; (end = strchr(++ops, ' ')); ops = end) {
        ferry_proto_span word = {(const uint8_t *)ops, (size_t)(end - ops)};
        if (ferry_proto_span_equal(op, word)) {
            return true;
        }
    }
    return false;
}

size_t ferry_onnx_begin_attribute(ferry_proto_writer *node, const char *name, uint64_t type) {
    size_t mark = ferry_proto_begin(node, ONNX_NODE_ATTRIBUTE);
    ferry_proto_put_string(node, ONNX_ATTRIBUTE_NAME, name);
    ferry_proto_put_varint(node, ONNX_ATTRIBUTE_TYPE, type);
    return mark;
}
