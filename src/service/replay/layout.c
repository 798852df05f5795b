// Making a layout, and checking items against it.
#include "service/replay/layout.h"

#include "service/replay/numbers.h"
#include "value/codec.h"
#include "value/pairing.h"
#include "value/path.h"

// A reply puts two tuples around the items, and a few leaves beside them.
#define REPLY_DEPTH 2
#define REPLY_LEAVES 16

// What stacking can add to a node's encoding: padding, a shape, and its mark.
#define NODE_GROWTH_BYTES (FERRY_BUFFER_ALIGNMENT + 16)

static const ferry_path *root_of(ferry_layout_use use, bool is_stacked) {
    static const ferry_path roots[] = {{.root = "item"}, {.root = "items"}, {.root = "step"}};
    return &roots[use == FERRY_OF_STEPS ? 2 : is_stacked];
}

static const char *noun_of(ferry_layout_use use) {
    return root_of(use, false)->root;
}

static ferry_status fail_unstacked(ferry_layout_use use, const ferry_value *leaf,
                                   const ferry_path *path, ferry_error *error) {
    return ferry_fail_at(error, path, "must be a tensor with a row for each %s, not %s",
                         use == FERRY_OF_STEPS ? "environment" : "item",
                         ferry_phrase_of(leaf).text);
}

// Whether `value` could be the first item.
static ferry_status check_first(const ferry_value *value, bool is_stacked, ferry_layout_use use,
                                const ferry_path *path, ferry_error *error) {
    bool is_tensor = value->kind == FERRY_KIND_TENSOR;
    if (is_stacked && ferry_is_field(value) && (!is_tensor || value->rank == 0)) {
        return fail_unstacked(use, value, path, error);
    }
    if (is_tensor && ferry_is_text_dtype(value->dtype)) {
        return ferry_fail_at(error, path,
                             "is %s, which a replay buffer cannot hold, since its %ss have one "
                             "size; store ids, or bytes as uint8",
                             ferry_phrase_of(value).text, noun_of(use));
    }
    if (!is_stacked && is_tensor && value->rank == FERRY_MAX_RANK) {
        return ferry_fail_at(error, path, "has the limit of %d axes, and stacking adds one",
                             FERRY_MAX_RANK);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check_first(ferry_value_item(value, index), is_stacked, use, &step, error);
    }
    return status;
}

static ferry_value *model_leaf(const ferry_value *leaf, const void *context) {
    size_t skipped = *(const bool *)context;
    int64_t shape[FERRY_MAX_RANK] = {0};
    switch (leaf->kind) {
    case FERRY_KIND_BOOL:
        return ferry_bool_create(false);
    case FERRY_KIND_INT:
    case FERRY_KIND_FLOAT:
        return ferry_int_create(0);
    case FERRY_KIND_BYTES:
        return ferry_bytes_create(leaf->data, leaf->size);
    case FERRY_KIND_TENSOR:
        memcpy(shape + 1, leaf->shape + skipped, (leaf->rank - skipped) * sizeof *shape);
        return ferry_tensor_create(leaf->dtype, leaf->rank - skipped + 1, shape, NULL);
    default:
        return ferry_value_retain(leaf);
    }
}

// Rows of many items are no `state_dict`, and the first item's metadata need not be theirs.
static void drop_metadata(ferry_value *model) {
    for (size_t index = 0; index < ferry_value_count(model); index++) {
        drop_metadata(*ferry_item_place(model, index));
    }
    if (ferry_map_metadata(model)) {
        ferry_value_release(model->metadata);
        model->metadata = NULL;
    }
}

// Checks a model, and counts its fields.
static ferry_status survey(const ferry_value *model, const ferry_path *path, size_t depth,
                           ferry_census *census, size_t *field_count, ferry_error *error) {
    if (model->kind == FERRY_KIND_HANDLE || model->kind == FERRY_KIND_SPEC ||
        model->kind == FERRY_KIND_WIDE_INT || ferry_is_text_dtype(ferry_tensor_dtype(model)) ||
        (model->kind == FERRY_KIND_TENSOR && (model->rank == 0 || model->shape[0] != 0))) {
        return ferry_fail_at(error, path, "is %s, which a replay buffer cannot hold",
                             ferry_kind_phrase(model->kind));
    }
    *field_count += ferry_is_field(model);
    ferry_status status = ferry_census_add(census, model->kind, depth, error);
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(model); index++) {
        ferry_path step = {.parent = path, .container = model, .index = index};
        status =
            survey(ferry_value_item(model, index), &step, depth + 1, census, field_count, error);
    }
    return status;
}

