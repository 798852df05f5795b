// A stream is fed to one reader whole, and to another in pieces. Both must show the same.
#include "frames.h"

#include "net/reader.h"

static bool record(void *context, const ferry_message *message) {
    stream *shown = context;
    stream_add_frame(shown, message->frame);
    stream_add(shown, message->name, message->frame.name_bytes);
    require(!message->value + !message->error == 2 - ferry_frame_is_message(&message->frame));
    if (message->value) {
        stream encoding = encoding_of(message->value);
        require(encoding.size_bytes == message->frame.value_bytes);
        stream_add(shown, encoding.bytes, encoding.size_bytes);
        stream_clear(&encoding);
        ferry_value_release(message->value);
    } else if (message->error) {
        stream_add(shown, message->error->message, strlen(message->error->message));
    }
    return message->frame.type != FERRY_FRAME_GOODBYE;
}

// Like a connection, it reads straight into a chunk's place where there is one.
static ferry_status feed(ferry_reader *reader, const uint8_t *bytes, size_t *size_bytes) {
    size_t capacity;
    uint8_t *target = ferry_reader_target(reader, &capacity);
    uint8_t *copy = NULL;
    if (target && *size_bytes % 2 == 0) {
        *size_bytes = FERRY_MIN(*size_bytes, capacity);
    } else {
        target = copy = malloc(*size_bytes);
        require(copy);
    }
    memcpy(target, bytes, *size_bytes);
    ferry_status status = ferry_reader_feed(reader, target, *size_bytes, NULL);
    free(copy);
    return status;
}

// With a `state` of 0, in one piece.
static stream read_all(const stream *sent, uint64_t state) {
    stream shown = {0};
    ferry_reader reader = {
        .on_message = record, .context = &shown, .max_message_bytes = FUZZ_MAX_MESSAGE_BYTES};
    bool is_whole = state == 0;
    ferry_status status = FERRY_OK;
    for (size_t offset = 0, size; status == FERRY_OK && offset < sent->size_bytes; offset += size) {
        size = is_whole ? SIZE_MAX : 1 + random_below(&state, 1U << random_below(&state, 16));
        size = FERRY_MIN(size, sent->size_bytes - offset);
        status = feed(&reader, sent->bytes + offset, &size);
    }
    ferry_reader_clear(&reader);
    stream_add(&shown, &status, sizeof status);
    return shown;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    uint64_t state = take_number(&input, 2) + 1;
    stream sent = {0};
    while (input.size_bytes > 0 && sent.size_bytes < 2 * FUZZ_MAX_MESSAGE_BYTES) {
        take_frames(&input, &sent);
    }
    stream whole = read_all(&sent, 0);
    stream pieces = read_all(&sent, state);
    require(whole.size_bytes == pieces.size_bytes);
    require(memcmp(whole.bytes, pieces.bytes, whole.size_bytes) == 0);
    stream_clear(&sent);
    stream_clear(&whole);
    stream_clear(&pieces);
    return 0;
}

void fuzz_make_seeds(void) {
    static const size_t sizes[] = {8, 10 * KIB, 80 * KIB, 220 * KIB};
    for (size_t index = 0; index < LENGTH(sizes); index++) {
        stream seed = {0};
        stream raw = {0};
        stream_add_call(&raw, 1, "echo", FERRY_TUPLE(VECTOR(1, 2), TEXT("three")), 20 * index);
        put_number(&seed, index, 2);
        put_raw_frames(&seed, raw.bytes, raw.size_bytes);
        put_message(&seed, (ferry_frame){.type = FERRY_FRAME_REPLY}, "",
                    zeros_create(1, sizes[index]));
        put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_CREDIT});
        put_message(&seed, (ferry_frame){.type = FERRY_FRAME_ITEM}, "", INT(1));
        put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_WINDOW});
        if (index == 1) {
            put_raw_frames(&seed, raw.bytes, sizeof(ferry_frame) + strlen("echo"));
        }
        put_message(&seed, (ferry_frame){.type = FERRY_FRAME_GOODBYE}, "", TEXT("bye"));
        seed_save(&seed);
        stream_clear(&raw);
    }
}
