// Windows that were drawn, and are still packed in their runs. A draw is a value, so a buffer sends
// it as it is, and whoever asked for the sample does the work of unpacking it.
#ifndef FERRY_SERVICE_TRAJECTORY_DRAW_H
#define FERRY_SERVICE_TRAJECTORY_DRAW_H

#include "service/trajectory/run.h"

// The places in the tuple that is a draw.
enum {
    FERRY_DRAW_FORM,   // Its description.
    FERRY_DRAW_TRAITS, // Bytes, one for each field.
    FERRY_DRAW_ROWS,   // Bytes, a `ferry_draw_row` for each window.
    FERRY_DRAW_RUNS,   // A list with each row's runs in turn.
    FERRY_DRAW_IDS,
    FERRY_DRAW_WEIGHTS,
    FERRY_DRAW_LENGTH
};

typedef struct ferry_draw_row {
    uint32_t run_count;
    uint32_t skipped;    // The steps of its first run that it does not need.
    uint32_t history;    // Those that follow, and are only for stacks of frames.
    uint32_t step_count; // Its own.
} ferry_draw_row;

// Makes a sample from `draw`, which may be anything. `form` is the one that it describes,
// or NULL if that is not at hand. Needs no lock.
ferry_status ferry_draw_unpack(const ferry_value *draw, const ferry_form *form,
                               ferry_value **out_sample, ferry_error *error);

#endif
