#include "compute/executor/program/warm_up.h"

#include "base/loop.h"
#include "value/node.h"

// A loop in the graph may never end on zeros.
#define MAX_WARM_UP_NS (30 * FERRY_SECOND)

typedef struct limit {
    ferry_timer timer;
    ferry_cancel *cancel;
} limit;

// NULL when memory runs out, or for an input that is no tensor.
static ferry_value *create_zeros(const ferry_value *spec) {
    if (spec->kind != FERRY_KIND_SPEC) {
        return NULL;
    }
    int64_t shape[FERRY_MAX_RANK];
    size_t count = 1;
    for (int axis = 0; axis < spec->rank; axis++) {
        shape[axis] = spec->shape[axis] == FERRY_ANY_LENGTH ? 1 : spec->shape[axis];
        if (__builtin_mul_overflow(count, (size_t)shape[axis], &count) || count > INT32_MAX) {
            return NULL;
        }
    }
    if (spec->dtype != FERRY_DTYPE_STRING && spec->dtype != FERRY_DTYPE_BYTES) {
        ferry_value *zeros = ferry_tensor_create(spec->dtype, spec->rank, shape, NULL);
        if (zeros && zeros->size > 0) {
            memset(zeros->data, 0, zeros->size);
        }
        return zeros;
    }
    ferry_text *entries = malloc((count + 1) * sizeof *entries);
    for (size_t index = 0; entries && index < count; index++) {
        entries[index] = (ferry_text){"", 0};
    }
    ferry_value *texts =
        entries ? ferry_text_tensor_create(spec->dtype, spec->rank, shape, entries) : NULL;
    free(entries);
    return texts;
}

static ferry_value *create_inputs(const ferry_value *specs) {
    ferry_value *inputs = ferry_container_create(FERRY_KIND_TUPLE, specs->size);
    for (size_t index = 0; inputs && index < specs->size; index++) {
        inputs->items[index] = create_zeros(ferry_value_item(specs, index));
    }
    return ferry_container_finish(inputs);
}

static void on_due(ferry_timer *timer) {
    ferry_cancel_request(FERRY_OWNER(timer, limit, timer)->cancel);
}

void ferry_model_warm_up(ferry_model *model) {
    ferry_value *inputs = create_inputs(ferry_model_inputs(model));
    limit bound = {.cancel = ferry_cancel_create()};
    ferry_lock();
    bool can_run = inputs && bound.cancel && ferry_loop_start(NULL) == FERRY_OK;
    if (can_run) {
        ferry_timer_start(&bound.timer, ferry_deadline_after(MAX_WARM_UP_NS), on_due);
    }
    ferry_unlock();
    ferry_value *outputs = NULL;
    if (can_run) {
        ferry_model_run(model, inputs, bound.cancel, &outputs, NULL);
    }
    ferry_lock();
    ferry_timer_stop(&bound.timer);
    ferry_unlock();
    ferry_cancel_destroy(bound.cancel);
    ferry_value_release(outputs);
    ferry_value_release(inputs);
}
