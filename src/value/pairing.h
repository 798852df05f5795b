// Walking two nests side by side, where a map's keys may come in another order.
#ifndef FERRY_VALUE_PAIRING_H
#define FERRY_VALUE_PAIRING_H

#include "value/keys.h"

// The items of one value in the order of another's.
typedef struct ferry_pairing {
    const ferry_value *value;
    const ferry_value **reordered; // NULL if they are in that order already.
} ferry_pairing;

ferry_status ferry_pairing_reorder(ferry_pairing *pairing, const ferry_value *model,
                                   ferry_error *error);

// `value` has the kind and count of `model`. FERRY_NOT_FOUND if their keys differ, for which the
// caller may have better words. After a failure there is nothing to clear.
static inline ferry_status ferry_pairing_init(ferry_pairing *pairing, const ferry_value *model,
                                              const ferry_value *value, ferry_error *error) {
    *pairing = (ferry_pairing){.value = value};
    return model->kind == FERRY_KIND_MAP && !ferry_map_has_keys_of(model, value)
               ? ferry_pairing_reorder(pairing, model, error)
               : FERRY_OK;
}

// The counterpart of the model's item `index`.
static inline const ferry_value *ferry_pairing_item(const ferry_pairing *pairing, size_t index) {
    return pairing->reordered ? pairing->reordered[index]
                              : *ferry_item_place(pairing->value, index);
}

static inline void ferry_pairing_clear(ferry_pairing *pairing) {
    if (pairing->reordered) { // Spares each container of a small call a call of `free`.
        free(pairing->reordered);
    }
}

#endif
