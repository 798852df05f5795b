// What the dialects read requests with. A function that returns false or NULL has set `status`.
#ifndef FERRY_FRONTEND_GRPC_DECODER_H
#define FERRY_FRONTEND_GRPC_DECODER_H

#include "frontend/grpc/dialect.h"
#include "value/codec.h"

// Starts with its first two members.
typedef struct ferry_grpc_decoder {
    ferry_grpc_exchange *exchange;
    ferry_error *error;
    ferry_status status;
    ferry_census census; // Of containers. The frontend counts the leaves of what is made.
    size_t item_count;
} ferry_grpc_decoder;

// Both are false. The second is FERRY_INVALID_ARGUMENT.
#define ferry_grpc_stop(decoder, code, ...)                                                        \
    ((decoder)->status = ferry_fail((decoder)->error, code, __VA_ARGS__), false)
#define ferry_grpc_refuse(decoder, ...)                                                            \
    ferry_grpc_stop(decoder, FERRY_INVALID_ARGUMENT, __VA_ARGS__)

// The arguments of "%.*s" for a peer's text.
#define FERRY_GRPC_QUOTE(span)                                                                     \
    (int)FERRY_MIN((span).size_bytes, 128), ((span).data ? (const char *)(span).data : "")

// The last varint and the last bytes that a message has under one number.
typedef struct ferry_grpc_field {
    uint64_t integer;
    ferry_proto_span bytes;
    size_t count; // Of bytes.
} ferry_grpc_field;

// Checks one level of a message of the type `name`, and fills the zeroed `fields` by number.
bool ferry_grpc_parse(ferry_grpc_decoder *decoder, ferry_proto_span message, const char *name,
                      ferry_grpc_field *fields, size_t field_count);

// The next bytes under `number` in a message that was parsed. False at its end, with no failure.
bool ferry_grpc_next(ferry_proto_reader *reader, uint32_t number, ferry_proto_span *out_bytes);

// Sets the exchange's method.
bool ferry_grpc_find_method(ferry_grpc_decoder *decoder, ferry_proto_span name);

// Counts memory against the request's limits.
bool ferry_grpc_charge(ferry_grpc_decoder *decoder, size_t size_bytes);

// Passes on what a constructor returned, and takes NULL for a lack of memory.
ferry_value *ferry_grpc_made(ferry_grpc_decoder *decoder, ferry_value *value);

// A container for the caller to fill: of a kind, or with the kind, count and keys of `model`.
ferry_value *ferry_grpc_container(ferry_grpc_decoder *decoder, ferry_kind kind, size_t count,
                                  size_t depth);
ferry_value *ferry_grpc_container_like(ferry_grpc_decoder *decoder, const ferry_value *model);

// Puts `item` in its place and returns `container`, or releases that if `item` is NULL.
ferry_value *ferry_grpc_fill(ferry_value *container, size_t index, ferry_value *item);

// Bytes, or a string if `kind` says so.
ferry_value *ferry_grpc_text(ferry_grpc_decoder *decoder, ferry_kind kind, ferry_proto_span text);

#endif
