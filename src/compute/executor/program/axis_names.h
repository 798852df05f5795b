// Giving the axes of a computation's results the names of the arguments' axes that they are as long
// as. That is what cuts a padded result back to each caller's length.
#ifndef FERRY_COMPUTE_EXECUTOR_PROGRAM_AXIS_NAMES_H
#define FERRY_COMPUTE_EXECUTOR_PROGRAM_AXIS_NAMES_H

#include "compute/engine/onnx/rows.h"
#include "compute/executor/program/binding.h"

enum {
    FERRY_MAX_OPEN_AXES = 64
};

// An axis of an argument that is padded, or has a name.
typedef struct ferry_open_axis {
    ferry_length length;
    const char *name;       // NULL until a result needs one,
    char made_name[24];     // which is then this.
    size_t argument_number; // Among the leaves of the signature.
    size_t axis;            // In one call.
} ferry_open_axis;

// Starts zeroed, but for `binding`.
typedef struct ferry_axis_names {
    ferry_binding *binding;
    size_t argument_count;
    size_t count;
    ferry_open_axis axes[FERRY_MAX_OPEN_AXES];
    bool has_stray_length; // A result has an open axis that none of these explains.
} ferry_axis_names;

// Gives the flow of the signature's next leaf its padded lengths and their fill values.
void ferry_axis_names_add(ferry_axis_names *names, const ferry_rule *rule, ferry_flow *flow);

// Rewrites the binding's specs from `flows`, one for each register. `registers` is the result.
ferry_status ferry_axis_names_apply(ferry_axis_names *names, const ferry_value *registers,
                                    const ferry_flow *flows, ferry_error *error);

#endif
