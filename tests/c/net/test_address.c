// Addresses as text. Nothing here opens a socket or looks a name up.
#include "net/address_list.h"
#include "support.h"

static ferry_endpoint resolve(const char *text) {
    ferry_address address;
    ferry_endpoints endpoints;
    assert_ok(ferry_address_parse(text, &address, &last_error));
    assert_ok(ferry_address_resolve(&address, false, &endpoints, &last_error));
    assert_int_equal(endpoints.count, 1);
    return endpoints.items[0];
}

static void test_addresses_print_in_their_usual_form(void **state) {
    const char *const cases[][2] = {
        {"127.0.0.1:0", "127.0.0.1:0"},
        {"localhost:65535", "localhost:65535"},
        {"[::1]:80", "[::1]:80"},
        {" localhost:80\n", "localhost:80"},
        {"tcp://[::1]:80", "[::1]:80"},
        {"TCP://localhost:80/", "localhost:80"},
        {"file://localhost/a%20b", "file:///a b"},
        {"unix:/run/a:b", "unix:/run/a:b"},
        {"unix:///run/ferry", "unix:/run/ferry"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ferry_address address;
        char text[FERRY_MAX_ADDRESS_BYTES];
        assert_ok(ferry_address_parse(cases[i][0], &address, &last_error));
        ferry_address_print(&address, text);
        assert_string_equal(text, cases[i][1]);
    }
}

static void test_lists_are_read_as_people_type_them(void **state) {
    const char *const cases[][2] = {
        {"a:1,b:2", "a:1|b:2|"},
        {" a:1 , b:2, ", "a:1|b:2|"},
        {"a:1 b:2\n[::1]:3,,", "a:1|b:2|[::1]:3|"},
        {"a:1,grpc://A:1,tcp://a:1/,a:2", "a:1|a:2|"},
        {"a : 1, b:2", "a:1|b:2|"},
        {"unix:/a,unix:/b unix:/c, d:4,", "unix:/a|unix:/b|unix:/c|d:4|"},
        {"unix:/a,b/c d", "unix:/a,b/c d|"},
        {"file:///run 10:30", "file:///run 10:30|"},
        {"file:///a/ grpc://b:1", "file:///a/|b:1|"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ferry_address_list list = {0};
        assert_ok(ferry_address_list_parse(&list, cases[i][0], &last_error));
        char joined[4 * FERRY_MAX_ADDRESS_BYTES] = "";
        for (size_t index = 0; index < list.count; index++) {
            char text[FERRY_MAX_ADDRESS_BYTES];
            ferry_address_print(&list.items[index], text);
            snprintf(joined + strlen(joined), sizeof text + 1, "%s|", text);
        }
        free(list.items);
        assert_string_equal(joined, cases[i][1]);
    }
}

static void test_bad_lists_name_the_bad_address(void **state) {
    const char *const cases[][2] = {
        {" , ", "\"\" has no port"},
        {"a:1, b", "\"b\" has no port"},
        {"a:1,2", "\"2\" is a bare port"},
        {"a:1,http://b:2", "\"http://b:2\" has an unknown scheme"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ferry_address_list list = {0};
        ferry_status status = ferry_address_list_parse(&list, cases[i][0], &last_error);
        free(list.items);
        assert_status(status, FERRY_INVALID_ARGUMENT);
        assert_mentions(cases[i][1]);
    }
}

static void test_bad_addresses_say_what_is_wrong(void **state) {
    const char *const cases[][2] = {
        {"", "no port"},
        {"localhost", "no port"},
        {"7000", "bare port"},
        {"localhost:", "no port"},
        {"[::1]", "no port"},
        {":80", "host"},
        {"[]:80", "host"},
        {"::1:80", "brackets"},
        {"[::1:80", "brackets"},
        {"localhost:65536", "65535"},
        {"localhost:-1", "65535"},
        {"localhost:80x", "65535"},
        {"localhost:18446744073709551696", "65535"},
        {"http://localhost:80", "scheme"},
        {"unix:", "no path"},
    };
    ferry_address address;
    for (size_t i = 0; i < LENGTH(cases); i++) {
        assert_status(ferry_address_parse(cases[i][0], &address, &last_error),
                      FERRY_INVALID_ARGUMENT);
        assert_mentions(cases[i][0]);
        assert_mentions(cases[i][1]);
    }
    assert_status(ferry_address_parse(NULL, &address, &last_error), FERRY_INVALID_ARGUMENT);
}

static void test_long_addresses_are_refused_not_cut(void **state) {
    for (int length = 1; length < 1000; length++) {
        char text[1100];
        ferry_address address;
        snprintf(text, sizeof text, "unix:%0*d", length, 0);
        assert_status(ferry_address_parse(text, &address, &last_error),
                      length <= 107 ? FERRY_OK : FERRY_INVALID_ARGUMENT);
        snprintf(text, sizeof text, "%0*d:12345", length, 0);
        assert_status(ferry_address_parse(text, &address, &last_error),
                      length < FERRY_MAX_HOST_BYTES ? FERRY_OK : FERRY_INVALID_ARGUMENT);
    }
}

static void test_loopback_is_told_from_all_interfaces(void **state) {
    const char *const loopbacks[] = {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1",
                                     "[::ffff:127.0.0.1]:1", "unix:/x"};
    for (size_t i = 0; i < LENGTH(loopbacks); i++) {
        ferry_endpoint endpoint = resolve(loopbacks[i]);
        assert_true(ferry_endpoint_is_loopback(&endpoint));
        assert_false(ferry_endpoint_is_wildcard(&endpoint));
    }
    const char *const wildcards[] = {"0.0.0.0:1", "[::]:1"};
    for (size_t i = 0; i < LENGTH(wildcards); i++) {
        ferry_endpoint endpoint = resolve(wildcards[i]);
        assert_false(ferry_endpoint_is_loopback(&endpoint));
        assert_true(ferry_endpoint_is_wildcard(&endpoint));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_addresses_print_in_their_usual_form),
        cmocka_unit_test(test_lists_are_read_as_people_type_them),
        cmocka_unit_test(test_bad_lists_name_the_bad_address),
        cmocka_unit_test(test_bad_addresses_say_what_is_wrong),
        cmocka_unit_test(test_long_addresses_are_refused_not_cut),
        cmocka_unit_test(test_loopback_is_told_from_all_interfaces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
