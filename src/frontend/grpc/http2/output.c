#include "frontend/grpc/http2/output.h"

#define MAX_COPIED_BYTES (2 * FERRY_KIB)

// A frame is its header and such a copy, or trailers with the longest message.
#define MAX_FRAME_BYTES (2 * MAX_COPIED_BYTES)

bool ferry_grpc_output_has_room(const ferry_grpc_output *output) {
    return output->count + 2 <= FERRY_GRPC_OUTPUT_PARTS &&
           output->copied_bytes + MAX_FRAME_BYTES <= sizeof output->copies;
}

bool ferry_grpc_output_add(ferry_grpc_output *output, const uint8_t *data, size_t size_bytes,
                           ferry_buffer *owner) {
    bool is_copied = !owner || size_bytes <= MAX_COPIED_BYTES;
    if (output->count == FERRY_GRPC_OUTPUT_PARTS ||
        (is_copied && size_bytes > sizeof output->copies - output->copied_bytes)) {
        return false;
    }
    if (is_copied) {
        data = memcpy(output->copies + output->copied_bytes, data, size_bytes);
        output->copied_bytes += size_bytes;
    }
    if (is_copied && output->count > 0 && !output->owners[output->count - 1]) {
        output->parts[output->count - 1].iov_len += size_bytes;
    } else {
        output->parts[output->count] = (struct iovec){(void *)data, size_bytes};
        output->owners[output->count++] = is_copied ? NULL : ferry_buffer_retain(owner);
    }
    return true;
}

void ferry_grpc_output_consume(ferry_grpc_output *output, size_t size_bytes) {
    for (; output->first < output->count; output->first++) {
        struct iovec *part = &output->parts[output->first];
        if (size_bytes < part->iov_len) {
            part->iov_base = (uint8_t *)part->iov_base + size_bytes;
            part->iov_len -= size_bytes;
            return;
        }
        size_bytes -= part->iov_len;
        ferry_buffer_release(output->owners[output->first]);
    }
    output->first = 0;
    output->count = 0;
    output->copied_bytes = 0;
}
