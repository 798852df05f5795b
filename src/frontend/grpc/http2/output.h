// Bytes on their way from a session to its link. Small ones are copied together, and large ones
// stay in their replies.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_OUTPUT_H
#define FERRY_FRONTEND_GRPC_HTTP2_OUTPUT_H

#include "base/buffer.h"

#include <sys/uio.h>

enum {
    FERRY_GRPC_OUTPUT_PARTS = 128
};

// What is left to write are the parts from `first` to `count`. Those and `copied_bytes` start at 0.
typedef struct ferry_grpc_output {
    size_t first;
    size_t count;
    size_t copied_bytes;
    struct iovec parts[FERRY_GRPC_OUTPUT_PARTS];
    ferry_buffer *owners[FERRY_GRPC_OUTPUT_PARTS]; // NULL for a part that lies in `copies`.
    uint8_t copies[32 * FERRY_KIB];
} ferry_grpc_output;

// Whether any frame that a session makes will fit.
bool ferry_grpc_output_has_room(const ferry_grpc_output *output);

// `owner` holds `data`, and may be NULL. Returns false if it does not fit.
bool ferry_grpc_output_add(ferry_grpc_output *output, const uint8_t *data, size_t size_bytes,
                           ferry_buffer *owner);

// Drops what was written. SIZE_MAX empties it.
void ferry_grpc_output_consume(ferry_grpc_output *output, size_t size_bytes);

#endif
