#include "service/trajectory/form.h"

#include "service/replay/numbers.h"
#include "value/path.h"

// A sample has two axes more than a step, and a model one.
#define MAX_MODEL_RANK (FERRY_MAX_RANK - 1)

static const ferry_path stack_root = {.root = "frame_stack"};

static ferry_status find_tallest(const ferry_value *stack, const ferry_path *path, size_t depth,
                                 size_t *tallest, ferry_error *error) {
    if (stack->kind == FERRY_KIND_MAP && depth < FERRY_MAX_DEPTH / 2) {
        for (size_t index = 0; index < stack->size; index++) {
            ferry_path step = {.parent = path, .container = stack, .index = index};
            FERRY_TRY(
                find_tallest(ferry_value_item(stack, index), &step, depth + 1, tallest, error));
        }
        return FERRY_OK;
    }
    int64_t frames = ferry_int_get(stack);
    if (frames < 1 || frames > FERRY_TRAJECTORY_MAX_FRAMES) {
        return ferry_fail_at(error, path, "must be an int from 1 to %d, or a map of such, not %s",
                             FERRY_TRAJECTORY_MAX_FRAMES, ferry_phrase_of(stack).text);
    }
    *tallest = FERRY_MAX(*tallest, (size_t)frames);
    return FERRY_OK;
}

// A count that NumPy computed is a scalar.
static ferry_value *as_int(const ferry_value *leaf, const void *context) {
    bool is_int = leaf->kind == FERRY_KIND_TENSOR && leaf->rank == 0 &&
                  leaf->dtype >= FERRY_DTYPE_INT8 && leaf->dtype <= FERRY_DTYPE_UINT64;
    return is_int ? ferry_int_create(ferry_number_at(leaf, 0).integer) : ferry_value_own(leaf);
}

ferry_status ferry_windowing_init(ferry_windowing *windowing, size_t length, size_t stride,
                                  const ferry_value *frame_stack, ferry_error *error) {
    if (length == 0 || length > FERRY_TRAJECTORY_MAX_LENGTH) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "length must be from 1 to 2^24, not %zu",
                          length);
    }
    if (stride == 0 || stride > length) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "stride must be from 1 to the length of %zu, so that every step is in a "
                          "window, not %zu",
                          length, stride);
    }
    ferry_value *stack = ferry_value_map(frame_stack, as_int, NULL);
    size_t tallest = 1;
    ferry_status status = !stack ? ferry_fail_memory(error, "frame_stack")
                          : stack->kind == FERRY_KIND_NONE
                              ? FERRY_OK
                              : find_tallest(stack, &stack_root, 0, &tallest, error);
    if (status != FERRY_OK) {
        ferry_value_release(stack);
        return status;
    }
    *windowing = (ferry_windowing){length, stride, tallest - 1, stack};
    return FERRY_OK;
}

// Whether `key` of a `frame_stack` names item `index` of `container`.
static bool names_item(const ferry_value *key, const ferry_value *container, size_t index) {
    return container->kind == FERRY_KIND_MAP
               ? ferry_value_equal(key, ferry_map_key(container, index))
               : key->kind == FERRY_KIND_INT && key->integer == (int64_t)index;
}

// Where `key` is in `container`, or its count.
static size_t find_item(const ferry_value *container, const ferry_value *key) {
    size_t index = 0;
    while (index < ferry_value_count(container) && !names_item(key, container, index)) {
        index++;
    }
    return index;
}

static size_t count_fields(const ferry_value *model) {
    size_t count = ferry_is_field(model);
    for (size_t index = 0; index < ferry_value_count(model); index++) {
        count += count_fields(ferry_value_item(model, index));
    }
    return count;
}

// `frames` are those of the fields in `model`.
static ferry_status assign_frames(const ferry_value *stack, const ferry_value *model,
                                  const ferry_path *path, size_t *frames, ferry_error *error) {
    if (stack->kind != FERRY_KIND_MAP) {
        for (size_t left = count_fields(model); left > 0; left--) {
            frames[left - 1] = (size_t)ferry_int_get(stack);
        }
        return FERRY_OK;
    }
    for (size_t index = 0; index < stack->size; index++) {
        ferry_path step = {.parent = path, .container = stack, .index = index};
        size_t found = find_item(model, ferry_map_key(stack, index));
        if (found == ferry_value_count(model)) {
            return ferry_fail_at(error, &step, "names nothing in a step, which has %s there",
                                 ferry_is_container(model) ? ferry_phrase_of(model).text
                                                           : "a single leaf");
        }
        size_t skipped = 0;
        for (size_t before = 0; before < found; before++) {
            skipped += count_fields(ferry_value_item(model, before));
        }
        FERRY_TRY(assign_frames(ferry_value_item(stack, index), ferry_value_item(model, found),
                                &step, frames + skipped, error));
    }
    return FERRY_OK;
}

