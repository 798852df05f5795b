// Every allocation fails once, in turn, in the methods that each server has.
#include "sweep.h"

static const char *report_name;

static void ask_for_report(void) {
    ferry_request request = {.method = report_name, .deadline_ns = patiently()};
    ferry_value *report = NULL;
    if (went_well(ferry_client_call(rig.client, &request, &report, NULL, &last_error))) {
        assert_non_null(ferry_map_find(ferry_map_find(report, "methods") ?: report, "ping"));
    }
    ferry_value_release(report);
}

static void test_reports(void **state) {
    static const char *const names[] = {FERRY_METHOD_HISTOGRAMS, FERRY_METHOD_METHODS};
    for (size_t index = 0; index < LENGTH(names); index++) {
        report_name = names[index];
        sweep((scenario){start_and_connect, ask_for_report, NULL});
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_reports),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
