// Two blobs are calls' arguments, and a third is tried as `in_axes` and `out_axes`. Calls that
// agree must join with padding and repeated rows, and each must get itself back from the batch.
#include "fuzz.h"

#include "value/codec.h"
#include "value/collate/rows.h"
#include "value/text.h"

enum {
    MAX_ELEMENTS = 1 << 16
};

// None if it does not decode.
static ferry_value *take_value(fuzz_input *input) {
    stream blob = take_blob(input);
    ferry_value *value = NULL;
    ferry_value_decode(blob.bytes, blob.size_bytes, NULL, &value, NULL);
    stream_clear(&blob);
    return value ?: ferry_none_create();
}

// Whether `tensor` is at the start of each axis of `padded`.
static bool starts_with(const ferry_value *padded, const ferry_value *tensor) {
    require(padded->dtype == tensor->dtype && padded->rank == tensor->rank);
    size_t width = ferry_dtype_size(tensor->dtype);
    for (size_t index = 0; index < ferry_element_count(tensor); index++) {
        size_t place = 0;
        for (size_t axis = tensor->rank, rest = index, stride = 1; axis-- > 0;) {
            require(padded->shape[axis] >= tensor->shape[axis]);
            place += rest % (size_t)tensor->shape[axis] * stride;
            rest /= (size_t)tensor->shape[axis];
            stride *= (size_t)padded->shape[axis];
        }
        ferry_text got = width ? (ferry_text){(char *)padded->data + place * width, width}
                               : ferry_tensor_text(padded, place);
        ferry_text sent = width ? (ferry_text){(char *)tensor->data + index * width, width}
                                : ferry_tensor_text(tensor, index);
        if (got.size_bytes != sent.size_bytes || memcmp(got.data, sent.data, got.size_bytes) != 0) {
            return false;
        }
    }
    return true;
}

// For tensors with axes. Other leaves change their kind in a batch, and may make rows of a list.
static void require_own(const ferry_value *got, const ferry_value *sent) {
    if (sent->kind == FERRY_KIND_TENSOR && sent->rank > 0) {
        require(ferry_value_kind(got) == FERRY_KIND_TENSOR && starts_with(got, sent));
    }
    if (!ferry_is_container(sent) || ferry_is_list_of_rows(sent)) {
        return;
    }
    require(got->kind == sent->kind && got->size == sent->size);
    for (size_t index = 0; index < sent->size; index++) {
        require_own(ferry_value_item(got, index), ferry_value_item(sent, index));
    }
}

static void check_cut(const ferry_plan *plan, const ferry_value *result, size_t rows,
                      const ferry_value *const args[2], const ferry_row_range ranges[2]) {
    ferry_result_history history = {0};
    ferry_rows_check check = {
        .rows = rows, .collate = plan->collate, .plan = plan, .history = &history};
    ferry_error error;
    ferry_status status = ferry_result_check(result, &check, &error);
    for (size_t index = 0; status == FERRY_OK && index < 2; index++) {
        ferry_value *own =
            ferry_result_cut(result, &check, index * ranges[0].count, ranges[index].count);
        require(own);
        require_own(own, args[index]->items[0]);
        ferry_value_release(own);
    }
    if (status != FERRY_OK) {
        require_plain_text(error.message);
    }
    ferry_rows_check_clear(&check);
    ferry_result_history_clear(&history);
}