static ferry_status measure(ferry_form *form, ferry_error *error) {
    const ferry_layout *layout = form->layout;
    if (layout->record_bytes > FERRY_TRAJECTORY_MAX_STEP_BYTES) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a step of %zu bytes is over the limit of 256 MiB", layout->record_bytes);
    }
    for (size_t index = 0; index < layout->field_count; index++) {
        const ferry_field *field = &layout->fields[index];
        if (ferry_tensor_rank(field->model) + (form->frames[index] > 0) > MAX_MODEL_RANK) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "a step's tensor would have more than %d axes in a sample",
                              FERRY_MAX_RANK);
        }
        form->sampled_step_bytes += field->size_bytes * (form->frames[index] ?: 1);
    }
    return FERRY_OK;
}

ferry_status ferry_form_create(const ferry_windowing *windowing, const ferry_value *model,
                               ferry_form **out_form, ferry_error *error) {
    ferry_value *own = ferry_value_copy(model); // A view would keep a peer's whole message.
    ferry_layout *layout = NULL;
    ferry_status status = own ? ferry_layout_create(own, FERRY_OF_STEPS, &layout, error)
                              : ferry_fail_memory(error, "a step's layout");
    ferry_value_release(own);
    FERRY_TRY(status);
    ferry_form *form = calloc(1, sizeof *form + layout->field_count * sizeof *form->frames);
    if (!form) {
        ferry_layout_destroy(layout);
        return ferry_fail_memory(error, "a step's layout");
    }
    form->windowing = *windowing;
    form->layout = layout;
    ferry_value_retain(windowing->frame_stack);
    status = assign_frames(windowing->frame_stack, layout->model, &stack_root, form->frames, error)
                 ?: measure(form, error);
    if (status != FERRY_OK) {
        ferry_form_destroy(form);
        return status;
    }
    *out_form = form;
    return FERRY_OK;
}

void ferry_form_destroy(ferry_form *form) {
    if (form) {
        ferry_value_release(form->windowing.frame_stack);
        ferry_layout_destroy(form->layout);
        free(form);
    }
}

ferry_value *ferry_form_describe(const ferry_form *form) {
    return FERRY_TUPLE(ferry_int_create((int64_t)form->windowing.length),
                       ferry_int_create((int64_t)form->windowing.stride),
                       ferry_value_retain(form->windowing.frame_stack),
                       ferry_value_retain(form->layout->model));
}

ferry_status ferry_form_parse(const ferry_value *description, ferry_form **out_form,
                              ferry_error *error) {
    if (description->kind != FERRY_KIND_TUPLE || description->size != 4) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s does not describe windows",
                          ferry_phrase_of(description).text);
    }
    ferry_value *const *items = description->items;
    ferry_windowing windowing;
    FERRY_TRY(ferry_windowing_init(&windowing, (size_t)ferry_int_get(items[0]),
                                   (size_t)ferry_int_get(items[1]), items[2], error));
    ferry_status status = ferry_form_create(&windowing, items[3], out_form, error);
    ferry_value_release(windowing.frame_stack);
    return status;
}

ferry_status ferry_form_check_sample(const ferry_form *form, size_t rows, ferry_error *error) {
    size_t window_bytes = (form->sampled_step_bytes + 1) * form->windowing.length; // With its mask.
    return rows <= FERRY_REPLAY_MAX_SAMPLE_ROWS &&
                   rows <= FERRY_REPLAY_MAX_SAMPLE_BYTES / window_bytes
               ? FERRY_OK
               : ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                            "a sample of %zu windows of %zu bytes is over the limit of 2^24 "
                            "windows or 4 GiB; draw several smaller ones",
                            rows, window_bytes);
}
