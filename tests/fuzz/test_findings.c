// What the fuzz targets have found, as ordinary tests.
#include "rig.h"

// Each such tensor can exist, but two of them together would have strides past 2^63.
static void test_empty_tensor_with_huge_axes_is_refused_before_its_batch(void **state) {
    static const char *const names[] = {"stack", "concat"};
    for (ferry_collate collate = 0; collate < LENGTH(names); collate++) {
        ferry_method_options options = {.batch_size = 2, .collate = collate};
        assert_ok(ferry_server_bind(rig.server, names[collate], echo_handler, NULL, &options,
                                    &last_error));
    }
    rig_start();
    for (size_t index = 0; index < LENGTH(names); index++) {
        ferry_value *huge = ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(1, 0, INT64_MAX), NULL);
        assert_fails(submit(names[index], FERRY_TUPLE(huge)), FERRY_INVALID_ARGUMENT);
        assert_mentions("args[0] is empty");
        ferry_value *usual = ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(1, 0, 1000), NULL);
        assert_ok(try_echo(rig.client, names[index], FERRY_TUPLE(usual), &last_error));
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_empty_tensor_with_huge_axes_is_refused_before_its_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
