// Protobuf's wire format, with no schema. Nothing in this folder needs the lock.
#ifndef FERRY_PROTO_WIRE_H
#define FERRY_PROTO_WIRE_H

#include "base/common.h"

#define FERRY_PROTO_MAX_VARINT_BYTES 10

// Groups, which protobuf has deprecated, count as damage.
typedef enum ferry_proto_type {
    FERRY_PROTO_VARINT = 0,
    FERRY_PROTO_FIXED64 = 1,
    FERRY_PROTO_BYTES = 2, // Also strings, messages and packed numbers.
    FERRY_PROTO_FIXED32 = 5,
} ferry_proto_type;

typedef struct ferry_proto_span {
    const uint8_t *data;
    size_t size_bytes;
} ferry_proto_span;

// Its spans point into the message that it was read from.
typedef struct ferry_proto_field {
    uint32_t number;
    ferry_proto_type type;
    uint64_t integer;       // A varint, or the bits of a fixed number. Zero for bytes.
    ferry_proto_span bytes; // Empty for other types.
    ferry_proto_span whole; // With its tag, for copying it as it is.
} ferry_proto_field;

// Starts as `{.rest = message}`. It does not descend, so whoever does bounds the depth.
typedef struct ferry_proto_reader {
    ferry_proto_span rest;
    const char *damage; // NULL, or a static phrase for what stopped the reader.
} ferry_proto_reader;

// Both return false at the end and at damage. The second reads packed varints.
bool ferry_proto_next(ferry_proto_reader *reader, ferry_proto_field *out_field);
bool ferry_proto_next_varint(ferry_proto_reader *reader, uint64_t *out_integer);

// Finds the last field with this number and type, which is the one that counts for a number or a
// string. Leaves `*out_field` empty if there is none. It stops at damage without telling.
bool ferry_proto_find(ferry_proto_span message, uint32_t number, ferry_proto_type type,
                      ferry_proto_field *out_field);

static inline ferry_proto_span ferry_proto_span_of(const char *text) {
    return (ferry_proto_span){(const uint8_t *)text, strlen(text)};
}

static inline bool ferry_proto_span_equal(ferry_proto_span left, ferry_proto_span right) {
    return left.size_bytes == right.size_bytes &&
           (left.size_bytes == 0 || memcmp(left.data, right.data, left.size_bytes) == 0);
}

// Starts as `{0}`, and its owner frees `data`. Once memory has run out, writes do nothing, so a
// whole message needs one check.
typedef struct ferry_proto_writer {
    uint8_t *data;
    size_t size_bytes;
    size_t capacity_bytes;
    bool has_failed;
} ferry_proto_writer;

// A negative int32 or int64 is written as its 64 bits.
void ferry_proto_put_varint(ferry_proto_writer *writer, uint32_t number, uint64_t integer);
void ferry_proto_put_bytes(ferry_proto_writer *writer, uint32_t number, const void *data,
                           size_t size_bytes);
void ferry_proto_put_string(ferry_proto_writer *writer, uint32_t number, const char *text);

// With no tag: fields that are already encoded, and one of several packed varints.
void ferry_proto_append(ferry_proto_writer *writer, const void *data, size_t size_bytes);
void ferry_proto_append_varint(ferry_proto_writer *writer, uint64_t integer);

// What is written between the two becomes one field of bytes. They nest, and `mark` is what the
// first returned.
size_t ferry_proto_begin(ferry_proto_writer *writer, uint32_t number);
void ferry_proto_end(ferry_proto_writer *writer, size_t mark);

#endif
