// The heap, the table and the histogram, each against a plain array.
#include "base/heap.h"
#include "base/histogram.h"
#include "base/table.h"
#include "random.h"
#include "support.h"

static void test_heap_root_is_the_least_through_any_changes(void **state) {
    ferry_heap_node nodes[200] = {0};
    ferry_heap_node *root = NULL;
    uint64_t seed = 1;
    for (int step = 0; step < 20000; step++) {
        ferry_heap_node *node =
            root && step % 5 == 0 ? root : &nodes[random_below(&seed, LENGTH(nodes))];
        if (node->place) {
            ferry_heap_remove(&root, node);
            assert_null(node->place);
        } else {
            ferry_heap_add(&root, node, (int64_t)random_below(&seed, 100) - 50);
        }
        int64_t least = INT64_MAX;
        for (size_t i = 0; i < LENGTH(nodes); i++) {
            least = nodes[i].place ? FERRY_MIN(least, nodes[i].key) : least;
        }
        assert_int_equal(root ? root->key : INT64_MAX, least);
    }
}

// Rising keys are what timers bring, and give the root as many children as there are nodes.
static void test_heap_drains_a_million_rising_keys_in_order(void **state) {
    const int64_t count = 1000000;
    ferry_heap_node *nodes = calloc(count, sizeof *nodes);
    assert_non_null(nodes);
    ferry_heap_node *root = NULL;
    for (int64_t i = 0; i < count; i++) {
        ferry_heap_add(&root, &nodes[i], i);
    }
    for (int64_t i = 0; i < count; i++) {
        assert_ptr_equal(root, &nodes[i]);
        ferry_heap_remove(&root, root);
    }
    assert_null(root);
    free(nodes);
}

static void test_table_finds_exactly_the_slots_with_a_key(void **state) {
    enum {
        KEYS = 400,
        SLOTS = 3 * KEYS
    };
    ferry_slot slots[SLOTS];
    bool is_in[SLOTS] = {0};
    ferry_table table = {0};
    size_t count = 0;
    uint64_t seed = 1;
    assert_null(ferry_table_find(&table, 0));
    for (int step = 0; step < 30000; step++) {
        size_t i = random_below(&seed, SLOTS);
        if (is_in[i]) {
            ferry_table_remove(&table, &slots[i]);
            count--;
        } else {
            ferry_table_insert(&table, &slots[i], (uint64_t)(i / 3) << 40);
            count++;
        }
        is_in[i] = !is_in[i];
        assert_int_equal(table.count, count);

        size_t key = random_below(&seed, KEYS);
        int found = 0;
        for (ferry_slot *slot = ferry_table_find(&table, (uint64_t)key << 40); slot;
             slot = ferry_table_find_next(slot)) {
            assert_int_equal((slot - slots) / 3, key);
            assert_true(is_in[slot - slots]);
            found++;
        }
        assert_int_equal(found, is_in[3 * key] + is_in[3 * key + 1] + is_in[3 * key + 2]);
    }
    ferry_table_clear(&table);
}

static void test_histogram_is_exact_for_small_numbers(void **state) {
    ferry_histogram histogram = {0};
    assert_int_equal(ferry_histogram_quantile(&histogram, 0.5), 0);
    for (uint64_t number = 1; number <= 63; number++) {
        ferry_histogram_add(&histogram, number);
    }
    assert_int_equal(ferry_histogram_quantile(&histogram, 0), 1);
    assert_int_equal(ferry_histogram_quantile(&histogram, 0.5), 32);
    assert_int_equal(ferry_histogram_quantile(&histogram, 1), 63);
    assert_true(histogram.sum == 63 * 32);
}

static void test_histogram_is_within_a_thirty_second_above(void **state) {
    for (uint64_t number = 64; number < UINT64_C(1) << 47; number += number / 7) {
        ferry_histogram histogram = {0};
        ferry_histogram_add(&histogram, 0);
        ferry_histogram_add(&histogram, number);
        ferry_histogram_add(&histogram, UINT64_MAX);
        assert_in_range(ferry_histogram_quantile(&histogram, 0.5), number - number / 32,
                        number + number / 32);
    }
}

static void test_histogram_of_one_number_gives_that_number(void **state) {
    ferry_histogram histogram = {0};
    ferry_histogram_add(&histogram, 1000003);
    assert_int_equal(ferry_histogram_quantile(&histogram, 0.5), 1000003);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_heap_root_is_the_least_through_any_changes),
        cmocka_unit_test(test_heap_drains_a_million_rising_keys_in_order),
        cmocka_unit_test(test_table_finds_exactly_the_slots_with_a_key),
        cmocka_unit_test(test_histogram_is_exact_for_small_numbers),
        cmocka_unit_test(test_histogram_is_within_a_thirty_second_above),
        cmocka_unit_test(test_histogram_of_one_number_gives_that_number),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
