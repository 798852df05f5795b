#include "frontend/grpc/http2/message.h"

ferry_status ferry_grpc_reply_pack(ferry_grpc_reply *written, ferry_grpc_message **out_message,
                                   ferry_error *error) {
    size_t size_bytes = ferry_grpc_reply_size(written);
    ferry_buffer *buffer =
        written->fields.has_failed || size_bytes > UINT32_MAX
            ? NULL
            : ferry_buffer_create(sizeof **out_message + FERRY_GRPC_PREFIX_BYTES + size_bytes);
    if (buffer) {
        ferry_grpc_message *message = (ferry_grpc_message *)buffer->data;
        *message = (ferry_grpc_message){.buffer = buffer,
                                        .size_bytes = FERRY_GRPC_PREFIX_BYTES + size_bytes};
        uint32_t length = __builtin_bswap32((uint32_t)size_bytes);
        message->data[0] = 0;
        memcpy(message->data + 1, &length, sizeof length);
        ferry_grpc_reply_gather(written, message->data + FERRY_GRPC_PREFIX_BYTES);
        *out_message = message;
    }
    ferry_grpc_reply_clear(written);
    if (size_bytes > UINT32_MAX) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a reply of %zu bytes is over gRPC's limit of 4 GiB", size_bytes);
    }
    return buffer ? FERRY_OK : ferry_fail_memory(error, "a reply");
}
