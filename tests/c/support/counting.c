#include "counting.h"

#include <stdlib.h>

typedef struct position {
    int64_t next;
    int64_t end;
} position;

static ferry_status start(void *context, const ferry_value *args, const ferry_value *kwargs,
                          void **out_state, ferry_error *error) {
    int64_t end = ferry_int_get(ferry_value_item(args, 0));
    if (end == COUNTING_BAD_START) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a bad start");
    }
    position *state = malloc(sizeof *state);
    if (!state) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for a position");
    }
    *state = (position){0, end};
    *out_state = state;
    ((counting *)context)->open++;
    return FERRY_OK;
}

static ferry_status step(void *context, ferry_batch *batch, ferry_error *error) {
    counting *counts = context;
    size_t size = ferry_batch_size(batch);
    if (size > counts->largest_step) {
        counts->largest_step = size;
    }
    for (size_t index = 0; index < size; index++) {
        position *state = ferry_step_state(batch, index);
        if (state->end == COUNTING_BAD_STEP) {
            return FERRY_ABORTED;
        }
        if (state->next == state->end) {
            ferry_call_end(ferry_step_call(batch, index));
            continue;
        }
        ferry_value *item = ferry_int_create(state->next++);
        counts->sent++;
        ferry_call_send(ferry_step_call(batch, index), item, NULL);
        ferry_value_release(item);
    }
    return FERRY_OK;
}

static void drop(void *context, void *state) {
    counting *counts = context;
    free(state);
    counts->open--;
    counter_raise(&counts->dropped);
}

ferry_status counting_bind(ferry_server *server, const char *name, counting *counts,
                           size_t batch_size, ferry_error *error) {
    return ferry_server_bind_stream(server, name, &(ferry_stream_handler){start, step, drop},
                                    counts, &(ferry_method_options){.batch_size = batch_size},
                                    error);
}
