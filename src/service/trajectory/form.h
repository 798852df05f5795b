// What a buffer's windows and steps look like. Writers and samplers get a copy from the buffer.
#ifndef FERRY_SERVICE_TRAJECTORY_FORM_H
#define FERRY_SERVICE_TRAJECTORY_FORM_H

#include "ferry/trajectory.h"
#include "service/replay/layout.h"

// What the buffer's creator chose.
typedef struct ferry_windowing {
    size_t length;
    size_t stride;
    size_t history; // The steps before a window that its tallest stack of frames reaches.
    ferry_value *frame_stack;
} ferry_windowing;

// Checks all three, and retains `frame_stack`, which may be None.
ferry_status ferry_windowing_init(ferry_windowing *windowing, size_t length, size_t stride,
                                  const ferry_value *frame_stack, ferry_error *error);

// The start of an episode's first window that `step_count` steps do not fill.
static inline int64_t ferry_next_window(const ferry_windowing *windowing, int64_t step_count) {
    int64_t length = (int64_t)windowing->length;
    int64_t stride = (int64_t)windowing->stride;
    return step_count < length ? 0 : ((step_count - length) / stride + 1) * stride;
}

// The first step that the window at `start` needs.
static inline int64_t ferry_first_needed(const ferry_windowing *windowing, int64_t start) {
    return start - FERRY_MIN(start, (int64_t)windowing->history);
}

// It does not change once it is made, but for what a writer's matching notes in its own layout.
typedef struct ferry_form {
    ferry_windowing windowing;
    ferry_layout *layout;
    size_t sampled_step_bytes; // With its stacks.
    size_t frames[];           // For each field: how many are stacked, or 0 for no axis of them.
} ferry_form;

// `model` is a layout's, or may be anything. Destroy accepts NULL.
ferry_status ferry_form_create(const ferry_windowing *windowing, const ferry_value *model,
                               ferry_form **out_form, ferry_error *error);
void ferry_form_destroy(ferry_form *form);

// A form as a value, and back from what may be anything. The first gives NULL without memory.
ferry_value *ferry_form_describe(const ferry_form *form);
ferry_status ferry_form_parse(const ferry_value *description, ferry_form **out_form,
                              ferry_error *error);

// Fails if a sample of so many windows is over the limits.
ferry_status ferry_form_check_sample(const ferry_form *form, size_t rows, ferry_error *error);

// What a field of plain numbers has held, in a byte of traits.
enum {
    FERRY_HAS_FLOATS = 1,
    FERRY_HAS_INTS_BEYOND_FLOAT32 = 2,
    FERRY_HAS_INTS_BEYOND_FLOAT64 = 4,
};

#endif
