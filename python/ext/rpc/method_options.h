// The keywords of `bind` and `bind_queue`, for handlers, queues and computations alike.
#ifndef METHOD_OPTIONS_H
#define METHOD_OPTIONS_H

#include "binding.h"

// `options` points into the rest, and into the keywords that it was parsed from.
typedef struct method_options {
    ferry_method_options options;
    ferry_collate_options collating;
    ferry_state_options state;
} method_options;

// `kwargs` may be NULL. `method_options_clear` follows, after a failure too.
bool method_options_parse(method_options *self, PyObject *kwargs);
void method_options_clear(method_options *self);

#endif
