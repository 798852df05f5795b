// The parts of a replay buffer that its API cannot steer: rounding, and a save that adds overtake.
#include "random.h"
#include "support.h"

#include "service/replay/replay.h"
#include "service/replay/snapshot.h"

#include <math.h>

static void test_target_at_or_past_any_edge_finds_a_slot_with_mass(void **state) {
    uint64_t random = 1;
    for (size_t slot_count = 1; slot_count < 5000; slot_count += 1 + slot_count / 3) {
        ferry_sum_tree tree;
        assert_true(ferry_sum_tree_init(&tree, slot_count));
        for (int round = 0; round < 20; round++) {
            size_t slot = random_below(&random, slot_count);
            tree.masses[slot] = ldexp(1.1, (int)random_below(&random, 120) - 60);
            ferry_sum_tree_refresh(&tree, &slot, 1);
        }
        double edge = 0;
        for (size_t slot = 0; slot < slot_count; edge += tree.masses[slot++]) {
            double targets[] = {nextafter(edge, 0), edge, tree.total, 2 * tree.total};
            size_t found[LENGTH(targets)];
            ferry_sum_tree_find(&tree, targets, found, LENGTH(targets));
            for (size_t index = 0; index < LENGTH(found); index++) {
                assert_true(found[index] < slot_count && tree.masses[found[index]] > 0);
            }
        }
        ferry_sum_tree_clear(&tree);
    }
}

enum {
    CAPACITY = 100,
    RECORD_BYTES = 16 * 1024,
    PIECE_RECORDS = 4
};

static ferry_replay *replay;
static int64_t added;

static void add(int count) {
    for (int index = 0; index < count; index++) {
        ferry_value *item = random_block((uint64_t)added++, RECORD_BYTES);
        assert_ok(ferry_replay_add(replay, item, NULL, 0, &last_error));
        ferry_value_release(item);
    }
}

// Returns the serial after the piece's.
static int64_t check_piece(ferry_snapshot *snapshot, int64_t serial) {
    ferry_piece *piece = NULL;
    assert_ok(ferry_snapshot_read(snapshot, &piece, &last_error));
    assert_non_null(piece);
    for (size_t offset = 0; offset < piece->size_bytes; offset += RECORD_BYTES) {
        ferry_value *item = random_block((uint64_t)serial++, RECORD_BYTES);
        assert_memory_equal(piece->records + offset, item->data, RECORD_BYTES);
        ferry_value_release(item);
    }
    free(piece);
    return serial;
}

static void test_snapshot_sets_aside_only_what_adds_would_overwrite(void **state) {
    assert_ok(ferry_replay_create(CAPACITY, NULL, &replay, &last_error));
    add(130);
    ferry_snapshot *snapshot = ferry_snapshot_create(&replay->ring);
    int64_t serial = check_piece(snapshot, 30);
    add(PIECE_RECORDS);
    assert_int_equal(snapshot->pieces.count, 0);
    add(PIECE_RECORDS + 1);
    assert_int_equal(snapshot->pieces.count, 2);
    ferry_value *taken = NULL;
    assert_ok(ferry_replay_take_new(replay, SIZE_MAX, 0, &taken, &last_error));
    ferry_value_release(taken);
    while (serial < 130) {
        serial = check_piece(snapshot, serial);
        add(30);
    }
    ferry_piece *piece = NULL;
    assert_ok(ferry_snapshot_read(snapshot, &piece, &last_error));
    assert_true(serial == 130 && !piece);
    ferry_snapshot_destroy(snapshot);
    ferry_replay_destroy(replay);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_target_at_or_past_any_edge_finds_a_slot_with_mass),
        cmocka_unit_test(test_snapshot_sets_aside_only_what_adds_would_overwrite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
