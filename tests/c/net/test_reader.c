// The frame reader, however its bytes are cut up.
#include "net/reader.h"
#include "random.h"
#include "support.h"
#include "wire.h"

#define MAX_MESSAGE_BYTES (32 * KIB)

// What the reader showed, pings aside: (id, name, the value or the error's code) for each.
typedef struct record {
    ferry_value *entries[64];
    size_t count;
    size_t stop_at;
} record;

static bool note(void *context, const ferry_message *message) {
    record *self = context;
    if (message->frame.type == FERRY_FRAME_PING) {
        return true;
    }
    assert_true(self->count < LENGTH(self->entries));
    ferry_value *outcome = message->error ? INT(message->error->code) : message->value;
    const char *name = message->name ? message->name : "";
    self->entries[self->count++] = FERRY_TUPLE(
        INT((int64_t)message->frame.id), ferry_string_create_sized(name, message->frame.name_bytes),
        outcome ? outcome : ferry_none_create());
    return self->count != self->stop_at;
}

// Feeds `input` in pieces, each in memory of its own, and lists what came out.
static ferry_status feed(const stream *input, size_t piece_bytes, size_t stop_at,
                         ferry_value **out_shown) {
    record shown = {.stop_at = stop_at};
    ferry_reader reader = {
        .on_message = note, .context = &shown, .max_message_bytes = MAX_MESSAGE_BYTES};
    ferry_status status = FERRY_OK;
    for (size_t at = 0; at < input->size_bytes && status == FERRY_OK; at += piece_bytes) {
        stream piece = {0};
        stream_add(&piece, input->bytes + at, FERRY_MIN(piece_bytes, input->size_bytes - at));
        status = ferry_reader_feed(&reader, piece.bytes, piece.size_bytes, &last_error);
        stream_clear(&piece);
    }
    ferry_reader_clear(&reader);
    *out_shown = ferry_list_create(shown.count, shown.entries);
    return status;
}

static stream sample_stream(void) {
    stream input = {0};
    stream_add_call(&input, 1, "small", VECTOR(1, 2), 0);
    stream_add_frame(&input, (ferry_frame){.type = FERRY_FRAME_CANCEL, .id = 1});
    stream_add_call(&input, 2, "chunked", random_block(2, 20 * KIB), 3000);
    stream_add_raw_call(&input, 3, "malformed", "\xff", 1);
    stream_add_call(&input, 4, "oversized", random_block(4, MAX_MESSAGE_BYTES), 9000);
    stream_add_call(&input, 5, "full", random_block(5, FERRY_MAX_INLINE_BYTES - 64), 0);
    return input;
}

static void test_messages_are_the_same_for_any_size_of_piece(void **state) {
    stream input = sample_stream();
    for (size_t piece = 1; piece < 2 * input.size_bytes; piece += 1 + piece / 40) {
        ferry_value *shown = NULL;
        assert_ok(feed(&input, piece, 0, &shown));
        assert_value(
            shown, FERRY_LIST(FERRY_TUPLE(INT(1), TEXT("small"), VECTOR(1, 2)),
                              FERRY_TUPLE(INT(1), TEXT(""), ferry_none_create()),
                              FERRY_TUPLE(INT(2), TEXT("chunked"), random_block(2, 20 * KIB)),
                              FERRY_TUPLE(INT(3), TEXT("malformed"), INT(FERRY_INVALID_ARGUMENT)),
                              FERRY_TUPLE(INT(4), TEXT("oversized"), INT(FERRY_RESOURCE_EXHAUSTED)),
                              FERRY_TUPLE(INT(5), TEXT("full"),
                                          random_block(5, FERRY_MAX_INLINE_BYTES - 64))));
        ferry_value_release(shown);
    }
    stream_clear(&input);
}

static void test_reader_stops_when_told_to(void **state) {
    stream input = sample_stream();
    ferry_value *shown = NULL;
    assert_status(feed(&input, input.size_bytes, 3, &shown), FERRY_CANCELLED);
    assert_int_equal(ferry_value_count(shown), 3);
    ferry_value_release(shown);
    stream_clear(&input);
}

