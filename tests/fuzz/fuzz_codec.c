// Two blobs are decoded. What decodes must survive a round trip, and two values that agree must
// join into a batch whose rows are those values again. The second is also tried as the first's
// signature, and the two are added up as the statistics of two servers.
#include "fuzz.h"

#include "rpc/totals.h"
#include "value/codec.h"
#include "value/collate/rows.h"
#include "value/keys.h"
#include "value/spec.h"

// Decodes from a buffer, where large leaves become views.
static ferry_value *decode_as_views(const stream *blob) {
    ferry_buffer *buffer = ferry_buffer_create(blob->size_bytes);
    require(buffer);
    memcpy(buffer->data, blob->bytes, blob->size_bytes);
    ferry_value *value = NULL;
    ferry_value_decode(buffer->data, blob->size_bytes, buffer, &value, NULL);
    ferry_buffer_release(buffer);
    return value;
}

// With its spans put back, an encoding that left them out is the whole one.
static void check_spans(const ferry_value *value, const stream *whole) {
    ferry_extent extent;
    require_ok(ferry_value_measure(value, &extent, NULL));
    size_t rest_bytes = extent.size_bytes - extent.span_bytes;
    uint8_t *rest = malloc(rest_bytes);
    ferry_span *spans = calloc(extent.span_count + 1, sizeof *spans);
    require(rest && spans);
    ferry_value_encode(value, rest, spans);
    spans[extent.span_count].offset = rest_bytes;
    stream joined = {0};
    for (size_t index = 0, start = 0; index <= extent.span_count; start = spans[index++].offset) {
        stream_add(&joined, rest + start, spans[index].offset - start);
        stream_add(&joined, spans[index].data, spans[index].size_bytes);
    }
    require(joined.size_bytes == whole->size_bytes);
    require(memcmp(joined.bytes, whole->bytes, whole->size_bytes) == 0);
    stream_clear(&joined);
    free(spans);
    free(rest);
}

// Takes over `other`.
static void require_equal(const ferry_value *value, ferry_value *other) {
    require(other && ferry_value_equal(value, other));
    ferry_value_release(other);
}

static ferry_value *take_value(fuzz_input *input) {
    stream blob = take_blob(input);
    ferry_value *value = NULL;
    ferry_error error;
    ferry_status status = ferry_value_decode(blob.bytes, blob.size_bytes, NULL, &value, &error);
    ferry_value *viewed = decode_as_views(&blob);
    if (status == FERRY_OK) {
        stream encoding = encoding_of(value);
        require(viewed && encoding.size_bytes == blob.size_bytes);
        require_equal(value, decode_as_views(&encoding));
        require_equal(value, ferry_value_copy(viewed));
        require_equal(value, ferry_value_own(viewed));
        check_spans(value, &encoding);
        stream_clear(&encoding);
    } else {
        require(status == FERRY_INVALID_ARGUMENT && !value && !viewed);
        require_plain_text(error.message);
    }
    ferry_value_release(value);
    stream_clear(&blob);
    return viewed;
}

// Whether a row of a batch is what went in. Stacking makes tensors of numbers.
static bool is_row_of(const ferry_value *row, const ferry_value *given) {
    if (row->kind == FERRY_KIND_TENSOR && given->kind != FERRY_KIND_TENSOR) {
        return row->rank == 0;
    }
    if (!ferry_is_container(given)) {
        return ferry_value_equal(row, given);
    }
    require(row->kind == given->kind && row->size == given->size);
    const ferry_value **items = calloc(given->size + 1, sizeof(ferry_value *));
    require(items);
    bool is_map = given->kind == FERRY_KIND_MAP;
    bool is_same = !is_map || ferry_map_align(row, given, items, 1) == FERRY_OK;
    for (size_t index = 0; is_same && index < given->size; index++) {
        is_same = is_row_of(ferry_value_item(row, index),
                            is_map ? items[index] : ferry_value_item(given, index));
    }
    free(items);
    return is_same;
}

static void check_totals(const ferry_value *first, const ferry_value *second) {
    ferry_value *made[] = {ferry_stats_add(first, second), ferry_stats_at_rest(first),
                           ferry_stats_without_buckets(first)};
    for (size_t index = 0; index < FERRY_LENGTH(made); index++) {
        require(!made[index] || made[index]->kind == FERRY_KIND_MAP);
        ferry_value_release(made[index]);
    }
}

static ferry_status check_result(const ferry_value *result, ferry_rows_check *check,
                                 ferry_error *error) {
    ferry_result_history history = {0};
    check->history = &history;
    ferry_status status = ferry_result_check(result, check, error);
    check->history = NULL;
    ferry_result_history_clear(&history);
    return status;
}

