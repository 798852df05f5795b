#include "frontend/native/step.h"

enum {
    STEP_VALUE,
    STEP_ID,
    STEP_NUMBER,
    STEP_PREVIOUS,
    STEP_IS_FIRST,
    STEP_RESETS,
    STEP_ITEM_COUNT
};

ferry_status ferry_remote_unwrap_step(const ferry_value **value, ferry_step_name *out_name,
                                      ferry_error *error) {
    const ferry_value *step = *value;
    if (ferry_value_kind(step) != FERRY_KIND_TUPLE || step->size != STEP_ITEM_COUNT ||
        step->items[STEP_ID]->kind != FERRY_KIND_INT ||
        ferry_int_get(step->items[STEP_NUMBER]) <= 0 ||
        step->items[STEP_PREVIOUS]->kind != FERRY_KIND_INT) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a step must be a tuple of its value, its sequence's id, its number, the "
                          "previous one, whether it is a first, and its resets");
    }
    const ferry_value *resets = step->items[STEP_RESETS];
    *out_name = (ferry_step_name){.id = step->items[STEP_ID],
                                  .number = (uint64_t)step->items[STEP_NUMBER]->integer,
                                  .previous = (uint64_t)step->items[STEP_PREVIOUS]->integer,
                                  .is_first = ferry_bool_get(step->items[STEP_IS_FIRST]),
                                  .resets = resets->kind == FERRY_KIND_TUPLE ? resets : NULL};
    *value = step->items[STEP_VALUE];
    return FERRY_OK;
}

ferry_status ferry_remote_end_sequence(ferry_peer *peer, const ferry_frame *frame,
                                       ferry_error *error) {
    ferry_value *id = ferry_int_create((int64_t)frame->id);
    if (!id) {
        return ferry_fail_memory(error, "ending a sequence");
    }
    ferry_sequences_end(peer, id);
    ferry_value_release(id);
    return FERRY_OK;
}
