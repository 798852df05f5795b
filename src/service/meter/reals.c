#include "service/meter/reals.h"

#include "value/path.h"

ferry_status ferry_reals_check(const ferry_value *tensor, const char *name, ferry_error *error) {
    if (ferry_tensor_dtype(tensor) > FERRY_DTYPE_FLOAT64 || tensor->kind != FERRY_KIND_TENSOR) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s must be a tensor of real numbers, not %s", name,
                          tensor ? ferry_phrase_of(tensor).text : "NULL");
    }
    return FERRY_OK;
}

ferry_status ferry_mask_check(const ferry_value *mask, size_t rows, ferry_error *error) {
    if (!mask) {
        return FERRY_OK;
    }
    FERRY_TRY(ferry_reals_check(mask, "mask", error));
    bool is_column = mask->rank == 1 || (mask->rank == 2 && mask->shape[1] == 1);
    if (!is_column || (size_t)mask->shape[0] != rows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "mask must have an entry for each of the %zu rows, but is %s", rows,
                          ferry_phrase_of(mask).text);
    }
    for (size_t row = 0; row < rows; row++) {
        double entry = ferry_real_at(mask, row);
        if (entry != 0 && entry != 1) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "mask[%zu] must be true, false, 1 or 0, not %g", row, entry);
        }
    }
    return FERRY_OK;
}
