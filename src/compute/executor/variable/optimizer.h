// The arithmetic of updates, element by element. Nothing here needs the lock.
#ifndef FERRY_COMPUTE_EXECUTOR_VARIABLE_OPTIMIZER_H
#define FERRY_COMPUTE_EXECUTOR_VARIABLE_OPTIMIZER_H

#include "value/node.h"

// Each function writes `out`, which has the dtype and shape of `before` and may be `before`. The
// other tensor has that dtype, and that shape or else one element that stands for all.

void ferry_tensor_set_all(ferry_value *out, const ferry_value *scalar);

// Integers wrap around. Not for bools.
void ferry_tensor_add(ferry_value *out, const ferry_value *before, const ferry_value *addend);

typedef enum ferry_optimizer_kind {
    FERRY_OPTIMIZER_SGD,
    FERRY_OPTIMIZER_ADAM,
} ferry_optimizer_kind;

typedef struct ferry_optimizer {
    ferry_optimizer_kind kind;
    double lr;
    double weight_decay;
    double momentum;
    double dampening;
    bool nesterov;
    double beta1;
    double beta2;
    double eps;
} ferry_optimizer;

// Zeroed memory is the state before any step.
typedef struct ferry_optimizer_state {
    ferry_optimizer_kind kind;
    int64_t step_count;      // Of those that wrote the moments, which mean nothing while it is 0.
    ferry_value *moments[2]; // Shaped like the variable, in `ferry_moment_dtype`.
} ferry_optimizer_state;

// Reads the map of session.h.
ferry_status ferry_optimizer_parse(const ferry_value *map, ferry_optimizer *out_optimizer,
                                   ferry_error *error);

size_t ferry_optimizer_moment_count(const ferry_optimizer *optimizer);

// 16-bit floats keep float32 moments, whose small squares would otherwise vanish.
// FERRY_DTYPE_COUNT for a dtype that is no float.
ferry_dtype ferry_moment_dtype(ferry_dtype dtype);

// `state` has the moments that `optimizer` needs.
void ferry_optimizer_step(const ferry_optimizer *optimizer, ferry_optimizer_state *state,
                          ferry_value *out, const ferry_value *before, const ferry_value *gradient);

#endif
