#include "frames.h"

enum {
    RAW,
    BARE,
    MESSAGE,
    FORM_COUNT
};

static const uint8_t message_types[] = {FERRY_FRAME_CALL, FERRY_FRAME_REPLY, FERRY_FRAME_GOODBYE,
                                        FERRY_FRAME_ITEM, FERRY_FRAME_STATE};
static const uint8_t bare_types[] = {FERRY_FRAME_CANCEL, FERRY_FRAME_PING,
                                     FERRY_FRAME_CREDIT, FERRY_FRAME_CONFIRM,
                                     FERRY_FRAME_WINDOW, FERRY_FRAME_END_SEQUENCE};

#define TAKE_TYPE(input, types) ((types)[take_number(input, 1) % sizeof(types)])
#define PUT_TYPE(seed, types, type)                                                                \
    put_number(seed, (uint64_t)((const uint8_t *)memchr(types, type, sizeof(types)) - (types)), 1)

static void take_message(fuzz_input *input, stream *out) {
    ferry_frame frame = {.type = TAKE_TYPE(input, message_types)};
    frame.flags = (uint8_t)take_number(input, 1);
    frame.node_bits = (uint8_t)take_number(input, 1);
    frame.id = take_number(input, 1);
    frame.timeout_ns = (int64_t)take_number(input, 8);
    frame.name_bytes = (uint8_t)take_number(input, 1);
    char name[FERRY_MAX_NAME_BYTES];
    take_bytes(input, name, frame.name_bytes);
    stream body = take_blob(input);
    if (body.size_bytes > FERRY_MAX_INLINE_BYTES) {
        frame.flags |= FERRY_FLAG_IN_CHUNKS;
    }
    bool is_in_chunks = frame.flags & FERRY_FLAG_IN_CHUNKS;
    frame.value_bytes = body.size_bytes;
    frame.payload_bytes = (uint32_t)(frame.name_bytes + (is_in_chunks ? 0 : body.size_bytes));
    stream_add_frame(out, frame);
    stream_add(out, name, frame.name_bytes);
    for (size_t offset = 0, size_bytes; offset < body.size_bytes; offset += size_bytes) {
        size_bytes = body.size_bytes - offset;
        if (is_in_chunks) {
            size_bytes = offset == 0 ? size_bytes / 3 + 1 : size_bytes;
            stream_add_frame(out, (ferry_frame){.type = FERRY_FRAME_CHUNK,
                                                .payload_bytes = (uint32_t)size_bytes,
                                                .id = frame.id});
        }
        stream_add(out, body.bytes + offset, size_bytes);
    }
    stream_clear(&body);
}

void take_frames(fuzz_input *input, stream *out) {
    uint64_t form = take_number(input, 1) % FORM_COUNT;
    if (form == RAW) {
        stream blob = take_blob(input);
        stream_add(out, blob.bytes, blob.size_bytes);
        stream_clear(&blob);
    } else if (form == BARE) {
        ferry_frame frame = {.type = TAKE_TYPE(input, bare_types)};
        frame.id = take_number(input, 8);
        frame.value_bytes = take_number(input, 8);
        frame.item_limit = take_number(input, 8);
        stream_add_frame(out, frame);
    } else {
        take_message(input, out);
    }
}

void put_raw_frames(stream *seed, const void *bytes, size_t size_bytes) {
    put_number(seed, RAW, 1);
    put_blob(seed, bytes, size_bytes);
}

void put_bare_frame(stream *seed, ferry_frame frame) {
    put_number(seed, BARE, 1);
    PUT_TYPE(seed, bare_types, frame.type);
    put_number(seed, frame.id, 8);
    put_number(seed, frame.value_bytes, 8);
    put_number(seed, frame.item_limit, 8);
}

void put_message(stream *seed, ferry_frame frame, const char *name, ferry_value *value) {
    put_number(seed, MESSAGE, 1);
    PUT_TYPE(seed, message_types, frame.type);
    put_number(seed, frame.flags, 1);
    put_number(seed, frame.node_bits ?: 6, 1);
    put_number(seed, frame.id, 1);
    put_number(seed, (uint64_t)(frame.timeout_ns ?: FERRY_FOREVER), 8);
    put_number(seed, strlen(name), 1);
    stream_add(seed, name, strlen(name));
    put_value(seed, value);
}