static void check_batch(const ferry_value *const values[2], ferry_collate collate) {
    ferry_form forms[2];
    ferry_error error;
    for (size_t index = 0; index < 2; index++) {
        forms[index] = (ferry_form){.rows = collate != FERRY_COLLATE_CONCAT};
        if (ferry_form_add(&forms[index], values[index], collate, NULL, "args", &error) !=
            FERRY_OK) {
            require_plain_text(error.message);
            return;
        }
    }
    ferry_status status = ferry_values_agree(values[0], values[1], collate, "args", &error);
    require(status == ferry_values_agree(values[1], values[0], collate, "args", NULL));
    if (status != FERRY_OK) {
        require_plain_text(error.message);
        return;
    }
    require(forms[0].hash == forms[1].hash);
    ferry_value *batch = ferry_values_join(values, 2, collate);
    require(batch);
    size_t rows = forms[0].rows + forms[1].rows;
    // Under FERRY_COLLATE_LIST each argument is a list of rows.
    const ferry_value *result = collate == FERRY_COLLATE_LIST ? ferry_value_item(batch, 0) : batch;
    ferry_rows_check check = {.rows = rows, .collate = collate};
    bool has_rows = result && check_result(result, &check, &error) == FERRY_OK;
    ferry_rows_check_clear(&check);
    for (size_t index = 0; has_rows && index < 2; index++) {
        ferry_value *row =
            ferry_value_slice(result, index * forms[0].rows, forms[index].rows, collate);
        require(row && is_row_of(row, result == batch ? values[index] : values[index]->items[0]));
        ferry_value_release(row);
    }
    ferry_value_release(batch);
}

// What fits a signature still does once its numbers are tensors, and has none left to convert.
static void check_signature(const ferry_value *value, const ferry_value *specs) {
    ferry_value *converted = NULL;
    ferry_value *again = NULL;
    ferry_error error;
    if (ferry_specs_validate(specs, "signature", &error) != FERRY_OK ||
        ferry_value_conform(value, specs, "args", &converted, &error) != FERRY_OK) {
        require(error.code == FERRY_INVALID_ARGUMENT && !converted);
        require_plain_text(error.message);
    } else if (ferry_value_check_names(converted ?: value, specs, ferry_specs_count_names(specs),
                                       "args", &error) != FERRY_OK) {
        require_plain_text(error.message);
    } else if (converted) {
        require_ok(ferry_value_conform(converted, specs, "args", &again, NULL));
        require(!again);
    }
    ferry_value_release(converted);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    ferry_value *first = take_value(&input);
    ferry_value *second = take_value(&input) ?: ferry_value_retain(first);
    ferry_value *args[] = {FERRY_TUPLE(first), FERRY_TUPLE(second)};
    for (ferry_collate collate = 0; first && collate < FERRY_COLLATE_NONE; collate++) {
        check_batch((const ferry_value *const *)args, collate);
        ferry_error error;
        bool has_specs = ferry_specs_validate(second, "returns", NULL) == FERRY_OK;
        ferry_rows_check check = {
            .rows = 2, .collate = collate, .specs = has_specs ? second : NULL};
        if (check_result(first, &check, &error) == FERRY_OK) {
            ferry_value_release(ferry_result_cut(first, &check, 1, 1));
        } else {
            require_plain_text(error.message);
        }
        ferry_rows_check_clear(&check);
    }
    if (first) {
        check_signature(first, second);
        check_totals(first, second);
    }
    ferry_value_release(args[0]);
    ferry_value_release(args[1]);
    return 0;
}

static void save_pair(ferry_value *first, ferry_value *second) {
    stream seed = {0};
    put_value(&seed, first);
    put_value(&seed, second);
    seed_save(&seed);
}

static ferry_value *stats_create(double floor) {
    ferry_value *buckets = FERRY_LIST(FERRY_TUPLE(ferry_float_create(floor), INT(2)));
    ferry_value *sizes = FERRY_MAP(TEXT("count"), INT(2), TEXT("buckets"), buckets);
    ferry_value *method = FERRY_MAP(TEXT("pending"), INT(1), TEXT("batch_size"), sizes);
    return FERRY_MAP(TEXT("methods"), FERRY_MAP(TEXT("f"), method));
}

void fuzz_make_seeds(void) {
    save_pair(stats_create(1), stats_create(4));
    for (uint64_t number = 1; number <= 24; number++) {
        uint64_t state = number;
        ferry_value *value = random_value(&state, (int)(number % 3), 2);
        save_pair(value, ferry_value_retain(value));
    }
    save_pair(FERRY_LIST(INT(1), ferry_bool_create(true), TEXT("\u00e9\u20ac\U0001f600")),
              FERRY_LIST(ferry_float_create(2), ferry_bool_create(false), TEXT("a")));
    save_pair(FERRY_MAP(TEXT("a"), VECTOR(1), TEXT("bc"), VECTOR(2), INT(3), INT(4)),
              FERRY_MAP(INT(3), INT(4), TEXT("bc"), VECTOR(5, 6), TEXT("a"), VECTOR(7, 8)));
    save_pair(STRINGS(SHAPE(2, 1), "é", ""), STRINGS(SHAPE(1, 1), "abc"));
    save_pair(FERRY_LIST(TEXT("a"), TEXT("bc")),
              ferry_spec_create_named(FERRY_DTYPE_STRING, SHAPE(-1), (const char *[]){"n"}));
    save_pair(zeros_create(2, 4 * KIB), zeros_create(20, 4 * KIB));
    save_pair(ferry_bytes_create((char[5 *KIB]){0}, 5 * KIB), zeros_create(3, 0));
    for (ferry_dtype dtype = 0; dtype < FERRY_DTYPE_COUNT; dtype++) {
        ferry_value *scalar = ferry_spec_create(dtype, 0, NULL);
        save_pair(FERRY_MAP(INT(1), ferry_float_create(2), INT(3), INT(4), TEXT("rows"), VECTOR(5)),
                  FERRY_MAP(TEXT("rows"),
                            ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(FERRY_ANY_LENGTH)), INT(1),
                            scalar, INT(3), ferry_value_retain(scalar)));
    }
    save_pair(nested_lists_create(FERRY_MAX_ENCODED_DEPTH), ferry_none_create());
}