static void assert_malformed(stream *input, ferry_frame last) {
    stream_add_frame(input, last);
    const size_t pieces[] = {1, input->size_bytes};
    for (size_t i = 0; i < LENGTH(pieces); i++) {
        ferry_value *shown = NULL;
        assert_status(feed(input, pieces[i], 0, &shown), FERRY_INVALID_ARGUMENT);
        assert_mentions("malformed frame");
        assert_value(shown, ferry_list_create(0, NULL));
        ferry_value_release(shown);
    }
    stream_clear(input);
}

static void test_impossible_header_fails_before_its_payload(void **state) {
    const uint32_t too_long = FERRY_MAX_INLINE_BYTES + 1;
    const ferry_frame frames[] = {
        {.type = 0},
        {.type = 200},
        {.type = FERRY_FRAME_PING, .payload_bytes = 1},
        {.type = FERRY_FRAME_CHUNK, .payload_bytes = 1},
        {.type = FERRY_FRAME_CALL, .payload_bytes = 4, .name_bytes = 5},
        {.type = FERRY_FRAME_CALL, .name_bytes = 1, .value_bytes = UINT64_MAX},
        {.type = FERRY_FRAME_CALL, .payload_bytes = too_long, .value_bytes = too_long},
        {.type = FERRY_FRAME_CALL, .flags = FERRY_FLAG_IN_CHUNKS},
        {.type = FERRY_FRAME_CALL, .flags = FERRY_FLAG_IN_BLOCK, .payload_bytes = 16},
        {.type = FERRY_FRAME_CALL, .flags = FERRY_FLAG_IN_BLOCK | FERRY_FLAG_IN_CHUNKS},
    };
    for (size_t i = 0; i < LENGTH(frames); i++) {
        assert_malformed(&(stream){0}, frames[i]);
    }
}

static void test_chunks_must_fit_their_message(void **state) {
    const ferry_frame frames[] = {
        {.type = FERRY_FRAME_CHUNK, .payload_bytes = 101, .id = 1},
        {.type = FERRY_FRAME_CHUNK, .payload_bytes = 0, .id = 1},
        {.type = FERRY_FRAME_CHUNK, .payload_bytes = 1, .id = 2},
        {.type = FERRY_FRAME_CALL, .id = 1},
    };
    for (size_t i = 0; i < LENGTH(frames); i++) {
        stream input = {0};
        stream_add_chunked_head(&input, 1, "chunked", 100);
        assert_malformed(&input, frames[i]);
    }
}

static void test_only_so_many_messages_may_be_unfinished(void **state) {
    stream input = {0};
    for (uint64_t id = 1; id <= FERRY_MAX_OPEN_MESSAGES; id++) {
        stream_add_chunked_head(&input, id, "chunked", 100);
    }
    assert_malformed(
        &input,
        (ferry_frame){.type = FERRY_FRAME_CALL, .flags = FERRY_FLAG_IN_CHUNKS, .value_bytes = 100});
}

static void test_corrupt_stream_reads_the_same_whole_or_byte_by_byte(void **state) {
    int refused = 0;
    for (uint64_t round = 0; round < 3000; round++) {
        uint64_t seed = round;
        stream input = {0};
        stream_add_call(&input, 1, "a", INT(1), 0);
        stream_add_call(&input, 2, "b", VECTOR(1, 2, 3), 16);
        stream_add_call(&input, 3, "c", TEXT("last"), 0);
        for (size_t changes = 1 + round % 3; changes > 0; changes--) {
            input.bytes[random_below(&seed, input.size_bytes)] ^= 1U << random_below(&seed, 8);
        }
        ferry_value *whole = NULL;
        ferry_value *bytewise = NULL;
        ferry_status status = feed(&input, input.size_bytes, 0, &whole);
        assert_status(feed(&input, 1, 0, &bytewise), status);
        assert_value(whole, bytewise);
        refused += status != FERRY_OK;
        ferry_value_release(whole);
        stream_clear(&input);
    }
    assert_in_range(refused, 100, 2900);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_messages_are_the_same_for_any_size_of_piece),
        cmocka_unit_test(test_reader_stops_when_told_to),
        cmocka_unit_test(test_impossible_header_fails_before_its_payload),
        cmocka_unit_test(test_chunks_must_fit_their_message),
        cmocka_unit_test(test_only_so_many_messages_may_be_unfinished),
        cmocka_unit_test(test_corrupt_stream_reads_the_same_whole_or_byte_by_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