static void add_fields(ferry_layout *layout, const ferry_value *model) {
    for (size_t index = 0; index < ferry_value_count(model); index++) {
        add_fields(layout, ferry_value_item(model, index));
    }
    if (!ferry_is_field(model)) {
        return;
    }
    size_t size_bytes = model->kind == FERRY_KIND_BOOL ? 1 : 8;
    if (model->kind == FERRY_KIND_TENSOR) {
        ferry_tensor_measure(model->dtype, model->rank - 1U, model->shape + 1, &size_bytes);
    }
    layout->fields[layout->field_count++] =
        (ferry_field){.model = model,
                      .offset = layout->record_bytes,
                      .size_bytes = size_bytes,
                      .floats_from = FERRY_NEVER,
                      .needs_float64 = model->kind == FERRY_KIND_INT && model->integer == 1};
    if (__builtin_add_overflow(layout->record_bytes, size_bytes, &layout->record_bytes)) {
        layout->record_bytes = SIZE_MAX;
    }
}

ferry_status ferry_layout_create(const ferry_value *model, ferry_layout_use use,
                                 ferry_layout **out_layout, ferry_error *error) {
    ferry_census census = {.leaves = REPLY_LEAVES, .containers = REPLY_DEPTH};
    size_t field_count = 0;
    ferry_extent extent;
    FERRY_TRY(survey(model, root_of(use, false), REPLY_DEPTH, &census, &field_count, error)
                  ?: ferry_value_measure(model, &extent, error));
    ferry_layout *layout = calloc(1, sizeof *layout + field_count * sizeof(ferry_field));
    if (!layout) {
        return ferry_fail_memory(error, "an item's layout");
    }
    layout->use = use;
    layout->model = ferry_value_retain(model);
    layout->wrapping_bytes =
        extent.size_bytes + (extent.node_count + REPLY_DEPTH) * NODE_GROWTH_BYTES;
    add_fields(layout, model);
    if (layout->record_bytes == 0) {
        ferry_layout_destroy(layout);
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s needs a number, or a tensor that is not empty",
                          use == FERRY_OF_STEPS ? "a step" : "an item");
    }
    *out_layout = layout;
    return FERRY_OK;
}

ferry_status ferry_layout_create_for(const ferry_value *items, bool is_stacked,
                                     ferry_layout_use use, ferry_layout **out_layout,
                                     ferry_error *error) {
    FERRY_TRY(check_first(items, is_stacked, use, root_of(use, is_stacked), error));
    ferry_value *model = ferry_value_map(items, model_leaf, &is_stacked);
    drop_metadata(model);
    ferry_status status = model ? ferry_layout_create(model, use, out_layout, error)
                                : ferry_fail_memory(error, "an item's layout");
    ferry_value_release(model);
    return status;
}

void ferry_layout_destroy(ferry_layout *layout) {
    if (layout) {
        ferry_value_release(layout->model);
        free(layout);
    }
}

typedef struct matcher {
    ferry_field *next_field;
    ferry_layout_use use;
    bool is_stacked;
    int64_t held_from;
    int64_t rows; // Negative until a stacked tensor was seen.
    ferry_error *error;
} matcher;

__attribute__((cold, noinline)) static ferry_status fail_unlike(const matcher *self,
                                                                const ferry_value *model,
                                                                const ferry_value *given,
                                                                const ferry_path *path) {
    ferry_phrase expected =
        ferry_is_number(model) ? (ferry_phrase){"a number"} : ferry_phrase_of(model);
    if (model->kind == FERRY_KIND_TENSOR) {
        ferry_value *row = ferry_spec_create(model->dtype, model->rank - 1U, model->shape + 1);
        expected = row ? ferry_phrase_of(row) : expected;
        ferry_value_release(row);
    }
    return ferry_fail_at(self->error, path, "must be %s%s as in the first %s, not %s",
                         self->is_stacked && ferry_is_field(model) ? "rows of " : "", expected.text,
                         noun_of(self->use), ferry_phrase_of(given).text);
}

// What NumPy, torch and JAX make of plain numbers.
static bool holds_numbers(ferry_dtype dtype, const ferry_value *model) {
    return model->kind == FERRY_KIND_BOOL
               ? dtype == FERRY_DTYPE_BOOL
               : dtype == FERRY_DTYPE_INT32 || dtype == FERRY_DTYPE_INT64 ||
                     dtype == FERRY_DTYPE_FLOAT32 || dtype == FERRY_DTYPE_FLOAT64;
}

static bool field_fits(ferry_field *field, const ferry_value *given, size_t first_axis) {
    const ferry_value *model = field->model;
    if (given->kind != FERRY_KIND_TENSOR) {
        return ferry_is_plain_number(given) &&
               (model->kind == FERRY_KIND_TENSOR
                    ? model->rank == 1 && ferry_number_store(given, model->dtype, field->element)
                    : (model->kind == FERRY_KIND_BOOL) == (given->kind == FERRY_KIND_BOOL));
    }
    if (model->kind != FERRY_KIND_TENSOR) {
        return given->rank == first_axis && holds_numbers(given->dtype, model);
    }
    bool fits = given->dtype == model->dtype && given->rank + 1U == model->rank + first_axis;
    for (size_t axis = 1; fits && axis < model->rank; axis++) {
        fits = given->shape[first_axis + axis - 1] == model->shape[axis];
    }
    return fits;
}