static void check_batch(const ferry_plan *plan, const ferry_value *const args[2]) {
    ferry_form forms[2];
    ferry_lengths lengths[2] = {0};
    ferry_row_range ranges[2];
    ferry_error error;
    for (size_t index = 0; index < 2; index++) {
        forms[index] = (ferry_form){.rows = 1, .plan = plan, .lengths = &lengths[index]};
        if (ferry_form_add(&forms[index], args[index], plan->collate, &plan->args, "args",
                           &error) != FERRY_OK) {
            require_plain_text(error.message);
            return;
        }
        ranges[index] = (ferry_row_range){0, forms[index].rows};
    }
    ferry_status status =
        ferry_values_agree_under(args[0], args[1], plan->collate, &plan->args, "args", &error);
    require(status ==
            ferry_values_agree_under(args[1], args[0], plan->collate, &plan->args, "args", NULL));
    if (status != FERRY_OK) {
        require_plain_text(error.message);
        return;
    }
    require(forms[0].hash == forms[1].hash);
    ferry_lengths_widen(&lengths[0], &lengths[1]);
    size_t rows = ferry_plan_round_rows(plan, ranges[0].count + ranges[1].count);
    if (forms[0].variant != forms[1].variant || rows > 64 ||
        ferry_lengths_row_elements(&lengths[0]) > MAX_ELEMENTS) {
        return;
    }
    ferry_value *batch = NULL;
    require_ok(ferry_values_join_under(args, 2, &(ferry_joining){plan, ranges, rows, false},
                                       &plan->args, &batch, NULL));
    check_cut(plan, batch->items[0], rows, args, ranges);
    ferry_value_release(batch);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    uint64_t flags = take_number(&input, 1);
    ferry_value *args[2];
    for (size_t index = 0; index < 2; index++) {
        args[index] = FERRY_TUPLE(take_value(&input));
    }
    ferry_value *in_axes = FERRY_TUPLE(take_value(&input));
    ferry_value *sizes = FERRY_LIST(INT(3), INT(8));
    ferry_value *zero = INT(0);
    ferry_collate_options collating = {.pad = flags & 2 ? zero : NULL,
                                       .buckets = (flags & 6) == 6 ? sizes : NULL,
                                       .in_axes = in_axes,
                                       .out_axes = in_axes->items[0],
                                       .allowed_batch_sizes = flags & 8 ? sizes : NULL};
    ferry_method_options options = {.batch_size = 2,
                                    .collate =
                                        flags & 1 ? FERRY_COLLATE_CONCAT : FERRY_COLLATE_STACK,
                                    .returns = ferry_none_create(),
                                    .collating = &collating};
    ferry_plan *plan = NULL;
    ferry_error error;
    if (ferry_plan_create(&options, &plan, &error) != FERRY_OK) {
        require_plain_text(error.message);
    } else if (collating.out_axes->kind != FERRY_KIND_NONE) { // Which is the default for a result.
        check_batch(plan, (const ferry_value *const *)args);
    }
    ferry_plan_destroy(plan);
    ferry_value_release(FERRY_TUPLE(args[0], args[1], in_axes, sizes, zero));
    return 0;
}

static ferry_value *call_create(int64_t length) {
    const ferry_text words[] = {{"a", 1}, {"", 0}, {"bc", 2}, {"d", 1}, {"e", 1}, {"f", 1}};
    return FERRY_MAP(TEXT("x"), TENSOR(SHAPE(2, length), 1, 2, 3, 4, 5, 6), TEXT("words"),
                     ferry_text_tensor_create(FERRY_DTYPE_STRING, SHAPE(2, length), words),
                     TEXT("rest"), FERRY_TUPLE(INT(length), TEXT("prompt"), ferry_none_create()),
                     INT(7), TENSOR(SHAPE(2, 2), 1, 2, 3, 4));
}

void fuzz_make_seeds(void) {
    for (uint8_t flags = 0; flags < 16; flags++) {
        ferry_value *axes[] = {INT(0), INT(-1),
                               FERRY_MAP(TEXT("x"), INT(1), TEXT("words"), INT(1), TEXT("rest"),
                                         INT(0), TEXT("7"), ferry_none_create())};
        for (size_t index = 0; index < LENGTH(axes); index++) {
            stream seed = {0};
            PUT(&seed, flags);
            put_value(&seed, call_create(2));
            put_value(&seed, call_create(flags & 2 ? 3 : 2));
            put_value(&seed, axes[index]);
            seed_save(&seed);
        }
    }
}
