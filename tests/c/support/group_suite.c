#include "group_suite.h"

// For the first collective of an engine, for a second gather, and for its own all-reduce.
static const int64_t lengths[] = {1, 700, 300000};

// Every element is `number`.
static ferry_value *filled(ferry_dtype dtype, int64_t length, int64_t number) {
    ferry_value *tensor = ferry_tensor_create(dtype, 1, &length, NULL);
    size_t size_bytes = ferry_dtype_size(dtype);
    const void *element = dtype == FERRY_DTYPE_FLOAT64 ? (const void *)&(double){(double)number}
                                                       : (const void *)&number;
    for (int64_t index = 0; index < length; index++) {
        memcpy((char *)ferry_tensor_data(tensor) + (size_t)index * size_bytes, element, size_bytes);
    }
    return tensor;
}

static ferry_value *mixed(int64_t length, int64_t number) {
    return FERRY_MAP(TEXT("number"), INT(number), TEXT("tensors"),
                     FERRY_LIST(filled(FERRY_DTYPE_INT8, length, number),
                                filled(FERRY_DTYPE_INT16, 2, number),
                                filled(FERRY_DTYPE_UINT64, length / 10, number),
                                filled(FERRY_DTYPE_FLOAT64, length, number)));
}

// Takes over all three values.
static ferry_status expect(ferry_status status, ferry_value *given, ferry_value *result,
                           ferry_value *expected, const char *what, ferry_error *error) {
    if (status == FERRY_OK && !ferry_value_equal(result, expected)) {
        status = ferry_fail(error, FERRY_INTERNAL, "%s gave a wrong result", what);
    }
    ferry_value_release(given);
    ferry_value_release(result);
    ferry_value_release(expected);
    return status;
}

static ferry_status check_reductions(ferry_group *group, int64_t length, ferry_error *error) {
    int64_t size = (int64_t)ferry_group_world_size(group);
    int64_t factorial = 1;
    for (int64_t factor = 2; factor <= size; factor++) {
        factorial *= factor;
    }
    const int64_t expected[] = {[FERRY_REDUCE_SUM] = size * (size + 1) / 2,
                                [FERRY_REDUCE_MIN] = 1,
                                [FERRY_REDUCE_MAX] = size,
                                [FERRY_REDUCE_PROD] = factorial};
    int64_t own = (int64_t)ferry_group_rank(group) + 1;
    ferry_status status = FERRY_OK;
    for (ferry_reduction op = 0; status == FERRY_OK && op < FERRY_REDUCTION_COUNT; op++) {
        bool is_mean = op == FERRY_REDUCE_MEAN;
        ferry_value *given =
            is_mean ? filled(FERRY_DTYPE_INT32, length, 2 * own) : mixed(length, own);
        ferry_value *result = NULL;
        status = ferry_group_all_reduce(group, given, op, patiently(), &result, error);
        status = expect(status, given, result,
                        is_mean ? filled(FERRY_DTYPE_FLOAT64, length, size + 1)
                                : mixed(length, expected[op]),
                        "all_reduce", error);
    }
    return status;
}

static ferry_status check_broadcast(ferry_group *group, int64_t length, ferry_error *error) {
    ferry_value *given = ferry_group_rank(group) == 1 ? mixed(length, 7) : NULL;
    ferry_value *result = NULL;
    ferry_status status = ferry_group_broadcast(group, given, 1, patiently(), &result, error);
    return expect(status, given, result, mixed(length, 7), "broadcast", error);
}

static ferry_status check_gather(ferry_group *group, int64_t length, ferry_error *error) {
    int64_t rank = (int64_t)ferry_group_rank(group);
    ferry_value *given = filled(FERRY_DTYPE_INT32, rank * length, rank);
    ferry_value *result = NULL;
    ferry_status status = ferry_group_all_gather(group, given, patiently(), &result, error);
    for (int64_t each = 0; each < (int64_t)ferry_group_world_size(group); each++) {
        status = expect(status, NULL, ferry_value_retain(ferry_value_item(result, (size_t)each)),
                        filled(FERRY_DTYPE_INT32, each * length, each), "all_gather", error);
    }
    ferry_value_release(result);
    ferry_value_release(given);
    return status;
}

static ferry_status check_disagreement(ferry_group *group, int64_t length, ferry_error *error) {
    bool is_odd = ferry_group_rank(group) == 1;
    ferry_value *given = mixed(length + is_odd, 1);
    ferry_value *result = NULL;
    ferry_status in_shape =
        ferry_group_all_reduce(group, given, FERRY_REDUCE_SUM, patiently(), &result, error);
    ferry_status in_kind = is_odd
                               ? ferry_group_barrier(group, patiently(), error)
                               : ferry_group_all_gather(group, given, patiently(), &result, error);
    ferry_value_release(given);
    return in_shape == FERRY_INVALID_ARGUMENT && in_kind == FERRY_INVALID_ARGUMENT
               ? ferry_group_barrier(group, patiently(), error)
               : ferry_fail(error, FERRY_INTERNAL, "disagreement gave %s and %s",
                            ferry_status_name(in_shape), ferry_status_name(in_kind));
}

ferry_status group_suite_run(ferry_group *group, ferry_error *error) {
    ferry_status (*const checks[])(ferry_group *, int64_t, ferry_error *) = {
        check_reductions, check_broadcast, check_disagreement, check_gather};
    ferry_status status = FERRY_OK;
    for (size_t size = 0; size < LENGTH(lengths); size++) {
        for (size_t index = 0; status == FERRY_OK && index < LENGTH(checks); index++) {
            status = checks[index](group, lengths[size], error);
        }
    }
    return status;
}