static int significant_bits(ferry_dtype dtype) {
    switch (dtype) {
    case FERRY_DTYPE_BFLOAT16:
        return 8;
    case FERRY_DTYPE_FLOAT16:
        return 11;
    case FERRY_DTYPE_FLOAT32:
    case FERRY_DTYPE_COMPLEX64:
        return FLT_MANT_DIG;
    case FERRY_DTYPE_FLOAT64:
    case FERRY_DTYPE_COMPLEX128:
        return DBL_MANT_DIG;
    default:
        return 63;
    }
}

// For `rows` numbers that go into a field of numbers, or one that goes into a field of scalars.
static ferry_status check_ints(const matcher *self, const ferry_field *field, size_t rows,
                               const ferry_path *path) {
    bool holds_floats = field->floats_from != FERRY_NEVER;
    ferry_dtype dtype = field->model->kind == FERRY_KIND_TENSOR ? field->model->dtype
                        : holds_floats                          ? FERRY_DTYPE_FLOAT64
                                                                : FERRY_DTYPE_INT64;
    if (rows > 0 && ferry_number_at(field->given, 0).is_float) {
        return holds_floats || field->long_ints_until <= self->held_from
                   ? FERRY_OK
                   : ferry_fail_at(self->error, path,
                                   "is a float, but the buffer holds an int there that a float64 "
                                   "would round; give an int");
    }
    for (size_t row = 0; dtype != FERRY_DTYPE_INT64 && row < rows; row++) {
        int64_t integer = ferry_number_at(field->given, row).integer;
        if (ferry_is_float8(dtype) ? ferry_float8_widen(dtype, field->element[0]) != (double)integer
                                   : !ferry_int_has_bits(integer, significant_bits(dtype))) {
            return ferry_fail_at(self->error, path,
                                 "has the int %" PRId64 ", which the buffer's %s there would "
                                 "round; give it a field of ints, or convert it to a float",
                                 integer, ferry_dtype_name(dtype));
        }
    }
    return FERRY_OK;
}

static ferry_status match_field(matcher *self, const ferry_value *given, const ferry_path *path) {
    ferry_field *field = self->next_field++;
    field->given = given;
    if (self->is_stacked && ferry_tensor_rank(given) == 0) {
        return fail_unstacked(self->use, given, path, self->error);
    }
    if (!field_fits(field, given, self->is_stacked)) {
        return fail_unlike(self, field->model, given, path);
    }
    if (self->is_stacked && self->rows >= 0 && self->rows != given->shape[0]) {
        return ferry_fail_at(self->error, path,
                             "has %" PRId64 " rows, but the tensors before it have %" PRId64,
                             given->shape[0], self->rows);
    }
    self->rows = self->is_stacked ? given->shape[0] : 1;
    bool has_numbers = ferry_is_number(field->model) || ferry_is_number(given);
    return has_numbers ? check_ints(self, field, (size_t)self->rows, path) : FERRY_OK;
}

static ferry_status match(matcher *self, const ferry_value *model, const ferry_value *given,
                          const ferry_path *path);

static ferry_status match_items(matcher *self, const ferry_value *model, const ferry_value *given,
                                const ferry_path *path) {
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, model, given, self->error);
    if (status == FERRY_NOT_FOUND) {
        return fail_unlike(self, model, given, path);
    }
    for (size_t index = 0; status == FERRY_OK && index < model->size; index++) {
        ferry_path step = {.parent = path, .container = model, .index = index};
        status =
            match(self, *ferry_item_place(model, index), ferry_pairing_item(&paired, index), &step);
    }
    ferry_pairing_clear(&paired);
    return status;
}

static ferry_status match(matcher *self, const ferry_value *model, const ferry_value *given,
                          const ferry_path *path) {
    if (ferry_is_field(model)) {
        return match_field(self, given, path);
    }
    if (model->kind != given->kind || (ferry_is_container(model) && model->size != given->size)) {
        return fail_unlike(self, model, given, path);
    }
    if (ferry_is_container(model)) {
        return match_items(self, model, given, path);
    }
    return ferry_value_equal(model, given)
               ? FERRY_OK
               : ferry_fail_at(self->error, path,
                               "differs from the first %s's; only tensors and numbers may",
                               noun_of(self->use));
}

ferry_status ferry_layout_match(ferry_layout *layout, const ferry_value *items, bool is_stacked,
                                int64_t held_from, size_t *out_rows, ferry_error *error) {
    matcher self = {layout->fields, layout->use, is_stacked, held_from, -1, error};
    ferry_status status = match(&self, layout->model, items, root_of(layout->use, is_stacked));
    *out_rows = (size_t)self.rows;
    return status;
}
