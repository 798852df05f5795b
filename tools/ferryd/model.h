// The models to serve, each with its settings. All of this lasts as long as the process.
#ifndef FERRYD_MODEL_H
#define FERRYD_MODEL_H

#include "flag.h"

typedef struct model {
    const char *name;
    const char *path;
    const ferry_value *outputs;
    ferry_method_options method;
    ferry_collate_options collating;
    ferry_state_options state;
    struct model *next;
} model;

// The rows of a table of flags that set `self`, a model.
#define MODEL_FLAGS(self)                                                                          \
    {"allowed-batch-sizes", .numbers = &(self)->collating.allowed_batch_sizes},                    \
        {"batch-size", 'b', .count = &(self)->method.batch_size},                                  \
        {"buckets", .numbers = &(self)->collating.buckets},                                        \
        {"collate", .collate = &(self)->method.collate},                                           \
        {"handler-timeout", .limit_ns = &(self)->method.handler_timeout_ns},                       \
        {"idempotent", .is_set = &(self)->method.idempotent},                                      \
        {"in-axes", .value = &(self)->collating.in_axes},                                          \
        {"max-batch-elements", .count = &(self)->collating.max_batch_elements},                    \
        {"max-pending", .count = &(self)->method.max_pending},                                     \
        {"max-sequences", .count = &(self)->state.max_sequences},                                  \
        {"max-wait", .duration_ns = &(self)->method.max_wait_ns},                                  \
        {"no-check-rows", .turns_off = &(self)->method.check_rows},                                \
        {"no-retry-alone", .turns_off = &(self)->method.retry_alone},                              \
        {"no-warm-up", .turns_off = &(self)->method.warm_up},                                      \
        {"out-axes", .value = &(self)->collating.out_axes},                                        \
        {"outputs", .names = &(self)->outputs}, {"pad", .value = &(self)->collating.pad},          \
        {"state", .names = &(self)->state.feedback}, {                                             \
        "threads", .count = &(self)->method.num_threads                                            \
    }

// The place in the list of the model of that name, or else the list's end, which holds NULL.
model **model_find(model **first, const char *name);

// A copy of `defaults`, under a copy of `name`.
model *model_create(const model *defaults, const char *name);

// Appends the model that an argument names, as in "classify=resnet.onnx". Exits after a mistake.
void model_add_target(model **first, const model *defaults, char *text);

// Takes back the batch size, and every setting that needs one.
void model_unbatch(model *self);

// Exits if its settings do not go together.
void model_finish(model *self);

#endif
