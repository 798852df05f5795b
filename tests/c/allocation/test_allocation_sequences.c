// Every allocation fails once, in turn, in binding a method with a state and in its sequences.
#include "sweep.h"

static ferry_collate collate;
static bool feeds_back;
static bool replaces;

// Gives the state as the result, and x as the new state.
static ferry_status swap(void *context, const ferry_value *args, const ferry_value *kwargs,
                         ferry_value **out_result, ferry_error *error) {
    ferry_value *x = ferry_value_retain(ferry_value_item(args, 0));
    ferry_value *state = ferry_value_retain(ferry_value_item(args, 1));
    *out_result = feeds_back ? FERRY_MAP(TEXT("y"), state, TEXT("next"), x) : FERRY_TUPLE(state, x);
    return FERRY_OK;
}

static ferry_value *spec_create(void) {
    bool has_rows = collate == FERRY_COLLATE_CONCAT;
    return has_rows ? ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(FERRY_ANY_LENGTH, 1))
                    : ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(2, 1));
}

static ferry_value *pair_create(int32_t first, int32_t second) {
    return TENSOR(SHAPE(2, 1), first, second);
}

static ferry_status bind_swap(const char *name) {
    ferry_value *values = SPARED(FERRY_TUPLE(
        collate == FERRY_COLLATE_CONCAT ? VECTOR(0) : pair_create(0, 0),
        FERRY_MAP(TEXT("h"), TEXT("next")),
        feeds_back ? FERRY_TUPLE(spec_create(), spec_create()) : FERRY_TUPLE(spec_create()),
        feeds_back ? FERRY_MAP(TEXT("y"), spec_create(), TEXT("next"), spec_create())
                   : spec_create(),
        FERRY_MAP(TEXT("state"), INT(0))));
    ferry_state_options state = {.initial = feeds_back ? NULL : ferry_value_item(values, 0),
                                 .feedback = feeds_back ? ferry_value_item(values, 1) : NULL,
                                 .parameter = "h"};
    ferry_collate_options collating = {.in_axes = ferry_value_item(values, 4)};
    bool is_batched = collate != FERRY_COLLATE_NONE;
    ferry_method_options options = {.batch_size = is_batched ? 2 : 0,
                                    .collate = collate,
                                    .parameters = (const char *[]){"x", "h", NULL},
                                    .signature = ferry_value_item(values, 2),
                                    .returns = ferry_value_item(values, 3),
                                    .collating = is_batched ? &collating : NULL,
                                    .state = &state,
                                    .replaces = replaces};
    ferry_status status = ferry_server_bind(rig.server, name, swap, NULL, &options, &last_error);
    ferry_value_release(values);
    return status;
}

static void prepare_nothing(void) {
}

static void try_to_bind(void) {
    went_well(bind_swap("swap"));
}

static void bind_and_start(void) {
    assert_ok(bind_swap("swap"));
    start_and_connect();
}

// A step that gives a result gives the right one, whatever became of the others.
static bool expect_step(ferry_future *future, int32_t first, int32_t second, bool follows_failure) {
    ferry_value *result = NULL;
    ferry_status status = future ? finish(future, &result) : FERRY_ABORTED;
    if (status == FERRY_OK) {
        assert_false(follows_failure);
        assert_value(result, SPARED(pair_create(first, second)));
    } else if (future && !(status == FERRY_FAILED_PRECONDITION && famine_has_struck())) {
        went_well(status);
    }
    ferry_value_release(result);
    return status == FERRY_OK;
}

static ferry_future *try_step(ferry_sequence *sequence, int32_t first, int32_t second) {
    return try_submit((ferry_request){.method = "swap",
                                      .args = SPARED(FERRY_TUPLE(pair_create(first, second))),
                                      .sequence = sequence});
}

static void take_steps(void) {
    ferry_sequence *sequence = NULL;
    if (!went_well(ferry_sequence_open(rig.client, &sequence, &last_error))) {
        return;
    }
    bool has_rows = collate == FERRY_COLLATE_CONCAT;
    ferry_value *rows = SPARED(has_rows ? FERRY_LIST(INT(1)) : ferry_bool_create(false));
    ferry_future *first = try_step(sequence, 1, 2);
    bool is_reset = first && went_well(ferry_sequence_reset(sequence, rows, &last_error));
    ferry_future *second = is_reset ? try_step(sequence, 3, 4) : NULL;
    ferry_sequence_destroy(sequence);
    ferry_value_release(rows);
    bool has_run = expect_step(first, 0, 0, false);
    expect_step(second, 1, has_rows ? 0 : 2, !has_run);
}

static void replace_and_take_steps(void) {
    replaces = true;
    ferry_status status = bind_swap("swap");
    replaces = false;
    if (went_well(status)) {
        went_well(ferry_server_wait_replaced(rig.server, "swap", patiently(), &last_error));
        take_steps();
    }
}

static void sweep_each_kind(scenario steps) {
    const ferry_collate collates[] = {FERRY_COLLATE_STACK, FERRY_COLLATE_CONCAT,
                                      FERRY_COLLATE_NONE};
    for (size_t index = 0; index < 2 * LENGTH(collates); index++) {
        collate = collates[index / 2];
        feeds_back = index % 2;
        sweep(steps);
    }
}

static void test_binding_a_method_with_a_state(void **state) {
    sweep_each_kind((scenario){prepare_nothing, try_to_bind, start_and_connect});
}

static void test_pipelined_steps_with_a_reset(void **state) {
    sweep_each_kind((scenario){bind_and_start, take_steps, NULL});
}

static void test_replacing_a_method_with_a_state(void **state) {
    collate = FERRY_COLLATE_STACK;
    sweep((scenario){bind_and_start, replace_and_take_steps, NULL});
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_binding_a_method_with_a_state),
        sweep_test(test_pipelined_steps_with_a_reset),
        sweep_test(test_replacing_a_method_with_a_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
