#include "proto/wire.h"

// Makes the message `size_bytes` longer, and returns where they start. NULL after a failure.
static uint8_t *extend(ferry_proto_writer *writer, size_t size_bytes) {
    writer->has_failed |= size_bytes > SIZE_MAX / 4 - writer->size_bytes;
    if (!writer->has_failed &&
        (!writer->data || size_bytes > writer->capacity_bytes - writer->size_bytes)) {
        size_t capacity_bytes = (writer->size_bytes + size_bytes) * 3 / 2 + 256;
        uint8_t *data = realloc(writer->data, capacity_bytes);
        writer->has_failed = !data;
        if (data) {
            writer->data = data;
            writer->capacity_bytes = capacity_bytes;
        }
    }
    if (writer->has_failed) {
        return NULL;
    }
    writer->size_bytes += size_bytes;
    return writer->data + writer->size_bytes - size_bytes;
}

static size_t encode_varint(uint64_t integer, uint8_t bytes[FERRY_PROTO_MAX_VARINT_BYTES]) {
    size_t count = 0;
    for (; integer >= 0x80; integer >>= 7) {
        bytes[count++] = (uint8_t)(integer | 0x80);
    }
    bytes[count++] = (uint8_t)integer;
    return count;
}

void ferry_proto_append(ferry_proto_writer *writer, const void *data, size_t size_bytes) {
    uint8_t *place = size_bytes > 0 ? extend(writer, size_bytes) : NULL;
    if (place) {
        memcpy(place, data, size_bytes);
    }
}

void ferry_proto_append_varint(ferry_proto_writer *writer, uint64_t integer) {
    uint8_t bytes[FERRY_PROTO_MAX_VARINT_BYTES];
    ferry_proto_append(writer, bytes, encode_varint(integer, bytes));
}

static void append_tag(ferry_proto_writer *writer, uint32_t number, ferry_proto_type type) {
    ferry_proto_append_varint(writer, (uint64_t)number << 3 | type);
}

void ferry_proto_put_varint(ferry_proto_writer *writer, uint32_t number, uint64_t integer) {
    append_tag(writer, number, FERRY_PROTO_VARINT);
    ferry_proto_append_varint(writer, integer);
}

void ferry_proto_put_bytes(ferry_proto_writer *writer, uint32_t number, const void *data,
                           size_t size_bytes) {
    append_tag(writer, number, FERRY_PROTO_BYTES);
    ferry_proto_append_varint(writer, size_bytes);
    ferry_proto_append(writer, data, size_bytes);
}

void ferry_proto_put_string(ferry_proto_writer *writer, uint32_t number, const char *text) {
    ferry_proto_put_bytes(writer, number, text, strlen(text));
}

// One byte is kept for the length, and the content moves if that needs more.
size_t ferry_proto_begin(ferry_proto_writer *writer, uint32_t number) {
    append_tag(writer, number, FERRY_PROTO_BYTES);
    extend(writer, 1);
    return writer->size_bytes;
}

void ferry_proto_end(ferry_proto_writer *writer, size_t mark) {
    uint8_t length[FERRY_PROTO_MAX_VARINT_BYTES];
    size_t content_bytes = writer->size_bytes - mark;
    size_t length_bytes = encode_varint(content_bytes, length);
    if (!extend(writer, length_bytes - 1)) {
        return;
    }
    if (length_bytes > 1) {
        memmove(writer->data + mark + length_bytes - 1, writer->data + mark, content_bytes);
    }
    memcpy(writer->data + mark - 1, length, length_bytes);
}
