#include "value/pairing.h"

ferry_status ferry_pairing_reorder(ferry_pairing *pairing, const ferry_value *model,
                                   ferry_error *error) {
    const ferry_value **items = calloc(model->size, sizeof(ferry_value *));
    ferry_status status =
        items ? ferry_map_align(model, pairing->value, items, 1) : FERRY_RESOURCE_EXHAUSTED;
    if (status == FERRY_OK) {
        pairing->reordered = items;
        return FERRY_OK;
    }
    free(items);
    return status == FERRY_NOT_FOUND ? ferry_fail(error, status, "two maps differ in their keys")
                                     : ferry_fail_memory(error, "comparing maps");
}
