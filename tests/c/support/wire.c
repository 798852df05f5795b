#include "wire.h"

#include "support.h"
#include "value/codec.h"

void stream_add(stream *self, const void *bytes, size_t size_bytes) {
    if (size_bytes > 0) {
        uint8_t *grown = realloc(self->bytes, self->size_bytes + size_bytes);
        assert_non_null(grown);
        memcpy(grown + self->size_bytes, bytes, size_bytes);
        *self = (stream){grown, self->size_bytes + size_bytes};
    }
}

void stream_add_frame(stream *self, ferry_frame frame) {
    stream_add(self, &frame, sizeof frame);
}

void stream_clear(stream *self) {
    free(self->bytes);
    *self = (stream){0};
}

static void add_head(stream *self, uint64_t id, const char *method, uint64_t size_bytes,
                     bool is_in_chunks) {
    size_t name_bytes = strlen(method);
    ferry_frame frame = {.type = FERRY_FRAME_CALL,
                         .flags = is_in_chunks ? FERRY_FLAG_IN_CHUNKS : 0,
                         .name_bytes = (uint8_t)name_bytes,
                         .payload_bytes = (uint32_t)(name_bytes + (is_in_chunks ? 0 : size_bytes)),
                         .id = id,
                         .value_bytes = size_bytes,
                         .timeout_ns = FERRY_FOREVER};
    stream_add_frame(self, frame);
    stream_add(self, method, name_bytes);
}

void stream_add_raw_call(stream *self, uint64_t id, const char *method, const void *body,
                         size_t size_bytes) {
    add_head(self, id, method, size_bytes, false);
    stream_add(self, body, size_bytes);
}

void stream_add_chunked_head(stream *self, uint64_t id, const char *method, uint64_t size_bytes) {
    add_head(self, id, method, size_bytes, true);
}

void stream_add_call(stream *self, uint64_t id, const char *method, ferry_value *args,
                     size_t chunk_bytes) {
    ferry_extent extent;
    assert_ok(ferry_value_measure(args, &extent, &last_error));
    uint8_t *body = malloc(extent.size_bytes);
    assert_non_null(body);
    ferry_value_encode(args, body, NULL);
    ferry_value_release(args);

    add_head(self, id, method, extent.size_bytes, chunk_bytes > 0);
    if (chunk_bytes == 0) {
        stream_add(self, body, extent.size_bytes);
    }
    for (size_t offset = 0; chunk_bytes > 0 && offset < extent.size_bytes; offset += chunk_bytes) {
        uint32_t size_bytes = (uint32_t)FERRY_MIN(chunk_bytes, extent.size_bytes - offset);
        stream_add_frame(self, (ferry_frame){.type = FERRY_FRAME_PING});
        stream_add_frame(
            self, (ferry_frame){.type = FERRY_FRAME_CHUNK, .payload_bytes = size_bytes, .id = id});
        stream_add(self, body + offset, size_bytes);
    }
    free(body);
}
