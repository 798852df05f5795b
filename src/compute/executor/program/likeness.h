// What a comparison of a batch with its calls run alone can tell from values.
#ifndef FERRY_COMPUTE_EXECUTOR_PROGRAM_LIKENESS_H
#define FERRY_COMPUTE_EXECUTOR_PROGRAM_LIKENESS_H

#include "value/collate/plan.h"

static inline bool ferry_is_inexact_dtype(ferry_dtype dtype) {
    return dtype >= FERRY_DTYPE_FLOAT16 && !ferry_is_text_dtype(dtype);
}

// Whether two results of one program differ by no more than rounding. With a `slack` above zero it
// explains more: that share of the largest magnitude, for a step in less precision than the
// result's, and any other label, for a tie.
bool ferry_results_are_close(const ferry_value *left, const ferry_value *right, double slack);

// Whether it holds anything but zeros, NaNs and infinities.
bool ferry_value_has_content(const ferry_value *value);

// A bit for each padded tensor of a call that has a row of nothing but the fill value, and one for
// each that has a padded length of 1 or 0, or another than the tensor before. A model may ignore
// padding for all calls but these: a softmax under a mask of zeros spreads over the padding too, a
// length of 1 broadcasts, and lengths that should be equal may be so only once they are padded.
uint64_t ferry_call_oddities(const ferry_plan *plan, const ferry_value *args);

#endif
