// A variable's tensor and its optimizer's state, and their form as a snapshot.
// Nothing here needs the lock.
#ifndef FERRY_COMPUTE_EXECUTOR_VARIABLE_CONTENTS_H
#define FERRY_COMPUTE_EXECUTOR_VARIABLE_CONTENTS_H

#include "compute/executor/variable/optimizer.h"

// It points into the value that was parsed.
typedef struct ferry_contents {
    const ferry_value *tensor;
    ferry_optimizer_state state;
} ferry_contents;

// The map of session.h, which shares the tensors. NULL when memory runs out.
ferry_value *ferry_contents_describe(const ferry_value *tensor, const ferry_optimizer_state *state);

// Reads such a map, or a tensor as one with no optimizer.
ferry_status ferry_contents_parse(const ferry_value *value, ferry_contents *out_contents,
                                  ferry_error *error);

// Whether two tensors or specs have one dtype and shape.
bool ferry_tensors_match(const ferry_value *left, const ferry_value *right);

#endif
