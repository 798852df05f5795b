// Blocks of shared memory, with both ends of one region in this process.
#include "base/lock.h"
#include "net/link/region.h"
#include "random.h"
#include "support.h"

#include <unistd.h>

#define BLOCK_BYTES (64 * KIB)

static ferry_region *sender;
static ferry_region *receiver;

FERRY_LOCKS static int open_region(void **state) {
    ferry_lock();
    int fd = -1;
    sender = ferry_region_create(&fd);
    receiver = sender ? ferry_region_map(fd) : NULL;
    ferry_close(&fd);
    return receiver ? 0 : -1;
}

FERRY_UNLOCKS static int close_region(void **state) {
    ferry_region_close(sender);
    ferry_region_close(receiver);
    ferry_unlock();
    return 0;
}

#define region_test(test) cmocka_unit_test_setup_teardown(test, open_region, close_region)

// Lends a block that is filled with `tag`, and returns the receiver's view of it.
static ferry_buffer *pass(uint8_t tag, size_t size_bytes, ferry_block *out_block) {
    uint8_t *memory = ferry_region_lend(sender, size_bytes, out_block);
    assert_non_null(memory);
    memset(memory, tag, size_bytes);
    ferry_buffer *view = NULL;
    assert_ok(ferry_region_view(receiver, *out_block, size_bytes, &view, &last_error));
    return view;
}

static void test_returned_block_is_lent_again(void **state) {
    ferry_block first;
    ferry_block second;
    ferry_buffer_release(pass(1, BLOCK_BYTES, &first));
    ferry_buffer_release(pass(2, BLOCK_BYTES, &second));
    assert_int_equal(second.offset, first.offset);
}

static void test_live_blocks_never_overlap(void **state) {
    ferry_buffer *views[50] = {0};
    size_t sizes[LENGTH(views)] = {0};
    uint64_t seed = 1;
    for (int step = 0; step < 3000; step++) {
        uint8_t i = (uint8_t)random_below(&seed, LENGTH(views));
        if (views[i]) {
            assert_int_equal(views[i]->data[0], i);
            assert_int_equal(memcmp(views[i]->data, views[i]->data + 1, sizes[i] - 1), 0);
        }
        ferry_buffer_release(views[i]);
        sizes[i] = 1 + random_below(&seed, BLOCK_BYTES);
        views[i] = pass(i, sizes[i], &(ferry_block){0});
    }
    for (size_t i = 0; i < LENGTH(views); i++) {
        ferry_buffer_release(views[i]);
    }
}

static void test_full_arena_refuses_instead_of_waiting(void **state) {
    ferry_block block;
    assert_null(ferry_region_lend(sender, FERRY_ARENA_BYTES + 1, &block));
    assert_null(ferry_region_lend(sender, SIZE_MAX, &block));
    for (int i = 0; i < FERRY_MAX_BLOCKS; i++) {
        assert_non_null(ferry_region_lend(sender, BLOCK_BYTES, &block));
    }
    assert_null(ferry_region_lend(sender, BLOCK_BYTES, &(ferry_block){0}));
    ferry_region_revoke(sender, block, BLOCK_BYTES);
    assert_non_null(ferry_region_lend(sender, BLOCK_BYTES, &block));
}

static void test_blocks_in_use_or_outside_the_arena_are_refused(void **state) {
    ferry_block held;
    ferry_buffer *view = pass(1, 2 * BLOCK_BYTES, &held);
    const uint64_t free_offset = held.offset + 2 * BLOCK_BYTES;
    const uint64_t free_slot = held.slot + 1;
    const struct {
        ferry_block block;
        size_t size_bytes;
    } cases[] = {
        {{free_offset, held.slot}, 1},
        {{free_offset, FERRY_MAX_BLOCKS}, 1},
        {{held.offset + BLOCK_BYTES, free_slot}, 1},
        {{free_offset + 1, free_slot}, 1},
        {{free_offset, free_slot}, 0},
        {{free_offset, free_slot}, SIZE_MAX},
        {{FERRY_ARENA_BYTES - BLOCK_BYTES, free_slot}, BLOCK_BYTES + 1},
        {{0 - BLOCK_BYTES, free_slot}, BLOCK_BYTES},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ferry_buffer *refused = NULL;
        assert_status(
            ferry_region_view(receiver, cases[i].block, cases[i].size_bytes, &refused, &last_error),
            FERRY_INVALID_ARGUMENT);
    }
    ferry_buffer_release(view);
}

static void test_sender_survives_returns_of_blocks_that_it_never_lent(void **state) {
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < LENGTH(receiver->in.header->returned_blocks); i++) {
            atomic_store(&receiver->in.header->returned_blocks[i], UINT64_MAX);
        }
        ferry_block block;
        assert_ptr_equal(ferry_region_lend(sender, BLOCK_BYTES, &block), sender->out.arena);
        assert_int_equal(sender->loan_count, 1);
    }
}

static void test_peer_cannot_shrink_the_file_under_a_mapping(void **state) {
    int fd = -1;
    ferry_region *region = ferry_region_create(&fd);
    assert_non_null(region);
    assert_int_equal(ftruncate(fd, 0), -1);
    ferry_close(&fd);
    ferry_region_close(region);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        region_test(test_returned_block_is_lent_again),
        region_test(test_live_blocks_never_overlap),
        region_test(test_full_arena_refuses_instead_of_waiting),
        region_test(test_blocks_in_use_or_outside_the_arena_are_refused),
        region_test(test_sender_survives_returns_of_blocks_that_it_never_lent),
        region_test(test_peer_cannot_shrink_the_file_under_a_mapping),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
