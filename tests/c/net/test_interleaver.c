// The interleaver, between a sender and a reader, with no link in between.
#include "net/interleaver.h"
#include "net/reader.h"
#include "random.h"
#include "support.h"

enum {
    KEY_COUNT = 3 * FERRY_MAX_OPEN_MESSAGES,
    ROUNDS = 4
};

typedef struct wire {
    ferry_link link;
    ferry_reader reader;
    ferry_outbox outbox;
    ferry_interleaver interleaver;
    uint64_t next_round[KEY_COUNT + 1];
    size_t received_count;
} wire;

static bool receive(void *context, const ferry_message *message) {
    wire *self = context;
    assert_null(message->error);
    assert_int_equal(message->frame.id % ROUNDS, self->next_round[message->frame.id / ROUNDS]++);
    self->received_count++;
    ferry_value_release(message->value);
    return true;
}

// Takes at most the first part, as a slow link would.
static ptrdiff_t write_some(ferry_link *link, const struct iovec *parts, size_t count,
                            ferry_error *error) {
    size_t size_bytes = FERRY_MIN(parts->iov_len, 300000);
    assert_ok(ferry_reader_feed(&FERRY_OWNER(link, wire, link)->reader, parts->iov_base, size_bytes,
                                &last_error));
    return (ptrdiff_t)size_bytes;
}

static void open_wire(wire *self) {
    static const ferry_link_ops ops = {.write = write_some};
    *self =
        (wire){.link.ops = &ops,
               .reader = {.on_message = receive, .context = self, .max_message_bytes = FERRY_GIB}};
}

static void write_once(wire *self) {
    assert_true(ferry_outbox_flush(&self->outbox, &self->link, NULL) > 0);
    ferry_interleaver_fill(&self->interleaver, &self->outbox, FERRY_MAX_CHUNK_BYTES);
}

static void send_large(wire *self, uint64_t key, uint64_t round, size_t size_bytes) {
    ferry_value *value = random_block(key, size_bytes);
    ferry_extent extent;
    assert_ok(ferry_value_measure(value, &extent, &last_error));
    ferry_buffer *encoded = ferry_buffer_create(extent.size_bytes);
    assert_non_null(encoded);
    ferry_value_encode(value, encoded->data, NULL);
    ferry_frame frame = {.type = FERRY_FRAME_REPLY,
                         .flags = FERRY_FLAG_IN_CHUNKS,
                         .id = key * ROUNDS + round,
                         .value_bytes = extent.size_bytes};
    ferry_outbox frames = {0};
    memcpy(ferry_outbox_append(&frames, sizeof frame, false), &frame, sizeof frame);
    assert_true(ferry_outbox_add_chunks(
        &frames, frame.id, encoded, &(ferry_extent){.size_bytes = extent.size_bytes}, NULL, NULL));
    assert_true(ferry_interleaver_add(&self->interleaver, key, &frames, size_bytes));
    ferry_interleaver_fill(&self->interleaver, &self->outbox, FERRY_MAX_CHUNK_BYTES);
    ferry_buffer_release(encoded);
    ferry_value_release(value);
}

// Its value is None.
static void send_small(wire *self, uint64_t key, uint64_t round) {
    ferry_frame frame = {.type = FERRY_FRAME_REPLY,
                         .payload_bytes = 1,
                         .id = key * ROUNDS + round,
                         .value_bytes = 1};
    uint8_t *bytes =
        ferry_interleaver_append(&self->interleaver, key, &self->outbox, sizeof frame + 1);
    assert_non_null(bytes);
    memcpy(bytes, &frame, sizeof frame);
    bytes[sizeof frame] = FERRY_KIND_NONE;
}

static void drain(wire *self) {
    while (self->outbox.size_bytes > 0) {
        write_once(self);
    }
    assert_int_equal(self->interleaver.size_bytes, 0);
    assert_int_equal(self->interleaver.large_cost_bytes, 0);
    ferry_reader_clear(&self->reader);
}

static void test_more_keys_than_may_be_open_each_keep_their_order(void **state) {
    wire self;
    open_wire(&self);
    uint64_t seed = 1;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        for (uint64_t key = 1; key <= KEY_COUNT; key++) {
            if (random_below(&seed, 3) == 0) {
                send_small(&self, key, round);
            } else {
                send_large(&self, key, round, 1 + random_below(&seed, 3 * FERRY_MIB));
            }
            write_once(&self);
        }
    }
    drain(&self);
    assert_int_equal(self.received_count, KEY_COUNT * ROUNDS);
}

static void test_other_keys_wait_for_a_few_chunks_of_a_large_message(void **state) {
    wire self;
    open_wire(&self);
    send_large(&self, 1, 0, 32 * FERRY_MIB);
    send_small(&self, 1, 1);
    send_large(&self, 2, 0, FERRY_MIB / 2);
    send_small(&self, 3, 0);
    while (self.received_count < 2) {
        write_once(&self);
    }
    assert_int_equal(self.next_round[1], 0);
    assert_true(self.outbox.written_bytes < 4 * FERRY_MIB);
    drain(&self);
    assert_int_equal(self.next_round[1], 2);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_more_keys_than_may_be_open_each_keep_their_order),
        cmocka_unit_test(test_other_keys_wait_for_a_few_chunks_of_a_large_message),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
