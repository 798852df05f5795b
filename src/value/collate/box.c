#include "value/collate/box.h"

#include "value/assembly.h"

// A box as runs of elements that are contiguous on both sides.
typedef struct runs {
    size_t outer_rank; // The axes that count the runs.
    size_t length;     // Of each.
    size_t count;
    size_t from; // The first elements.
    size_t to;
    size_t from_strides[FERRY_MAX_RANK];
    size_t to_strides[FERRY_MAX_RANK];
} runs;

static void find_runs(const ferry_box *box, runs *out) {
    out->outer_rank = 0;
    out->length = out->count = 1;
    out->from = out->to = 0;
    size_t from_stride = 1;
    size_t to_stride = 1;
    bool is_contiguous = true;
    for (size_t axis = box->rank; axis-- > 0;) {
        out->from_strides[axis] = from_stride;
        out->to_strides[axis] = to_stride;
        if (axis == box->axis) {
            out->from = box->from.first * from_stride;
            out->to = box->to.first * to_stride;
        }
        int64_t length = box->shape[axis];
        if (is_contiguous) {
            out->length *= (size_t)length;
            out->outer_rank = axis;
            is_contiguous = length == box->from.shape[axis] && length == box->to.shape[axis];
        } else {
            out->count *= (size_t)length;
        }
        from_stride *= (size_t)box->from.shape[axis];
        to_stride *= (size_t)box->to.shape[axis];
    }
}

void ferry_box_put(const ferry_box *box, const ferry_value *source, ferry_value *target) {
    runs all;
    find_runs(box, &all);
    int64_t place[FERRY_MAX_RANK];
    memset(place, 0, all.outer_rank * sizeof *place);
    for (size_t run = 0; all.length > 0 && run < all.count; run++) {
        ferry_tensor_put(target, all.to, source, all.from, all.length);
        for (size_t axis = all.outer_rank; axis-- > 0;) {
            all.from += all.from_strides[axis];
            all.to += all.to_strides[axis];
            if (++place[axis] < box->shape[axis]) {
                break;
            }
            all.from -= (size_t)place[axis] * all.from_strides[axis];
            all.to -= (size_t)place[axis] * all.to_strides[axis];
            place[axis] = 0;
        }
    }
}

ferry_value *ferry_box_take(const ferry_box *box, const ferry_value *source, bool drops_axis) {
    ferry_box whole = *box;
    whole.to = (ferry_corner){box->shape, 0};
    int64_t shape[FERRY_MAX_RANK];
    size_t rank = 0;
    for (size_t axis = 0; axis < box->rank; axis++) {
        if (!drops_axis || axis != box->axis) {
            shape[rank++] = box->shape[axis];
        }
    }
    runs all;
    find_runs(&whole, &all);
    ferry_value *taken;
    if (all.count == 1 && all.length > 0) {
        taken = ferry_tensor_part(source, all.from, rank, shape);
    } else {
        taken = ferry_tensor_begin(source->dtype, rank, shape);
        if (taken) {
            ferry_box_put(&whole, source, taken);
        }
        taken = ferry_tensor_finish(taken);
    }
    if (taken) {
        taken->is_scalar = rank == 0;
    }
    return taken;
}
