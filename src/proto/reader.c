#include "proto/wire.h"

#define MAX_TAG_BYTES 5

static bool stop(ferry_proto_reader *reader, const char *damage) {
    reader->damage = damage;
    reader->rest.size_bytes = 0;
    return false;
}

static bool take(ferry_proto_reader *reader, uint64_t size_bytes, ferry_proto_span *out_span) {
    if (size_bytes > reader->rest.size_bytes) {
        return stop(reader, "a field runs past the end of its message");
    }
    *out_span = (ferry_proto_span){reader->rest.data, size_bytes};
    reader->rest.data += size_bytes;
    reader->rest.size_bytes -= size_bytes;
    return true;
}

// Bits past the 64th are dropped, as Google's readers do.
static bool take_varint(ferry_proto_reader *reader, size_t max_bytes, uint64_t *out_integer) {
    uint64_t integer = 0;
    for (size_t index = 0; index < max_bytes; index++) {
        ferry_proto_span byte;
        if (!take(reader, 1, &byte)) {
            return false;
        }
        integer |= (uint64_t)(*byte.data & 0x7f) << (7 * index);
        if (*byte.data < 0x80) {
            *out_integer = integer;
            return true;
        }
    }
    return stop(reader, "a number is too long");
}

static bool take_fixed(ferry_proto_reader *reader, size_t size_bytes, uint64_t *out_bits) {
    ferry_proto_span span;
    if (!take(reader, size_bytes, &span)) {
        return false;
    }
    memcpy(out_bits, span.data, size_bytes);
    return true;
}

static bool take_content(ferry_proto_reader *reader, ferry_proto_field *field) {
    uint64_t size_bytes = 0;
    switch (field->type) {
    case FERRY_PROTO_VARINT:
        return take_varint(reader, FERRY_PROTO_MAX_VARINT_BYTES, &field->integer);
    case FERRY_PROTO_FIXED64:
        return take_fixed(reader, 8, &field->integer);
    case FERRY_PROTO_FIXED32:
        return take_fixed(reader, 4, &field->integer);
    case FERRY_PROTO_BYTES:
        return take_varint(reader, MAX_TAG_BYTES, &size_bytes) &&
               take(reader, size_bytes, &field->bytes);
    }
    return stop(reader, "a field has an unknown wire type");
}

bool ferry_proto_next(ferry_proto_reader *reader, ferry_proto_field *out_field) {
    ferry_proto_span start = reader->rest;
    uint64_t tag = 0;
    if (start.size_bytes == 0 || !take_varint(reader, MAX_TAG_BYTES, &tag)) {
        return false;
    }
    if (tag >> 3 == 0 || tag > UINT32_MAX) {
        return stop(reader, "a field has an impossible number");
    }
    *out_field = (ferry_proto_field){.number = (uint32_t)(tag >> 3), .type = tag & 7};
    if (!take_content(reader, out_field)) {
        return false;
    }
    out_field->whole = (ferry_proto_span){start.data, start.size_bytes - reader->rest.size_bytes};
    return true;
}

bool ferry_proto_next_varint(ferry_proto_reader *reader, uint64_t *out_integer) {
    return reader->rest.size_bytes > 0 &&
           take_varint(reader, FERRY_PROTO_MAX_VARINT_BYTES, out_integer);
}

bool ferry_proto_find(ferry_proto_span message, uint32_t number, ferry_proto_type type,
                      ferry_proto_field *out_field) {
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_field field;
    *out_field = (ferry_proto_field){0};
    while (ferry_proto_next(&reader, &field)) {
        if (field.number == number && field.type == type) {
            *out_field = field;
        }
    }
    return out_field->number != 0;
}
